"""The schema of `dataset.yaml`: the paths of a data set's files, and the classes of its label values."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, field_validator, model_validator

from robustseg.formats.bands import BandList
from robustseg.formats.colors import HexColor
from robustseg.formats.intensity import FixedIntensityRange
from robustseg.formats.mask_alpha import MaskChannel
from robustseg.formats.yaml_files import COLOR_QUOTING_HINT

DATASET_CONFIG_FILENAME = "dataset.yaml"
SPLIT_PLACEHOLDER = "{split}"
CLASS_PLACEHOLDER = "{class}"
# The names of each standard split in paths and tables, longest first.
SPLIT_ALIASES = {
    "train": ("training", "train"),
    "val": ("validation", "valid", "val", "dev"),
    "test": ("testing", "test"),
}
STANDARD_SPLITS = tuple(SPLIT_ALIASES)
SPLIT_ALIAS_PATTERN = "|".join(alias for aliases in SPLIT_ALIASES.values() for alias in aliases)
IGNORE_KEYWORDS = ("ignore", "ignored")  # Values of `unannotated`.
LIST_FILE_SUFFIXES = (".txt", ".csv", ".tsv", ".lst", ".list", ".mat")

_DECODING_KEYS = {"mask_channel", "mask_threshold", "lossy_masks"}

ConfigContent = dict[str, Any]  # Keys of `dataset.yaml`, before validation.


def is_list_file(value: str | list[str]) -> bool:
    """Return whether `value`, from `splits`, is a list file and not one or more directory names."""
    return isinstance(value, str) and value.lower().endswith(LIST_FILE_SUFFIXES)


def has_class_placeholder(content: ConfigContent) -> bool:
    """Return whether `content` locates one mask file for each class."""
    return any(CLASS_PLACEHOLDER in str(content.get(key)) for key in ("masks", "mask_prefix", "mask_suffix"))


def _wrap_in_list(values: object) -> list[object]:
    return values if isinstance(values, list) else [values]


def _parse_label(value: object) -> str:
    if isinstance(value, dict | list):
        raise ValueError(f"{value} is not an id, a colour or a label name.")
    if not (text := str(value).strip()):
        raise ValueError(f"a value is missing. {COLOR_QUOTING_HINT}")
    return text.lower() if re.fullmatch(r"#[0-9a-fA-F]{6}", text) else text


NonEmptyString = Annotated[str, Field(min_length=1)]
PathPattern = Annotated[NonEmptyString, AfterValidator(lambda path: path.replace("\\", "/"))]
StringList = Annotated[list[str], BeforeValidator(_wrap_in_list)]
LabelList = Annotated[list[Annotated[str, BeforeValidator(_parse_label)]], BeforeValidator(_wrap_in_list)]


class DatasetConfig(BaseModel, extra="forbid", frozen=True, str_strip_whitespace=True):
    """The validated content of `dataset.yaml`. `docs/data.md` documents each key."""

    name: str | None = None
    benchmark: NonEmptyString | None = None
    root: PathPattern = "."

    images: PathPattern
    masks: PathPattern | None = None
    annotations: PathPattern | None = None
    annotation_format: NonEmptyString | None = None
    image_prefix: str = ""
    image_suffix: StringList = [""]
    mask_prefix: str = ""
    mask_suffix: StringList = [""]
    valid_masks: PathPattern | None = None
    valid_mask_prefix: str = ""
    valid_mask_suffix: StringList = [""]
    exclude: StringList = []
    exclude_if_broken: StringList = []

    bands: BandList | None = None
    intensity_range: FixedIntensityRange | None = None

    splits: dict[str, PathPattern | list[PathPattern]] = {}
    split_by: Literal["file", "directory"] = "file"
    val_share: Annotated[float, Field(ge=0, le=1)] = 0.2
    sampling_weight: Annotated[float, Field(gt=0, le=1e9)] | None = None

    classes: dict[NonEmptyString, LabelList] | None = None
    ignore: Literal["rest"] | LabelList = []
    label_map: PathPattern | None = None
    mask_channel: MaskChannel | None = None
    mask_threshold: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    lossy_masks: bool = False
    unannotated: NonEmptyString | None = None
    unannotated_images: Literal["negative", "unlabelled"] | None = None
    colours: dict[str, HexColor] = {}

    @property
    def annotation_pattern(self) -> str:
        """The value of `masks` or `annotations`, whichever is set."""
        return self.masks or self.annotations or ""

    @property
    def has_named_labels(self) -> bool:
        """Whether the labels have names, from the annotations, from `label_map` or from the mask paths."""
        return bool(self.annotations or self.label_map or self.has_class_masks)

    @property
    def has_class_masks(self) -> bool:
        """Whether each class has its own mask file."""
        return has_class_placeholder(dict(self))

    @property
    def decoding_options(self) -> str:
        """The keys that change how a mask file is decoded, as JSON for hashes. Empty if none is set."""
        return self.model_dump_json(include=_DECODING_KEYS, exclude_defaults=True).removeprefix("{}")

    @property
    def has_split_directories(self) -> bool:
        """Whether the path of the images or of the annotations contains `{split}`."""
        return SPLIT_PLACEHOLDER in self.images or SPLIT_PLACEHOLDER in self.annotation_pattern

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, content: ConfigContent) -> ConfigContent:
        """Drop keys without a value, and convert a list of class names to a mapping."""
        # An empty `ignore:` must fail validation, since an unquoted colour parses as one.
        content = {key: value for key, value in content.items() if value != "" or key == "ignore"}
        names = content.get("classes")
        if not isinstance(names, list):
            return content
        if not all(isinstance(name, str) for name in names):
            raise ValueError(
                "classes: write either a list of names, or `name: [values]` lines without dashes."
            )
        if duplicates := [name for index, name in enumerate(names) if name in names[:index]]:
            name = duplicates[0]
            raise ValueError(f"classes: '{name}' is listed twice. To merge ids, write `{name}: [id, id]`.")
        has_named_labels = (
            content.get("annotations") or content.get("label_map") or has_class_placeholder(content)
        )
        classes = {name: [name if has_named_labels else index] for index, name in enumerate(names)}
        return content | {"classes": classes}

    @model_validator(mode="before")
    @classmethod
    def _expand_directory_lists(cls, content: ConfigContent) -> ConfigContent:
        """If a split lists directories, replace `{split}` by `*`, so that sample keys include them."""
        splits = content.get("splits")
        if not isinstance(splits, dict) or not any(isinstance(value, list) for value in splits.values()):
            return content
        if SPLIT_PLACEHOLDER in str(content.get("annotations")):
            raise ValueError(
                f"splits: a list of directories cannot replace {SPLIT_PLACEHOLDER} in `annotations`. Give "
                "each split one name."
            )
        return content | {
            key: path.replace(SPLIT_PLACEHOLDER, "*")
            for key in ("images", "masks", "valid_masks")
            if isinstance(path := content.get(key), str)
        }

    @field_validator("ignore", mode="wrap")
    @classmethod
    def _parse_ignore(cls, value: object, handler: Any) -> Any:
        """Parse the labels first, so that pydantic does not report an error for each member of the union."""
        if value == "":
            raise ValueError(f"it has no value. Write `ignore: []` for none. {COLOR_QUOTING_HINT}")
        return handler(value if value == "rest" else [_parse_label(item) for item in _wrap_in_list(value)])

    @model_validator(mode="after")
    def _check_key_combinations(self) -> Self:
        if (self.masks is None) == (self.annotations is None):
            raise ValueError(
                "set either `masks`, a directory of masks, or `annotations`, such as a COCO JSON file."
            )
        if self.annotations and self.label_map:
            raise ValueError("`label_map` requires `masks`; `annotations` name their own labels. Remove it.")
        if self.has_named_labels and self.unannotated is None:
            raise ValueError(
                "`unannotated` is missing. `unannotated: background` makes pixels without an annotation a "
                "class, and `unannotated: ignore` excludes them from training and evaluation."
            )
        if not self.has_named_labels and self.unannotated:
            raise ValueError(
                "`unannotated` requires `annotations` or `label_map`. List the mask value under `classes` "
                "or `ignore` instead."
            )
        if self.unannotated_images and not self.annotations:
            raise ValueError("`unannotated_images` requires `annotations`, such as a COCO file. Remove it.")
        if self.unannotated_images == "negative" and self.unannotated in IGNORE_KEYWORDS:
            raise ValueError(
                "`unannotated_images: negative` requires a class for unannotated pixels; got "
                f"`unannotated: {self.unannotated}`. Set `unannotated: background`."
            )
        if not self.has_named_labels and self.classes is None:
            raise ValueError("'classes' is missing. List them, as in `classes: [background, road, car]`.")
        if self.split_by == "directory" and (self.splits or self.has_split_directories):
            raise ValueError(
                f"`split_by` applies to the automatic split, but `splits` or {SPLIT_PLACEHOLDER} defines the "
                "splits. Remove one."
            )
        return self

    @model_validator(mode="after")
    def _check_mask_keys(self) -> Self:
        for key in sorted(_DECODING_KEYS):
            if getattr(self, key) and not self.masks:
                raise ValueError(f"`{key}` requires `masks`, a directory of masks. Remove it.")
        if self.lossy_masks and self.mask_threshold:
            raise ValueError("set `mask_threshold` for binary masks or `lossy_masks` for others, not both.")
        for key in ("label_map", "lossy_masks"):
            if getattr(self, key) and self.has_class_masks:
                raise ValueError(
                    f"`{key}` does not apply to the binary masks of {CLASS_PLACEHOLDER}. Remove it."
                )
        if self.annotation_pattern.count(CLASS_PLACEHOLDER) > 1:
            raise ValueError(
                f"`masks` may contain {CLASS_PLACEHOLDER} once. Write `*` for another directory."
            )
        has_affix = self.valid_mask_prefix or any(self.valid_mask_suffix)
        if has_affix and not self.valid_masks:
            raise ValueError(
                "`valid_mask_prefix` and `valid_mask_suffix` require `valid_masks`, a directory."
            )
        if self.valid_masks and self.valid_masks in (self.images, self.masks) and not has_affix:
            raise ValueError(
                f"valid_masks is '{self.valid_masks}', which also contains the images or masks. Distinguish "
                "its files with `valid_mask_suffix`, as in `valid_mask_suffix: _fov`."
            )
        if SPLIT_PLACEHOLDER in (self.valid_masks or "") and not self.has_split_directories:
            raise ValueError(
                f"`valid_masks` contains {SPLIT_PLACEHOLDER}, but no other path does. Remove it."
            )
        return self
