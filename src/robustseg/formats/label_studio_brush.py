"""Label Studio's brush regions: the run-length encoding in its JSON, and the PNG files that it exports."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from robustseg.formats.geometry import Geometry, Patch, threshold_opacity
from robustseg.formats.image_files import open_image
from robustseg.formats.images import Pixels
from robustseg.formats.sizes import Size

# The user name has no hyphen. The name of the control tag, which precedes the label, is assumed to have none.
_FILENAME_REGEX = re.compile(r"task-(\d+)-annotation-(\d+)-by-[^-]*-[^-]+-(.+)-\d+\.png", re.IGNORECASE)
_CHANNEL_COUNT = 4  # RGBA, of which only alpha is used.


class BrushFilename(NamedTuple):
    """The fields in the name of an exported PNG file."""

    task_id: int
    annotation_id: int
    label: str


def parse_brush_filename(filename: str) -> BrushFilename | None:
    """Return the fields of `filename`, or None if it is not the name of an exported brush region."""
    match = _FILENAME_REGEX.fullmatch(filename)
    return BrushFilename(int(match[1]), int(match[2]), match[3]) if match else None


@dataclass(frozen=True)
class BrushFile(Geometry):
    """A greyscale PNG file of one region's opacity."""

    file: Path

    @property
    def path(self) -> Path:
        return self.file

    def rasterize(self, size: Size) -> Patch:
        with open_image(self.path) as image:
            opacity = np.asarray(image.convert("L"))
        return threshold_opacity(opacity, size)

    def serialize(self) -> bytes:
        return hashlib.sha256(self.path.read_bytes()).digest()


@dataclass(frozen=True)
class BrushRle(Geometry):
    """The bit stream `data`, which encodes the RGBA samples of an image.

    Its header has the sample count (32 bits), the bits per sample (5) and four run-length widths (4 each).
    A run has a repeat flag (1), the index of a width (2), its length, and then one sample or all its samples.
    Bits per sample, widths and lengths are stored minus one.
    """

    data: bytes

    def rasterize(self, size: Size) -> Patch:
        try:
            samples = self._decode_samples(size[0] * size[1] * _CHANNEL_COUNT)
        except ValueError, OverflowError:
            raise ValueError(
                "`rle` is truncated, or has another size than its image. Export it again."
            ) from None
        return threshold_opacity(samples.reshape(*size, _CHANNEL_COUNT)[..., -1], size)

    def serialize(self) -> bytes:
        return self.data

    def _decode_samples(self, sample_count: int) -> Pixels:
        bits, offset = f"{int.from_bytes(self.data):0{8 * len(self.data)}b}", 0

        def read_integer(bit_count: int) -> int:
            nonlocal offset
            offset += bit_count
            return int(bits[offset - bit_count : offset], 2)

        if read_integer(32) != sample_count:
            raise ValueError
        sample_width, length_widths = read_integer(5) + 1, [read_integer(4) + 1 for _ in range(4)]
        samples, start = np.zeros(sample_count, np.uint8), 0
        while start < sample_count:
            is_repeated = read_integer(1)
            length = read_integer(length_widths[read_integer(2)]) + 1
            values = [read_integer(sample_width) for _ in range(1 if is_repeated else length)]
            samples[start : start + length] = values
            start += length
        return samples
