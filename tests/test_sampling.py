"""Class centroids, the samplers, the sample cache and the training loader."""

from collections import Counter

import numpy as np
import pytest
from configs import make_config
from hypothesis import given
from hypothesis import strategies as st
from support import load_batches, write_dataset

from robustseg.data.dataset import Dataset
from robustseg.data.regions import measure_class_regions
from robustseg.data.samples import Sample
from robustseg.dataloading.cache import SampleCache
from robustseg.dataloading.loader import TrainLoader
from robustseg.dataloading.pooling import scan_datasets
from robustseg.dataloading.samplers import ClassUniformSampler, RareClassSampler
from robustseg.formats.masks import IGNORE_INDEX


def make_loader(directory, preset, *, workers=None, cache_gb=None, **settings):
    config = make_config(preset, **settings).data
    return TrainLoader(scan_datasets([Dataset(directory)]), config, workers=workers, cache_gb=cache_gb)


def make_centroids(image_count, get_classes):
    """Return centroids for the classes `get_classes(image_index)`. A centroid's row is its class index."""
    return [
        [(class_index, class_index, 0) for class_index in get_classes(image_index)]
        for image_index in range(image_count)
    ]


def list_epoch(sampler, epoch=0):
    return [sampler[epoch * sampler.epoch_length + index] for index in range(sampler.epoch_length)]


def test_measure_class_regions_puts_centroids_on_their_class_in_partial_tiles():
    mask = np.full((300, 1100), IGNORE_INDEX, np.uint8)
    mask[10:15, 20:25] = 0
    mask[100:104, 0:3] = mask[100:104, 900:902] = 1  # Two components, whose centre of mass is in neither.
    mask[299, 1099] = 1
    assert measure_class_regions(mask) == ({0: 25, 1: 21}, [(0, 12, 22), (1, 101, 2), (1, 299, 1099)])


@given(st.integers(0, 10_000))
def test_measure_class_regions_matches_bincount(seed):
    mask = np.random.default_rng(seed).choice(np.uint8([0, 3, 253, IGNORE_INDEX]), (7, 5)).repeat(3, 1)
    pixel_counts, centroids = measure_class_regions(mask)
    histogram = np.bincount(mask.ravel())[:IGNORE_INDEX]
    assert pixel_counts == {class_index: count for class_index, count in enumerate(histogram) if count}
    assert [mask[row, column] for _, row, column in centroids] == list(pixel_counts)


def test_class_uniform_sampler_reproduces_the_gtav_epoch_of_the_paper():
    centroids = make_centroids(12_388, lambda image_index: range(19) if image_index < 50 else [0])
    sampler = ClassUniformSampler(centroids, class_count=19, fraction=0.5, seed=1)
    epoch = list_epoch(sampler)
    unanchored_images = [image_index for image_index, anchor in epoch if anchor is None]
    assert len(unanchored_images) == len(set(unanchored_images)) == 6_194
    assert Counter(anchor[0] for _, anchor in epoch if anchor) == dict.fromkeys(range(19), 326)
    assert epoch != list_epoch(sampler, 1)


@given(st.integers(1, 40), st.sampled_from([0.01, 0.5, 1.0]))
def test_class_uniform_sampler_includes_a_rare_class_for_any_dataset_size(image_count, fraction):
    centroids = make_centroids(image_count, lambda image_index: [0, 7] if image_index == 0 else [0])
    assert (0, (7, 0)) in list_epoch(ClassUniformSampler(centroids, 11, fraction, seed=1))


def test_rare_class_sampler_draws_with_the_documented_probabilities():
    pixels_ic = np.array([[1600, 0, 0], [0, 0, 25], [0, 0, 75]]).repeat(10, 0)  # Three groups of ten images.
    sampler = RareClassSampler(pixels_ic, fraction=0.75, seed=0)
    draws = (sampler[index] for index in range(3000))
    counts = Counter(draw and (draw[0] // 10, draw[1]) for draw in draws)  # By (image group, class).
    frequencies = {key: count / 3000 for key, count in counts.items()}
    assert frequencies == pytest.approx({None: 0.25, (0, 0): 0.25, (1, 2): 0.125, (2, 2): 0.375}, abs=0.03)


def test_rare_class_sampler_down_weights_a_class_of_three_pixels():
    sampler = RareClassSampler(np.array([[200_000, 0]] * 49 + [[200_000, 3]]), fraction=1, seed=0)
    assert np.mean([sampler[index][1] for index in range(300)]) < 0.02


@pytest.mark.parametrize("max_bytes", [0, 10**6])
def test_read_for_scoring_decodes_the_native_mask_once_per_call(max_bytes, tmp_path, monkeypatch):
    native_mask = np.random.default_rng(0).integers(2, size=(40, 60))
    (sample,) = Dataset(write_dataset(tmp_path, {"a": native_mask}, "classes: [a, b]")).list_samples("train")
    decoded_samples, read_mask = [], Sample.read_mask

    def record_read(sample, *arguments):
        decoded_samples.append(sample)
        return read_mask(sample, *arguments)

    monkeypatch.setattr(Sample, "read_mask", record_read)
    cache = SampleCache(["b", "a"], resize=20 * 30)
    cache.reserve_slots({sample: native_mask.shape}, max_bytes)
    for call_count in 1, 2:
        rgb, mask = cache.read_for_scoring(sample)
        assert len(decoded_samples) == call_count
        assert rgb.shape == (20, 30, 3)
        np.testing.assert_array_equal(mask, 1 - native_mask)


def test_loader_with_class_uniform_sampling_crops_a_class_of_20_pixels(tmp_path):
    masks = {str(index): np.zeros((60, 200), np.uint8) for index in range(20)}
    masks["7"][50:54, 190:195] = 1
    loader = make_loader(write_dataset(tmp_path, masks, "classes: [a, b]"), "paper", crop=32)
    assert sum((loader[index][1] == 1).any() for index in range(40)) >= 10


def test_loader_with_rare_class_sampling_puts_a_small_class_in_most_crops(tmp_path):
    masks = {str(index): np.zeros((200, 200)) for index in range(4)}
    for mask in masks.values():
        mask[150:155, 10:14] = 1
    loader = make_loader(write_dataset(tmp_path, masks, "classes: [a, b]"), None, crop=32)
    assert np.mean([(loader[index][1] == 1).any() for index in range(60)]) > 0.55


@pytest.mark.parametrize(
    "override",
    [{"flip": False}, {"jitter": 0.1}, {"hue": 0.4}, {"blur": False}, {"scale": "1,1"}, {"class_uniform": 0}],
    ids=str,
)
def test_loader_output_changes_with_each_setting(override, day_dataset):
    default_loader = make_loader(day_dataset, "paper", crop=40)
    modified_loader = make_loader(day_dataset, "paper", crop=40, **override)
    assert any(not np.array_equal(default_loader[index][0], modified_loader[index][0]) for index in range(8))


def test_loader_sample_depends_only_on_seed_and_index(day_dataset):
    loader = make_loader(day_dataset, "paper", crop=40, batch_size=4, workers=3)
    expected = [image for images, _ in load_batches(loader, range(12)) for image in images.numpy()]
    uncached_loader = make_loader(day_dataset, "paper", crop=40, batch_size=6, workers=1, cache_gb=0)
    for index in (47, 3, 25):
        np.testing.assert_array_equal(uncached_loader[index][0], expected[index])
    ((images, _),) = load_batches(uncached_loader, [7])
    np.testing.assert_array_equal(images, expected[42:48])
    assert not np.array_equal(make_loader(day_dataset, "paper", crop=40, seed=1)[3][0], expected[3])
