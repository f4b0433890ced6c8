"""The effect of quantisation on accuracy and latency, under each corruption and on each target data set."""

import time
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, median

from robustseg.data.samples import Sample
from robustseg.evaluation.corruption import CLEAN, Corruption, read_corrupted_images
from robustseg.evaluation.loop import Evaluator, LabeledImage
from robustseg.formats.images import Pixels
from robustseg.inference.model import Model
from robustseg.system.console import ProgressBar
from robustseg.transforms.corruptions import CORRUPTIONS

_CORRUPTION_SEVERITY = 0.6
_MIN_AGREEMENT_PERCENT = 95
_MAX_MIOU_DROP = 1  # In percentage points.


@dataclass(frozen=True)
class QuantizationDelta:
    """A model before and after quantisation, on one group of images.

    Attributes:
        images: The number of images.
        miou: The mIoU before and after, in percent. It is None if no target has any of the model's classes.
        agreement: The percentage of pixels whose predicted class is unchanged.
        milliseconds: The median latency from an image to its mask, before and after.
    """

    images: int
    miou: tuple[float | None, float | None]
    agreement: float
    milliseconds: tuple[float, float]

    @property
    def exceeds_tolerance(self) -> bool:
        """Whether quantisation changes over 5% of the pixels, or lowers the mIoU by over 1 point."""
        miou_drop = (self.miou[0] or 0) - (self.miou[1] or 0)
        return self.agreement < _MIN_AGREEMENT_PERCENT or miou_drop > _MAX_MIOU_DROP


def measure_quantization_deltas(
    float_model: Model,
    quantized_model: Model,
    source_samples: Sequence[Sample],
    samples_by_target: Mapping[str, Sequence[Sample]],
) -> dict[str, QuantizationDelta]:
    """Compare `quantized_model` with `float_model`, and return the deltas by corruption and by target.

    `source_samples` are evaluated clean and under each corruption, and `samples_by_target` unmodified.
    """
    # The exported graph resizes every image to one pixel count.
    models, input_format = (float_model.pin_resize(), quantized_model.pin_resize()), float_model.input_format
    corruptions = [CLEAN, *(Corruption(name, _CORRUPTION_SEVERITY) for name in CORRUPTIONS)]
    image_count = len(source_samples) * len(corruptions) + sum(map(len, samples_by_target.values()))
    with ProgressBar("Comparing", image_count) as progress:
        images = read_corrupted_images(source_samples, corruptions, float_model.resize, input_format)
        deltas_by_group = _compare_models(*models, progress.track(images), source_samples[0].classes)
        deltas = {corruption.name: deltas_by_group[corruption] for corruption in corruptions}
        for name, samples in samples_by_target.items():
            images = (LabeledImage(*sample.read(None, input_format), group=name) for sample in samples)
            deltas[f"{name} (target)"] = _compare_models(*models, progress.track(images), samples[0].classes)[
                name
            ]
    return deltas


class _TimedEvaluator:
    """Evaluates `model` one image at a time, and records the latencies by image group."""

    def __init__(self, model: Model, target_classes: Sequence[str]) -> None:
        self._model = model
        self._evaluator = Evaluator.from_function(self._time_prediction, target_classes, model.classes)
        self._milliseconds_by_group = defaultdict[Hashable, list[float]](list)

    def evaluate_image(self, image: LabeledImage) -> Pixels:
        """Add `image` to the results of its group, and return its predicted mask."""
        [result] = self._evaluator.iter_results([image])
        return result.mask

    def compute_miou(self, group: Hashable) -> float | None:
        """Return the mIoU of the images in `group`."""
        return self._evaluator.get_confusion(group).compute_miou()

    def compute_median_milliseconds(self, group: Hashable) -> float:
        """Return the median latency of the images in `group`."""
        return median(self._milliseconds_by_group[group])

    def _time_prediction(self, image: LabeledImage) -> Pixels:
        start_time = time.perf_counter()
        mask = self._model.predict_pixels(image.rgb).mask()
        self._milliseconds_by_group[image.group].append(1e3 * (time.perf_counter() - start_time))
        return mask


def _compare_models(
    float_model: Model, quantized_model: Model, images: Iterable[LabeledImage], target_classes: Sequence[str]
) -> dict[Hashable, QuantizationDelta]:
    """Return the delta for each group of `images`. The models alternate, so both see the same system load."""
    before, after = (_TimedEvaluator(model, target_classes) for model in (float_model, quantized_model))
    agreements_by_group = defaultdict[Hashable, list[float]](list)
    for image in images:
        is_equal = before.evaluate_image(image) == after.evaluate_image(image)
        agreements_by_group[image.group].append(100 * float(is_equal.mean()))
    return {
        group: QuantizationDelta(
            images=len(agreements),
            miou=(before.compute_miou(group), after.compute_miou(group)),
            agreement=fmean(agreements),
            milliseconds=(
                before.compute_median_milliseconds(group),
                after.compute_median_milliseconds(group),
            ),
        )
        for group, agreements in agreements_by_group.items()
    }
