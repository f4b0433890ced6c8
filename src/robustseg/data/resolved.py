"""A dataset config bound to its root directory, which turns its path patterns into paths."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from robustseg.data.file_index import FilenamePattern, glob_directories, iterate_keyed_files
from robustseg.data.schema import (
    CLASS_PLACEHOLDER,
    SPLIT_PLACEHOLDER,
    STANDARD_SPLITS,
    DatasetConfig,
    is_list_file,
)
from robustseg.errors import UserError


@dataclass(frozen=True)
class ResolvedDataset:
    """A validated `config` whose paths are relative to `root`.

    In all methods, `pattern` is a path from `config`, and `split_directory` is the text that replaces
    `{split}` in it.
    """

    config: DatasetConfig
    root: Path
    config_path: Path  # For messages: the YAML file, or the directory of a benchmark that has none.
    # A benchmark's directory name for each split. It also applies where `config.splits` names a list file.
    benchmark_split_directories: Mapping[str, str] = field(default_factory=dict)
    # Annotation files that `init` parsed during detection, so that the source does not parse them again.
    parsed_files: Mapping[Path, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        """The name in tables and results."""
        return self.config.name or self.root.resolve().name

    @property
    def candidate_splits(self) -> tuple[str, ...]:
        """The splits that the config lists, or else the standard ones. They need not exist."""
        return tuple(self.config.splits) or STANDARD_SPLITS

    @property
    def image_filename_pattern(self) -> FilenamePattern:
        """`image_prefix` and `image_suffix`."""
        return FilenamePattern(self.config.image_prefix, self.config.image_suffix)

    @property
    def mask_filename_pattern(self) -> FilenamePattern:
        """`mask_prefix` and `mask_suffix`."""
        return FilenamePattern(self.config.mask_prefix, self.config.mask_suffix)

    @property
    def valid_mask_filename_pattern(self) -> FilenamePattern:
        """`valid_mask_prefix` and `valid_mask_suffix`."""
        return FilenamePattern(self.config.valid_mask_prefix, self.config.valid_mask_suffix)

    def get_split_directory(self, split: str) -> str:
        """Return the text that replaces `{split}` for `split`; empty if no path has that placeholder."""
        if not self.config.has_split_directories:
            return ""
        configured = str(self.config.splits.get(split, split))  # With a list, no path has the placeholder.
        return self.benchmark_split_directories.get(split, split) if is_list_file(configured) else configured

    def resolve_path(self, pattern: str, split_directory: str) -> Path:
        """Return `pattern` below `root`, with `split_directory` substituted. Wildcards are kept."""
        return self.root / pattern.replace(SPLIT_PLACEHOLDER, split_directory)

    def find_directories(self, pattern: str, split_directory: str) -> dict[Path, str]:
        """Return the directories that `pattern` matches for `split_directory`, each with its key prefix."""
        pattern = pattern.replace(SPLIT_PLACEHOLDER, split_directory).replace(CLASS_PLACEHOLDER, "*")
        return glob_directories(self.root, pattern)

    def find_valid_mask_files(self, split_directory: str) -> list[tuple[str, Path]]:
        """Return the key and path of each file of `valid_masks`. A file for all images has an empty key."""
        if not (pattern := self.config.valid_masks):
            return []
        if (path := self.resolve_path(pattern, split_directory)).is_file():
            return [("", path)]
        other_directories = [
            directory
            for other_pattern in (self.config.images, self.config.annotation_pattern)
            for directory in self.find_directories(other_pattern, split_directory)
        ]
        directories = self.find_directories(pattern, split_directory)
        return list(iterate_keyed_files(directories, self.valid_mask_filename_pattern, other_directories))

    def find_image_files(
        self,
        pattern: str,
        split_directory: str,
        filename_pattern: FilenamePattern,
        excluded_directories: Collection[Path] = (),
    ) -> list[tuple[str, Path]]:
        """Return the key and path of each image or mask file below `pattern` that matches `filename_pattern`.

        `split_directory` selects the split, and `excluded_directories` are not searched. The files of
        `valid_masks` are omitted. Raises UserError if no file matches.
        """
        path = self.resolve_path(pattern, split_directory)
        if not (directories := self.find_directories(pattern, split_directory)):
            has_placeholder = SPLIT_PLACEHOLDER in pattern
            subject = f"{self.name} has no '{split_directory}' split: the" if has_placeholder else "The"
            raise UserError(f"{subject} directory {path} does not exist. Check {self.config_path}.")
        valid_mask_paths = {file for _, file in self.find_valid_mask_files(split_directory)}
        matches = iterate_keyed_files(directories, filename_pattern, excluded_directories)
        if not (files := [(key, file) for key, file in matches if file not in valid_mask_paths]):
            condition = f" named {filename_pattern.format_name('*')}" if filename_pattern.affix_length else ""
            raise UserError(f"{path} contains no images{condition}. Check {self.config_path}.")
        return files
