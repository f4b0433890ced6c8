"""Finding the files that may name the label values of a data set's masks."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from robustseg.data.autodetect.context import DetectionContext
from robustseg.data.label_mapping import LabelValue
from robustseg.errors import UserError
from robustseg.formats.label_documents import JSON_SUFFIXES
from robustseg.formats.label_maps import read_label_map
from robustseg.formats.masks import MAX_CLASSES
from robustseg.formats.text_files import read_text
from robustseg.formats.yaml_files import YAML_SUFFIXES

# The names that annotation tools use. These files take priority, and their errors are reported.
_STANDARD_FILENAMES = (
    "labelmap.txt",
    "label_colors.txt",
    "class_names.txt",
    "classes.txt",
    "_classes.csv",
    "class_dict.csv",
)
_SUFFIXES = (".txt", ".csv", ".tsv", ".names", ".labels", *JSON_SUFFIXES, *YAML_SUFFIXES)
_KEYWORD_REGEX = re.compile("class|label|categor|names|legend", re.IGNORECASE)
_TRAIN_ID_REGEX = re.compile("train[_ -]?id", re.IGNORECASE)
_RANGE_KEY_REGEX = re.compile(r"v?(min|max|low|high)(imum|_|$)", re.IGNORECASE)  # Settings, and not classes.
_MAX_FILES = 50
_MAX_BYTES = 1_000_000  # Of JSON Lines, only the first line is read.


class LabelFile(NamedTuple):
    """A valid label map."""

    name: str  # Relative to the data set's root.
    named_values: dict[str, LabelValue]
    has_keyword: bool  # Whether its file name says that it lists labels.

    @property
    def has_colors(self) -> bool:
        """Whether the values are colours."""
        return any(isinstance(value, str) for value in self.named_values.values())


def find_label_files(context: DetectionContext, mask_files: Collection[Path]) -> list[LabelFile]:
    """Return the label maps in `context` that may belong to `mask_files`, the most probable first.

    A file whose name has no keyword counts only in a directory that contains masks, at any depth.
    """
    root = context.directory.root
    mask_ancestors = {
        path for parent in {file.parent for file in mask_files} for path in (parent, *parent.parents)
    }
    image_stems = {PurePosixPath(file).stem for file in context.directory.image_files}
    candidates = []
    for name in context.directory.find_files(_SUFFIXES):
        path = root / name
        has_keyword, is_near = bool(_KEYWORD_REGEX.search(path.name)), path.parent in mask_ancestors
        is_standard = path.name.lower() in _STANDARD_FILENAMES
        if is_standard or ((has_keyword or is_near) and path.stem not in image_stems):
            priority = not is_standard, not is_near, not has_keyword, -len(path.parts) * is_near
            candidates.append((priority, name, has_keyword, is_standard))
    label_files = []
    for _, name, has_keyword, is_standard in sorted(candidates)[:_MAX_FILES]:
        path = root / name
        if not path.is_file() or (path.stat().st_size > _MAX_BYTES and path.suffix != ".jsonl"):
            continue
        try:
            named_values = read_label_map(path, allow_bare_names=has_keyword)
        except UserError as error:
            if is_standard:
                context.warnings.append(f"{name} is not used. {error}")
            continue
        if is_standard:
            label_files.append(LabelFile(name, named_values, has_keyword))
        elif not _is_class_list(named_values, image_stems):
            continue
        elif path.suffix != ".jsonl" and _TRAIN_ID_REGEX.search(read_text(path, _MAX_BYTES)):
            context.warnings.append(
                f"{name} is not used, since it has training ids too, and the masks may have either kind. "
                "Name the values under `classes`."
            )
        elif has_keyword or not all(map(_RANGE_KEY_REGEX.match, named_values)):
            label_files.append(LabelFile(name, named_values, has_keyword))
    return label_files


def _is_class_list(named_values: Mapping[str, LabelValue], image_stems: Collection[str]) -> bool:
    """Return whether `named_values` may be classes, and is not a table of the images."""
    return len(set(named_values.values())) == len(named_values) <= MAX_CLASSES + 1 and not any(
        PurePosixPath(name).stem in image_stems for name in named_values
    )
