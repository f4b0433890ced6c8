"""Indexing and checking a data set against decoding its files, and the confusion matrix against NumPy."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

import cv2
import numpy as np
from common import describe_machine, measure_seconds
from PIL import Image

import robustseg
from robustseg.data.dataset import Dataset
from robustseg.data.street_labels import STREET_CLASSES
from robustseg.data.synthetic import draw_scene
from robustseg.dataloading.pooling import scan_datasets
from robustseg.evaluation.metrics import ConfusionMatrix
from robustseg.formats.masks import MaskReader
from robustseg.system.threads import count_usable_cores

SCENE_COUNT = 50


def decode_all_files(directory: Path) -> None:
    """Decode every image and mask under `directory` with Pillow, on all cores."""
    files = [path for path in directory.rglob("*.*") if path.suffix in (".jpg", ".png")]
    with ThreadPoolExecutor(count_usable_cores()) as pool:
        sum(pool.map(lambda path: np.asarray(Image.open(path)).size, files))


def write_shifted_scenes(
    directory: Path, count: int, size: tuple[int, int], suffix: str, scene_index: int
) -> None:
    """Write the samples of scene `scene_index`, each shifted differently so that none is a duplicate."""
    rgb, mask = draw_scene("day", scene_index, size)
    for index in range(scene_index, count, SCENE_COUNT):
        shift, split = np.random.default_rng(index).integers(size), "val" if index % 5 == 0 else "train"
        for name, pixels in ((f"images/{split}/{index}.{suffix}", rgb), (f"masks/{split}/{index}.png", mask)):
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(np.roll(pixels, shift, (0, 1))).save(
                directory / name, quality=90, compress_level=1
            )


def time_checks(count: int, size: tuple[int, int], suffix: str, round_count: int) -> None:
    """Print the median time of each way to check `count` images of `size`, stored as `suffix`."""
    with tempfile.TemporaryDirectory() as temp_directory:
        data, cache = Path(temp_directory, "data"), Path(temp_directory, "cache")
        os.environ["ROBUSTSEG_CACHE"] = str(cache)
        with ProcessPoolExecutor() as pool:
            list(pool.map(partial(write_shifted_scenes, data, count, size, suffix), range(SCENE_COUNT)))
        robustseg.init(data)
        command = [sys.executable, "-m", "robustseg", "check", data]
        variants = {
            "decoding": lambda: decode_all_files(data),
            "check()": lambda: robustseg.check(data),
            "CLI": lambda: subprocess.run(command, check=True, capture_output=True),
        }
        times = {variant: [] for variant in variants}
        for _ in range(round_count):
            for variant, function in variants.items():
                shutil.rmtree(cache, ignore_errors=True)
                times[variant].append(measure_seconds(function))
        print(f"{count:,} pairs of {size[1]}×{size[0]} {suffix}")
        for variant, durations in times.items():
            ratio = median(durations) / median(times["decoding"])
            print(f"  {variant:<14}{median(durations):6.2f} s  {ratio:.2f}× decoding")
        print(f"  listing       {measure_seconds(lambda: Dataset(data).list_samples('all')):6.2f} s")
        print(f"  cached scan   {measure_seconds(lambda: scan_datasets([Dataset(data)])):6.2f} s")


def time_scoring(round_count: int = 50) -> None:
    """Print the median time over `round_count` rounds to map a mask's ids and count its confusion matrix."""
    ids = np.uint8([row.cityscapes for row in STREET_CLASSES.values()])
    table = np.full(256, 255, np.uint8)
    table[ids] = range(19)
    mask = draw_scene("day", 0, (1024, 2048))[1]
    labels, prediction = ids[mask], np.roll(mask, 9, (0, 1))
    labels[-100:] = 1  # The bonnet, which is ignored.
    reader = MaskReader({value: index for index, value in enumerate(ids.tolist())}, Path(), ignore_rest=True)

    def count_with_numpy() -> np.ndarray:
        target = table[labels]
        is_scored = target < 19
        return np.bincount(19 * target[is_scored].astype(int) + prediction[is_scored], minlength=361).reshape(
            19, 19
        )

    def count_with_robustseg() -> np.ndarray:
        confusion = ConfusionMatrix(list(STREET_CLASSES), list(STREET_CLASSES))
        confusion.update(reader.map_values(labels), prediction)
        return confusion.matrix

    cv2.setNumThreads(1)
    np.testing.assert_array_equal(count_with_robustseg(), count_with_numpy())
    numpy_seconds, robustseg_seconds = np.median(
        [
            (measure_seconds(count_with_numpy), measure_seconds(count_with_robustseg))
            for _ in range(round_count)
        ],
        axis=0,
    )
    print(
        f"Scoring 2048×1024 on one thread: NumPy {1e3 * numpy_seconds:.1f} ms, "
        f"robustseg {1e3 * robustseg_seconds:.1f} ms, {numpy_seconds / robustseg_seconds:.1f}×"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print(describe_machine())
    for case in ((2_500, (360, 640), "jpg"), (25_000, (360, 640), "jpg"), (500, (1024, 2048), "png")):
        time_checks(*case, arguments.rounds)
    time_scoring()
