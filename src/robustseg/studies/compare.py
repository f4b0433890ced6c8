"""`robustseg.compare`: plans a study, executes its runs, and writes its tables and plot."""

from pathlib import Path

from robustseg.formats.atomic import require_empty_directory
from robustseg.formats.paths import PathLike
from robustseg.studies.execute import execute_plan
from robustseg.studies.plan import DatasetPaths, StudyPlan
from robustseg.studies.results import Comparison, collect_results
from robustseg.studies.shards import Shard
from robustseg.studies.writers import write_comparison

_MARKER_FILENAME = ".robustseg-studies"  # Identifies an output directory that `compare` may reuse.


def compare(
    study: PathLike,
    out: PathLike,
    *,
    data: DatasetPaths = (),
    shard: str | None = None,
    trial: bool = False,
    devices: int | None = None,
    **settings: object,
) -> Comparison:
    """Train each variant of a study with each seed, and evaluate the final models on each target.

    Completed runs in `out` are reused, and interrupted runs are resumed.

    Args:
        study: A YAML file, or the name of one of the paper's studies, such as "table1".
        out: The output directory, which receives the runs and `NAME.md`, `.csv`, `.tex` and `.png`.
        data: The paths of the study's data sets: a mapping by name, or paths that may start with "NAME=".
        shard: "i/n" executes only every nth run. `i` may count from 0 or from 1.
        trial: Whether to do a dry run, with a few steps, one seed and a few images.
        devices: The number of processes for each run.
        **settings: Recipe keys that override those of every variant.

    Returns:
        The scores of all completed runs. A run that fails is listed in `failures`, and the others continue.

    Raises:
        UserError: If the study, one of its configs or one of its data sets is invalid, or if `out` contains
            files that are not from a study. These checks precede the first run.
    """
    output_directory, parsed_shard = Path(out), Shard.from_string(shard)
    marker_file = output_directory / _MARKER_FILENAME
    if not marker_file.exists():
        require_empty_directory(output_directory)
    plan = StudyPlan(study, output_directory, dataset_paths=data, is_dry_run=trial, overrides=settings)
    output_directory.mkdir(parents=True, exist_ok=True)
    marker_file.touch()
    failures = execute_plan(plan, parsed_shard, devices or 1)
    comparison = collect_results(plan, failures)
    write_comparison(comparison, output_directory)
    return comparison
