"""A sample: an image and its annotation."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from robustseg.data.annotations.base import Annotation
from robustseg.errors import UserError
from robustseg.formats.bands import InputFormat, describe_bands
from robustseg.formats.images import ImagePage, Pixels
from robustseg.formats.intensity import IntensityRange
from robustseg.formats.masks import IGNORE_INDEX
from robustseg.formats.no_data_area import read_no_data_area
from robustseg.formats.sizes import Size, get_size

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Sample:
    """A reference to one labelled image. No file is opened before `read` or `read_mask`."""

    image: Path
    annotation: Annotation
    classes: list[str]
    page_index: int | None = None  # None unless `image` has several pages or windows.
    # From the dataset config. They override those of a model.
    intensity_range: IntensityRange | None = None
    bands: Sequence[int] | None = None

    @property
    def page(self) -> ImagePage:
        """The image file and page index."""
        return ImagePage(self.image, self.page_index)

    def read_image(self, input_format: InputFormat | None = None) -> Pixels:
        """Return the 8-bit image in `input_format`, a model's, with the settings of the dataset config."""
        input_format = input_format or InputFormat(self.bands)
        bands = None if input_format.pins_bands else self.bands
        try:
            sample_format = input_format.override(bands, self.intensity_range)
        except UserError as error:
            raise UserError(f"The data set of {self.image}: {error}") from None
        if bands and input_format.bands and list(bands) != list(input_format.bands):
            _log_band_override(self.image.parent, describe_bands(bands), describe_bands(input_format.bands))
        return self.page.read(sample_format)

    def read(
        self, palette: dict[int, int] | None = None, input_format: InputFormat | None = None
    ) -> tuple[Pixels, Pixels]:
        """Return `read_image(input_format)`, and the mask as indices into `classes`.

        `palette` is filled as in `Annotation.read`.
        """
        rgb = self.read_image(input_format)
        return rgb, self.read_mask(get_size(rgb), palette)

    def read_mask(self, image_size: Size | None, palette: dict[int, int] | None = None) -> Pixels:
        """Return the mask of class indices, and fill `palette` as in `Annotation.read`.

        Raises UserError if `image_size` is given and differs from the mask's size.
        """
        mask = self.annotation.read(palette)
        if image_size and image_size != get_size(mask):
            is_transposed = image_size == get_size(mask)[::-1]
            hint = (
                "Rotate one of them; EXIF orientation is applied to both."
                if is_transposed
                else "Export both at the same size."
            )
            raise UserError(
                f"{self.page} is {image_size[1]}×{image_size[0]}, but its mask {self.annotation} is "
                f"{mask.shape[1]}×{mask.shape[0]}. {hint}"
            )
        if self.page.find_window():
            return np.where(
                read_no_data_area(self.page, get_size(mask), self.bands), np.uint8(IGNORE_INDEX), mask
            )
        return mask


@cache  # Once for each directory.
def _log_band_override(directory: Path, actual: str, expected: str) -> None:
    logger.info(f"{directory}: reading {actual}, as its data set sets, for the model's {expected}.")


def count_model_labelled(samples: Sequence[Sample]) -> int:
    """Return the number of `samples` whose annotation is an unedited output of `predict`."""
    return count_model_labelled_annotations(sample.annotation for sample in samples)


def count_model_labelled_annotations(annotations: Iterable[Annotation]) -> int:
    """Return the number of `annotations`, of any types, that are unedited outputs of `predict`."""
    annotations_by_type: dict[type[Annotation], list[Annotation]] = defaultdict(list)
    for annotation in annotations:
        annotations_by_type[type(annotation)].append(annotation)
    return sum(
        annotation_type.count_model_labelled(group) for annotation_type, group in annotations_by_type.items()
    )
