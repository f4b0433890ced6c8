"""The result of `select`. The field names are the keys of `selection.json`; see `docs/selection.md`."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from robustseg.errors import UserError
from robustseg.formats.display import Block, Displayable
from robustseg.formats.metadata import FORMAT_VERSION, read_versioned_json
from robustseg.formats.provenance import MODEL_LABELLED_TAG
from robustseg.formats.tables import Table, format_decimal

SELECTION_FILENAME = "selection.json"

_MAX_PRINTED_IMAGES = 20

Strategy = Literal["random", "informative"]


class SelectedImage(BaseModel, frozen=True):
    """One selected image, page or video frame."""

    image: str  # The path of its copy, relative to the output directory.
    source: str  # The absolute path of the input file.
    frame: int | None  # The index of the video frame, page or raster window. None for a single image.
    source_sha256: str
    quality: float
    drift: float | None  # None if the model has no drift statistics.


class Selection(Displayable, BaseModel, frozen=True):
    """The result of `robustseg.select`, which is also the schema of `selection.json`.

    Attributes:
        strategy: "random" or "informative".
        seed: The seed of the "random" strategy, and otherwise None.
        format: The format of the pre-labels.
        labels: Their file or directory, relative to the output directory.
        frame_count: The number of images, pages and video frames in the inputs.
        candidate_count: The number of those that the strategy selected from.
        errors: A message for each input file that could not be read in full.
        images: In order of selection, each `image` in the output directory, with its `source` file, its
            `frame` index, and the `quality` and `drift` scores of its prediction.
    """

    format_version: int = FORMAT_VERSION
    info: str = MODEL_LABELLED_TAG
    strategy: Strategy
    seed: int | None
    format: str
    labels: str
    frame_count: int
    candidate_count: int
    errors: list[str]
    images: list[SelectedImage]

    def _build_blocks(self) -> list[Block]:
        rows = [
            [image.image, format_decimal(image.quality), format_decimal(image.drift)]
            for image in self.images[:_MAX_PRINTED_IMAGES]
        ]
        if omitted_count := len(self.images) - len(rows):
            rows.append([f"and {omitted_count:,} more", "", ""])
        return [
            Table("Image", ["quality", "drift"], rows),
            f"Selected {len(self.images):,} of {self.frame_count:,} frames ({self.strategy}).",
            f"The pre-labels in '{self.labels}' are model-labelled. Correct them before you use them.",
        ]


def read_selection(directory: Path) -> Selection:
    """Return the selection that `select` wrote to `directory`."""
    if not (path := directory / SELECTION_FILENAME).is_file():
        raise UserError(f"{directory} has no {SELECTION_FILENAME}. Pass the output directory of `select`.")
    return read_versioned_json(Selection, path)
