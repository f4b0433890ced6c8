"""The area of a georeferenced image in which no band has data."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from robustseg.formats.bands import RGB_CHANNEL_COUNT
from robustseg.formats.image_files import translate_decoding_errors
from robustseg.formats.images import ImagePage
from robustseg.formats.rasters import Window, convert_window, has_raster_grid, open_raster
from robustseg.formats.sizes import Size


def read_no_data_area(
    page: ImagePage, size: Size, bands: Sequence[int] | None, window: Window | None = None
) -> NDArray[np.bool_]:
    """Return which pixels of `page`, or of its `window`, have data in none of `bands`.

    `size` is that of the result. A sample has no data if it is NaN or the declared value, or is masked.
    """
    window, is_no_data = window or page.find_window(), np.zeros(size, bool)
    if (directory := page.find_tiff_directory()) and (directory.is_float or directory.no_data is not None):
        default_bands = range(1, min(directory.data_band_count, RGB_CHANNEL_COUNT) + 1)
        samples = page.decode(bands or default_bands, keep_stored_values=True, window=window)
        is_no_data |= (np.isnan(samples) | (samples == directory.no_data)).all(2)
    if window or has_raster_grid(page.file, size):
        with translate_decoding_errors(page), open_raster(page.file) as dataset:
            flags = {flag.name for flag in dataset.mask_flag_enums[0]}
            # Writers flag near infrared as alpha. It is data if a model reads it.
            is_alpha_data = "alpha" in flags and dataset.count in (bands or ())
            if ("per_dataset" in flags and not is_alpha_data) or (directory is None and "nodata" in flags):
                is_no_data |= dataset.dataset_mask(window=window and convert_window(window)) == 0
    return is_no_data
