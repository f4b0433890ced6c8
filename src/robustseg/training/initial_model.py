"""Building the network, the metadata and the objectives with which a run starts or resumes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from robustseg.config.inheritance import find_base_model, read_source_models
from robustseg.config.resolve import UntimedConfig
from robustseg.config.sections import ModelConfig, TrainConfig
from robustseg.data.unlabelled import UnlabelledSample, get_directory_display_name, get_target_name
from robustseg.dataloading.pooling import PooledDataset
from robustseg.formats.metadata import ModelMetadata
from robustseg.models.finetuning import configure_finetuning, init_lora, transfer_weights
from robustseg.models.registry import describe_weights_licence, get_input_normalization
from robustseg.models.segmentor import Segmentor, has_aux_head
from robustseg.models.weights.pretrained import load_pretrained_backbone
from robustseg.objectives.base import Objective
from robustseg.objectives.distillation import Teacher
from robustseg.objectives.factory import build_objectives
from robustseg.training.timer import Timer
from robustseg.training.trainer import seed_weight_initialization


@dataclass(frozen=True)
class InitialModel:
    """A network before training, with the metadata that is saved with it."""

    network: Segmentor
    metadata: ModelMetadata

    def with_run_metadata(self, config: TrainConfig, objectives: Mapping[str, Objective]) -> Self:
        """Return a copy whose metadata records `config` and the target data that `objectives` adapt to."""
        targets = {
            get_target_name(objective.adapts_to) for objective in objectives.values() if objective.adapts_to
        }
        update = {"recipe": config.to_dict(), "adapted_to": sorted(targets.union(self.metadata.adapted_to))}
        return replace(self, metadata=self.metadata.model_copy(update=update))


def build_initial_model(
    config: UntimedConfig, dataset: PooledDataset, unlabelled: Sequence[UnlabelledSample], timer: Timer
) -> InitialModel:
    """Return the model of `config` with its initial weights, for `dataset` and the `unlabelled` images.

    `timer` is paused while pretrained weights download. The metadata has no recipe yet, because the step
    count is measured on this model.
    """
    seed_weight_initialization(config.data.seed)
    model, base_directory = config.model, find_base_model(config.model.weights)
    metadata = _build_metadata(config, dataset, unlabelled, has_base_model=bool(base_directory))
    network = Segmentor(
        metadata,
        load_pretrained_backbone(
            model.backbone, "none" if base_directory else model.weights, timer.pause_timing
        ),
        # A user objective may request the auxiliary logits at any step.
        with_aux_head=config.loss.aux_weight > 0 or bool(config.loss.objectives),
    )
    network.backbone.scale_last_stage(model.last_stage_gain)
    if base_directory:
        transfer_weights(base_directory, network, metadata)
    configure_finetuning(network, model.tune, model.blocks, model.rank)
    init_lora(network)
    return InitialModel(network, metadata)


def restore_model(checkpoint: Mapping[str, Any], config: ModelConfig) -> InitialModel:
    """Return a model of `config` into which `checkpoint` can be loaded. It needs no pretrained weights."""
    metadata = ModelMetadata.model_validate(checkpoint["metadata"])
    network = Segmentor(metadata, with_aux_head=has_aux_head(checkpoint["trainer"]["network"]))
    configure_finetuning(network, config.tune, config.blocks, config.rank)
    return InitialModel(network, metadata)


def build_run_objectives(
    config: TrainConfig, dataset: PooledDataset | None = None, teacher: Teacher | None = None
) -> dict[str, Objective]:
    """Return the objectives of `config` by name, for the classes of `dataset`, and to distil `teacher`."""
    return build_objectives(
        config.loss,
        config.whitening,
        config.distillation,
        backbone=config.model.backbone,
        head=config.model.head,
        step_count=config.schedule.steps,
        batch_size=config.data.batch_size,
        hue=config.data.hue,
        classes=dataset.classes if dataset else (),
        class_pixels=dataset.class_pixels if dataset else (),
        teacher=teacher,
    )


def _build_metadata(
    config: UntimedConfig,
    dataset: PooledDataset,
    unlabelled: Sequence[UnlabelledSample],
    has_base_model: bool,
) -> ModelMetadata:
    model, distillation = config.model, config.distillation
    labelled_hashes = {scanned.stats.image_hash for scanned in dataset.train}
    unlabelled_hashes = {digest for sample in unlabelled for digest in sample.list_hashes()}
    targets = (
        {get_directory_display_name(Path(distillation.unlabelled))} if distillation.unlabelled else set()
    )
    # The training data of the base model and of the teacher reach this model too, so evaluation must know.
    source_models = read_source_models(model.weights, distillation.teacher)
    for source_model in source_models:
        labelled_hashes.update(set(source_model.training_images).difference(source_model.unlabelled_images))
        unlabelled_hashes.update(source_model.unlabelled_images)
        targets.update(source_model.adapted_to)
    if has_base_model:
        normalization, weights_licence = source_models[0].normalisation, source_models[0].weights_licence
    else:
        normalization = get_input_normalization(model.backbone, model.weights)
        weights_licence = describe_weights_licence(model.backbone, model.weights)
    dataset_names = [name for source_model in source_models for name in source_model.datasets]
    dataset_names += [source.dataset.name for source in dataset.sources]
    return ModelMetadata(
        architecture=config.architecture,
        classes=dataset.classes,
        colours=list(dataset.colors.values()),
        normalisation=normalization,
        bands=dataset.input_format.bands,
        intensity_ranges=dataset.input_format.intensity_ranges,
        resize=config.data.resize,
        training_images=sorted(labelled_hashes | unlabelled_hashes),
        unlabelled_images=sorted(unlabelled_hashes - labelled_hashes),
        adapted_to=sorted(targets),
        datasets=list(dict.fromkeys(dataset_names)),
        weights_licence=weights_licence,
    )
