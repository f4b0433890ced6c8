"""Detecting `bands`, for images that cannot be read without that key or whose band order is unknown."""

from robustseg.data.annotations.base import FileIndex
from robustseg.data.dataset import Dataset
from robustseg.data.schema import ConfigContent
from robustseg.errors import UserError
from robustseg.formats.bands import MAX_BANDS, RGB_CHANNEL_COUNT
from robustseg.formats.images import ImagePage


def detect_bands(dataset: Dataset, warnings: list[str]) -> ConfigContent:
    """Return `bands` for the first labelled image of `dataset`, if it requires them. Append to `warnings`."""
    files = next(map(dataset.get_file_index, dataset.list_splits()), FileIndex({}, {}))
    if not (keys := files.images.keys() & files.annotations):
        return {}
    page = ImagePage(files.images[min(keys)])
    has_one_mask_page = len(files.annotations[min(keys)].list_pages()) == 1
    try:
        directory, merged = page.find_tiff_directory(), page.find_tiff_directory(has_one_mask_page)
    except UserError:  # `check` reports it.
        return {}
    if merged is None or (merged == directory and merged.is_gray_or_rgb):
        return {}
    band_count = merged.data_band_count
    if merged != directory:
        warnings.append(f"{page} has {band_count} pages and one mask, so its pages are read as bands.")
    if band_count > MAX_BANDS:
        warnings.append(
            f"{page} has {band_count} bands, and a model reads {MAX_BANDS}. Choose them in `bands`."
        )
    if band_count > RGB_CHANNEL_COUNT:
        warnings.append(
            f"The images have {band_count} bands, of which the first three stand for red, green and blue. "
            f"To reorder, start from `bands: {list(range(1, min(band_count, MAX_BANDS) + 1))}`."
        )
    # A key that only repeats the default would override the bands of a model that is scored on this data.
    is_required = merged != directory or band_count > MAX_BANDS
    return {"bands": list(range(1, min(band_count, MAX_BANDS) + 1))} if is_required else {}
