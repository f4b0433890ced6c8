"""`robustseg.draw_overlay`."""

import numpy as np
from PIL import Image

from robustseg.errors import UserError
from robustseg.formats.colors import overlay_mask
from robustseg.formats.images import Pixels
from robustseg.formats.masks import IGNORE_INDEX
from robustseg.formats.sizes import get_size
from robustseg.inference.image_batches import ImageInput, read_input
from robustseg.inference.model import Model


def draw_overlay(image: ImageInput, mask: Pixels, model: Model, *, opacity: float = 0.5) -> Image.Image:
    """Blend a mask over its image. A class called "background" stays unpainted.

    Args:
        image: One image, in any form that `Model.predict` accepts.
        mask: H × W indices into `model.classes`, or 255 for an ignored pixel, which is darkened.
        model: The model that provides the classes, their colours and the input format.
        opacity: The weight of the colours, from 0 to 1.

    Returns:
        An RGB image of the same size.

    Raises:
        UserError: `mask` does not fit the image or the classes, or `opacity` is out of range.
    """
    if not 0 <= opacity <= 1:
        raise UserError(f"opacity must be from 0 to 1; got {opacity}.")
    pixels, indices = read_input(image, model.input_format), np.asarray(mask)
    if indices.shape != get_size(pixels):
        raise UserError(f"mask must be an array of shape={get_size(pixels)}; got shape={indices.shape}.")
    if not (is_valid := np.isin(indices, [*range(len(model.classes)), IGNORE_INDEX])).all():
        raise UserError(
            f"mask contains {indices[~is_valid][0]}, but the model has {len(model.classes)} classes."
        )
    return Image.fromarray(
        overlay_mask(pixels, indices.astype(np.uint8), model.colours, model.classes, opacity)
    )
