"""Reading a mask file as foreground and background, also if it is a JPEG or anti-aliased."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from robustseg.errors import UserError
from robustseg.formats.images import ImagePage
from robustseg.formats.intensity import SampleArray
from robustseg.formats.mask_alpha import AlphaMaskDetector, MaskChannel
from robustseg.formats.mask_decoding import MaskDecoder, is_jpeg

_MAX_JPEG_NOISE = 16  # In 8-bit levels.


class BinaryMaskReader:
    """Reads masks whose foreground has a level of at least `threshold`.

    If `threshold` is None, it is inferred for each file. The other arguments are as in `MaskReader`.
    """

    def __init__(
        self,
        config_path: Path,
        threshold: float | None = None,
        channel: MaskChannel | None = None,
        siblings: Sequence[Path] = (),
    ) -> None:
        self._config_path, self._threshold = config_path, threshold
        detector = AlphaMaskDetector(channel, siblings, config_path)
        self._decoder = MaskDecoder({}, config_path, False, None, detector)

    def read_levels(self, page: ImagePage) -> SampleArray:
        """Return the H × W levels of `page`: its value, its alpha, or the maximum of its colour channels."""
        samples = self._decoder.decode_samples(page)
        if samples.ndim == 3:
            return np.asarray(np.maximum(np.maximum(samples[..., 0], samples[..., 1]), samples[..., 2]))
        return np.nan_to_num(samples) if samples.dtype.kind == "f" else samples

    def read_foreground(self, page: ImagePage) -> NDArray[np.bool_]:
        """Return which pixels of `page` are foreground."""
        return self.select_foreground(page, self.read_levels(page))

    def select_foreground(self, page: ImagePage, levels: SampleArray) -> NDArray[np.bool_]:
        """Return which of `levels`, the result of `read_levels(page)`, are foreground."""
        is_integer, maximum = levels.dtype.kind != "f", float(levels.max())
        if self._threshold is None:
            return levels > self._infer_max_background(page, levels, maximum)
        if is_integer and self._threshold < 1 < maximum:
            raise UserError(
                f"{page} has integer levels up to {maximum:g}, but {self._config_path} sets "
                f"mask_threshold={self._threshold:g}. Set a level, such as 128 for masks of 0 to 255."
            )
        if maximum == 1 and self._threshold > 1 and not is_jpeg(page.file):
            return levels >= 0.5  # A mask of 0 and 1 among masks of 0 to 255.
        return levels >= self._threshold

    @staticmethod
    def _infer_max_background(page: ImagePage, levels: SampleArray, maximum: float) -> float:
        """Return half of `maximum` for a mask that may have soft edges, and 0 for a mask of ids."""
        if is_jpeg(page.file):
            max_background = max(maximum / 2, _MAX_JPEG_NOISE)
        elif maximum == 255 or (maximum == 1 and levels.dtype.kind == "f"):
            max_background = maximum / 2
            if maximum == 255 and (levels == 1).any() and not ((levels > 1) & (levels < 255)).any():
                raise UserError(
                    f"{page} has the levels 1 and 255, so its foreground is unknown. Save it with one "
                    "foreground level, or set `mask_threshold` for class masks."
                )
        else:
            max_background = 0
        if max_background == 0 < (minimum := float(levels.min())) < maximum:
            raise UserError(
                f"{page} has the levels {minimum:g} to {maximum:g}, so its background is unknown. Save it "
                "with a background of 0 (black)."
            )
        return max_background
