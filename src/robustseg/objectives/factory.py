"""Building a run's objectives from its config sections.

A site is a named insertion point for a normalisation layer.
"""

from collections.abc import Collection, Mapping, Sequence

from robustseg.dataloading.samplers import MAX_CLASS_IMBALANCE
from robustseg.errors import UserError, suggest_choice
from robustseg.models.feature_names import get_site_feature_name
from robustseg.models.registry import get_site_channels
from robustseg.objectives.base import Objective
from robustseg.objectives.config import DistillationConfig, LossConfig, WhiteningConfig
from robustseg.objectives.consistency import ConsistencyLoss
from robustseg.objectives.covariance import CovarianceSelector
from robustseg.objectives.cross_entropy import CrossEntropyLoss
from robustseg.objectives.dice import DiceLoss
from robustseg.objectives.distillation import DistillationLoss, Teacher
from robustseg.objectives.feature_distance import FeatureDistanceLoss
from robustseg.objectives.self_training import SelfTrainingLoss, SelfTrainingPlan
from robustseg.objectives.sites import WhiteningSite
from robustseg.objectives.user_code import convert_arguments, import_object
from robustseg.objectives.whitening import MaskEstimationPlan, SelectiveWhiteningLoss, WhiteningLoss
from robustseg.transforms.photometric import VIEW_TRANSFORMS, ViewTransform


def build_objectives(
    loss: LossConfig,
    whitening: WhiteningConfig,
    distillation: DistillationConfig,
    *,
    backbone: str,
    head: str | None = None,
    step_count: int,
    batch_size: int = 1,
    hue: float,
    classes: Sequence[str] = (),
    class_pixels: Sequence[int] = (),
    teacher: Teacher | None = None,
) -> dict[str, Objective]:
    """Return the objectives that `loss`, `whitening` and `distillation` enable, by their checkpoint keys.

    `backbone` and `head` determine the whitening sites' channel counts, and `step_count` determines when ISW
    estimates its masks. With `batch_size`, it also sizes self-training. `hue` limits the colour cast of
    augmented views. `class_pixels` has the pixel count of each of `classes`, for the class weights.
    Distillation is included if there is a `teacher`.
    """
    class_weights = compute_class_weights(class_pixels, loss.class_balance)
    objectives: dict[str, Objective] = {"task": CrossEntropyLoss(loss.aux_weight, class_weights)}
    if teacher:
        objectives["distillation"] = DistillationLoss(
            teacher,
            distillation.teacher_weight,
            distillation.teacher_feature_weight,
            distillation.styles,
            hue,
            class_weights,
        )
    if distillation.is_self_training:
        objectives["self_training"] = SelfTrainingLoss(
            SelfTrainingPlan.from_run_length(step_count, batch_size, distillation.ema_horizon),
            weight=distillation.pseudo_label_weight,
            class_mix=distillation.class_mix,
            hue=hue,
            classes=classes,
            class_pixels=class_pixels,
            class_weights=class_weights,
        )
    if loss.dice_weight:
        objectives["dice"] = DiceLoss(loss.dice_weight)
    if loss.consistency_weight:
        objectives["consistency"] = ConsistencyLoss(loss.consistency_weight, hue)
    if loss.feature_distance_weight:
        objectives["feature_distance"] = FeatureDistanceLoss(loss.feature_distance_weight)
    if whitening.method in ("iw", "irw", "isw"):
        site_channels = get_site_channels(backbone, head)
        objectives["whitening"] = _build_whitening_loss(whitening, site_channels, step_count)
    return objectives | build_user_objectives(loss.objectives, reserved_names=objectives)


def build_user_objectives(
    settings_by_path: Mapping[str, Mapping[str, object]], reserved_names: Collection[str] = ()
) -> dict[str, Objective]:
    """Return an objective for each import path in `settings_by_path`, keyed by its class name.

    The names must differ from each other and from `reserved_names`.
    """
    objectives: dict[str, Objective] = {}
    for import_path, settings in settings_by_path.items():
        name = import_path.rpartition(":")[2]
        if name in objectives or name in reserved_names:
            raise UserError(f"Two objectives are called '{name}'. Rename the class of {import_path}.")
        objectives[name] = _build_user_objective(import_path, settings)
    return objectives


def load_view_transform(twin: str) -> ViewTransform:
    """Return the built-in transform named `twin`, or else import it from the import path `twin`."""
    if twin in VIEW_TRANSFORMS:
        return VIEW_TRANSFORMS[twin]
    if ":" not in twin:
        raise UserError(
            f"twin='{twin}' is not a built-in transform. {suggest_choice(twin, VIEW_TRANSFORMS)} "
            "For your own function, write `file.py:name`."
        )
    transform: ViewTransform = import_object(twin)
    if not callable(transform):
        raise UserError(f"twin='{twin}' is not callable. Name a function that takes (rgb, rng).")
    return transform


def compute_class_weights(class_pixels: Sequence[int], class_balance: float) -> list[float]:
    """Return `(max(class_pixels) / pixel_count) ** class_balance` for each class, with the ratio capped."""
    max_count = max(class_pixels, default=1)
    return [min(max_count / max(count, 1), MAX_CLASS_IMBALANCE) ** class_balance for count in class_pixels]


def _build_whitening_loss(
    config: WhiteningConfig, site_channels: Mapping[str, int], step_count: int
) -> WhiteningLoss:
    feature_channels = {get_site_feature_name(site): site_channels[site] for site in config.sites}
    weight = _require_value(config.whitening_weight)
    if config.method != "isw":
        sites = {name: WhiteningSite(channel_count) for name, channel_count in feature_channels.items()}
        return WhiteningLoss(sites, weight, config.margin or 0)
    plan = MaskEstimationPlan(
        step=config.compute_mask_step(step_count),
        trial_count=_require_value(config.mask_trials),
        images_per_trial=_require_value(config.mask_images),
        selector=CovarianceSelector(
            _require_value(config.clusters),
            _require_value(config.insensitive),
            triangle_only=config.cluster_over == "triangle",
        ),
        view_transform=load_view_transform(_require_value(config.twin)),
    )
    return SelectiveWhiteningLoss(feature_channels, weight, plan)


def _require_value[Value](value: Value | None) -> Value:
    """Narrow the type of a `WhiteningConfig` field, which is None only for a method that does not use it."""
    if value is None:
        raise ValueError("A WhiteningConfig field that its method uses is None.")
    return value


def _build_user_objective(import_path: str, settings: Mapping[str, object]) -> Objective:
    """Instantiate the class at `import_path`, with `settings` converted to its constructor's types."""
    objective_class = import_object(import_path)
    if not (isinstance(objective_class, type) and issubclass(objective_class, Objective)):
        raise UserError(f"objectives: {import_path} is not a subclass of robustseg.Objective.")
    return objective_class(**convert_arguments(objective_class, settings, import_path))
