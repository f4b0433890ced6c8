"""Sequential execution of a study's jobs: training, and then evaluation on each domain."""

import logging

from robustseg.data.dataset import Dataset
from robustseg.errors import UserError
from robustseg.evaluation.evaluate import evaluate
from robustseg.formats.atomic import atomic_write
from robustseg.formats.metadata import ROW_FILE, write_versioned_json
from robustseg.inference.loading import load_model
from robustseg.inference.options import InferenceOptions
from robustseg.studies.fingerprint import hash_input_files
from robustseg.studies.plan import Job, StudyPlan
from robustseg.studies.shards import Shard
from robustseg.training.api import train
from robustseg.training.run_directory import RunDirectory

logger = logging.getLogger(__name__)


def execute_plan(plan: StudyPlan, shard: Shard, process_count: int = 1) -> list[str]:
    """Execute the incomplete jobs of `plan` in `shard`, each with `process_count` processes.

    Return an error message for each job that failed.
    """
    plan.pin_hardware(process_count)
    # Variants with the same fingerprint are one job, so that two shards never write to the same directory.
    unique_jobs = list({job.run_directory: job for job in reversed(plan.jobs)}.values())[::-1]
    jobs = unique_jobs[shard.offset :: shard.shard_count]
    if not jobs:
        logger.info(
            "This shard has no run: the study has %d for %d shards.", len(unique_jobs), shard.shard_count
        )
    failures = []
    for number, job in enumerate(jobs, 1):
        with atomic_write(job.run_directory.parent / ROW_FILE) as temp_path:
            temp_path.write_text(job.variant, encoding="utf-8")
        if all(job.get_score_path(domain).exists() for domain in plan.domains):
            continue
        logger.info("Run %d of %d: %s, seed %d.", number, len(jobs), job.variant, job.seed)
        try:
            _execute_job(job, plan, process_count)
        except Exception as error:  # A user's objective may raise any exception.
            is_expected = isinstance(error, UserError | OSError)
            logger.error("Error: %s", error, exc_info=not is_expected)
            failures.append(
                f"{job.variant}, seed {job.seed}, failed: {error if is_expected else repr(error)}"
            )
    return failures


def _execute_job(job: Job, plan: StudyPlan, process_count: int) -> None:
    for path, digest in hash_input_files(job.config).items():
        if digest != job.input_file_hashes.get(path):
            raise UserError(
                f"{path} has changed since the study started, and all seeds of a variant must use the same "
                "version. Rerun the command."
            )
    # The directory name covers the contents of code and weights files, so a run may resume after they move.
    RunDirectory(job.run_directory).update_moved_paths(job.config)
    settings = job.config.get_explicit_settings()
    run_path = train(plan.source_paths, job.run_directory, devices=process_count, seed=job.seed, **settings)
    # This loads the final model, so that no checkpoint is selected on evaluation data.
    model = load_model(run_path, InferenceOptions(device=job.config.device, precision=job.config.precision))
    for domain in plan.domains:
        if (score_path := job.get_score_path(domain)).exists():
            continue
        # The study's class map may name classes that only its other targets have.
        known_classes = {*model.classes, *Dataset(domain.path).classes}
        class_map = {old: new for old, new in plan.class_map.items() if old in known_classes}
        evaluation = evaluate(
            model,
            domain.path,
            class_map=class_map or None,
            protocol=plan.study.protocol,
            limit=plan.limit,
            devices=process_count,
        )
        with atomic_write(score_path) as temp_path:
            write_versioned_json(evaluation, temp_path)
