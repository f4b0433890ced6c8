"""Which evaluation images a model was trained on, with or without their labels."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from robustseg.data.hashing import hash_page
from robustseg.data.samples import Sample
from robustseg.errors import UserError, format_argument, suggest_choice
from robustseg.formats.metadata import ModelMetadata
from robustseg.formats.selection import SELECTION_FILENAME, read_selection
from robustseg.system.threads import IO_THREAD_COUNT, map_prefetched

type TrainingUse = Literal["labelled", "unlabelled"]

# The training images that each value of `exclude_trained_on` excludes.
EXCLUDED_USES: dict[str, tuple[TrainingUse, ...]] = {
    "labelled": ("labelled",),
    "all": ("labelled", "unlabelled"),
}


class TrainingImages:
    """The images that the model of `metadata`, its base model or its teacher was trained on."""

    def __init__(self, metadata: ModelMetadata) -> None:
        self._use_by_hash: dict[str, TrainingUse] = dict.fromkeys(metadata.training_images, "labelled")
        self._use_by_hash.update((digest, "unlabelled") for digest in metadata.unlabelled_images)
        self._has_unlabelled_images = bool(metadata.unlabelled_images)
        self._source_hashes: dict[Path, dict[Path, str]] = {}  # By the directory of a selection.

    def find_use(self, sample: Sample) -> TrainingUse | None:
        """Return how training used the image of `sample`, or None if no training image has its content."""
        if use := self._use_by_hash.get(hash_page(sample.page)):
            return use
        # A frame that `select` extracted has another hash than the video that adaptation sampled.
        directory = sample.image.parent.parent
        if self._has_unlabelled_images and directory not in self._source_hashes:
            self._source_hashes[directory] = _read_source_hashes(directory)
        source_hash = self._source_hashes.get(directory, {}).get(sample.image, "")
        return "unlabelled" if self._use_by_hash.get(source_hash) == "unlabelled" else None

    def filter_samples(self, samples: Sequence[Sample], exclusion: str | None) -> Sequence[Sample]:
        """Return `samples` without those that `exclusion`, a key of `EXCLUDED_USES` or None, excludes."""
        if exclusion is None:
            return samples
        uses = map_prefetched(self.find_use, samples, IO_THREAD_COUNT)
        return [
            sample for sample, use in zip(samples, uses, strict=True) if use not in EXCLUDED_USES[exclusion]
        ]


def _read_source_hashes(directory: Path) -> dict[Path, str]:
    """Return the hash of the source file of each image, if `select` wrote `directory`."""
    if not (directory / SELECTION_FILENAME).is_file():
        return {}
    return {directory / image.image: image.source_sha256 for image in read_selection(directory).images}


def validate_exclusion(exclusion: str) -> None:
    """Raise `UserError` unless `exclusion` is a valid value of `exclude_trained_on`."""
    if exclusion not in EXCLUDED_USES:
        hint = suggest_choice(str(exclusion), EXCLUDED_USES)
        raise UserError(f"{format_argument('exclude_trained_on')} cannot be '{exclusion}'. {hint}")
