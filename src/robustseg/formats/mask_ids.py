"""Mask ids: conversion from samples of any type, and their notation in dataset.yaml."""

import re
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from robustseg.formats.no_data import NO_DATA_ID, NO_DATA_NAME, is_mask_no_data

MaskValues = NDArray[np.integer[Any]]  # Ids, or colours packed as 0xRRGGBB.


class ValueRuns(NamedTuple):
    """The runs of equal values in a mask, in row-major order."""

    distinct_values: MaskValues
    value_indices: NDArray[np.intp]  # For each run, into `distinct_values`.
    lengths: NDArray[np.intp]

    def count_pixels(self) -> dict[int, int]:
        """Return the pixel count of each distinct value."""
        counts = np.bincount(self.value_indices, self.lengths).astype(np.int64)
        return dict(zip(self.distinct_values.tolist(), counts.tolist(), strict=True))


def group_runs(values: MaskValues) -> ValueRuns:
    """Return the runs in the non-empty `values`. Sorting runs is faster than sorting pixels."""
    values = values.ravel()
    starts = np.flatnonzero(np.append(True, values[1:] != values[:-1]))
    distinct_values, value_indices = np.unique(values[starts], return_inverse=True)
    return ValueRuns(distinct_values, value_indices, np.diff(starts, append=len(values)))


def convert_to_ids(samples: NDArray[Any]) -> MaskValues:
    """Return `samples` as integer ids, with NO_DATA_ID for no-data. Raise ValueError for other fractions."""
    if samples.dtype.kind in "ui" and samples.dtype.itemsize <= 4:
        return samples
    numbers = samples.astype(np.float64)
    numbers[is_mask_no_data(numbers)] = NO_DATA_ID
    if (fractions := numbers[numbers != np.floor(numbers)]).size:
        raise ValueError(f"its values are not all integers; {fractions[0]:g} is not a class id")
    return numbers.astype(np.int64)


def parse_id(text: str) -> int | None:
    """Return the id that `text` names, such as -9999, 255.0, -3.4e38 or nan; otherwise None."""
    if re.fullmatch(rf"{NO_DATA_NAME}|[+-]?\.?(nan|inf)", text.lower()):
        return NO_DATA_ID
    try:
        return int(convert_to_ids(np.array([float(text.replace("\N{MINUS SIGN}", "-"))]))[0])
    except ValueError:
        return None


def format_id(value: int) -> int | str:
    """Return the id `value` as it is written in dataset.yaml."""
    return NO_DATA_NAME if value == NO_DATA_ID else value
