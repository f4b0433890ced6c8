"""Photometric and geometric transforms, and weather corruptions."""

import numpy as np
import pytest
import torch
from configs import make_config
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage
from support import make_noise_image
from torchvision.transforms import functional as torchvision

from robustseg.data.synthetic import draw_scene
from robustseg.formats.masks import IGNORE_INDEX
from robustseg.transforms import photometric
from robustseg.transforms.batched import randomize_batch_color
from robustseg.transforms.corruptions import CORRUPTIONS, WEATHER_CORRUPTIONS
from robustseg.transforms.geometric import warp_sample
from robustseg.transforms.mesh_gaps import rank_classes_by_rarity
from robustseg.transforms.pipeline import AugmentationPipeline

SEEDS = st.integers(0, 10_000)
NO_PHOTOMETRIC_SETTINGS = {"jitter": 0, "hue": 0, "blur": False, "weather": 0}


def make_pipeline(**settings):
    return AugmentationPipeline(make_config(**settings).data, rank_classes_by_rarity([1]))


def make_geometric_pipeline(crop, scale=(0.5, 2.0), flip=True):
    return make_pipeline(crop=crop, scale=scale, flip=flip, **NO_PHOTOMETRIC_SETTINGS)


def compute_absolute_errors(actual, expected):
    return np.abs(np.asarray(actual, float) - np.asarray(expected, float))


@pytest.mark.parametrize("name", ["adjust_brightness", "adjust_contrast", "adjust_saturation"])
@given(factor=st.floats(0.2, 1.8))
def test_color_adjustment_matches_torchvision(name, factor):
    rgb = make_noise_image(20, 20)
    expected = getattr(torchvision, name)(Image.fromarray(rgb), factor)
    assert compute_absolute_errors(getattr(photometric, name)(rgb, factor), expected).max() <= 2


@given(st.floats(-0.5, 0.5))
def test_adjust_hue_matches_torchvision_up_to_rounding(shift):
    rgb = make_noise_image(20, 20)
    expected = torchvision.adjust_hue(Image.fromarray(rgb), shift)
    assert compute_absolute_errors(photometric.adjust_hue(rgb, shift), expected).mean() < 3


@given(st.floats(0.15, 1.3))
def test_gaussian_blur_truncates_at_four_sigma_and_replicates_edges(sigma):
    rgb, radius = make_noise_image(12, 15), int(4 * sigma + 0.5)
    kernel = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
    expected = np.pad(rgb.astype(float), [(radius, radius), (radius, radius), (0, 0)], mode="edge")
    for axis in (0, 1):
        expected = np.apply_along_axis(np.convolve, axis, expected, kernel / kernel.sum(), "valid")
    assert compute_absolute_errors(photometric.apply_gaussian_blur(rgb, sigma), expected).max() < 2


def test_jitter_and_blur_samples_from_the_ranges_in_the_paper(monkeypatch):
    expected_ranges = {
        "adjust_brightness": (0.2, 1.8),
        "adjust_contrast": (0.2, 1.8),
        "adjust_saturation": (0.2, 1.8),
        "adjust_hue": (-0.3, 0.3),
        "apply_gaussian_blur": (0.15, 1.3),
    }
    amounts_by_function = {name: [] for name in expected_ranges}
    for name, amounts in amounts_by_function.items():
        monkeypatch.setattr(
            photometric, name, lambda rgb, amount, amounts=amounts: amounts.append(amount) or rgb
        )
    for seed in range(500):
        photometric.apply_jitter_and_blur(np.zeros((1, 1, 3), np.uint8), np.random.default_rng(seed))
    actual_ranges = [(min(amounts), max(amounts)) for amounts in amounts_by_function.values()]
    np.testing.assert_allclose(actual_ranges, list(expected_ranges.values()), atol=0.02)


@pytest.mark.parametrize("name", WEATHER_CORRUPTIONS)
@given(st.integers(0, 99))
def test_weather_corruption_starts_at_identity_and_grows_with_severity(name, seed):
    rgb = make_noise_image(64, 64)
    errors = [
        compute_absolute_errors(CORRUPTIONS[name](rgb, severity, np.random.default_rng(seed)), rgb).mean()
        for severity in (0, 0.5, 1)
    ]
    assert 0 == errors[0] < errors[1] < errors[2]


def test_photometric_augmentation_preserves_hue_when_hue_is_zero():
    orange, mask = np.full((48, 48, 3), (100, 70, 40), np.uint8), np.zeros((48, 48), np.uint8)
    augment = make_pipeline(crop=32, scale=(1, 1), hue=0, jitter=0.1, weather=0.5)
    crops = [augment(orange, mask, np.random.default_rng(seed))[0] for seed in range(40)]
    batched_views = randomize_batch_color(torch.tensor(orange).expand(20, -1, -1, -1), 0).numpy()
    for rgb in [*crops, *batched_views]:
        red, green, blue = rgb.mean((0, 1))
        assert (green - blue) / (red - blue) == pytest.approx(0.5, abs=0.08)


@pytest.mark.parametrize("scale", [0.5, 0.75, 1.5])
def test_scaled_crop_matches_pillow_and_pads_with_black_and_ignore_index(scale):
    rgb, mask = draw_scene("day", 0, (40, 64))
    augment = make_geometric_pipeline(100, (scale, scale), flip=False)
    rgb_crop, mask_crop = augment(rgb, mask, np.random.default_rng(0))
    height, width = int(40 * scale), int(64 * scale)
    top, left = (100 - height) // 2, (100 - width) // 2
    image_region = np.s_[top : top + height, left : left + width]
    expected = Image.fromarray(rgb).resize((width, height), Image.BICUBIC)
    assert compute_absolute_errors(rgb_crop[image_region], expected).max() <= 2
    is_labelled = mask_crop != IGNORE_INDEX
    assert is_labelled.sum() == is_labelled[image_region].sum() == height * width
    assert not rgb_crop[~is_labelled].any()


@given(SEEDS, st.integers(32, 150))
def test_geometric_transforms_keep_image_and_mask_aligned(seed, crop):
    mask = np.kron(np.random.default_rng(seed).integers(2, size=(6, 9)), np.ones((11, 11))).astype(np.uint8)
    rgb = np.dstack([mask * 255] * 3)
    rgb_crop, mask_crop = make_geometric_pipeline(crop)(rgb, mask, np.random.default_rng(seed))
    assert rgb_crop.shape == (crop, crop, 3)
    # Interpolation makes the pixels on a class boundary grey, so they are excluded.
    is_interior = (mask_crop != IGNORE_INDEX) & (compute_absolute_errors(rgb_crop[..., 0], 127.5) > 70)
    assert ((rgb_crop[..., 0] > 127) == mask_crop)[is_interior].all()


@given(SEEDS, st.integers(0, 199), st.integers(0, 299))
def test_scaled_crop_contains_its_anchor(seed, row, column):
    mask = np.zeros((200, 300), np.uint8)
    mask[row, column] = 1
    augment = make_geometric_pipeline(32, (1, 2))
    _, mask_crop = augment(make_noise_image(200, 300), mask, np.random.default_rng(seed), (row, column))
    assert (mask_crop == 1).any()


@pytest.mark.parametrize("scale", [0.6, 1, 1.6])
@pytest.mark.parametrize("degrees", [-140, 17, 90])
def test_warp_sample_matches_scipy_and_ignores_pixels_outside_the_image(degrees, scale):
    smooth = ndimage.gaussian_filter(make_noise_image(90, 140).astype(float), (4, 4, 0))
    rgb, mask = np.uint8((smooth - 127.5) * 4 + 127.5), make_noise_image(90, 140, seed=1)[..., 0] // 2
    cosine, sine = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    matrix = np.array([[cosine, -sine], [sine, cosine]]) / scale
    offset = np.array([12.3, 80.7]) - matrix @ [24, 24]
    rgb_crop, mask_crop = warp_sample(rgb, mask, matrix, offset, 48)
    expected_mask = ndimage.affine_transform(
        mask, matrix, offset, (48, 48), order=0, mode="grid-constant", cval=IGNORE_INDEX
    )
    expected_rgb = np.dstack(
        [
            ndimage.affine_transform(rgb[..., index], matrix, offset, (48, 48), mode="nearest")
            for index in range(3)
        ]
    )
    is_outside = mask_crop == IGNORE_INDEX
    assert (mask_crop != expected_mask).mean() < 0.005
    assert is_outside.any()
    assert not rgb_crop[is_outside].any()
    assert compute_absolute_errors(rgb_crop, expected_rgb)[~is_outside].max() <= 4


def test_rotation_antialiases_when_it_downscales():
    stripes = np.broadcast_to(np.uint8([0, 255] * 150)[:, None, None], (300, 300, 3)).copy()
    augment = make_pipeline(crop=32, scale=(0.4, 0.4), rotation=20, **NO_PHOTOMETRIC_SETTINGS)
    rgb_crop, mask_crop = augment(stripes, np.zeros((300, 300), np.uint8), np.random.default_rng(0))
    assert rgb_crop[mask_crop == 0].std() < 10


def test_rotation_is_a_similarity_transform_within_the_configured_ranges():
    rgb = np.uint8(np.dstack([*np.mgrid[:200, :250], np.zeros((200, 250))]))
    augment = make_pipeline(crop=32, scale=(0.5, 2), rotation=30, flip=False, **NO_PHOTOMETRIC_SETTINGS)
    angles, scales, centers = [], [], []
    for seed in range(150):
        rgb_crop, mask_crop = augment(rgb, np.zeros((200, 250), np.uint8), np.random.default_rng(seed))
        points = np.argwhere(mask_crop == 0) - 15.5
        coefficients = np.linalg.lstsq(np.c_[points, np.ones(len(points))], rgb_crop[mask_crop == 0, :2])[0]
        (cosine, sine), second_row, center = coefficients
        np.testing.assert_allclose(second_row, [-sine, cosine], atol=0.04)
        angles.append(np.degrees(np.arctan2(sine, cosine)))
        scales.append(1 / np.hypot(cosine, sine))
        centers.append(center)
    np.testing.assert_allclose([min(angles), max(angles)], [-30, 30], atol=2)
    np.testing.assert_allclose([min(scales), max(scales)], [0.5, 2], atol=0.1)
    assert (np.ptp(centers, axis=0) > [150, 200]).all()


@given(
    SEEDS,
    st.sampled_from([(1, 1), (20, 300), (200, 300)]),
    st.tuples(*[st.sampled_from([0, 1]) | st.floats(0, 1)] * 2),
    st.sampled_from([(0.05, 0.5), (0.6, 1.6), (2, 20)]),
)
def test_rotated_crop_contains_its_anchor(seed, size, position, scale):
    mask = np.zeros(size, np.uint8)
    anchor = tuple(round(fraction * (length - 1)) for fraction, length in zip(position, size, strict=True))
    mask[anchor] = 1
    augment = make_pipeline(crop=32, scale=scale, rotation=180, vertical_flip=True)
    _, mask_crop = augment(make_noise_image(*size), mask, np.random.default_rng(seed), anchor)
    assert (mask_crop == 1).any()


def test_vertical_flip_reverses_the_rows_of_half_of_the_samples():
    rgb = make_noise_image(32, 32)
    augment = make_pipeline(crop=32, scale=(1, 1), flip=False, vertical_flip=True, **NO_PHOTOMETRIC_SETTINGS)
    flipped_count = 0
    for seed in range(100):
        rgb_crop, mask_crop = augment(rgb, rgb[..., 0].copy(), np.random.default_rng(seed))
        is_flipped = not np.array_equal(mask_crop, rgb[..., 0])
        expected = np.flipud(rgb) if is_flipped else rgb
        np.testing.assert_array_equal(mask_crop, expected[..., 0])
        np.testing.assert_allclose(rgb_crop.astype(int), expected, atol=6)
        flipped_count += is_flipped
    assert 35 < flipped_count < 65
