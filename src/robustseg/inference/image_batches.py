"""The inputs of `Model`'s methods: one image or a batch, as files, bytes, PIL images, arrays or tensors."""

import io
import os
from collections.abc import Buffer, Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, BinaryIO, cast

import numpy as np

from robustseg.errors import UserError
from robustseg.formats.bands import MAX_BANDS, InputFormat
from robustseg.formats.images import ImageLike, Pixels, load_pixels
from robustseg.formats.intensity import SampleArray
from robustseg.formats.video import is_video

if TYPE_CHECKING:
    from torch import Tensor

type ImageInput = ImageLike | bytes | BinaryIO | Tensor
type ImageList = list[Any] | tuple[Any, ...]  # Of `ImageInput`.

_ROUNDING_TOLERANCE = 0.1  # Bicubic resizing overshoots 0 to 1.


def split_batch(images: ImageInput | ImageList) -> Sequence[ImageInput] | None:
    """Return the images of a list or of a four-dimensional array or tensor, or None for one image."""
    is_batch = isinstance(images, list | tuple) or getattr(images, "ndim", None) == 4
    return list(images) if is_batch else None  # type: ignore[arg-type]


def read_input(image: ImageInput, input_format: InputFormat) -> Pixels:
    """Return `image` as an 8-bit array in `input_format`."""
    if isinstance(image, io.IOBase):
        return _decode_bytes(image.read(), input_format)
    if isinstance(image, str | os.PathLike) and (Path(image).is_dir() or is_video(Path(image))):
        raise UserError(
            f"{image} is a directory or a video. Use `robustseg.predict`, or pass a list of images."
        )
    if isinstance(image, list | tuple | Iterator):
        raise UserError(
            f"Expected one image; got a {type(image).__name__}. Pass a list where a batch is accepted."
        )
    if isinstance(image, bytes | bytearray | memoryview):
        return _decode_bytes(image, input_format)
    if hasattr(image, "detach"):  # A tensor. Testing its type would import torch.
        return load_pixels(_convert_tensor(image, input_format), input_format)
    return load_pixels(cast(ImageLike, image), input_format)


def _decode_bytes(content: Buffer, input_format: InputFormat) -> Pixels:
    with TemporaryDirectory() as directory:
        # The readers test a TIFF's suffix and signature, and detect other formats by their content.
        (path := Path(directory, "image.tif")).write_bytes(content)
        try:
            return load_pixels(path, input_format)
        except UserError as error:
            raise UserError(
                str(error).replace(str(path), f"The image of {memoryview(content).nbytes:,} bytes")
            ) from None


def _convert_tensor(tensor: Any, input_format: InputFormat) -> SampleArray:
    """Return the C × H × W or H × W `tensor` as an H × W × C array. Floats in 0..1 become 8-bit."""
    tensor = tensor.detach().cpu()
    array: SampleArray = (tensor.float() if tensor.is_floating_point() else tensor).numpy()
    if (
        array.ndim not in (2, 3)
        or not array.size
        or (array.ndim == 3 and len(array) > MAX_BANDS >= array.shape[2])
    ):
        raise UserError(f"Expected a C × H × W or N × C × H × W tensor; got shape={tuple(array.shape)}.")
    samples = np.moveaxis(array, 0, 2) if array.ndim == 3 else array
    if samples.dtype.kind != "f" or input_format.intensity_ranges:
        return samples
    if samples.min() < -_ROUNDING_TOLERANCE:
        raise UserError(
            f"The tensor ranges from {samples.min():.2f} to {samples.max():.2f}, as if it were normalised. "
            "Pass values from 0 to 1, since the model applies its own normalisation."
        )
    is_unit_range = samples.max() <= 1 + _ROUNDING_TOLERANCE
    return np.rint(255 * samples.clip(0, 1)).astype(np.uint8) if is_unit_range else samples
