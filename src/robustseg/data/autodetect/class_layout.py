"""Merging the layouts of several sets of binary masks into one layout with a file for each class."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import combinations

from robustseg.data.annotations.class_masks import ClassMaskAnnotation
from robustseg.data.autodetect.context import DetectionContext
from robustseg.data.autodetect.mask_layout import MASK_PATH_REGEX, OVERLAY_PATH_REGEX
from robustseg.data.autodetect.mask_sets import MaskSet
from robustseg.data.label_mapping import BACKGROUND_LABELS
from robustseg.data.schema import CLASS_PLACEHOLDER, ConfigContent
from robustseg.data.valid_masks import get_labels
from robustseg.errors import UserError
from robustseg.formats.images import ImagePage

_ANNOTATOR_REGEX = re.compile(
    "(?<![a-z])(annotator|observer|rater|grader|reader|expert|manual)", re.IGNORECASE
)
_DERIVED_MASK_REGEX = re.compile(
    "(?<![a-z])(edge|boundar|contour|outline|instance|skeleton|cent(er|re)line)", re.IGNORECASE
)
_MAX_COMPARED_SETS = 6


def merge_class_layouts(layouts: Sequence[ConfigContent]) -> ConfigContent | None:
    """Return a layout with `{class}` in place of the words in which `layouts` differ, or None."""
    merged, labels = dict(layouts[0]), None
    for key in ("masks", "mask_prefix", "mask_suffix", "image_prefix", "image_suffix"):
        texts = [layout.get(key, "") for layout in layouts]
        if len(set(texts)) == 1:
            continue
        template, words = _factor_texts(texts)
        if key.startswith("mask") and labels in (None, words):
            merged[key], labels = template, words
        elif key == "mask_suffix":  # The directory names the class, and the suffix abbreviates it.
            merged[key] = sorted(set(texts))
        else:
            return None
    if not labels or not all(re.fullmatch(r"[^/*{]+", label) for label in labels):
        return None
    return merged | {"unannotated": BACKGROUND_LABELS[0], "classes": None}  # Each label is a class.


def detect_class_labels(context: DetectionContext, content: ConfigContent) -> list[str]:
    """Return the labels that `content` matches; none unless they are distinct classes with binary masks."""
    try:
        samples = context.list_samples(content)
    except UserError:
        return []
    masks_by_label: dict[str, dict[ImagePage, ImagePage]] = defaultdict(dict)
    for sample in samples:
        annotation = get_labels(sample.annotation)
        if isinstance(annotation, ClassMaskAnnotation):
            for layer in annotation.layers:
                masks_by_label[layer.label][sample.page] = ImagePage(layer.file, sample.page_index)
    # Words such as "masks", "edges" and "rater2" name a role or an annotator, and not a class.
    role_regexes = MASK_PATH_REGEX, OVERLAY_PATH_REGEX, _DERIVED_MASK_REGEX, _ANNOTATOR_REGEX
    if any(regex.search(label) for label in masks_by_label for regex in role_regexes):
        return []
    mask_sets = [MaskSet(label, masks) for label, masks in masks_by_label.items()]
    if not all(mask_set.is_binary for mask_set in mask_sets) or any(
        first.measure_overlap(second).is_same_class
        for first, second in combinations(mask_sets[:_MAX_COMPARED_SETS], 2)
    ):
        return []
    return sorted(masks_by_label)


def _factor_texts(texts: Sequence[str]) -> tuple[str, list[str]]:
    """Return the common first and last words of `texts` around `{class}`, and the rest of each text."""
    words = [re.split(r"([/_\-. ]|(?<=[a-z])(?=[A-Z]))", text) for text in texts]
    head = os.path.commonprefix(words)  # noqa: RUF071
    tail = os.path.commonprefix([text_words[len(head) :][::-1] for text_words in words])[::-1]  # noqa: RUF071
    labels = ["".join(text_words[len(head) : len(text_words) - len(tail)]) for text_words in words]
    return "".join([*head, CLASS_PLACEHOLDER, *tail]), labels
