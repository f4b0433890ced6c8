"""Synthetic lighting, weather and camera corruptions, for augmentation and for the corruption benchmark.

Each corruption takes an 8-bit image `rgb`, a `severity` from 0 to 1 and a generator `rng`, and returns a
corrupted copy.
"""

from collections.abc import Callable

import cv2
import numpy as np
from numpy.typing import NDArray

from robustseg.formats.bands import map_channel_triplets
from robustseg.formats.images import Pixels
from robustseg.system.seeding import Stream, create_rng
from robustseg.transforms.photometric import (
    adjust_brightness,
    adjust_contrast,
    adjust_saturation,
    apply_gaussian_blur,
)

WEATHER_CORRUPTIONS = ("dark", "fog", "rain")  # Those used for training augmentation. All preserve hue.

_RAIN_STREAKS_PER_MEGAPIXEL = 3000
_SNOWFLAKES_PER_MEGAPIXEL = 4000
_NOISE_TILE_SIZE = 251  # The noise pattern's period in pixels: a prime, so no multiple of a network stride.


def apply_low_light(rgb: Pixels, severity: float, rng: np.random.Generator) -> Pixels:
    """Return `rgb` darkened by `severity`, shadows more than highlights, with sensor noise from `rng`."""
    gain_table = _to_uint8((255 * (1 - 0.6 * severity) * np.linspace(0, 1, 256) ** severity).round())
    red, green, blue = cv2.split(rgb)
    gains = cv2.cvtColor(cv2.LUT(cv2.max(cv2.max(red, green), blue), gain_table), cv2.COLOR_GRAY2RGB)
    return _add_gaussian_noise(_to_uint8(cv2.multiply(rgb, gains, scale=1 / 255)), 5 * severity, rng)


def apply_fog(rgb: Pixels, severity: float, rng: np.random.Generator) -> Pixels:
    """Return `rgb` blended with grey. The opacity grows with `severity` and varies smoothly, from `rng`."""
    return _blend_with_gray(rgb, 0.85 * severity * rng.uniform(0.6, 1, (4, 4)), rng.uniform(170, 230))


def apply_rain(rgb: Pixels, severity: float, rng: np.random.Generator) -> Pixels:
    """Return `rgb` with less contrast, blur and bright streaks from `rng`, all growing with `severity`."""
    height, width, _ = rgb.shape
    streaks, slope = np.zeros((height, width), np.uint8), rng.uniform(-0.4, 0.4)
    streak_count = round(severity * _RAIN_STREAKS_PER_MEGAPIXEL * height * width / 1e6)
    parameters = rng.uniform((0, -10, 8, 20), (width, height, 30, 70), (streak_count, 4))
    for x, y, length, brightness in parameters.tolist():
        end = int(x + slope * length), int(y + length)
        cv2.line(streaks, (int(x), int(y)), end, (brightness,), 1, cv2.LINE_AA)
    background = apply_gaussian_blur(adjust_contrast(rgb, 1 - 0.35 * severity), max(severity, 0.01))
    return _to_uint8(cv2.add(background, cv2.cvtColor(streaks, cv2.COLOR_GRAY2RGB)))


def apply_snow(rgb: Pixels, severity: float, rng: np.random.Generator) -> Pixels:
    """Return `rgb` desaturated and brightened by `severity`, with blurred flakes drawn from `rng`."""
    height, width, _ = rgb.shape
    flakes = np.zeros((height, width), np.uint8)
    flake_count = round(severity * _SNOWFLAKES_PER_MEGAPIXEL * height * width / 1e6)
    parameters = rng.integers((0, 0, 1, 120), (width, height, 4, 256), (flake_count, 4))
    for x, y, radius, brightness in parameters.tolist():
        cv2.circle(flakes, (x, y), radius, (brightness,), -1)
    desaturated = adjust_saturation(rgb, 1 - 0.6 * severity)
    background = cv2.convertScaleAbs(desaturated, None, 1 - 0.3 * severity, 70 * severity)
    return _to_uint8(cv2.add(background, cv2.cvtColor(apply_gaussian_blur(flakes, 0.8), cv2.COLOR_GRAY2RGB)))


def apply_glare(rgb: Pixels, severity: float, rng: np.random.Generator) -> Pixels:
    """Return `rgb` overexposed by `severity`, with a white Gaussian spot at a position drawn from `rng`."""
    rows, columns = np.ogrid[0:1:32j, 0:1:32j]
    distance = np.hypot(rows - rng.uniform(0.1, 0.6), columns - rng.uniform(0.2, 0.8))
    opacity_hw = severity * np.exp(-((distance / 0.35) ** 2))
    return _blend_with_gray(adjust_brightness(rgb, 1 + severity), opacity_hw, 255)


def apply_defocus(rgb: Pixels, severity: float, rng: np.random.Generator) -> Pixels:
    """Return `rgb` with a Gaussian blur of sigma = 4 * `severity`. `rng` is unused."""
    return apply_gaussian_blur(rgb, max(4 * severity, 0.01))


def apply_noise(rgb: Pixels, severity: float, rng: np.random.Generator) -> Pixels:
    """Return `rgb` with Gaussian noise from `rng`, of standard deviation 40 * `severity`."""
    return _add_gaussian_noise(rgb, 40 * severity, rng)


def apply_jpeg_compression(rgb: Pixels, severity: float, rng: np.random.Generator) -> Pixels:
    """Return `rgb` after JPEG compression at quality = 100 * 0.05 ** `severity`. `rng` is unused."""
    options = [cv2.IMWRITE_JPEG_QUALITY, round(100 * 0.05**severity)]
    _, encoded = cv2.imencode(".jpg", cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR), options)
    return _to_uint8(cv2.imdecode(encoded, cv2.IMREAD_COLOR_RGB))


def apply_color_cast(rgb: Pixels, severity: float, rng: np.random.Generator) -> Pixels:
    """Return `rgb` with a white balance error that grows with `severity`, towards a hue from `rng`."""
    gains = np.exp(0.55 * severity * np.cos(rng.uniform(0, 2 * np.pi) + np.arange(3) * 2 * np.pi / 3))
    return _to_uint8(cv2.transform(rgb, np.diag(gains)))


# A corruption's position seeds its generator in `apply_corruption`, so append new entries at the end.
CORRUPTIONS: dict[str, Callable[[Pixels, float, np.random.Generator], Pixels]] = {
    "dark": apply_low_light,
    "fog": apply_fog,
    "rain": apply_rain,
    "snow": apply_snow,
    "glare": apply_glare,
    "blur": apply_defocus,
    "noise": apply_noise,
    "compression": apply_jpeg_compression,
    "colour cast": apply_color_cast,
}


def apply_random_weather(rgb: Pixels, rng: np.random.Generator) -> Pixels:
    """Return `rgb` with one of `WEATHER_CORRUPTIONS`. The corruption and severity are drawn from `rng`."""
    return _corrupt_all_channels(rgb, str(rng.choice(WEATHER_CORRUPTIONS)), rng.random(), rng)


def apply_corruption(rgb: Pixels, name: str, severity: float, index: int) -> Pixels:
    """Return `rgb` with the corruption `name` at `severity`.

    The seed depends on `name` and the image's `index` only, so all severities share one random pattern.
    """
    rng = create_rng(0, Stream.CONDITION, index, list(CORRUPTIONS).index(name))
    return _corrupt_all_channels(rgb, name, severity, rng)


def _corrupt_all_channels(pixels: Pixels, name: str, severity: float, rng: np.random.Generator) -> Pixels:
    """Apply the corruption `name` to each three channels of `pixels`, with the same draws from `rng`."""
    initial_state = rng.bit_generator.state

    def corrupt_triplet(rgb: Pixels) -> Pixels:
        rng.bit_generator.state = initial_state
        return CORRUPTIONS[name](rgb, severity, rng)

    return map_channel_triplets(corrupt_triplet, pixels)


def _to_uint8(array: object) -> Pixels:
    return np.asarray(array, np.uint8)


def _add_gaussian_noise(rgb: Pixels, std: float, rng: np.random.Generator) -> Pixels:
    height, width, _ = rgb.shape
    tile_height, tile_width = min(height, _NOISE_TILE_SIZE), min(width, _NOISE_TILE_SIZE)
    tile = (std * rng.standard_normal((tile_height, tile_width, 3), np.float32)).round().astype(np.int16)
    noise = cv2.copyMakeBorder(tile, 0, height - tile_height, 0, width - tile_width, cv2.BORDER_WRAP)
    return _to_uint8(cv2.add(rgb, noise, dtype=cv2.CV_8U))


def _blend_with_gray(rgb: Pixels, opacity_hw: NDArray[np.floating], gray_level: float) -> Pixels:
    """Alpha-blend `gray_level` over `rgb`. `opacity_hw` is from 0 to 1, and is resized to the image."""
    opacity = np.asarray(cv2.resize(opacity_hw.astype(np.float32), rgb.shape[1::-1]), np.float32)
    return _to_uint8(cv2.blendLinear(rgb, np.full_like(rgb, round(gray_level)), 1 - opacity, opacity))
