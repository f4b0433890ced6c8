"""Stateless random streams: each generator depends only on the seed, its purpose and its index."""

from enum import IntEnum

import numpy as np


class Stream(IntEnum):
    """The purpose of a generator. Changing a value changes seeded results, and those of resumed runs."""

    EPOCH = 1
    SAMPLE = 2
    MASK = 3  # ISW's covariance mask.
    NETWORK = 4
    SCENE = 5
    RARE_CLASS = 6
    CONDITION = 7  # Corruptions in evaluation.
    UNLABELLED = 8
    SCALE = 9  # The windows from which an image's scale is estimated.
    SOURCE = 10  # The source of a sample, if the sources have sampling weights.


def create_rng(seed: int, stream: Stream, *indices: int) -> np.random.Generator:
    """Return a generator that is independent of those for any other `seed`, `stream` or `indices`."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(stream, *indices)))
