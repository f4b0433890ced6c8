"""The schema of a study's YAML file, and its loader."""

import os
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, NonNegativeInt, PositiveInt, model_validator

from robustseg.data.schema import StringList
from robustseg.errors import UserError, suggest_choice
from robustseg.evaluation.protocols import WHOLE_IMAGE
from robustseg.formats.paths import PathLike
from robustseg.formats.validation import validate_content
from robustseg.formats.yaml_files import read_yaml

Settings = Annotated[dict[str, Any], BeforeValidator(lambda settings: settings or {})]
Seeds = Annotated[list[NonNegativeInt], Field(min_length=1, max_length=100)]

# For the paper's tables that have no study file.
_HINTS_BY_TABLE = {"table5": "Its gains are shown by table1.", "table6": "Run `robustseg cost` for it."}


class Study(BaseModel, extra="forbid", frozen=True, allow_inf_nan=False):
    """An experiment grid of variants, seeds and target data sets. `docs/studies.md` documents each key."""

    title: str = ""
    source: Annotated[StringList, Field(min_length=1)]
    targets: Annotated[StringList, Field(min_length=1)]
    seeds: Seeds = [0, 1, 2]
    settings: Settings = {}  # Shared by all variants.
    runs: Annotated[dict[str, Settings], Field(min_length=1, max_length=200)]  # Settings by variant name.
    protocol: str = WHOLE_IMAGE
    limit: PositiveInt | None = None
    class_map: str | None = None
    mean: Literal["miou", "reference_miou"] = "miou"  # The field of `DatasetScore` that is tabulated.
    paper: dict[str, list[float]] = {}  # By variant name, the published mIoU on each target.

    def get_baseline(self, variant: str) -> str:
        """Return the name of the variant with which `variant` is compared, by default the first."""
        return str(self.runs[variant].get("baseline", next(iter(self.runs))))

    @model_validator(mode="after")
    def _validate_references(self) -> Self:
        for key, values in (("seeds", self.seeds), ("targets", self.targets)):
            if len(set(values)) < len(values):
                raise ValueError(f"{key}={values} has a duplicate entry. Remove it.")
        for variant in (*self.paper, *map(self.get_baseline, self.runs)):
            if variant not in self.runs:
                raise ValueError(f"there is no run '{variant}'. {suggest_choice(variant, self.runs)}")
        for variant, scores in self.paper.items():
            if len(scores) != len(self.targets):
                raise ValueError(
                    f"paper: '{variant}' needs one score for each of the {len(self.targets)} targets; "
                    f"got {len(scores)}."
                )
        return self


def load_study(name_or_path: PathLike) -> tuple[Study, Path]:
    """Return the built-in study or study file `name_or_path`, and the base of its relative paths."""
    builtin_directory = Path(str(files("robustseg.studies"))) / "paper"
    builtin_files = {path.stem: path for path in sorted(builtin_directory.glob("*.yaml"))}

    def format_hint(name: object) -> str:
        return _HINTS_BY_TABLE.get(str(name)) or suggest_choice(str(name), builtin_files)

    if not isinstance(name_or_path, str | os.PathLike):
        raise UserError(f"A study is a YAML file or a built-in name; got {type(name_or_path).__name__}.")
    path = builtin_files.get(str(name_or_path), Path(name_or_path))
    if not path.is_file():
        raise UserError(
            f"'{name_or_path}' is neither a file nor a built-in study. {format_hint(name_or_path)}"
        )
    content = read_yaml(path)
    if (base_name := content.pop("study", None)) is not None:
        if str(base_name) not in builtin_files:
            raise UserError(
                f"{name_or_path}: study='{base_name}' is not a built-in study. {format_hint(base_name)}"
            )
        content = _merge_studies(read_yaml(builtin_files[base_name]), content)
    base_directory = Path() if str(name_or_path) in builtin_files else path.parent
    return validate_content(Study, content, name_or_path), base_directory


def _merge_studies(base: dict[str, Any], extension: dict[str, Any]) -> dict[str, Any]:
    """Return `base` updated with `extension`. `runs` and `settings` are merged; other keys are replaced.

    Published scores are dropped for a replaced variant, and for all variants if the data sets are replaced.
    """
    # A key whose entries are all commented out is parsed as an empty string.
    extension = {key: value for key, value in extension.items() if value != ""}
    additions = {key: extension[key] for key in ("runs", "settings") if isinstance(extension.get(key), dict)}
    published_scores = {} if extension.keys() & {"source", "targets"} else base.get("paper", {})
    valid_scores = {
        variant: scores
        for variant, scores in published_scores.items()
        if variant not in additions.get("runs", ())
    }
    merged_mappings = {key: base.get(key, {}) | entries for key, entries in additions.items()}
    return base | {"paper": valid_scores} | extension | merged_mappings
