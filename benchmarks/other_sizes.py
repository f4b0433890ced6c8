"""A model's foreground mIoU on crops, mosaics and rescaled images, at automatic and manual input sizes.

The images of the `val` split are first brought to one size with the training images' median pixel count.
"""

import argparse
import tempfile
from collections.abc import Iterator
from itertools import batched, product
from pathlib import Path

import numpy as np
import yaml
from common import describe_machine
from PIL import Image

import robustseg
from robustseg.data.dataset import Dataset
from robustseg.data.subsampling import subsample_evenly
from robustseg.formats.sizes import MIN_INPUT_PIXELS, compute_input_size, get_size, resize_image, resize_mask

GRID = 3  # Crops and mosaics have GRID × GRID parts.
type Pair = tuple[np.ndarray, np.ndarray]


def resize_pair(pair: Pair, height: int, width: int) -> Pair:
    """Return the image and the mask in `pair` at `height` × `width`."""
    return resize_image(pair[0], (height, width)), resize_mask(pair[1], (height, width))


def iter_variants(pairs: list[Pair]) -> Iterator[tuple[str, list[Pair], list[float]]]:
    """Yield each variant's name, its samples from equal-sized `pairs`, and multiples of `resize` to try."""
    height, width = get_size(pairs[0][1])
    part_height, part_width = height // GRID, width // GRID
    smaller, larger = [GRID**-2, 1 / GRID, 1], [1, GRID, GRID**2]
    windows = [
        np.s_[row * part_height : (row + 1) * part_height, column * part_width : (column + 1) * part_width]
        for row, column in product(range(GRID), repeat=2)
    ]
    yield "crops", [(rgb[window], mask[window]) for rgb, mask in pairs for window in windows], smaller
    yield "thumbnails", [resize_pair(pair, part_height, part_width) for pair in pairs], smaller

    def join_parts(parts: tuple[np.ndarray, ...]) -> np.ndarray:
        return np.vstack([np.hstack(row) for row in batched(parts, GRID, strict=True)])

    groups = (zip(*group, strict=True) for group in batched(pairs, GRID**2, strict=True))
    yield "mosaics", [(join_parts(images), join_parts(masks)) for images, masks in groups], larger
    yield "enlargements", [resize_pair(pair, GRID * height, GRID * width) for pair in pairs], larger[:2]


def write_dataset(directory: Path, pairs: list[Pair], classes: list[str]) -> Path:
    """Write `pairs` as the `val` split of a data set with `classes` in `directory`, and return that path."""
    for kind, arrays in zip(("images", "masks"), zip(*pairs, strict=True), strict=True):
        (directory / kind / "val").mkdir(parents=True)
        for index, array in enumerate(arrays):
            Image.fromarray(array).save(directory / kind / "val" / f"{index:04}.png", compress_level=1)
    config = {"images": "images/{split}", "masks": "masks/{split}", "classes": classes}
    (directory / "dataset.yaml").write_text(yaml.safe_dump(config), encoding="utf-8")
    return directory


def compute_score(model: robustseg.Model, data: Path) -> tuple[float, int]:
    """Return the foreground mIoU of `model` on `data`, and the input pixel count that it has used."""
    result = robustseg.evaluate(model, data)
    [resize] = result.protocol.selected_resizes.get(data.name, {"": model.resize}).values()
    return result.datasets[data.name].foreground_miou, resize


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("data", nargs="+", type=Path)
    parser.add_argument("--mosaics", type=int, default=2, help="Each one adds nine images.")
    arguments = parser.parse_args()
    model = robustseg.load(arguments.model)
    print(describe_machine())
    print("| Data set | Images | Automatic (multiple of `resize`) | Manual, by multiple |\n|---|---|--:|---|")
    for dataset in map(Dataset, arguments.data):
        samples = subsample_evenly(dataset.list_samples("val"), GRID**2 * arguments.mosaics)
        pairs = [sample.read() for sample in samples[: len(samples) // GRID**2 * GRID**2]]
        size = compute_input_size(get_size(pairs[0][1]), model.metadata.scale.median_pixel_count)
        for name, variant_pairs, multiples in iter_variants([resize_pair(pair, *size) for pair in pairs]):
            with tempfile.TemporaryDirectory() as directory:
                data = write_dataset(Path(directory, name), variant_pairs, dataset.classes)
                score, selected_resize = compute_score(model, data)
                cells = []
                for multiple in multiples:
                    resize = max(round(multiple * model.resize), MIN_INPUT_PIXELS)
                    if not np.isclose(resize, selected_resize, rtol=0.05):
                        manual_score, _ = compute_score(robustseg.load(arguments.model, resize=resize), data)
                        cells.append(f"{manual_score:.1f} ({multiple:.2g})")
            automatic_cell = f"{score:.1f} ({selected_resize / model.resize:.2g})"
            print(f"| {dataset.name} | {name} | {automatic_cell} | {', '.join(cells)} |", flush=True)


if __name__ == "__main__":
    robustseg.enable_heap_tuning()  # As the CLI does.
    main()
