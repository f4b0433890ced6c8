"""Reading label masks as class indices."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from robustseg.errors import UserError, format_truncated_list
from robustseg.formats.images import ImagePage, Pixels
from robustseg.formats.mask_alpha import AlphaMaskDetector, MaskChannel
from robustseg.formats.mask_binary import BinaryMaskReader
from robustseg.formats.mask_decoding import MaskDecoder, is_jpeg
from robustseg.formats.mask_ids import MaskValues, format_id
from robustseg.formats.mask_lossy import LossyMask, NearestValueMatcher

IGNORE_INDEX = 255  # The class index of pixels that are excluded from the loss and from the metrics.
MAX_CLASSES = 254

_INTERPOLATED_MASK_HINT = (
    "These values occur only along edges, so the mask was probably resized with smoothing or once saved as "
    "JPEG. Set `mask_threshold: 128` if it is binary, or else `lossy_masks: true`."
)

_UNLISTED_INDEX = 254
_ID_TABLE_SIZE = 1 << 16
_COLOR_TABLE_SIZE = 1 << 24


class MaskReader:
    """Reads the mask files of one data set as class indices.

    `index_by_value` maps ids, or `#rrggbb` colours, to a class index or IGNORE_INDEX. Any other value is
    ignored if `ignore_rest` is set, and otherwise raises a UserError that names the file `config_path`.

    `channel` selects whether the labels of a mask with transparency are its alpha or its colour. If it is
    None, that is inferred from the mask and from `siblings`, the paths of all masks in the data set.

    With `threshold`, a mask is binary: a level of at least `threshold` is 1 or 255, whichever has a class,
    and any other is 0. Otherwise a JPEG, or any mask if `is_lossy`, is read by the nearest listed value.
    """

    def __init__(
        self,
        index_by_value: Mapping[int | str, int],
        config_path: Path,
        ignore_rest: bool = False,
        channel: MaskChannel | None = None,
        siblings: Sequence[Path] = (),
        threshold: float | None = None,
        is_lossy: bool = False,
    ) -> None:
        self._index_by_value, self._config_path = dict(index_by_value), config_path
        self._default_index = IGNORE_INDEX if ignore_rest else _UNLISTED_INDEX
        self._uses_colors = any(isinstance(value, str) for value in index_by_value)
        foreground_ids = [
            value for value in (1, 255) if index_by_value.get(value, IGNORE_INDEX) != IGNORE_INDEX
        ]
        self._decoder = MaskDecoder(
            self._index_by_value,
            config_path,
            ignore_rest,
            foreground_id=foreground_ids[0] if len(foreground_ids) == 1 else None,
            alpha_detector=AlphaMaskDetector(channel, siblings, config_path),
        )
        self._is_lossy = is_lossy
        self._matcher = NearestValueMatcher(index_by_value, config_path, ignore_rest)
        self._binary_reader = None
        if threshold is not None:
            class_values = {value for value, index in index_by_value.items() if index != IGNORE_INDEX}
            if class_values not in ({0, 1}, {0, 255}):
                raise UserError(
                    f"{config_path} sets `mask_threshold`, which requires two classes with the values 0 and "
                    "255, or 0 and 1. For more classes or for colours, set `lossy_masks: true` instead."
                )
            self._binary_reader = BinaryMaskReader(config_path, threshold, channel, siblings)

    def read_mask(
        self, path: Path, palette: dict[int, int] | None = None, page_index: int | None = None
    ) -> Pixels:
        """Return the class indices of page `page_index` of `path`. `palette` is as in `read_values`."""
        page = ImagePage(path, page_index)
        if self._binary_reader:
            is_foreground = self._binary_reader.read_foreground(page)
            return self.map_values(is_foreground * np.uint8(self._decoder.foreground_id or 1))
        if lossy_mask := self._read_lossy_mask(page):
            return np.where(lossy_mask.is_ambiguous, np.uint8(IGNORE_INDEX), lossy_mask.indices)
        values = self.read_values(path, self._uses_colors, palette, page_index)
        mask = self.map_values(values)
        if (is_unlisted := mask == _UNLISTED_INDEX).any():
            raise self._build_unlisted_error(path, values, is_unlisted)
        return mask

    def count_ambiguous_pixels(self, page: ImagePage) -> int:
        """Return the number of pixels in `page` that `read_mask` ignores as having no clear nearest value."""
        lossy_mask = None if self._binary_reader else self._read_lossy_mask(page)
        return int(np.count_nonzero(lossy_mask.is_ambiguous)) if lossy_mask else 0

    def read_rgb(self, page: ImagePage) -> Pixels:
        """Return the colours that `page` shows. The labels of an alpha mask are grey levels."""
        return self._decoder.decode_rgb(page)

    def read_values(
        self,
        path: Path,
        use_colors: bool,
        palette: dict[int, int] | None = None,
        page_index: int | None = None,
    ) -> MaskValues:
        """Return the values in page `page_index` of `path`: 0xRRGGBB colours if `use_colors`, else ids.

        If the ids are palette indices, the colour of each is added to `palette`.
        """
        page = ImagePage(path, page_index)
        return self._decoder.decode_colors(page) if use_colors else self._decoder.decode_ids(page, palette)

    def map_values(self, values: MaskValues) -> Pixels:
        """Return the class index of each of the ids or packed colours in `values`."""
        # The table is not an attribute: readers are pickled for worker processes, and it has up to 16 MB.
        table = _build_lookup_table(tuple(self._index_by_value.items()), self._default_index)
        if values.dtype == np.uint8:
            return np.asarray(cv2.LUT(values, table[:256]), np.uint8)
        mask = np.take(table, values, mode="clip")
        if not self._uses_colors and values.dtype != np.uint16:
            is_outside_table = (values < 0) | (values >= _ID_TABLE_SIZE)
            ids, inverse = np.unique(values[is_outside_table], return_inverse=True)
            indices = [self._index_by_value.get(value, self._default_index) for value in ids.tolist()]
            mask[is_outside_table] = np.array(indices, np.uint8)[inverse]
        return mask

    def _read_lossy_mask(self, page: ImagePage) -> LossyMask | None:
        """Return the nearest classes of `page`, or None if its values are exact."""
        if not self._is_lossy and not is_jpeg(page.file):
            return None
        if conflict := self._matcher.describe_conflict():
            subject = "`lossy_masks` is set" if self._is_lossy else f"{page} is a JPEG, which alters labels"
            raise UserError(
                f"{subject}, and {conflict}. Set `mask_threshold: 128` for masks of 0 and 255, list the "
                "values that the masks show, or export them as PNG with exact values."
            )
        return self._matcher.match_pixels(self.read_rgb(page), page)

    def _build_unlisted_error(
        self, path: Path, values: MaskValues, is_unlisted: NDArray[np.bool_]
    ) -> UserError:
        unlisted_values = np.unique(values[is_unlisted]).tolist()
        names = [f"'#{value:06x}'" if self._uses_colors else format_id(value) for value in unlisted_values]
        if len(unlisted_values) > 3 and _is_thin_region(is_unlisted):
            hint = _INTERPOLATED_MASK_HINT
        elif unlisted_values == [255] and not self._uses_colors:
            hint = "List 255 under its class (as in `object: [255]`), or under `ignore`."
        else:
            hint = "List each value under its class, or under `ignore`."
        return UserError(
            f"{path} contains {format_truncated_list(names)}, which {self._config_path} does not list. {hint}"
        )


@lru_cache(maxsize=8)
def _build_lookup_table(entries: tuple[tuple[int | str, int], ...], default_index: int) -> Pixels:
    """Return an array that maps a 16-bit id or a packed colour to its class index in `entries`."""
    uses_colors = any(isinstance(value, str) for value, _ in entries)
    table = np.full(_COLOR_TABLE_SIZE if uses_colors else _ID_TABLE_SIZE, default_index, np.uint8)
    for value, index in entries:
        if isinstance(value, str):
            table[int(value[1:], 16)] = index
        elif 0 <= value < _ID_TABLE_SIZE:
            table[value] = index
    return table


def _is_thin_region(region: NDArray[np.bool_]) -> bool:
    """Return whether a 5 × 5 erosion removes more than half of `region`."""
    return bool(cv2.erode(region.view(np.uint8), np.ones((5, 5), np.uint8)).sum() < 0.5 * region.sum())
