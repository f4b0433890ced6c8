"""Colour jitter and blur of one 8-bit RGB image: torchvision's formulas, in OpenCV for speed."""

from collections.abc import Callable
from typing import cast

import cv2
import numpy as np

from robustseg.formats.bands import RGB_CHANNEL_COUNT, get_rgb_channels
from robustseg.formats.images import Pixels

# Maps an image and a generator to a photometrically augmented view with the same geometry.
ViewTransform = Callable[[Pixels, np.random.Generator], Pixels]

_BLUR_SIGMA_RANGE = (0.15, 1.3)
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114])
_LEVELS = np.arange(256)
_IDENTITY_TABLE = _LEVELS.astype(np.uint8)


def adjust_brightness(rgb: Pixels, factor: float) -> Pixels:
    """Return `rgb` multiplied by `factor`, clipped to 8 bits."""
    return _scale_around_level(rgb, 0, factor)


def adjust_contrast(rgb: Pixels, factor: float) -> Pixels:
    """Return `rgb` with each value's distance from the image's mean luma multiplied by `factor`."""
    return _scale_around_level(rgb, round(_LUMA_WEIGHTS @ cv2.mean(get_rgb_channels(rgb))[:3]), factor)


def adjust_saturation(rgb: Pixels, factor: float) -> Pixels:
    """Return `rgb` with each value's distance from its pixel's luma multiplied by `factor`."""
    return cast(Pixels, cv2.transform(rgb, factor * np.eye(3) + (1 - factor) * _LUMA_WEIGHTS))


def adjust_hue(rgb: Pixels, shift: float) -> Pixels:
    """Return `rgb` with its hue rotated by `shift`, a fraction of the colour circle."""
    # Use OpenCV's 180-step hue scale: its 256-step conversions to and from HSV use different scale factors.
    hue_table = ((_LEVELS + round(180 * shift)) % 180).astype(np.uint8)
    lookup_table = np.dstack([hue_table, _IDENTITY_TABLE, _IDENTITY_TABLE])
    hsv = cv2.LUT(cv2.cvtColor(rgb, cv2.COLOR_RGB2HSV), lookup_table)
    return cast(Pixels, cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB))


def apply_color_jitter(rgb: Pixels, rng: np.random.Generator, strength: float, hue: float) -> Pixels:
    """Return `rgb` with brightness, contrast and saturation scaled by 1 ± `strength` and hue shifted ± `hue`.

    The amounts and the order of the adjustments are drawn from `rng`. Channels after the third have no
    saturation or hue.
    """
    factors = rng.uniform(max(0, 1 - strength), 1 + strength, 3)
    adjustments: list[tuple[Callable[[Pixels, float], Pixels], float]] = list(
        zip((adjust_brightness, adjust_contrast, adjust_saturation), factors, strict=True)
    )
    if hue:
        adjustments.append((adjust_hue, rng.uniform(-hue, hue)))
    for index in rng.permutation(len(adjustments)):
        adjust, amount = adjustments[index]
        if rgb.shape[2] == RGB_CHANNEL_COUNT or adjust in (adjust_brightness, adjust_contrast):
            rgb = adjust(rgb, amount)
        else:
            rgb = np.dstack([adjust(get_rgb_channels(rgb), amount), rgb[..., RGB_CHANNEL_COUNT:]])
    return rgb


def apply_gaussian_blur(pixels: Pixels, sigma: float) -> Pixels:
    """Return `pixels` blurred by a Gaussian of `sigma` pixels, cut at 4 sigma, with replicated edges."""
    kernel_size = 2 * int(4 * sigma + 0.5) + 1
    blurred = cv2.GaussianBlur(pixels, (kernel_size, kernel_size), sigma, borderType=cv2.BORDER_REPLICATE)
    return cast(Pixels, blurred)


def apply_random_blur(rgb: Pixels, rng: np.random.Generator) -> Pixels:
    """Return `rgb` with a Gaussian blur whose sigma is drawn from `rng`."""
    return apply_gaussian_blur(rgb, rng.uniform(*_BLUR_SIGMA_RANGE))


def apply_strong_jitter(rgb: Pixels, rng: np.random.Generator) -> Pixels:
    """Return `rgb` with a colour jitter drawn from `rng`, at the strength that RobustNet uses for ISW."""
    return apply_color_jitter(rgb, rng, strength=0.8, hue=0.3)


def apply_jitter_and_blur(rgb: Pixels, rng: np.random.Generator) -> Pixels:
    """Return ISW's default augmented view of `rgb`: a strong colour jitter and a blur, drawn from `rng`."""
    return apply_random_blur(apply_strong_jitter(rgb, rng), rng)


# The built-in values of the key `twin`.
VIEW_TRANSFORMS: dict[str, ViewTransform] = {
    "jitter+blur": apply_jitter_and_blur,
    "jitter": apply_strong_jitter,
    "blur": apply_random_blur,
}


def _scale_around_level(rgb: Pixels, level: float, factor: float) -> Pixels:
    lookup_table = np.clip(level + factor * (_LEVELS - level), 0, 255).astype(np.uint8)
    return cast(Pixels, cv2.LUT(rgb, lookup_table))
