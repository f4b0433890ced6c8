"""The inputs and outputs that `init` shares with each annotation format's detection."""

import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from robustseg.data.schema import ConfigContent
from robustseg.formats.images import IMAGE_SUFFIXES, find_images

if TYPE_CHECKING:
    from robustseg.data.samples import Sample

_MAX_SEARCH_DEPTH = 3  # Directory levels, for files other than images.


@dataclass(frozen=True)
class DirectoryIndex:
    """The files below `root`, as relative POSIX paths, without those in `excluded_directories`."""

    root: Path
    excluded_directories: Collection[str]  # Names of direct subdirectories.
    image_files: Sequence[str]  # Sorted. Mask files are among them.

    @classmethod
    def from_root(cls, root: Path, excluded_directories: Collection[str]) -> Self:
        """Return the index of `root`, without entering its `excluded_directories`."""
        if not excluded_directories:
            return cls(root, excluded_directories, find_images(root))
        image_files = []
        for entry in root.glob("[!.]*"):
            if entry.is_dir() and entry.name not in excluded_directories:
                image_files += [f"{entry.name}/{name}" for name in find_images(entry)]
            elif entry.is_file() and entry.name.lower().endswith(IMAGE_SUFFIXES):
                image_files.append(entry.name)
        return cls(root, excluded_directories, sorted(image_files))

    def find_files(self, suffixes: tuple[str, ...]) -> list[str]:
        """Return the non-hidden files near `root` whose lower-case name ends in one of `suffixes`."""
        files = []
        for parent, subdirectories, filenames in os.walk(self.root):
            relative_parent = Path(parent).relative_to(self.root)
            subdirectories[:] = sorted(
                name
                for name in subdirectories
                if name[0] != "."
                and len(relative_parent.parts) < _MAX_SEARCH_DEPTH
                and str(relative_parent / name) not in self.excluded_directories
            )
            files += [
                (relative_parent / name).as_posix()
                for name in sorted(filenames)
                if name[0] != "." and name.lower().endswith(suffixes)
            ]
        return files


@dataclass(frozen=True)
class DetectionContext:
    """The state of `init` while it tries one annotation format on `directory`."""

    directory: DirectoryIndex
    # Returns the samples for a candidate result of `detect_layout`, or raises UserError.
    list_samples: Callable[[ConfigContent], Sequence[Sample]]
    warnings: list[str]  # Assumptions for the user to confirm. They become comments in `dataset.yaml`.
    file_errors: list[str]  # For files that appear to have the format, but are invalid.
    parsed_files: dict[Path, Any] = field(default_factory=dict)  # Becomes `ResolvedDataset.parsed_files`.

    def warn_unannotated_background(self) -> None:
        """Append the warning that accompanies a generated `unannotated: background`."""
        self.warnings.append(
            "Pixels without an annotation are assigned to the class `background`. If they are only "
            "unlabelled, set `unannotated: ignore`."
        )
