"""`model.json`: the metadata that is needed, with the weights, to build and run a model."""

import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    Field,
    PlainSerializer,
    PositiveFloat,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from robustseg.errors import UserError
from robustseg.formats.bands import BandList, InputFormat
from robustseg.formats.colors import HexColor
from robustseg.formats.drift import DriftStatistics
from robustseg.formats.hub import download_if_on_hub, is_hub_path
from robustseg.formats.intensity import IntensityRange
from robustseg.formats.json_files import read_json
from robustseg.formats.masks import MAX_CLASSES
from robustseg.formats.redaction import redact_paths, strip_directories
from robustseg.formats.scale import ScaleStatistics
from robustseg.formats.sizes import PixelCount
from robustseg.formats.validation import validate_content

METADATA_FILE, WEIGHTS_FILE = "model.json", "model.safetensors"
FINAL_MODEL_DIRECTORY, BEST_MODEL_DIRECTORY = "model", "best"  # Subdirectories of a run directory.
RUN_FILE = "run.json"
ROW_FILE = "row.txt"  # Contains the name of a study row, in the directory of that row's runs.
FORMAT_VERSION = 1
CUSTOM_HEAD_PREFIX = "custom/"  # Precedes the class name of a user's head in `Architecture.head`.

NormKind = Literal["instance", "instance_affine", "switchable", "iternorm"]
AfterNorm = Literal["affine", "conv", "blend"]

# Models are distributed, so their metadata must not contain directories of the training machine.
_RedactedRecipe = Annotated[
    dict[str, Any], AfterValidator(strip_directories), PlainSerializer(strip_directories)
]
_RedactedName = Annotated[str, AfterValidator(partial(strip_directories, keep_relative=True))]
_RedactedCommand = Annotated[str, AfterValidator(redact_paths)]


def _infer_is_transformer(fields: dict[str, Any]) -> bool:
    """Return `Architecture.is_transformer` for stored `fields` that omit it."""
    return bool(fields.get("head") == "patches")


class Architecture(BaseModel, frozen=True):
    """The structure of a network. `models.registry.create_architecture` returns a validated one."""

    backbone: str
    head: str = "deeplabv3plus"
    norms: dict[str, NormKind] = {}  # The inserted normalisation layers, by site.
    after_norm: AfterNorm | None = None
    # A copy of `BackboneSpec.is_transformer`, so that inference can read the trait without importing torch.
    is_transformer: bool = Field(default_factory=_infer_is_transformer)

    @property
    def has_newton_iteration(self) -> bool:
        """Whether a layer whitens by Newton's iteration, for which 16-bit floats are too inexact."""
        return not {"switchable", "iternorm"}.isdisjoint(self.norms.values())

    @model_serializer(mode="wrap")
    def _omit_inferable_trait(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Omit `is_transformer` where it can be inferred, since prediction manifests hash this dump."""
        fields: dict[str, Any] = serialize(self)
        if self.is_transformer == _infer_is_transformer(dict(self)):
            fields.pop("is_transformer", None)
        return fields


class Normalization(BaseModel, frozen=True):
    """The input normalisation, for RGB in 0..1. The defaults are ImageNet's statistics."""

    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (0.229, 0.224, 0.225)


class ValidationScore(BaseModel, frozen=True):
    """The `miou`, in percent, on that many `images` of the sources' validation splits."""

    miou: float
    images: int


class ModelMetadata(BaseModel, frozen=True):
    """The content of `model.json`. docs/formats.md describes the fields."""

    format_version: int = FORMAT_VERSION
    architecture: Architecture
    classes: Annotated[list[str], Field(min_length=1, max_length=MAX_CLASSES)]
    colours: list[HexColor]
    normalisation: Normalization = Normalization()
    bands: BandList | None = None  # None for grey and RGB images.
    intensity_ranges: list[IntensityRange] = []  # For each source with more than 8 bits, and each of `bands`.
    resize: PixelCount | None = None
    recipe: _RedactedRecipe | None = None
    step: int | None = None
    datasets: list[_RedactedName] = []  # The names of the labelled sources.
    validation: ValidationScore | None = None
    weights_licence: str | None = None  # Of the initial weights.
    imported_command: _RedactedCommand | None = None
    training_images: list[str] = []  # The SHA-256 of each file.
    unlabelled_images: list[str] = []  # Those of `training_images` that training used only without labels.
    adapted_to: list[_RedactedName] = []  # Target-domain data that training used without labels.
    drift: DriftStatistics | None = None
    scale: ScaleStatistics | None = None

    @property
    def input_format(self) -> InputFormat:
        """`bands` and `intensity_ranges`."""
        return InputFormat(self.bands, self.intensity_ranges)

    @model_validator(mode="after")
    def _validate_classes(self) -> Self:
        if not len(set(self.classes)) == len(self.classes) == len(self.colours):
            raise ValueError("`classes` must be unique, and `colours` must have one entry for each class.")
        return self


def format_adaptation_note(adapted_to: Sequence[str]) -> str:
    """Return the sentence that marks results of a model trained on the target data `adapted_to`."""
    return f"This is adaptation: the model has seen images of {', '.join(adapted_to)}."


def is_model_path(path: Path) -> bool:
    """Return whether `path`, a value of `weights`, is on the Hub, a directory or next to a `model.json`."""
    return is_hub_path(path) or path.is_dir() or (path.is_file() and (path.parent / METADATA_FILE).is_file())


def find_model_directory(path: Path) -> Path:
    """Return `path` if it is a model directory, or its final model if it is a run directory."""
    path = download_if_on_hub(path)
    for directory in (path, path / FINAL_MODEL_DIRECTORY):
        if (directory / METADATA_FILE).is_file():
            return directory
    if not path.exists():
        raise UserError(f"{path} does not exist. Check the path of the model.")
    if (path / RUN_FILE).is_file():
        raise UserError(f"{path} has not finished training. Rerun its `train` command to resume it.")
    if (path / ROW_FILE).is_file() and (run_directories := sorted(path.glob("seed-*"))):
        raise UserError(f"{path} is a row of a study. Pass one of its runs, such as {run_directories[0]}.")
    if path.is_file() and (path.parent / METADATA_FILE).is_file():
        raise UserError(f"{path} is one file of a model. Pass its directory, {path.parent}.")
    if path.suffix.lower() == ".onnx":
        raise UserError(f"{path} is an exported file. Pass the model directory that it was exported from.")
    if path.suffix == ".pth":
        raise UserError(f"{path} is a checkpoint. Convert it first: robustseg import {path} --out MODEL")
    raise UserError(f"{path} is not a model directory or a run directory: it has no {METADATA_FILE}.")


def read_metadata(path: Path) -> ModelMetadata:
    """Return the metadata of the model directory `path`, or of the final model if `path` is a run."""
    return read_versioned_json(ModelMetadata, find_model_directory(path) / METADATA_FILE)


def read_versioned_json[Schema: BaseModel](schema: type[Schema], path: Path) -> Schema:
    """Return the JSON file `path` as an instance of `schema`. A newer `format_version` is an error."""
    return validate_versioned_content(schema, read_json(path), path)


def validate_versioned_content[Schema: BaseModel](schema: type[Schema], content: Any, path: Path) -> Schema:
    """Return `content`, read from `path`, as an instance of `schema`. A newer version is an error."""
    version = content.get("format_version") if isinstance(content, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version}, but this release reads versions up to {FORMAT_VERSION}. "
            "Upgrade robustseg."
        )
    return validate_content(schema, content, path)


def write_versioned_json(content: BaseModel, path: Path) -> None:
    """Write `content` to `path` as indented UTF-8 JSON."""
    # File names may contain surrogates, which pydantic's writer rejects. This writes them as JSON escapes.
    text = json.dumps(content.model_dump(), indent=2, ensure_ascii=False)
    path.write_text(text + "\n", encoding="utf-8", errors="backslashreplace")
