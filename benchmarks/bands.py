"""IoU of the default model on a generated set whose classes differ only in the fifth band."""

import argparse
import tempfile
from pathlib import Path

import cv2
import numpy as np
import tifffile
from common import describe_machine

import robustseg

IMAGE_COUNT, SIDE = 30, 160


def draw_blobs(rng: np.random.Generator, cell_count: int, channel_count: int) -> np.ndarray:
    """Return smooth noise from `rng`, with `cell_count` cells per side and `channel_count` channels."""
    cells = rng.normal(size=(cell_count, cell_count, channel_count))
    return np.atleast_3d(cv2.resize(cells, (SIDE, SIDE), interpolation=cv2.INTER_CUBIC))


def write_dataset(directory: Path) -> None:
    """Write 12-bit images to `directory`. Their first four bands have blobs that do not follow the mask."""
    (directory / "images").mkdir(parents=True)
    (directory / "masks").mkdir()
    for index in range(IMAGE_COUNT):
        rng = np.random.default_rng(index)
        mask = draw_blobs(rng, 5, 1)[..., 0] > 0.4
        samples = np.dstack([1500 + 900 * (draw_blobs(rng, 6, 4) > 0), 1200 + 900 * mask])
        samples = rng.normal(samples, 200).clip(0, 4095).astype(np.uint16)
        tifffile.imwrite(
            directory / f"images/{index}.tif", samples, photometric="minisblack", planarconfig="contig"
        )
        cv2.imwrite(str(directory / f"masks/{index}.png"), mask.astype(np.uint8))
    (directory / "dataset.yaml").write_text(
        "images: images\nmasks: masks\nclasses: [background, blob]", "utf-8"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        write_dataset(data := Path(directory, "data"))
        model = robustseg.load(robustseg.train(data, Path(directory, "run"), minutes=arguments.minutes))
        [score] = robustseg.evaluate(model, data).datasets.values()
    print(describe_machine())
    print(f"{model.metadata.architecture.backbone}, {model.metadata.step} steps: IoU {score.iou['blob']:.1f}")


if __name__ == "__main__":
    robustseg.enable_heap_tuning()  # As the CLI does.
    main()
