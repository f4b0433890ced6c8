"""A `torch.utils.data.Dataset` as a source of training data.

Its items are written to a temporary data set. The scan, the fingerprints for resuming, the samplers and the
worker processes then treat it as any other.
"""

import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence, Sized
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch.utils.data import Dataset, IterableDataset

from robustseg.data.schema import DATASET_CONFIG_FILENAME
from robustseg.errors import UserError
from robustseg.formats.atomic import translate_disk_full_error
from robustseg.formats.bands import MAX_BANDS, RGB_CHANNEL_COUNT
from robustseg.formats.masks import IGNORE_INDEX
from robustseg.formats.paths import PathLike, ensure_list
from robustseg.formats.yaml_files import serialize_yaml
from robustseg.system.console import track_progress

type Source = PathLike | Dataset[Any] | Mapping[str, Dataset[Any]]

_SPLITS = ("train", "val")


@contextmanager
def write_torch_sources(
    data: Source | Sequence[Source], classes: Sequence[str] | None
) -> Iterator[list[PathLike]]:
    """Yield a path for each source in `data`: a temporary one for a torch data set of `classes`."""
    sources: list[Any] = [data] if isinstance(data, Dataset | Mapping) else ensure_list(data)
    if classes is not None and all(map(_is_path, sources)):
        raise UserError(
            f"`classes` applies to a torch Dataset. List the classes of a directory in its "
            f"{DATASET_CONFIG_FILENAME}."
        )
    with ExitStack() as stack:
        paths: list[PathLike] = []
        for source in sources:
            if _is_path(source):
                paths.append(source)
            else:
                directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="robustseg-")))
                _write_source(source, classes, directory)
                paths.append(directory)
        yield paths


def _is_path(source: object) -> bool:
    return isinstance(source, str | os.PathLike)


def _write_source(source: Any, classes: Sequence[str] | None, directory: Path) -> None:
    datasets = dict(source) if isinstance(source, Mapping) else {"train": source}
    if "train" not in datasets or datasets.keys() - _SPLITS:
        raise UserError(f"`data` has the splits {list(datasets)}. Pass 'train', and optionally 'val'.")
    for dataset in datasets.values():
        if not (isinstance(dataset, Dataset) and isinstance(dataset, Sized)) or isinstance(
            dataset, IterableDataset
        ):
            raise UserError(
                f"`data` contains a {type(dataset).__name__}. Pass a path, or a map-style torch Dataset with "
                "a length, whose items are (image, mask)."
            )
    name = type(datasets["train"]).__name__
    if not classes or isinstance(classes, str):
        raise UserError(f"{name} needs the name of each label, as in classes=['background', 'road'].")
    has_floats = False
    for split, dataset in datasets.items():
        if not len(dataset):
            raise UserError(f"The '{split}' split, a {type(dataset).__name__}, is empty.")
        with translate_disk_full_error(directory):
            has_floats |= _write_items(dataset, len(classes), directory / split)
    # Without `{split}`, the data set gets the automatic validation split.
    prefix = "{split}" if isinstance(source, Mapping) else "train"
    config = {"name": name, "images": f"{prefix}/images", "masks": f"{prefix}/masks"}
    ranges = {"intensity_range": [0, 1]} if has_floats else {}
    text = serialize_yaml(config | ranges | {"classes": list(classes), "ignore": [IGNORE_INDEX]})
    (directory / DATASET_CONFIG_FILENAME).write_text(text, encoding="utf-8")


def _write_items(dataset: Any, class_count: int, directory: Path) -> bool:
    """Write the items of `dataset` to `directory`, and return whether an image has float samples."""
    import tifffile  # Slow to import.

    name, has_floats = type(dataset).__name__, False
    for subdirectory in ("images", "masks"):
        (directory / subdirectory).mkdir(parents=True)
    for index in track_progress(range(len(dataset)), f"Reading {name}", len(dataset)):
        match dataset[index]:
            case [image, mask] | {"image": image, "mask": mask}:
                label = f"{name}[{index}]"
                image, mask = _convert_image(image, label), _convert_mask(mask, class_count, label)
            case item:
                raise UserError(
                    f"{name}[{index}] is a {type(item).__name__}. "
                    "Return (image, mask), or a dict with the keys 'image' and 'mask'."
                )
        if image.shape[:2] != mask.shape:
            raise UserError(
                f"{label} has an image of {image.shape[:2]} and a mask of {mask.shape}. Match them."
            )
        has_floats |= image.dtype.kind == "f"
        is_rgb = image.shape[2:] == (RGB_CHANNEL_COUNT,)
        tifffile.imwrite(
            directory / f"images/{index:08}.tif",
            image,
            photometric="rgb" if is_rgb else "minisblack",
            planarconfig="contig" if image.ndim == 3 else None,
            compression="zlib",
            compressionargs={"level": 1},
        )
        Image.fromarray(mask).save(directory / f"masks/{index:08}.png")
    return has_floats


def _convert_image(image: object, label: str) -> NDArray[Any]:
    """Return `image`, the image of the item `label`, as H × W or H × W × C samples."""
    if isinstance(image, torch.Tensor):
        image = (image.float() if image.is_floating_point() else image).numpy(force=True)
        image = np.moveaxis(image, 0, -1) if image.ndim == 3 else image
    elif isinstance(image, Image.Image) and image.mode in ("P", "LA", "RGBA", "CMYK", "YCbCr"):
        image = image.convert("RGB")
    samples = np.asarray(image)
    if samples.dtype.kind not in "uif" or samples.ndim not in (2, 3) or samples.shape[2:] > (MAX_BANDS,):
        raise UserError(
            f"The image of {label} cannot be read as up to {MAX_BANDS} channels. Return a PIL image, an "
            "H × W × C array or a C × H × W tensor."
        )
    if samples.dtype.kind == "f":
        if not 0 <= samples.min() <= samples.max() <= 1:
            raise UserError(
                f"The image of {label} has values from {samples.min():g} to {samples.max():g}. Return floats "
                "from 0 to 1, or integers: the model does its own normalisation."
            )
        is_gray_or_rgb = samples.shape[2:] in ((), (1,), (RGB_CHANNEL_COUNT,))
        # Other bands keep their type, so that the model stores their range for float arrays and files.
        samples = np.rint(255 * samples).astype(np.uint8) if is_gray_or_rgb else samples.astype(np.float32)
    return samples[..., 0] if samples.shape[2:] == (1,) else samples


def _convert_mask(mask: object, class_count: int, label: str) -> NDArray[np.uint8]:
    """Return `mask`, the mask of the item `label`, as H × W indices below `class_count`, or IGNORE_INDEX."""
    labels = mask.numpy(force=True) if isinstance(mask, torch.Tensor) else np.asarray(mask)
    labels = labels[0] if labels.ndim == 3 and len(labels) == 1 else labels
    if labels.ndim != 2 or labels.dtype.kind not in "buif":
        raise UserError(f"The mask of {label} has the shape {labels.shape}. Return H × W class indices.")
    labels = np.where(labels < 0, np.uint8(IGNORE_INDEX), labels)
    if unknown_labels := np.setdiff1d(labels, [*range(class_count), IGNORE_INDEX]).tolist():
        raise UserError(
            f"The mask of {label} has the value {unknown_labels[0]:g}, but there are {class_count} classes. "
            f"Return indices into `classes`, and {IGNORE_INDEX} or a negative value for a pixel to ignore."
        )
    return labels.astype(np.uint8)
