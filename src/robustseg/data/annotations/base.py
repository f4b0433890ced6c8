"""The interface of an annotation format: detection for `init`, a reader, and a writer for `predict`.

To add a format, subclass `AnnotationSource` and `Annotation` in a new module, and list the source in
`registry.py`. A format of named shapes, such as polygons, starts from `shapes.ShapeSource`, and
one whose parser returns `ImageRecord`s from a class in `record_files.py`.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from robustseg.data.autodetect.context import DetectionContext, DirectoryIndex
from robustseg.data.label_mapping import LabelMapping
from robustseg.data.resolved import ResolvedDataset
from robustseg.data.schema import ConfigContent
from robustseg.formats.images import Pixels
from robustseg.formats.result_tables import ResultTable

if TYPE_CHECKING:
    from robustseg.data.samples import Sample


@dataclass(frozen=True)
class Annotation(ABC):
    """The labels of one image, stored in `file`. `str()` identifies them in messages.

    An instance must be picklable and safe to read from several threads.
    """

    file: Path

    def __str__(self) -> str:
        return str(self.file)

    @property
    def is_empty(self) -> bool:
        """Whether `file` lists the image without any annotation, so that it is negative or unlabelled."""
        return False

    @abstractmethod
    def read(self, palette: dict[int, int] | None = None) -> Pixels:
        """Return an H × W mask of class indices and IGNORE_INDEX. Raises UserError for invalid content.

        If the label values are palette indices, `palette` is filled with the 0xRRGGBB colour of each.
        """

    @abstractmethod
    def compute_hash(self) -> str:
        """Return a hexadecimal SHA-256 of the labels. Run manifests store it."""

    def get_fingerprint(self) -> str:
        """Return text that changes whenever the labels do. The scan cache compares it on every start."""
        return self.compute_hash()

    def list_files(self) -> Sequence[Path]:
        """Return all files that `read` uses."""
        return [self.file]

    def count_ambiguous_pixels(self) -> int:
        """Return the number of pixels that `read` ignores because lossy storage left their class unclear."""
        return 0

    def list_pages(self) -> Sequence[Self]:
        """Return an annotation for each page of a multi-page image, or only this one."""
        return [self]

    @classmethod
    def count_model_labelled(cls, annotations: Sequence[Self]) -> int:
        """Return the number of `annotations` that this format's writer produced, and that are unedited."""
        return 0


@dataclass(frozen=True)
class FileIndex:
    """The images and annotations in the directories of one split, by sample key."""

    images: Mapping[str, Path]
    annotations: Mapping[str, Annotation]
    errors: Sequence[str] = ()

    @property
    def all_keys(self) -> set[str]:
        """The keys that have an image, an annotation, or both."""
        return self.images.keys() | self.annotations

    @cached_property
    def unannotated_keys(self) -> frozenset[str]:
        """The keys whose annotation is empty."""
        return frozenset(key for key, annotation in self.annotations.items() if annotation.is_empty)


class AnnotationWriter(ABC):
    """Encodes the predicted masks of a model that has `classes`, with `colors` as '#rrggbb'."""

    def __init__(self, classes: Sequence[str], colors: Sequence[str]) -> None:
        self.classes, self.colors = classes, colors

    @abstractmethod
    def encode(self, mask: Pixels, image_name: str) -> Any:
        """Return the result for `mask`, the class indices of `image_name`. It must be thread-safe."""

    def encode_with_image(self, mask: Pixels, image_name: str, rgb: Pixels) -> Any:
        """Return `encode(mask, image_name)`. A format that embeds the image `rgb` overrides this method."""
        return self.encode(mask, image_name)

    def encode_shared_files(self) -> dict[str, bytes]:
        """Return the files that belong to no single image, such as a class list, by their relative paths."""
        return {}

    def check_shared_files(self, output_directory: Path) -> None:
        """Raise UserError if an edit of the shared files in `output_directory` would mislabel new results."""
        return


class FileWriter(AnnotationWriter, ABC):
    """A writer with one file for each image: `{directory}/{stem}{suffix}` in the output directory."""

    directory: ClassVar[str]
    suffix: ClassVar[str]

    @abstractmethod
    def encode(self, mask: Pixels, image_name: str) -> bytes:
        """Return the file content for `mask`, the class indices of `image_name`. It must be thread-safe."""


class TableWriter(AnnotationWriter, ABC):
    """A writer with one file for all images: `filename`, which `table_class` reads and updates."""

    filename: ClassVar[str]
    table_class: ClassVar[type[ResultTable]]

    @abstractmethod
    def encode(self, mask: Pixels, image_name: str) -> Any:
        """Return the table entry, a JSON value, for `mask` of `image_name`. It must be thread-safe."""


class AnnotationSource(ABC):
    """One annotation format. Its class methods detect the format, and an instance reads `dataset`.

    `split_directory` is always the text that replaces `{split}` in the paths of the dataset config.
    """

    format_name: ClassVar[str]  # The value of `annotation_format`, and of `predict --format`.
    path_key: ClassVar[Literal["masks", "annotations"]]  # The config key that locates the annotations.
    writer_class: ClassVar[type[FileWriter | TableWriter] | None] = None
    # If true, an image without an entry in the annotations is not a sample, and an entry may be empty.
    lists_images: ClassVar[bool] = False
    # Config keys with which `init` can index the samples before it knows the classes.
    placeholder_label_config: ClassVar[ConfigContent]
    # Appended to the error message of `init` if it detects no format.
    detection_hint: ClassVar[str] = ""

    def __init__(self, dataset: ResolvedDataset) -> None:
        self.dataset = dataset
        self.label_mapping = self.read_label_mapping()

    @classmethod
    @abstractmethod
    def is_present(cls, directory: DirectoryIndex) -> bool:
        """Return whether `directory` appears to contain this format. It must be fast, and may be wrong."""

    @classmethod
    def matches_path(cls, path: Path) -> bool:
        """Return whether `path`, a value of `path_key` that may contain wildcards, has this format.

        It selects the source if the dataset config has no `annotation_format`.
        """
        return False

    @classmethod
    @abstractmethod
    def detect_layout(cls, context: DetectionContext) -> ConfigContent | None:
        """Return the config keys that locate the files of `context`, or None if they have another format.

        The keys include `images` and `path_key`. Ambiguities are appended to `context.warnings`.
        """

    @classmethod
    @abstractmethod
    def generate_label_config(cls, context: DetectionContext, samples: Sequence[Sample]) -> str:
        """Return the YAML that defines the classes of `samples`, which were detected in `context`."""

    @abstractmethod
    def read_label_mapping(self) -> LabelMapping:
        """Return the classes, and the class index of each label value. The constructor calls it."""

    @abstractmethod
    def has_annotations(self, split_directory: str) -> bool:
        """Return whether the annotation file or directory for `split_directory` exists."""

    @abstractmethod
    def index_files(self, split_directory: str) -> FileIndex:
        """Return the images and annotations for `split_directory`, without decoding masks."""

    def describe_expected_annotation(self, key: str) -> str:
        """Return what the user must add for the sample `key` that has no annotation, as a noun phrase."""
        return "its annotations"
