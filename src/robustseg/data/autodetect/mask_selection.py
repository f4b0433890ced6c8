"""Choosing among the layouts of mask files: the labels, a field of view, and any alternatives."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from robustseg.data.autodetect.class_layout import detect_class_labels, merge_class_layouts
from robustseg.data.autodetect.context import DetectionContext
from robustseg.data.autodetect.mask_layout import OVERLAY_PATH_REGEX, MaskLayoutFinder
from robustseg.data.autodetect.mask_sets import VALID_MASK_PATH_REGEX, MaskSet
from robustseg.data.autodetect.split_names import add_split_keys
from robustseg.data.file_index import get_directory
from robustseg.data.schema import ConfigContent
from robustseg.errors import UserError, format_truncated_list
from robustseg.formats.images import ImagePage
from robustseg.formats.mask_decoding import is_jpeg

# Files that data sets provide in addition to their semantic masks and their RGB images.
_AUXILIARY_MASK_REGEX = re.compile(
    f"instance|object|panoptic|colou?r|rgb|vis|depth|edge|boundar|contour|{VALID_MASK_PATH_REGEX.pattern}",
    re.IGNORECASE,
)
_AUXILIARY_IMAGE_REGEX = re.compile("depth|disparity|normal|flow|thumb|right", re.IGNORECASE)
_MASK_KEYS = ("masks", "mask_prefix", "mask_suffix")
_MAX_FIELD_OF_VIEW_IOU = 0.8  # With the labels. More is a second version of them.
_MIN_LABELS_INSIDE_FRACTION = 0.5  # Of the labelled pixels, inside a field of view.


class _RankedLayout(NamedTuple):
    """The fields before `content` are the sort key, and lower is better."""

    uses_overlays: bool  # Images with the labels drawn on them would leak the labels to the model.
    negative_sample_count: int
    has_bilevel_images: bool  # They may be the masks of another class.
    auxiliary_count: int
    has_jpeg_masks: bool
    key_count: int
    has_wildcard: bool
    images: str  # A glob pattern, for messages.
    masks: str
    content: ConfigContent  # Without the keys of `add_split_keys`.
    mask_set: MaskSet


def select_mask_layout(context: DetectionContext) -> ConfigContent | None:
    """Return the best layout of the files in `context`, or None. Alternatives are added to its warnings."""
    finder = MaskLayoutFinder(context.directory)
    selector = _LayoutSelector(context, finder)
    for allow_flat_images in (False, True):
        layouts = selector.rank_layouts(finder.find_layouts(allow_flat_images))
        if layouts and not layouts[0].uses_overlays:
            break
    else:
        return None
    if allow_flat_images:
        context.warnings.append(
            f"The images, {layouts[0].images}, have flat regions, as masks do. Check that they are not "
            f"swapped with the masks, {layouts[0].masks}."
        )
    return selector.combine_layouts(layouts)


class _LayoutSelector:
    """Ranks and combines layouts of the files in `context`, and appends its assumptions to the warnings."""

    def __init__(self, context: DetectionContext, finder: MaskLayoutFinder) -> None:
        self._context, self._finder, self._warnings = context, finder, context.warnings
        self._directories = sorted({get_directory(file) for file in context.directory.image_files})

    def rank_layouts(self, layouts: Sequence[ConfigContent]) -> list[_RankedLayout]:
        """Return the `layouts` that have samples, best first."""
        ranked = []
        for layout in layouts:
            images, masks = _format_pattern(layout, "image"), _format_pattern(layout, "mask")
            content = add_split_keys(layout, self._directories)
            with suppress(UserError):
                if not (samples := self._context.list_samples(content)):
                    continue
                pages = {
                    sample.page: ImagePage(sample.annotation.file, sample.page_index) for sample in samples
                }
                first_image = samples[0].image.relative_to(self._context.directory.root).as_posix()
                ranked.append(
                    _RankedLayout(
                        uses_overlays=bool(OVERLAY_PATH_REGEX.search(images)),
                        negative_sample_count=-len(samples),
                        has_bilevel_images=self._finder.get_texture(first_image).value_count <= 2,
                        auxiliary_count=bool(_AUXILIARY_MASK_REGEX.search(masks))
                        + bool(_AUXILIARY_IMAGE_REGEX.search(images)),
                        has_jpeg_masks=is_jpeg(samples[0].annotation.file),
                        key_count=len(content),
                        has_wildcard="*" in layout["masks"],
                        images=images,
                        masks=masks,
                        content=layout,
                        mask_set=MaskSet(masks, pages),
                    )
                )
        return sorted(ranked, key=lambda layout: layout[:-2])

    def combine_layouts(self, layouts: Sequence[_RankedLayout]) -> ConfigContent:
        """Return the config keys for the images of the first ranked layout, with all their masks."""
        candidates = _list_distinct_mask_sets(layouts)
        field_of_view, label_layouts = _separate_field_of_view(candidates)
        best = label_layouts[0]
        self._warn_about_tied_layouts(best, layouts, candidates)
        if len(label_layouts) > 1 and (content := self._combine_class_layouts(label_layouts, field_of_view)):
            return content
        content = self._add_valid_masks(best.content, field_of_view, [best])
        for alternative in label_layouts[1:]:
            self._warn_about_alternative(best, alternative, content)
        if field_of_view is None and best.mask_set.is_field_of_view:
            self._warnings.append(
                f"The masks, {best.masks}, may mark the field of view and not a class: their surround is "
                "always the same, or is blank in the images. Check the overlays that `check` saves."
            )
        return add_split_keys(_exclude_alternatives(content, best, label_layouts[1:]), self._directories)

    def _combine_class_layouts(
        self, layouts: Sequence[_RankedLayout], field_of_view: _RankedLayout | None
    ) -> ConfigContent | None:
        """Return the config keys that read `layouts` as one class each, or None if they are not classes."""
        if (merged := merge_class_layouts([layout.content for layout in layouts])) is None:
            return None
        warning_count = len(self._warnings)
        content = add_split_keys(self._add_valid_masks(merged, field_of_view, layouts), self._directories)
        if not (labels := detect_class_labels(self._context, content)):
            del self._warnings[warning_count:]
            return None
        self._warnings.append(
            f"Each of {format_truncated_list(labels)} is read as a class with its own mask files, and the "
            "smaller region is on top where they overlap. If they are annotators or versions of one class, "
            "replace {class} by one of them."
        )
        self._context.warn_unannotated_background()
        return content | {"classes": {label: [label] for label in labels}}

    def _add_valid_masks(
        self, content: ConfigContent, field_of_view: _RankedLayout | None, layouts: Sequence[_RankedLayout]
    ) -> ConfigContent:
        """Return `content` with `field_of_view` as `valid_masks`, if it covers all images of `layouts`."""
        if field_of_view is None:
            return content
        valid_layout = _align_keys(field_of_view.content, content)
        combined = _align_keys(content, valid_layout) | {
            f"valid_{key}": valid_layout[key] for key in _MASK_KEYS if key in valid_layout
        }
        images = {image for layout in layouts for image in layout.mask_set.masks}
        with suppress(UserError):
            samples = self._context.list_samples(add_split_keys(combined, self._directories))
            paired_images = {sample.page for sample in samples}
            if images <= paired_images & field_of_view.mask_set.masks.keys():
                self._warnings.append(
                    f"{field_of_view.masks} appear to mark the field of view, so pixels outside them are "
                    "ignored. If they are labels, move them from `valid_masks` to `masks`."
                )
                return combined
        self._warnings.append(
            f"{field_of_view.masks} appear to mark the field of view, but cannot be paired with every image, "
            "and are not used. If they are labels, set `masks` to them."
        )
        return content

    def _warn_about_alternative(
        self, best: _RankedLayout, alternative: _RankedLayout, content: ConfigContent
    ) -> None:
        """Name `alternative`, and the keys of `content` that would select it in place of `best`."""
        aligned, current = (
            add_split_keys(layout, self._directories)
            for layout in (_align_keys(alternative.content, content), content)
        )
        changes = [
            f"`{key}: {aligned.get(key, '')!r}`"
            for key in (*_MASK_KEYS, "image_prefix", "image_suffix")
            if aligned.get(key) != current.get(key)
        ]
        overlap = best.mask_set.measure_overlap(alternative.mask_set)
        agreement = f", which agree at {overlap.iou:.0%} IoU, as a second annotator's would"
        self._warnings.append(
            f"The masks are read from {best.masks}, but could also be {alternative.masks}"
            f"{agreement if overlap.is_same_class else ''}. To use those, set {' and '.join(changes)}."
        )

    def _warn_about_tied_layouts(
        self, best: _RankedLayout, layouts: Sequence[_RankedLayout], candidates: Sequence[_RankedLayout]
    ) -> None:
        """Name the images and masks of `layouts`, except `candidates`, with as many samples as `best`."""
        tied_layouts = [
            layout
            for layout in layouts
            if (layout.negative_sample_count, layout.has_bilevel_images, layout.has_wildcard)
            == (best.negative_sample_count, best.has_bilevel_images, best.has_wildcard)
        ]
        for key in ("images", "masks"):
            known_patterns = {getattr(layout, key) for layout in candidates}
            if alternatives := sorted({getattr(layout, key) for layout in tied_layouts} - known_patterns):
                self._warnings.append(
                    f"The {key} are read from {getattr(best, key)}, but could also be "
                    f"{format_truncated_list(alternatives)}."
                )


def _format_pattern(layout: ConfigContent, role: str) -> str:
    """Return the glob pattern of the files that have `role`, "image" or "mask", in `layout`."""
    return f"{layout[f'{role}s']}/{layout.get(f'{role}_prefix', '')}*{layout.get(f'{role}_suffix', '')}"


def _list_distinct_mask_sets(layouts: Sequence[_RankedLayout]) -> list[_RankedLayout]:
    """Return the best of `layouts` for each set of masks that belongs to the image directory of the first."""
    distinct: list[_RankedLayout] = []
    used_masks: set[ImagePage] = set()
    for layout in layouts:
        masks = layout.mask_set.masks
        has_same_images = layout.images == layouts[0].images or (
            layout.content["images"] == layouts[0].content["images"]
            and not masks.keys().isdisjoint(layouts[0].mask_set.masks)
        )
        if has_same_images and used_masks.isdisjoint(masks.values()):
            distinct.append(layout)
            used_masks.update(masks.values())
    return distinct


def _separate_field_of_view(
    layouts: Sequence[_RankedLayout],
) -> tuple[_RankedLayout | None, list[_RankedLayout]]:
    """Return the one of `layouts` that is a field of view around the labels of others, and those others."""
    others = [layout for layout in layouts if not layout.mask_set.is_field_of_view]
    for layout in layouts if others else ():
        if layout.mask_set.is_field_of_view:
            overlap = others[0].mask_set.measure_overlap(layout.mask_set)
            if (
                overlap.intersection >= _MIN_LABELS_INSIDE_FRACTION * overlap.first
                and overlap.iou < _MAX_FIELD_OF_VIEW_IOU
            ):
                return layout, [*others, *(other for other in layouts if other not in (layout, *others))]
    return None, list(layouts)


def _exclude_alternatives(
    content: ConfigContent, best: _RankedLayout, alternatives: Sequence[_RankedLayout]
) -> ConfigContent:
    """Return `content` with the images' extension in `image_suffix`, if unused masks would be images."""
    extensions = {image.file.suffix.lower() for image in best.mask_set.masks}
    image_directories = {image.file.parent for image in best.mask_set.masks}
    unused_files = [mask.file for layout in alternatives for mask in layout.mask_set.masks.values()]
    if len(extensions) > 1 or not any(
        file.parent in image_directories and file.suffix.lower() not in extensions for file in unused_files
    ):
        return content
    return content | {"image_suffix": content.get("image_suffix", "") + extensions.pop()}


def _align_keys(layout: ConfigContent, reference: ConfigContent) -> ConfigContent:
    """Return `layout` with the image affixes of `reference` where they are longer, for equal sample keys.

    The text that this removes from a key moves to the affixes of the masks.
    """
    aligned = dict(layout)
    prefix, suffix = reference.get("image_prefix", ""), reference.get("image_suffix", "")
    if extra := prefix[len(layout.get("image_prefix", "")) :]:
        aligned |= {"image_prefix": prefix, "mask_prefix": layout.get("mask_prefix", "") + extra}
    if extra := suffix[: max(0, len(suffix) - len(layout.get("image_suffix", "")))]:
        old = layout.get("mask_suffix", "")
        new = [extra + text for text in old] if isinstance(old, list) else extra + old
        aligned |= {"image_suffix": suffix, "mask_suffix": new}
    return aligned
