"""Matching class names that differ only in case, separators or Unicode form."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, partial

BACKGROUND_CLASS = "background"  # The class that `predict` writes no annotations for.

_SEPARATORS = re.compile(r"[\s_\-\u2010-\u2015]")  # The range covers Unicode's hyphens and dashes.


def match_class_names(names: Sequence[str], reference: Sequence[str]) -> list[str]:
    """Return `names`, each spelt as in `reference` where it matches a name there.

    Names match if they differ only in case, whitespace, `_`, `-` or Unicode form. If either side has two
    such variants of a name, they are distinct classes, and only the Unicode form may differ. Distinct
    `names` therefore stay distinct.
    """
    spellings: dict[str, str] = {}
    for get_key in (partial(unicodedata.normalize, "NFC"), normalize_class_name):
        reference_by_key = _index_by_unique_key(reference, get_key)
        for key, name in _index_by_unique_key(names, get_key).items():
            if key in reference_by_key:
                spellings[name] = reference_by_key[key]
    return [spellings.get(name, name) for name in names]


def find_common_spellings(class_lists: Sequence[Sequence[str]]) -> dict[str, str]:
    """Return the first matching spelling of each name in `class_lists`, one list per model or data set.

    Variants that occur together in one list are distinct classes in all lists.
    """
    spellings: dict[str, str] = {}
    for names in class_lists:
        unique_names = set(_index_by_unique_key(names, normalize_class_name).values())
        spellings |= {name: name for name in names if name not in unique_names}
    for names in class_lists:
        spellings |= zip(names, match_class_names(names, list(spellings.values())), strict=True)
    return spellings


@cache
def normalize_class_name(name: str) -> str:
    """Return the key that the variants of `name` have in common."""
    folded = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", name).casefold())
    return _SEPARATORS.sub("", folded)


def _index_by_unique_key(names: Sequence[str], get_key: Callable[[str], str]) -> dict[str, str]:
    """Return `names` by their `get_key`, omitting keys that several distinct names share."""
    keys = {name: get_key(name) for name in names}
    name_counts = Counter(keys.values())
    return {key: name for name, key in keys.items() if name_counts[key] == 1}


def find_background_index(classes: Sequence[str]) -> int | None:
    """Return the index in `classes` of BACKGROUND_CLASS, in any spelling, or None if it has none."""
    [name] = match_class_names([BACKGROUND_CLASS], classes)
    return classes.index(name) if name in classes else None
