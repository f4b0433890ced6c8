"""Selecting an image's bands, and converting them to the 8-bit channels that a network reads.

Bands are numbered from 1, as in GDAL. The first three channels take the roles of red, green and blue, so one
or two bands are repeated.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Self

import cv2
import numpy as np
from numpy.typing import NDArray
from pydantic import AfterValidator, BeforeValidator

from robustseg.errors import LocatedMessage, UserError
from robustseg.formats.intensity import (
    IntensityRange,
    SampleArray,
    convert_to_8_bits,
    select_band_ranges,
    select_intensity_range,
)
from robustseg.formats.validation import parse_list

MAX_BANDS = 16
RGB_CHANNEL_COUNT = 3


def _validate_bands(bands: list[int]) -> list[int]:
    if not 1 <= len(bands) <= MAX_BANDS:
        raise ValueError(f"{len(bands)} bands are listed. Select 1 to {MAX_BANDS}.")
    if min(bands) < 1:
        raise ValueError(f"they are numbered from 1; got {bands}.")
    if len(set(bands)) < len(bands):
        raise ValueError(f"{bands} lists a band twice.")
    return bands


BandList = Annotated[list[int], BeforeValidator(parse_list), AfterValidator(_validate_bands)]


@dataclass(frozen=True)
class InputFormat:
    """The conversion from a file's samples to a network's input.

    `bands` is None for grey and RGB images, whose channels share one of `intensity_ranges`. Otherwise each
    band has its own range.
    """

    bands: Sequence[int] | None = None
    intensity_ranges: Sequence[IntensityRange] = ()
    pins_bands: bool = False  # The caller selected `bands`, so a dataset config does not override them.

    @property
    def channel_count(self) -> int:
        """The number of channels in the results of `convert_samples`."""
        return max(RGB_CHANNEL_COUNT, len(self.bands or ()))

    def override(self, bands: Sequence[int] | None, intensity_range: IntensityRange | None) -> Self:
        """Return a copy with `bands` and `intensity_range`, where they are not None.

        Raises UserError if a network that reads this format cannot read that many `bands`.
        """
        if bands and len(bands) not in ([len(self.bands)] if self.bands else [1, RGB_CHANNEL_COUNT]):
            raise UserError(
                f"`bands` selects {len(bands)} ({format_bands(bands)}), but the model reads "
                f"{describe_bands(self.bands)}. List one band for each of those, in the same order."
            )
        ranges = [intensity_range] if intensity_range else self.intensity_ranges
        return replace(self, bands=bands or self.bands, intensity_ranges=ranges)

    def convert_samples(self, samples_hwc: SampleArray) -> NDArray[np.uint8]:
        """Return `samples_hwc`, in which `bands` have been selected, as `channel_count` 8-bit channels."""
        if samples_hwc.dtype != np.uint8:
            ranges = self._select_ranges(samples_hwc)
            planes = np.split(samples_hwc, len(ranges), axis=2)
            samples_hwc = np.dstack(list(map(convert_to_8_bits, planes, ranges, strict=True)))
        return repeat_to_rgb(samples_hwc)

    def pin_ranges(self, samples_hwc: SampleArray) -> Self:
        """Return a copy that converts every image with the ranges that `samples_hwc` gets."""
        return self._fix_ranges([] if samples_hwc.dtype == np.uint8 else self._select_ranges(samples_hwc))

    def pin_first_ranges(self) -> Self:
        """Return a copy that converts every image with the first range, or the first one of each band."""
        band_indices = range(len(self.bands)) if self.bands else [None]
        candidates = (
            [item for item in self.intensity_ranges if item.band_index in (None, band_index)]
            for band_index in band_indices
        )
        return self._fix_ranges([ranges[0] for ranges in candidates if ranges])

    def _select_ranges(self, samples_hwc: SampleArray) -> list[IntensityRange]:
        if self.bands:
            return select_band_ranges(samples_hwc, self.intensity_ranges)
        shared_ranges = [item for item in self.intensity_ranges if item.band_index is None]
        return [select_intensity_range(samples_hwc, shared_ranges)]

    def _fix_ranges(self, ranges: Sequence[IntensityRange]) -> Self:
        fixed_ranges = [
            item.model_copy(update={"is_fixed": True, "band_index": index if self.bands else None})
            for index, item in enumerate(ranges)
        ]
        return replace(self, intensity_ranges=fixed_ranges)


RGB_FORMAT = InputFormat()


def format_bands(bands: Sequence[int]) -> str:
    """Return `bands` as users type them."""
    return ",".join(map(str, bands))


def describe_bands(bands: Sequence[int] | None) -> str:
    """Return the input that `bands` selects, as a noun phrase for messages."""
    return f"band{'s' * (len(bands) > 1)} {format_bands(bands)}" if bands else "grey or RGB images"


def require_bands(bands: Sequence[int], band_count: int, source: object) -> None:
    """Raise UserError unless the image `source`, which has `band_count` bands, has all of `bands`."""
    if max(bands) > band_count:
        cause = (
            f"has {band_count} band{'s' * (band_count > 1)}, but {describe_bands(bands)} "
            f"{'are' if len(bands) > 1 else 'is'} required. If it numbers them differently, set `bands`."
        )
        raise UserError(LocatedMessage(f"{source} {cause}", source, cause))


def select_bands(samples_hwc: SampleArray, bands: Sequence[int] | None, source: object) -> SampleArray:
    """Return `bands` of `samples_hwc`, the image `source`. With None, it must be a grey or RGB image."""
    band_count = samples_hwc.shape[2]
    if bands is None:
        if band_count not in (1, RGB_CHANNEL_COUNT):
            raise build_unselected_bands_error(band_count, source)
        return samples_hwc
    require_bands(bands, band_count, source)
    indices = [band - 1 for band in bands]
    return samples_hwc if indices == list(range(band_count)) else samples_hwc.take(indices, axis=2)


def build_unselected_bands_error(band_count: int, source: object) -> UserError:
    """Return the error for the image `source`, with `band_count` bands, where grey or RGB is required."""
    cause = (
        f"has {band_count} bands, but a grey or RGB image is required. Set `bands` to the numbers of its "
        "red, green and blue bands, or of one band."
    )
    return UserError(LocatedMessage(f"{source} {cause}", source, cause))


def repeat_to_rgb(pixels_hwc: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Return `pixels_hwc` as a contiguous array. One or two channels are repeated to make three."""
    match pixels_hwc.shape[2]:
        case 1:
            return np.asarray(cv2.cvtColor(pixels_hwc, cv2.COLOR_GRAY2RGB), np.uint8)
        case 2:
            return pixels_hwc.take([0, 1, 0], axis=2)
    return np.ascontiguousarray(pixels_hwc)


def get_rgb_channels(pixels_hwc: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Return the first three channels of `pixels_hwc`, which stand for it on a display."""
    return np.ascontiguousarray(pixels_hwc[..., :RGB_CHANNEL_COUNT])


def map_channel_triplets(
    function: Callable[[NDArray[np.uint8]], Any], pixels: NDArray[np.uint8]
) -> NDArray[np.uint8]:
    """Return `function`, which takes RGB images, applied to each three channels of `pixels`."""
    if pixels.ndim == 2 or (channel_count := pixels.shape[2]) <= RGB_CHANNEL_COUNT:
        return np.asarray(function(pixels), np.uint8)
    triplets = np.split(pixels, range(RGB_CHANNEL_COUNT, channel_count, RGB_CHANNEL_COUNT), axis=2)
    results = [function(repeat_to_rgb(triplet))[..., : triplet.shape[2]] for triplet in triplets]
    return np.dstack(results)
