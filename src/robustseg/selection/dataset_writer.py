"""Writing selected frames and their pre-labels as a data set."""

import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from robustseg.data.annotations.base import TableWriter
from robustseg.data.annotations.registry import SOURCE_CLASSES, get_writer_classes
from robustseg.data.schema import DATASET_CONFIG_FILENAME, ConfigContent
from robustseg.errors import UserError, suggest_choice
from robustseg.formats.class_names import BACKGROUND_CLASS
from robustseg.formats.images import IMAGE_SUFFIXES, ImagePage, Pixels
from robustseg.formats.intensity import SampleArray
from robustseg.formats.masks import IGNORE_INDEX
from robustseg.formats.provenance import MODEL_LABELLED_TAG
from robustseg.formats.yaml_files import serialize_yaml
from robustseg.inference.model import Model
from robustseg.selection.frames import PoolFrame

IMAGE_DIRECTORY = "images"

_MAX_STEM_BYTES = 200  # Most file systems limit a name to 255 bytes.
# Directory separators, and characters that Windows, XML or UTF-8 do not allow in a name.
_UNPORTABLE_CHARACTERS = re.compile(r'[/\\:*?"<>|\x00-\x1f\ud800-\udfff]')


def require_label_format(format_name: str) -> None:
    """Raise UserError unless `format_name` is an annotation format that can be written."""
    if format_name not in (writer_classes := get_writer_classes()):
        raise UserError(f"Unknown format '{format_name}'. {suggest_choice(format_name, writer_classes)}")


class DatasetWriter:
    """Writes frames and the masks of `model`, in the format `format_name`, to the empty `directory`."""

    def __init__(self, directory: Path, model: Model, format_name: str) -> None:
        self._directory, self._model, self._format_name = directory, model, format_name
        self._writer = get_writer_classes()[format_name](model.classes, model.colours)
        self._bands = model.input_format.bands
        self._table_entries: dict[str, Any] = {}
        self._folded_stems: set[str] = set()  # The file systems of macOS and Windows ignore case.

    @property
    def label_path(self) -> str:
        """The file or directory of the labels, relative to the data set."""
        return self._writer.filename if isinstance(self._writer, TableWriter) else self._writer.directory

    def write_sample(self, frame: PoolFrame, mask: Pixels) -> str:
        """Write `frame` and its pre-label `mask`, and return the image's path relative to the data set."""
        stem = self._choose_stem(frame)
        image_name = _write_image(frame, self._prepare_path(f"{IMAGE_DIRECTORY}/{stem}"), self._bands).name
        label = self._writer.encode_with_image(mask, image_name, frame.pixels)
        if isinstance(self._writer, TableWriter):
            self._table_entries[image_name] = label
        else:
            self._prepare_path(f"{self.label_path}/{stem}{self._writer.suffix}").write_bytes(label)
        return f"{IMAGE_DIRECTORY}/{image_name}"

    def write_shared_files(self, val_share: float) -> None:
        """Write the files that cover all samples, including a dataset config with `val_share`."""
        for name, content in self._writer.encode_shared_files().items():
            self._prepare_path(name).write_bytes(content)
        if isinstance(self._writer, TableWriter):
            table = self._writer.table_class(self._directory / self.label_path)
            table.write_changes(self._table_entries, {"classes": self._model.classes})
        text = (
            f"# {MODEL_LABELLED_TAG}: correct the labels in {self.label_path} before you use them.\n"
            f"{serialize_yaml(self._build_config())}"
            f"val_share: {val_share:g}  # With 0, both `train` and `evaluate` use all images.\n"
        )
        (self._directory / DATASET_CONFIG_FILENAME).write_text(text, encoding="utf-8")

    def _build_config(self) -> ConfigContent:
        classes = self._model.classes
        (path_key,) = (
            source.path_key for source in SOURCE_CLASSES if source.format_name == self._format_name
        )
        config: ConfigContent = {"images": IMAGE_DIRECTORY, path_key: self.label_path}
        if self._bands:
            config["bands"] = list(self._bands)
        if path_key == "masks":
            config["ignore"] = [IGNORE_INDEX]
        elif BACKGROUND_CLASS in classes:
            config |= {"unannotated": BACKGROUND_CLASS, "unannotated_images": "negative"}
        else:  # Simplified polygons leave gaps between them.
            config["unannotated"] = "ignore"
        colors = dict(zip(classes, self._model.colours, strict=True))
        return config | {"annotation_format": self._format_name, "classes": classes, "colours": colors}

    def _choose_stem(self, frame: PoolFrame) -> str:
        """Return a unique stem without directories, since labelling tools import flat lists of files."""
        name = _UNPORTABLE_CHARACTERS.sub("_", frame.file.get_frame_name(frame.frame_index).stem)
        if name.lower().endswith(IMAGE_SUFFIXES):  # The readers of labels would strip it as an extension.
            name = "_".join(name.rsplit(".", 1))
        stem = name = name.encode()[-_MAX_STEM_BYTES:].decode(errors="ignore").lstrip(".")
        number = 1
        while stem.casefold() in self._folded_stems:
            number += 1
            stem = f"{name}_{number}"
        self._folded_stems.add(stem.casefold())
        return stem

    def _prepare_path(self, relative_path: str) -> Path:
        (path := self._directory / relative_path).parent.mkdir(parents=True, exist_ok=True)
        return path


def _write_image(frame: PoolFrame, path_without_suffix: Path, bands: Sequence[int] | None) -> Path:
    """Write `frame` losslessly, with its sample type and its `bands`, and return its path.

    A single image is copied.
    """
    source_path = frame.file.path
    if frame.frame_index is None:
        return shutil.copyfile(source_path, Path(f"{path_without_suffix}{source_path.suffix}"))
    samples_hwc: SampleArray | None = frame.video_rgb
    if samples_hwc is None:
        # Lower bands are included, so that each band keeps its number.
        samples_hwc = ImagePage(source_path, frame.frame_index).decode(bands and range(1, max(bands) + 1))
    is_rgb = samples_hwc.shape[2] == 3
    if samples_hwc.dtype == "uint8" and (is_rgb or samples_hwc.shape[2] == 1):
        path = Path(f"{path_without_suffix}.png")
        Image.fromarray(samples_hwc if is_rgb else samples_hwc[..., 0]).save(path)
        return path
    import tifffile  # Slow to import.

    path = Path(f"{path_without_suffix}.tif")
    if samples_hwc.shape[2] == 1:
        tifffile.imwrite(path, samples_hwc[..., 0], photometric="minisblack")
    else:
        photometric = "rgb" if is_rgb else "minisblack"
        tifffile.imwrite(path, samples_hwc, photometric=photometric, planarconfig="contig")
    return path
