"""Writing a mask as a tiled GeoTIFF, with the georeferencing and the no-data area of its image."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from robustseg.formats.colors import build_palette
from robustseg.formats.images import Pixels
from robustseg.formats.masks import IGNORE_INDEX
from robustseg.formats.provenance import MODEL_LABELLED_TAG
from robustseg.formats.rasters import Window, convert_window, import_rasterio, open_raster
from robustseg.formats.sizes import Size

BLOCK_SIDE = 256


class GeoTiffMask:
    """A mask file that is open for writing. `create_geotiff_mask` returns one."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def write_window(self, window: Window, mask: Pixels) -> None:
        """Store `mask` at `window`. A pixel that is never written is no-data."""
        self._dataset.write(mask, 1, window=convert_window(window))


@contextmanager
def create_geotiff_mask(
    path: Path, size: Size, image_path: Path | None, classes: Sequence[str], colors: Sequence[str]
) -> Iterator[GeoTiffMask]:
    """Yield a new file at `path` for a mask of `size`, georeferenced like the raster `image_path`, if any.

    Its values are indices into `classes`, with the palette `colors`. No-data is IGNORE_INDEX.
    """
    with import_rasterio("The output format is GeoTIFF").open(
        path,
        "w",
        driver="GTiff",
        height=size[0],
        width=size[1],
        count=1,
        dtype="uint8",
        nodata=IGNORE_INDEX,
        tiled=True,
        blockxsize=BLOCK_SIDE,
        blockysize=BLOCK_SIDE,
        compress="deflate",
        zlevel=1,
        bigtiff="IF_SAFER",
        **(_read_georeferencing(image_path) if image_path else {}),
    ) as dataset:
        dataset.write_colormap(1, dict(enumerate(map(tuple, build_palette(colors).tolist()))))
        dataset.update_tags(TIFFTAG_IMAGEDESCRIPTION=MODEL_LABELLED_TAG, classes=json.dumps(classes))
        yield GeoTiffMask(dataset)


def _read_georeferencing(path: Path) -> dict[str, Any]:
    """Return the arguments of `rasterio.open` that reproduce the georeferencing of the raster at `path`."""
    with open_raster(path) as dataset:
        control_points, control_point_crs = dataset.gcps
        return {
            "crs": dataset.crs or control_point_crs,
            "transform": None if dataset.transform.is_identity else dataset.transform,
            "gcps": control_points or None,
            "rpcs": dataset.rpcs,
        }
