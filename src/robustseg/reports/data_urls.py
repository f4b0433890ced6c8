"""Thumbnails encoded as data URLs, so that the HTML report is a single file."""

import base64
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from PIL import Image

from robustseg.formats.bands import get_rgb_channels
from robustseg.formats.class_names import find_background_index
from robustseg.formats.colors import create_palette_image
from robustseg.formats.images import Pixels
from robustseg.formats.sizes import get_size, limit_size, resize_image, resize_mask

_UNSCORED_COLOR = "#000000"  # Ignored pixels have it too, as the padding of the palette.


@dataclass(frozen=True)
class ThumbnailEncoder:
    """Downscales images and masks to at most `max_pixels`, and encodes them as data URLs."""

    class_map: Mapping[str, str]
    class_colors: Mapping[str, str]  # For the model's classes, after `class_map`.
    max_pixels: int

    def encode_image(self, pixels: Pixels) -> str:
        """Return the first three channels of `pixels` as a JPEG."""
        thumbnail = resize_image(get_rgb_channels(pixels), limit_size(get_size(pixels), self.max_pixels))
        return _encode_data_url(Image.fromarray(thumbnail), "jpeg")

    def encode_mask(self, mask: Pixels, classes: Sequence[str]) -> str:
        """Return `mask`, of indices into `classes`, as a PNG whose background class is transparent."""
        names = [self.class_map.get(name, name) for name in classes]
        image = create_palette_image(
            resize_mask(mask, limit_size(get_size(mask), self.max_pixels)),
            [self.class_colors.get(name, _UNSCORED_COLOR) for name in names],
        )
        if (index := find_background_index(names)) is not None:  # `class_map` may merge others into it.
            image.info["transparency"] = bytes(0 if name == names[index] else 255 for name in names)
        return _encode_data_url(image, "png")


def _encode_data_url(image: Image.Image, image_format: str) -> str:
    image.save(buffer := io.BytesIO(), image_format)
    return f"data:image/{image_format};base64,{base64.b64encode(buffer.getvalue()).decode()}"
