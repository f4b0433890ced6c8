"""Collecting the scores of a study's runs, and their statistics over seeds."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import NamedTuple

from robustseg.evaluation.model_labels import format_model_labeled_note
from robustseg.evaluation.results import Evaluation
from robustseg.formats.display import Block, Displayable
from robustseg.formats.metadata import read_versioned_json
from robustseg.formats.sizes import describe_resize
from robustseg.studies.plan import StudyPlan
from robustseg.studies.tables import build_comparison_tables
from robustseg.training.logger import read_last_metrics
from robustseg.training.run_directory import RunDirectory

_UNSEEN_MEAN_COLUMN = "unseen mean"  # The mean over the targets that have no image in common with the source.


@dataclass(frozen=True)
class SeedStatistics:
    """The value of one metric for each completed seed."""

    by_seed: dict[int, float]

    @property
    def mean(self) -> float | None:
        """The mean, or None if no seed has completed."""
        return fmean(self.by_seed.values()) if self.by_seed else None

    @property
    def std(self) -> float | None:
        """The sample standard deviation, or None for fewer than two seeds."""
        return stdev(self.by_seed.values()) if len(self.by_seed) > 1 else None

    def __sub__(self, other: SeedStatistics) -> SeedStatistics:
        """Return the paired differences, for the seeds that both have."""
        common_seeds = [seed for seed in self.by_seed if seed in other.by_seed]
        return SeedStatistics({seed: self.by_seed[seed] - other.by_seed[seed] for seed in common_seeds})


@dataclass(frozen=True, repr=False)
class Comparison(Displayable):
    """The result of `robustseg.compare`. Each mapping is keyed by variant: a name in the study's `runs`.

    Attributes:
        name: The stem of the output files.
        title: The title of the tables and the plot.
        seeds: The seeds with which each variant is trained.
        scores: The mIoU as `scores[variant][column]`, with its values `by_seed`, their `mean` and `std`.
        training: The same statistics of each variant's "steps" and "minutes" of training.
        baselines: The variant with which each variant is compared.
        paper: The published mIoU as `paper[variant][column]`.
        directories: The directory of each variant, which contains one run directory per seed.
        notes: Sentences on how the runs were trained and evaluated.
        failures: An error message for each run that failed.
    """

    name: str
    title: str
    seeds: list[int]
    scores: dict[str, dict[str, SeedStatistics]]
    training: dict[str, dict[str, SeedStatistics]]
    baselines: dict[str, str]
    paper: dict[str, dict[str, float]]
    directories: dict[str, Path]
    notes: list[str]
    failures: list[str]

    @property
    def columns(self) -> list[str]:
        """The column names: each target and, if several targets are not sources, their mean."""
        return list(next(iter(self.scores.values())))

    @property
    def footnotes(self) -> list[str]:
        """The text below the tables: `notes`, followed by `failures`."""
        return self.notes + self.failures

    def compute_difference(self, variant: str, column: str) -> SeedStatistics:
        """Return the per-seed mIoU of `variant` minus its baseline's in `column`; empty for a baseline."""
        baseline = self.baselines[variant]
        if baseline == variant:
            return SeedStatistics({})
        return self.scores[variant][column] - self.scores[baseline][column]

    def compute_paper_gain(self, variant: str, column: str) -> float | None:
        """Return the published mIoU of `variant` minus its baseline's in `column`, if both are published."""
        baseline = self.baselines[variant]
        if baseline == variant or variant not in self.paper or baseline not in self.paper:
            return None
        return self.paper[variant][column] - self.paper[baseline][column]

    def _build_blocks(self) -> list[Block]:
        return [*build_comparison_tables(self), *self.footnotes]


class _StoredEvaluation(NamedTuple):
    variant: str
    column: str
    evaluation: Evaluation


def collect_results(plan: StudyPlan, failures: list[str]) -> Comparison:
    """Return the comparison of all scores stored for `plan` by any shard, with this shard's `failures`."""
    study = plan.study
    domains_by_column = {
        f"{domain.name} (source)" if domain.is_source else domain.name: domain for domain in plan.domains
    }
    unseen_columns = [column for column, domain in domains_by_column.items() if not domain.is_source]

    def append_unseen_mean(miou_by_column: Mapping[str, float]) -> dict[str, float]:
        if len(unseen_columns) < 2 or not miou_by_column.keys() >= set(unseen_columns):
            return dict(miou_by_column)
        unseen_mean = fmean(miou_by_column[column] for column in unseen_columns)
        return {**miou_by_column, _UNSEEN_MEAN_COLUMN: unseen_mean}

    columns = append_unseen_mean(dict.fromkeys(domains_by_column, 0))
    scores = {variant: {column: SeedStatistics({}) for column in columns} for variant in study.runs}
    training = {
        variant: {"steps": SeedStatistics({}), "minutes": SeedStatistics({})} for variant in study.runs
    }
    stored_evaluations = []
    for job in plan.jobs:
        miou_by_column = {}
        for column, domain in domains_by_column.items():
            if (score_path := job.get_score_path(domain)).exists():
                evaluation = read_versioned_json(Evaluation, score_path)
                stored_evaluations.append(_StoredEvaluation(job.variant, column, evaluation))
                miou_by_column[column] = getattr(next(iter(evaluation.datasets.values())), study.mean)
        for column, miou in append_unseen_mean(miou_by_column).items():
            scores[job.variant][column].by_seed[job.seed] = miou
        if miou_by_column and (metrics := read_last_metrics(RunDirectory(job.run_directory).log_directory)):
            training[job.variant]["steps"].by_seed[job.seed] = float(metrics["step"])
            training[job.variant]["minutes"].by_seed[job.seed] = float(metrics["seconds"]) / 60
    return Comparison(
        name=plan.name,
        title=study.title or plan.name,
        seeds=plan.seeds,
        scores=scores,
        training=training,
        baselines={variant: study.get_baseline(variant) for variant in study.runs},
        paper={
            variant: append_unseen_mean(dict(zip(domains_by_column, published_scores, strict=True)))
            for variant, published_scores in study.paper.items()
        },
        directories={job.variant: job.run_directory.parent for job in plan.jobs},
        notes=[
            *_format_plan_notes(plan, len(stored_evaluations)),
            *_format_protocol_notes(stored_evaluations),
            *_format_dataset_notes(stored_evaluations),
        ],
        failures=failures,
    )


def _format_plan_notes(plan: StudyPlan, evaluation_count: int) -> Iterator[str]:
    averaged_classes = (
        "the classes in the ground truth" if plan.study.mean == "miou" else "the classes present or predicted"
    )
    class_map_note = ", with a class map" if plan.class_map else ""
    yield (
        f"Final models on 'val', protocol '{plan.study.protocol}'{class_map_note}. "
        f"The mIoU is over {averaged_classes}."
    )
    if plan.is_dry_run:
        yield f"This is a trial run on {plan.limit} images per data set. Its scores are meaningless."
    elif plan.limit:
        yield f"Up to {plan.limit:,} evenly spaced images per data set were evaluated."
    if plan.overrides:
        overrides = ", ".join(f"{key}={value}" for key, value in plan.overrides.items())
        yield f"Overridden in every run: {overrides}."
    for variant, config in {job.variant: job.config for job in plan.jobs}.items():
        if objective_names := [import_path.rpartition(":")[2] for import_path in config.objectives]:
            yield f"{variant} adds {', '.join(objective_names)} to the method {config.method}."
    if (missing_count := len(plan.jobs) * len(plan.domains) - evaluation_count) > 0:
        yield f"Missing scores: {missing_count}. An incomplete cell shows its number of seeds."


def _format_protocol_notes(stored_evaluations: Sequence[_StoredEvaluation]) -> Iterator[str]:
    # The inner dicts serve as ordered sets of variant names.
    variants_by_settings: dict[str, dict[str, None]] = defaultdict(dict)
    adaptation_targets = {}
    for variant, _, evaluation in stored_evaluations:
        protocol = evaluation.protocol
        variants_by_settings[f"at {describe_resize(protocol.resize)} in {protocol.precision}"][variant] = None
        adaptation_targets[variant] = protocol.adapted_to
    if len(variants_by_settings) > 1:
        groups = (f"{', '.join(variants)} {settings}" for settings, variants in variants_by_settings.items())
        yield f"The rows were evaluated with different settings: {'; '.join(groups)}."
    else:
        yield from (f"Evaluated {settings}." for settings in variants_by_settings)
    for variant, targets in adaptation_targets.items():
        if targets:
            yield f"{variant} is domain adaptation: it was trained on images of {', '.join(targets)}."


def _format_dataset_notes(stored_evaluations: Sequence[_StoredEvaluation]) -> Iterator[str]:
    for column, evaluation in {stored.column: stored.evaluation for stored in stored_evaluations}.items():
        for score in evaluation.datasets.values():
            if score.unknown_to_model:
                yield f"{column}: not evaluated, as no source has them: {', '.join(score.unknown_to_model)}."
            if score.model_labelled:
                yield format_model_labeled_note(column, score.model_labelled, score.images)
            if score.divided_by_rule:
                yield f"{column} defines no splits, so its last images in name order were evaluated."
