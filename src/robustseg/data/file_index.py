"""Indexing a data set's files by sample key.

A sample key is a file's path relative to its `images` or `masks` directory, without the configured prefix
and suffix and without the extension. An image and its annotation have the same key.
"""

import glob
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from robustseg.formats.images import IMAGE_SUFFIXES, find_images


@dataclass(frozen=True)
class FilenamePattern:
    """The text before and after the key in a file name. A suffix may include the extension."""

    prefix: str = ""
    suffixes: Sequence[str] = ("",)

    @property
    def affix_length(self) -> int:
        """The length of the prefix plus that of the longest suffix. A longer pattern is more specific."""
        return len(self.prefix) + max(map(len, self.suffixes), default=0)

    def replace_text(self, old: str, new: str) -> FilenamePattern:
        """Return this pattern with `new` in place of `old`, in the prefix and in each suffix."""
        suffixes = [suffix.replace(old, new) for suffix in self.suffixes]
        return FilenamePattern(self.prefix.replace(old, new), suffixes)

    def extract_key(self, relative_path: str) -> str | None:
        """Return the sample key of `relative_path`, or None if its file name does not match."""
        # macOS and Linux use different Unicode normal forms for accented letters.
        directory, separator, filename = unicodedata.normalize("NFC", relative_path).rpartition("/")
        if not filename.startswith(self.prefix):
            return None
        filename = filename.removeprefix(self.prefix)
        for suffix in sorted(self.suffixes, key=len, reverse=True):
            if suffix.lower().endswith(IMAGE_SUFFIXES):
                if filename.lower().endswith(suffix.lower()):
                    return directory + separator + filename[: -len(suffix)]
            elif (stem := strip_image_extension(filename)).endswith(suffix):
                return directory + separator + stem.removesuffix(suffix)
        return None

    def format_name(self, key: str) -> str:
        """Return a relative path that has `key`, for messages. An unspecified extension is `.*`."""
        directory, separator, stem = key.rpartition("/")
        name = f"{directory}{separator}{self.prefix}{stem}{self.suffixes[0]}"
        return name if name.lower().endswith(IMAGE_SUFFIXES) else f"{name}.*"


def strip_image_extension(name: str) -> str:
    """Return `name` without its extension, if that is one of IMAGE_SUFFIXES."""
    return name.rpartition(".")[0] if name.lower().endswith(IMAGE_SUFFIXES) else name


def get_directory(relative_path: str) -> str:
    """Return the part of `relative_path` before its last slash; empty if it has none."""
    return relative_path.rpartition("/")[0]


def get_basename(relative_path: str) -> str:
    """Return the part of `relative_path` after its last slash."""
    return relative_path.rpartition("/")[2]


def glob_directories(root: Path, pattern: str) -> dict[Path, str]:
    """Return the directories that `pattern` matches below `root`, each with its key prefix.

    The key prefix is the text that each `*` matched, followed by a slash. `*` is the only wildcard.
    """
    literals = Path(pattern).expanduser().as_posix().split("*")
    regex = re.compile("([^/]*)".join(map(re.escape, literals)))
    key_prefixes = {}
    for name in sorted(glob.glob("*".join(map(glob.escape, literals)), root_dir=root)):  # noqa: PTH207
        if (root / name).is_dir() and (match := regex.fullmatch(Path(name).as_posix())):
            key_prefixes[root / name] = "".join(f"{group}/" for group in match.groups())
    return key_prefixes


def iterate_keyed_files(
    key_prefixes: Mapping[Path, str], pattern: FilenamePattern, excluded_directories: Collection[Path] = ()
) -> Iterator[tuple[str, Path]]:
    """Yield the key and path of each image file that matches `pattern`.

    The directories of `key_prefixes` are searched, except for their subdirectories in `excluded_directories`.
    """
    for directory, key_prefix in key_prefixes.items():
        excluded_prefixes = tuple(
            f"{excluded.relative_to(directory).as_posix()}/"
            for excluded in excluded_directories
            if excluded != directory and excluded.is_relative_to(directory)
        )
        for name in find_images(directory):
            if not name.startswith(excluded_prefixes) and (key := pattern.extract_key(name)) is not None:
                yield key_prefix + key, directory / name


def index_by_key[Entry](entries: Iterable[tuple[str, Entry]], errors: list[str]) -> dict[str, Entry]:
    """Return the first of `entries` for each key, and append a message to `errors` for each duplicate key."""
    index: dict[str, Entry] = {}
    for key, entry in entries:
        if index.setdefault(key, entry) is not entry:
            errors.append(f"{index[key]} and {entry} have the same stem. Rename or remove one.")
    return index


class KeyMatcher:
    """Matches a file reference from a list file or an annotation file to one of `keys`.

    The reference may be a stem, a file name or a path, with or without the affixes of `patterns`.
    """

    def __init__(self, keys: Collection[str], patterns: Sequence[FilenamePattern]) -> None:
        self._patterns = [*patterns, FilenamePattern()]
        self._directories = {get_directory(key) for key in keys}
        # Both are keyed by directory and normalised stem; the second by each proper suffix of the directory.
        self._keys_by_directory: dict[tuple[str, str], list[str]] = defaultdict(list)
        self._keys_by_directory_suffix: dict[tuple[str, str], list[str]] = defaultdict(list)
        for key in keys:
            directory, stem = get_directory(key), _normalize_stem(key)
            self._keys_by_directory[directory, stem].append(key)
            for suffix in _list_path_suffixes(directory)[1:]:
                self._keys_by_directory_suffix[suffix, stem].append(key)

    def find_keys(self, reference: str) -> list[str]:
        """Return the keys that `reference` matches: none, one, or several if it is ambiguous.

        A file of the same name in another directory does not match.
        """
        reference = reference.replace("\\", "/").removeprefix("./")
        for query in filter(None, (pattern.extract_key(reference) for pattern in self._patterns)):
            directory, stem = get_directory(query), _normalize_stem(query)
            known_directory = next(
                (suffix for suffix in _list_path_suffixes(directory) if suffix in self._directories),
                directory,
            )
            keys = self._keys_by_directory.get((known_directory, stem))
            if keys := keys or self._keys_by_directory_suffix.get((directory, stem)):
                return [key for key in keys if get_basename(key) == get_basename(query)] or keys
        return []


def _list_path_suffixes(directory: str) -> list[str]:
    """Return ["a/b", "b", ""] for "a/b"."""
    parts = directory.split("/") if directory else []
    return ["/".join(parts[start:]) for start in range(len(parts) + 1)]


def _normalize_stem(key: str) -> str:
    """Return the basename of `key`, without leading zeros if it is a number, since spreadsheets drop them."""
    stem = get_basename(key)
    return stem.lstrip("0") if stem.isdecimal() else stem
