"""The evaluation loop, shared by `evaluate`, `report`, validation during training and quantisation."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import partial
from operator import attrgetter
from typing import NamedTuple, Self

from robustseg.distributed.communicator import Communicator
from robustseg.evaluation.metrics import ConfusionMatrix
from robustseg.evaluation.training_overlap import TrainingUse
from robustseg.formats.drift import Floats
from robustseg.formats.images import Pixels
from robustseg.inference.model import Model


class LabeledImage(NamedTuple):
    """A decoded image and its ground-truth mask."""

    rgb: Pixels
    target: Pixels
    group: Hashable = None  # Each group, such as a corruption, has its own confusion matrix.
    training_use: TrainingUse | None = None

    @property
    def is_training_image(self) -> bool:
        """Whether the model was trained on the image, with or without its label."""
        return self.training_use is not None


class ImageResult(NamedTuple):
    """The predicted `mask` of one image, and the confusion matrix of that image alone."""

    image: LabeledImage
    mask: Pixels
    confusion: ConfusionMatrix
    embedding: Floats | None  # The pooled embedding, if the predictor computes one.


# Yields `(image, mask, embedding)` in input order. It receives the whole stream so that it can form batches.
type Predictor = Callable[[Iterable[LabeledImage]], Iterable[tuple[LabeledImage, Pixels, Floats | None]]]


class Evaluator:
    """Runs `predictor` over labelled images, and accumulates one confusion matrix per image group.

    Targets hold indices into `target_classes`, and predicted masks hold indices into `predicted_classes`.
    """

    def __init__(
        self, predictor: Predictor, target_classes: Sequence[str], predicted_classes: Sequence[str]
    ) -> None:
        self._predictor = predictor
        self._create_confusion = partial(ConfusionMatrix, target_classes, predicted_classes)
        self._confusion_by_group = defaultdict[Hashable, ConfusionMatrix](self._create_confusion)

    @classmethod
    def from_model(cls, model: Model, target_classes: Sequence[str]) -> Self:
        """Return an evaluator that runs `model` in batches on images labelled with `target_classes`."""

        def predict_masks(images: Iterable[LabeledImage]) -> Iterator[tuple[LabeledImage, Pixels, Floats]]:
            for image, prediction in model.predict_stream(images, attrgetter("rgb")):
                yield image, prediction.mask(), prediction.embedding

        return cls(predict_masks, target_classes, model.classes)

    @classmethod
    def from_function(
        cls,
        predict_mask: Callable[[LabeledImage], Pixels],
        target_classes: Sequence[str],
        predicted_classes: Sequence[str],
    ) -> Self:
        """Return an evaluator from `target_classes` to `predicted_classes` that predicts one image at a time.

        `predict_mask(image)` must return a mask with the size of `image.target`.
        """

        def predict_masks(images: Iterable[LabeledImage]) -> Iterator[tuple[LabeledImage, Pixels, None]]:
            for image in images:
                yield image, predict_mask(image), None

        return cls(predict_masks, target_classes, predicted_classes)

    def iter_results(self, images: Iterable[LabeledImage]) -> Iterator[ImageResult]:
        """Yield the result of each of `images`, after adding it to the confusion matrix of its group."""
        for image, mask, embedding in self._predictor(images):
            confusion = self._create_confusion()
            confusion.update(image.target, mask)
            self._confusion_by_group[image.group].matrix += confusion.matrix
            yield ImageResult(image, mask, confusion, embedding)

    def process_images(self, images: Iterable[LabeledImage]) -> None:
        """Add `images` to the confusion matrices, and discard the per-image results."""
        for _ in self.iter_results(images):
            pass

    def get_confusion(self, group: Hashable = None) -> ConfusionMatrix:
        """Return the confusion matrix of the images in `group` that this process has evaluated."""
        return self._confusion_by_group[group]

    def all_reduce_confusion(self, communicator: Communicator, group: Hashable = None) -> ConfusionMatrix:
        """Return a new confusion matrix for `group`, summed over all ranks of `communicator`."""
        total = self._create_confusion()
        for matrix in communicator.all_gather(self.get_confusion(group).matrix):
            total.matrix += matrix
        return total
