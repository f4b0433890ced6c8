"""Prediction for a raster that is read and written by windows, in memory that does not grow with its size."""

import logging
import math
from collections import deque
from collections.abc import Sequence
from contextlib import closing
from itertools import product
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from robustseg.errors import UserError
from robustseg.formats.bands import RGB_CHANNEL_COUNT, InputFormat
from robustseg.formats.colors import overlay_mask
from robustseg.formats.geotiff import BLOCK_SIDE, GeoTiffMask, create_geotiff_mask
from robustseg.formats.image_files import translate_decoding_errors
from robustseg.formats.images import ImagePage, Pixels
from robustseg.formats.masks import IGNORE_INDEX
from robustseg.formats.no_data_area import read_no_data_area
from robustseg.formats.raster_ranges import pin_raster_ranges
from robustseg.formats.rasters import Window, open_raster
from robustseg.formats.sizes import Size
from robustseg.inference.inputs import InputFile
from robustseg.inference.manifest import ResultKey
from robustseg.inference.model import Model
from robustseg.inference.output_directory import OutputDirectory
from robustseg.inference.postprocess import Prediction
from robustseg.inference.writers import GeoTiffWriter, OverlayWriter, encode_overlay
from robustseg.system.console import track_progress
from robustseg.system.threads import map_prefetched

logger = logging.getLogger(__name__)

_DEFAULT_INPUT_PIXELS = 1024 * 1024  # Of a tile, for a model that does not resize.
_MAX_CORE_SIDE = 2048
_MIN_MARGIN, _MARGIN_FRACTION = 32, 1 / 16  # The context around a tile's core, whose logits are discarded.
_MAX_OVERLAY_PIXELS = 16_000_000
_MAX_STRIPED_WIDTH = 10_000  # The strips of one row of tiles may then exceed the block cache.


class _Tile(NamedTuple):
    """The part `core` of a raster, with the `pixels` of a window that includes its context."""

    core: Window
    core_in_pixels: Window
    pixels: Pixels
    is_no_data: NDArray[np.bool_]  # Of the core.


def is_streamed(file: InputFile, writes_only_geotiff: bool) -> bool:
    """Return whether `file` is predicted by windows: if it must be, or if it is a raster and may be."""
    try:
        directory = file.pages[0].find_tiff_directory() if file.pages else None
    except UserError:  # It is reported when the file is read.
        return False
    return bool(
        directory and directory.is_raster and (writes_only_geotiff or directory.exceeds_decoding_limit)
    )


class RasterPredictor:
    """Runs `model` on rasters, and writes a GeoTIFF mask and a small overlay of each to `directory`."""

    def __init__(self, model: Model, directory: OutputDirectory) -> None:
        self._model, self._directory = model, directory

    def list_result_keys(self, file: InputFile) -> list[ResultKey]:
        """Return the keys of the mask and the overlay of `file`."""
        return [writer.get_stem_key(file.source.stem) for writer in (GeoTiffWriter, OverlayWriter)]

    def predict_files(self, files: Sequence[InputFile], errors: list[str]) -> int:
        """Write the missing and stale results of `files`, as `FramePredictor.predict_files` does."""
        directory, completed_count = self._directory, 0
        for file in files:
            mask_key, overlay_key = keys = self.list_result_keys(file)
            try:
                if any(directory.is_missing_or_stale(key, file.source) for key in keys):
                    with directory.write_file_atomically(mask_key, file.source) as temp_path:
                        overlay = self._predict_raster(file.path, temp_path)
                    directory.write_result(overlay_key, file.source, encode_overlay(overlay))
                directory.remove_stale_results(file.source)
                completed_count += 1
            except UserError as error:
                errors.append(str(error))
        return completed_count

    def _predict_raster(self, path: Path, mask_path: Path) -> Pixels:
        """Write the mask of the raster at `path` to `mask_path`, and return a subsampled overlay."""
        model = self._model
        with translate_decoding_errors(path), open_raster(path) as dataset:
            size: Size = dataset.shape
            if dataset.block_shapes[0][1] > _MAX_STRIPED_WIDTH:
                logger.info(f"{path} is striped. Reading is faster after `gdal_translate -co TILED=YES`.")
        scale = self._select_scale(path, size)
        input_side = math.sqrt(model.metadata.resize or _DEFAULT_INPUT_PIXELS)
        core_side = min(max(round(input_side / scale / BLOCK_SIDE), 1) * BLOCK_SIDE, _MAX_CORE_SIDE)
        tile_side = core_side + 2 * max(_MIN_MARGIN, round(_MARGIN_FRACTION * core_side))
        tile_pixel_count = math.prod(min(tile_side, length) for length in size)
        model = model.pin_resize(max(1, round(tile_pixel_count * scale**2)))
        input_format = pin_raster_ranges(ImagePage(path), model.input_format)
        # A power of two, so that it divides the position of every core.
        overlay_stride = 2 ** math.ceil(math.log2(max(1, math.prod(size) / _MAX_OVERLAY_PIXELS)) / 2)
        overlay = np.zeros(
            (*(math.ceil(side / overlay_stride) for side in size), RGB_CHANNEL_COUNT), np.uint8
        )

        def write_tile(output: GeoTiffMask, tile: _Tile, prediction: Prediction) -> None:
            mask = np.where(tile.is_no_data, np.uint8(IGNORE_INDEX), prediction.mask()[tile.core_in_pixels])
            output.write_window(tile.core, mask)
            subsampled = np.s_[::overlay_stride, ::overlay_stride]
            preview = overlay_mask(
                tile.pixels[tile.core_in_pixels][subsampled], mask[subsampled], model.colours, model.classes
            )
            top, left = (axis.start // overlay_stride for axis in tile.core)
            overlay[top : top + preview.shape[0], left : left + preview.shape[1]] = preview

        starts = list(product(*(range(0, length, core_side) for length in size)))
        # One thread reads, so that neighbouring tiles share decoded blocks, and one writes.
        tiles = map_prefetched(
            lambda start: _read_tile(path, size, start, core_side, tile_side, input_format), starts, 1
        )
        with (
            create_geotiff_mask(mask_path, size, path, model.classes, model.colours) as output,
            closing(tiles),
        ):
            valid_tiles = filter(None, track_progress(tiles, f"Predicting {path.name}", len(starts)))
            predictions = model.predict_stream(valid_tiles, attrgetter("pixels"))
            deque(map_prefetched(lambda item: write_tile(output, *item), predictions, 1), maxlen=0)
        return overlay

    def _select_scale(self, path: Path, size: Size) -> float:
        """Return and log the factor by which the raster at `path`, of `size`, is resized for the network."""
        model = self._model
        scale = model.get_training_scale()
        reason = "as in training" if model.metadata.scale else "its native resolution"
        if model.resize and model.options.resize:
            scale, reason = math.sqrt(model.resize / math.prod(size)), f"resize={model.resize} in total"
        logger.info(
            f"Predicting {path} ({size[1]:,}×{size[0]:,}) by windows, at scale {scale:.2g}: {reason}."
        )
        return scale


def _read_tile(
    path: Path, size: Size, start: Sequence[int], core_side: int, tile_side: int, input_format: InputFormat
) -> _Tile | None:
    """Return the tile whose core starts at `start` in the raster at `path`, or None if it has no data.

    At an edge of the raster the window moves inwards, so that all tiles have the same size.
    """
    axes = []
    for core_start, length in zip(start, size, strict=True):
        core_stop = min(core_start + core_side, length)
        offset = max(0, min(core_start - (tile_side - core_side) // 2, length - tile_side))
        bounds = (
            (core_start, core_stop),
            (core_start - offset, core_stop - offset),
            (offset, min(offset + tile_side, length)),
        )
        axes.append([slice(*bound) for bound in bounds])
    core, core_in_pixels, window = zip(*axes, strict=True)
    core_size = core[0].stop - core[0].start, core[1].stop - core[1].start
    if (is_no_data := read_no_data_area(ImagePage(path), core_size, input_format.bands, core)).all():
        return None
    pixels = input_format.convert_samples(ImagePage(path).decode(input_format.bands, window=window))
    return _Tile(core, core_in_pixels, pixels, is_no_data)
