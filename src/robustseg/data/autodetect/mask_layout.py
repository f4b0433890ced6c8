"""Detecting which image files are masks, and the config keys that pair them with their images."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import PurePosixPath

from robustseg.data.autodetect.context import DirectoryIndex
from robustseg.data.autodetect.mask_texture import Texture, measure_texture
from robustseg.data.autodetect.split_names import parametrize_split
from robustseg.data.file_index import get_basename, get_directory, strip_image_extension
from robustseg.data.schema import SPLIT_PLACEHOLDER, ConfigContent
from robustseg.data.subsampling import subsample_evenly
from robustseg.errors import UserError

OVERLAY_PATH_REGEX = re.compile(
    r"(?<![a-z])(vi[sz]|visuali[sz]\w*|overlay\w*|preview\w*|blend\w*)(?![a-z])", re.IGNORECASE
)
MASK_PATH_REGEX = re.compile(r"mask|label|annot|truth|seg|(?<![a-z])(gt|ann|lab|lbl)", re.IGNORECASE)
# A word starts with a letter, or is an ordinal such as "2ndObserver".
_LAST_WORD_REGEXES = (
    re.compile(r"([_\-. ]|(?<=\d))[A-Za-z][A-Za-z0-9]*$"),
    re.compile(r"[_\-. ]\d+[A-Za-z]{2}[A-Za-z0-9]*$"),
    re.compile(r"_0000$"),  # The first channel of an image in nnU-Net.
)
_MAX_SUFFIX_WORDS = 4  # As in ISIC's "_attribute_milia_like_cyst".

_MASK_FLATNESS_THRESHOLD = 0.5
_SAMPLE_COUNT = 60
_SAMPLES_PER_DIRECTORY = 4
_MAX_FILES_PER_STEM = 200
_MAX_IMAGE_CANDIDATES = 8  # For each mask.
_MAX_LAYOUTS = 24


class MaskLayoutFinder:
    """Proposes layouts for the image files in `directory`, from the names and pixels of a sample of them."""

    def __init__(self, directory: DirectoryIndex) -> None:
        self._root, self._files = directory.root, directory.image_files
        self._textures: dict[str, Texture] = {}
        self._files_by_stem: dict[str, list[str]] = defaultdict(list)
        for file in self._files:
            for stem in _list_stem_variants(file):
                self._files_by_stem[stem].append(file)

    def find_layouts(self, allow_flat_images: bool = False) -> list[ConfigContent]:
        """Return config keys that pair images with masks, the most frequent first.

        With `allow_flat_images`, an image may be as flat as a mask, as scans and screenshots are.
        """
        pairs = [
            (image, mask)
            for mask in self._sample_files()
            if self.get_texture(mask).flatness > _MASK_FLATNESS_THRESHOLD
            for image in self._find_images(mask, allow_flat_images)
        ]
        votes, swapped_votes = _count_layouts(pairs), _count_layouts([(mask, image) for image, mask in pairs])
        # Individual pairs of flat files may disagree about which file is the mask.
        return [
            dict(items) for items, count in votes.most_common(_MAX_LAYOUTS) if count >= swapped_votes[items]
        ]

    def _sample_files(self) -> list[str]:
        """Cover each directory and extension, with consecutive files since images and masks may alternate."""
        groups: dict[tuple[str, str], list[str]] = defaultdict(list)
        for file in self._files:
            groups[get_directory(file), file.rpartition(".")[2]].append(file)
        files = subsample_evenly(self._files, _SAMPLE_COUNT)
        for group in subsample_evenly(list(groups.values()), _SAMPLE_COUNT):
            files += group[:_SAMPLES_PER_DIRECTORY]
        return list(dict.fromkeys(files))

    def _find_images(self, mask: str, allow_flat_images: bool) -> list[str]:
        """Return the nearest files that may be the image of `mask`. They may include overlays."""
        mask_directories = set(mask.split("/")[:-1])

        def count_shared_directories(file: str) -> int:
            return len(mask_directories & set(file.split("/")))

        for stem in _list_stem_variants(mask):
            candidates = [file for file in self._files_by_stem[stem] if file != mask]
            if len(candidates) > _MAX_FILES_PER_STEM:
                continue
            candidates.sort(key=lambda file: (-count_shared_directories(file), len(file)))
            images = [
                file
                for file in candidates[:_MAX_IMAGE_CANDIDATES]
                if self._is_plausible_image(file, mask, allow_flat_images)
            ]
            if images:
                max_shared_count = count_shared_directories(images[0])
                return [file for file in images if count_shared_directories(file) == max_shared_count]
        return []

    def _is_plausible_image(self, file: str, mask: str, allow_flat_images: bool) -> bool:
        if not allow_flat_images:
            return self.get_texture(file).flatness <= _MASK_FLATNESS_THRESHOLD
        if OVERLAY_PATH_REGEX.search(file):
            return False
        # A keyword that occurs in both paths does not identify the mask.
        file_keywords, mask_keywords = (
            Counter(MASK_PATH_REGEX.findall(path.lower())) for path in (file, mask)
        )
        if file_keywords != mask_keywords:
            return file_keywords < mask_keywords
        texture, mask_texture = self.get_texture(file), self.get_texture(mask)
        # A bilevel scan has fewer values than its mask, but more edges.
        return texture.value_count > 4 * mask_texture.value_count or (
            texture.flatness < mask_texture.flatness and mask_texture.value_count <= 4 * texture.value_count
        )

    def get_texture(self, file: str) -> Texture:
        """Return the cached texture of `file`, a path relative to the directory."""
        if file not in self._textures:
            try:
                self._textures[file] = measure_texture(self._root / file)
            except UserError:  # `check` reports it.
                self._textures[file] = Texture(0, 0)
        return self._textures[file]


def _list_stem_variants(file: str) -> list[str]:
    """Return the stem of `file` without up to one leading word and some trailing ones, longest first."""
    stem = strip_image_extension(get_basename(file))
    starts = {0, *(match.end() for match in re.finditer(r"^[A-Za-z]+[_\-. ]?", stem))}
    ends = {len(stem)}
    for _ in range(_MAX_SUFFIX_WORDS):
        matches = (regex.search(stem[:end]) for end, regex in product(ends, _LAST_WORD_REGEXES))
        ends = ends | {match.start() for match in matches if match}
    variants = {stem[start:end] for start, end in product(starts, ends) if start < end}
    return sorted(variants, key=lambda variant: (-len(variant), variant))


def _count_layouts(pairs: Sequence[tuple[str, str]]) -> Counter[tuple[tuple[str, str], ...]]:
    """Return, for the items of each layout, how many image and mask `pairs` it matches."""
    return Counter(tuple(layout.items()) for image, mask in pairs for layout in _infer_layouts(image, mask))


def _infer_layouts(image: str, mask: str) -> Iterator[ConfigContent]:
    """Yield each layout under which the files `image` and `mask` have the same sample key."""
    common_stem = next(stem for stem in _list_stem_variants(mask) if stem in _list_stem_variants(image))
    affixes: ConfigContent = {}
    for role, file in (("image", image), ("mask", mask)):
        prefix, _, suffix = strip_image_extension(get_basename(file)).partition(common_stem)
        affixes |= {f"{role}_prefix": prefix, f"{role}_suffix": suffix}
    image_parts, mask_parts = (
        list(PurePosixPath(parametrize_split(get_directory(file))[0]).parts) for file in (image, mask)
    )
    # Common trailing directories are part of the sample key.
    while (
        image_parts
        and mask_parts
        and image_parts[-1] == mask_parts[-1]
        and SPLIT_PLACEHOLDER not in mask_parts[-1]
    ):
        del image_parts[-1], mask_parts[-1]
    if image_parts == mask_parts and not any(affixes.values()):
        affixes["mask_suffix"] = PurePosixPath(mask).suffix
    affixes = {key: value for key, value in affixes.items() if value}
    yield {"images": "/".join(image_parts) or ".", "masks": "/".join(mask_parts) or ".", **affixes}
    # A directory in both paths may be one of many, such as one for each recording.
    for shared_part in set(image_parts) & set(mask_parts):
        wildcard = re.sub(r"\d+", "*", shared_part) if SPLIT_PLACEHOLDER in shared_part else "*"
        if wildcard != shared_part:
            images, masks = (
                "/".join(wildcard if part == shared_part else part for part in parts)
                for parts in (image_parts, mask_parts)
            )
            yield {"images": images, "masks": masks, **affixes}
