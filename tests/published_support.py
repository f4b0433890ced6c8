"""Generated images and masks in the forms in which public data sets are published."""

import cv2
import numpy as np
from support import make_noise_image, save_image, write_text

from robustseg.data.dataset import Dataset

SIZE = (96, 128)
ROWS, COLUMNS = np.indices(SIZE)
IGNORED = 255


def draw_disc(row, column, radius):
    return np.hypot(ROWS - row, COLUMNS - column) < radius


def draw_ids(index):
    """Return a mask with the classes 0, 1 and 2 that differs for each `index` below 4."""
    ids = np.zeros(SIZE, np.uint8)
    ids[draw_disc(30 + 3 * index, 42, 17)] = 1
    ids[draw_disc(64, 84 - 4 * index, 15)] = 2
    return ids


def encode_binary(region):
    return np.uint8(region) * np.uint8(255)


def smooth_edges(pixels):
    return cv2.GaussianBlur(pixels, (5, 5), 0.8)


def find_interior(ids, margin):
    """Return which pixels of `ids` are at least `margin` pixels from another value."""
    kernel = np.ones((2 * margin + 1,) * 2, np.uint8)
    return cv2.erode(ids, kernel) == cv2.dilate(ids, kernel)


def write_files(root, template, make_pixels=lambda index: make_noise_image(*SIZE, index), indices=range(4)):
    """Save `make_pixels(index)` at `template`, with each of `indices` in place of `{}`."""
    for index in indices:
        save_image(root / template.format(index), make_pixels(index))


def open_dataset(root, config_text):
    return Dataset(write_text(root / "dataset.yaml", config_text))


def read_masks(dataset, split="all"):
    return np.array([sample.read()[1] for sample in dataset.list_samples(split)])
