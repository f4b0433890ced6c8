"""The result of `evaluate`. The field names are the keys of its JSON file."""

from typing import Any

from pydantic import BaseModel, SerializerFunctionWrapHandler, model_serializer

from robustseg.evaluation.summary import build_evaluation_table, iter_evaluation_notes
from robustseg.formats.display import Block, Displayable

_BOUNDARY_FIELDS = ("boundary_f1", "hd95", "foreground_boundary_f1", "foreground_hd95")


class DatasetScore(BaseModel, frozen=True):
    """The metrics of one data set, in percent except for HD95. Each dict has every class of the data set.

    A field with a default may be missing from a file that an earlier version wrote.
    """

    miou: float  # The mean IoU over `classes`.
    reference_miou: float  # The same mean, with each class in `only_predicted` counted as 0.
    iou: dict[str, float | None]  # None for a class that is not in `classes`.
    pixels: dict[str, int]  # Ground-truth pixel counts.
    images: int  # The number of evaluated images.
    classes: list[str]  # The classes that the model has and that occur in the ground truth.
    only_predicted: list[str]  # Classes of the data set that are predicted but do not occur.
    unknown_to_model: list[str]  # Classes that the model does not have. Their pixels are not evaluated.
    view: str  # The name of the evaluation transform that the protocol selected.
    divided_by_rule: bool  # True if the data set defines no splits, and was split automatically.
    left_out: int  # The number of samples excluded by the data set's config or as known to be invalid.
    trained_on: int  # The number of evaluated images that are among the model's training images.
    trained_on_unlabelled: int = 0  # The part of `trained_on` that training used only without labels.
    excluded_trained_on: int = 0  # The number of training images that `exclude_trained_on` excluded.
    resized: int = 0  # The number of predicted mask files that were resized to their ground truth.
    model_labelled: int = 0  # The number of ground-truth masks that are unedited outputs of `predict`.
    tiled: int = 0  # The number of images that needed sliding-window inference.
    dice: dict[str, float | None] = {}  # This and the other metrics by class are None where `iou` is.
    precision: dict[str, float | None] = {}  # Also None for a class that is never predicted.
    recall: dict[str, float | None] = {}
    mean_dice: float | None = None  # The mean over `classes`.
    foreground_miou: float | None = None  # The mean over `classes` other than `background`, if there are any.
    miou_interval: tuple[float, float] | None = None  # The 95% confidence interval. None for a single image.
    boundary_f1: dict[str, float | None] | None = None  # This and the following need `boundary=True`.
    hd95: dict[str, float | None] | None = None  # The 95th-percentile Hausdorff distance, in pixels.
    foreground_boundary_f1: float | None = None  # The means over the classes of `foreground_miou`.
    foreground_hd95: float | None = None

    @model_serializer(mode="wrap")
    def _omit_uncomputed_fields(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        omitted_names = _BOUNDARY_FIELDS if self.boundary_f1 is None else ()
        return {name: value for name, value in serialize(self).items() if name not in omitted_names}


class Protocol(BaseModel, frozen=True):
    """The settings of an evaluation. Metrics are comparable only if these are equal."""

    name: str
    model: str  # The path of the model or of the directory of masks, which is never absolute.
    split: str
    class_map: dict[str, str]  # From old to new name, for each renamed class.
    resize: int | None  # The input pixel count, or None for the native size.
    # By data set and "WIDTHxHEIGHT": the pixel count that replaced `resize` far from the training size.
    selected_resizes: dict[str, dict[str, int]] = {}
    limit: int | None = None  # The maximum number of evaluated images per data set.
    adapted_to: list[str] = []  # If not empty, the result measures domain adaptation, not generalisation.
    scales: list[float] = [1.0]  # This and `flip` define the test-time augmentation.
    flip: bool = False
    exclude_trained_on: str | None = None  # The training images that were excluded: "labelled" or "all".
    mask_values: dict[str, str] = {}  # For a directory of masks, their encoding by data set.
    runtime: str | None = "torch"  # This and the following are None for a directory of masks.
    device: str | None
    precision: str | None


class Evaluation(Displayable, BaseModel, frozen=True):
    """The result of `robustseg.evaluate`, which is also the schema of its JSON file.

    Attributes:
        datasets: The metrics of each data set by name, such as `miou`, `foreground_miou`, `mean_dice` and
            the per-class `iou` and `dice`, in percent.
        protocol: The settings that produced them. Metrics are comparable only if these are equal.
    """

    datasets: dict[str, DatasetScore]
    protocol: Protocol

    def _build_blocks(self) -> list[Block]:
        return [build_evaluation_table(self), *iter_evaluation_notes(self)]
