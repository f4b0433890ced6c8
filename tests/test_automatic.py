"""Resolving the automatic settings from the data, the device and the time budget."""

import signal
from dataclasses import fields, replace
from itertools import count
from types import SimpleNamespace

import pytest
from configs import CPU, make_config, make_dataset_stats
from support import TINY_VIT_SETTINGS, read_training_log
from tiny_backbones import SHALLOW_VIT
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import robustseg
from robustseg import UserError
from robustseg.config.loader import load_user_config
from robustseg.config.resolve import get_nominal_settings, pin_capacity_settings, resolve_config
from robustseg.config.schema import ALL_KEYS, AUTO, AUTOMATIC_KEYS
from robustseg.system.device import DeviceContext
from robustseg.training import api, step_count, throughput, timer
from robustseg.training.trainer import Trainer

TIMED_SETTINGS = {key: value for key, value in TINY_VIT_SETTINGS.items() if key != "steps"} | {
    "backbone": SHALLOW_VIT,
    "head": None,
    "crop": 32,
}
TWO_CORES = replace(CPU, flops=6e11, precision="bfloat16")
GPU = replace(CPU, flops=2.6e14, device_memory=80e9, device_type="cuda", precision="bfloat16")


def resolve_settings(settings, preset=None, image_size=(99, 99), device_info=TWO_CORES):
    dataset_stats = make_dataset_stats(image_size=image_size)
    return resolve_config(load_user_config(preset, settings), dataset_stats, device_info)


def read_weight_bytes(run_directory):
    return (run_directory / "model/model.safetensors").read_bytes()


@pytest.fixture
def fake_clock(monkeypatch):
    """A clock that advances by `get_step_seconds(step)` per training step, and by 1 s per inference.

    The steps of the benchmark take 1 s.
    """
    clock = SimpleNamespace(now=0, get_step_seconds=lambda step: 1)
    original_run_step, original_run_inference = Trainer.run_step, Trainer.run_inference

    def run_step(trainer, step, *arguments):
        original_run_step(trainer, step, *arguments)
        is_benchmark = trainer.lr_schedule.last_step == step_count.MAX_STEPS
        clock.now += 1 if is_benchmark else clock.get_step_seconds(step)

    def run_inference(*arguments):
        clock.now += 1
        return original_run_inference(*arguments)

    monkeypatch.setattr(Trainer, "run_step", run_step)
    monkeypatch.setattr(Trainer, "run_inference", run_inference)
    for module in (timer, step_count):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


@pytest.mark.parametrize(
    ("settings", "image_size", "device_info", "expected"),
    [
        ({"minutes": 3}, (312, 640), TWO_CORES, ("dinov2-base", "adapters", 6, 449_280, 224, 4)),
        ({"minutes": 1}, (312, 640), CPU, ("dinov2-small", "adapters", 6, 449_280, 224, 4)),
        ({}, (2160, 3840), TWO_CORES, ("dinov2-base", "adapters", 8, 600_000, 308, 4)),
        ({}, (2160, 3840), GPU, ("dinov2-large", "adapters", 16, 1_000_000, 518, 16)),
        ({}, (20, 20), GPU, ("dinov2-large", "adapters", 16, 4096, 56, 16)),
        (
            {"backbone": "resnet18", "minutes": 3},
            (312, 640),
            TWO_CORES,
            ("resnet18", "all", 4, 199_680, 224, 8),
        ),
        (
            {"resize": "none", "crop": 99, "weights": "none"},
            (9, 9),
            TWO_CORES,
            ("dinov2-base", "all", 12, None, 99, 4),
        ),
    ],
)
def test_resolve_config_derives_the_keys_that_are_not_set(settings, image_size, device_info, expected):
    config = resolve_settings(settings, image_size=image_size, device_info=device_info)
    model, data = config.model, config.data
    assert (model.backbone, model.tune, model.blocks, data.resize, data.crop, data.batch_size) == expected


@pytest.mark.parametrize(
    ("preset", "settings", "expected"),
    [
        ("robust-cnn", {}, True),
        ("edge", {}, True),
        ("edge", {"method": "isw"}, True),
        ("default", {"backbone": "resnet18"}, True),
        ("default", {"backbone": "resnet18", "method": "ibn"}, False),
        ("default", {"backbone": "resnet18", "optimiser": "sgd"}, False),
        ("robust-cnn", {"after_norm": "affine"}, False),
        ("robust-cnn", {"weights": "none"}, False),
        ("paper", {"method": "baseline", "optimiser": "adamw"}, False),
    ],
)
def test_resolve_config_freezes_norms_if_the_pretrained_statistics_stay_valid(preset, settings, expected):
    assert resolve_settings(settings, preset).model.freeze_norms is expected


def test_resolve_config_gives_each_micro_batch_two_images():
    config = resolve_settings({"accumulate": 2}, device_info=replace(GPU, process_count=16))
    assert config.data.batch_size == 64


def test_learning_rates_fall_with_the_step_count_and_follow_an_explicit_lr():
    def resolve_learning_rates(**settings):
        optimizer = make_config(tune="adapters", **settings).optimizer
        return optimizer.lr, optimizer.backbone_lr

    assert resolve_learning_rates(steps=200) == (2e-3, 5e-4)
    assert resolve_learning_rates(steps=2000) == (1e-3, 2.5e-4)
    assert resolve_learning_rates(steps=2000, lr=4e-4) == (4e-4, 1e-4)


def test_user_config_has_no_placeholder_for_automatic_keys():
    user_config = load_user_config(None, {"crop": "auto"})
    assert {"backbone", "steps", "resize", "crop"} < AUTOMATIC_KEYS
    assert all(getattr(user_config, key) is AUTO for key in AUTOMATIC_KEYS)


def test_train_config_has_each_key_in_one_section_and_no_auto_value():
    config = resolve_settings({"minutes": 3, "method": "isw"}).with_steps(100)
    sections = [getattr(config, field.name) for field in fields(config) if field.name != "user_config"]
    items = [item for section in sections for item in vars(section).items()]
    assert sorted(key for key, _ in items) == sorted(ALL_KEYS)
    assert [key for key, value in items if value in (AUTO, "auto")] == []


@pytest.mark.parametrize("preset", robustseg.recipes())
def test_stored_config_resolves_to_itself_on_another_device(preset):
    stored = resolve_settings({}, preset).with_steps(100).to_dict()
    restored = resolve_settings(stored, device_info=GPU)
    assert restored.with_steps(restored.steps).to_dict() == stored


def test_pin_capacity_settings_gives_the_same_config_on_another_device():
    user_config, dataset_stats = load_user_config(), make_dataset_stats(image_size=(1080, 1920))
    pinned = pin_capacity_settings(user_config, dataset_stats, GPU)
    expected = get_nominal_settings(user_config, dataset_stats, GPU)
    assert get_nominal_settings(pinned, dataset_stats, CPU) == expected
    assert get_nominal_settings(user_config, dataset_stats, CPU) != expected
    assert (expected["flip"], expected["hue"]) == ("auto", "auto")


@pytest.mark.parametrize("step_seconds", [1, 1.5, 0.7])
def test_timed_run_meets_its_budget_and_its_recipe_reproduces_it(
    step_seconds, fake_clock, day_dataset, tmp_path, capsys
):
    fake_clock.get_step_seconds = lambda step: step_seconds
    run_directory = robustseg.train(day_dataset, tmp_path / "run", **TIMED_SETTINGS, minutes=1, average=0.3)
    stderr, recipe = capsys.readouterr().err, robustseg.recipe(run_directory / "recipe.yaml")
    assert fake_clock.now == pytest.approx(60, rel=0.1)
    assert bool(recipe["revisions"]) == (step_seconds != 1)
    assert read_training_log(run_directory)[-1]["lr"] < 0.1 * recipe["lr"]
    assert f"steps={recipe['steps']}" in stderr
    assert "takes about 1,000 ms per image" in stderr

    repeated = robustseg.train(day_dataset, tmp_path / "repeated", run_directory / "recipe.yaml")
    assert read_weight_bytes(repeated) == read_weight_bytes(run_directory)
    robustseg.train(day_dataset, run_directory, **TIMED_SETTINGS, minutes=1, average=0.3)
    assert "already finished" in capsys.readouterr().err
    with pytest.raises(UserError, match=r"minutes=1\.0 in run\.json, but minutes=2\.0 was requested"):
        robustseg.train(day_dataset, run_directory, **TIMED_SETTINGS, minutes=2, average=0.3)


def test_timed_run_resumes_exactly_after_a_step_count_revision(fake_clock, day_dataset, tmp_path):
    def interrupt_step_27(step):
        if step == 27:
            signal.raise_signal(signal.SIGINT)
        return 1.5

    fake_clock.get_step_seconds = interrupt_step_27
    with pytest.raises(KeyboardInterrupt):
        robustseg.train(day_dataset, tmp_path / "run", **TIMED_SETTINGS, minutes=1)
    fake_clock.get_step_seconds = lambda step: 100
    resumed = robustseg.train(day_dataset, tmp_path / "run", **TIMED_SETTINGS, minutes=1)
    assert robustseg.recipe(resumed / "recipe.yaml")["revisions"]
    repeated = robustseg.train(day_dataset, tmp_path / "repeated", resumed / "recipe.yaml")
    assert read_weight_bytes(repeated) == read_weight_bytes(resumed)


@pytest.mark.parametrize("minutes", [0.001, 0.2])
def test_train_rejects_too_few_minutes_early_and_writes_nothing(minutes, fake_clock, day_dataset, tmp_path):
    with pytest.raises(UserError, match=f"minutes={minutes} is too little"):
        robustseg.train(day_dataset, tmp_path / "run", **TIMED_SETTINGS, minutes=minutes)
    assert fake_clock.now <= 3
    assert not (tmp_path / "run").exists()


def test_train_resolves_the_config_once(day_dataset, tmp_path, monkeypatch):
    calls = []

    def record_call(*arguments):
        calls.append(arguments)
        return resolve_config(*arguments)

    monkeypatch.setattr(api, "resolve_config", record_call)
    robustseg.train(day_dataset, tmp_path, **TIMED_SETTINGS, steps=1)
    assert len(calls) == 1


def test_timer_excludes_pauses(fake_clock):
    run_timer = timer.Timer(5)
    with run_timer.pause_timing():
        fake_clock.now += 100
    fake_clock.now += 2
    assert run_timer.get_elapsed_seconds() == 7


@pytest.mark.parametrize(
    ("gigabytes", "gpu_count", "minutes", "expected"),
    [
        (80, 1, 3, ("dinov2-base", 308, 16)),
        (80, 2, 3, ("dinov2-large", 518, 32)),
        (80, 8, 30, ("dinov2-large", 518, 64)),
        (16, 1, 30, ("dinov2-large", 518, 8)),
        (8, 1, 30, ("dinov2-base", 518, 4)),
        (1, 1, 30, ("dinov2-base", 518, 2)),
    ],
)
def test_resolve_config_sizes_the_run_by_gpu_memory_and_count(gigabytes, gpu_count, minutes, expected):
    device_info = replace(GPU, device_memory=gigabytes * 1e9, process_count=gpu_count)
    config = resolve_settings({"minutes": minutes}, image_size=(1024, 2048), device_info=device_info)
    assert (config.model.backbone, config.data.crop, config.data.batch_size) == expected


@pytest.mark.parametrize(
    ("image_count", "class_count", "step_seconds", "expected"),
    [(50, 2, 0.5, 300), (50, 150, 0.01, 3750), (25_000, 19, 0.01, 40_000), (25_000, 19, 1, 1798)],
)
def test_compute_step_count_without_minutes_follows_the_data_up_to_30_minutes(
    image_count, class_count, step_seconds, expected
):
    user_config = load_user_config(None, {"resize": 400_000, "crop": 224, "batch_size": 4})
    config = resolve_config(user_config, make_dataset_stats([image_count], class_count=class_count), CPU)
    sample = SimpleNamespace(stats=SimpleNamespace(size=(48, 72)))
    dataset = SimpleNamespace(
        train=[sample] * image_count, val=[], sampling_weights=None, sources=[SimpleNamespace(val=[])]
    )
    loader = SimpleNamespace(dataset=dataset)
    timings = step_count.StepTimings(step_seconds, 0, 0, save_seconds=0.25, process_count=1)
    assert step_count.compute_step_count(config, loader, timings, timer.Timer()) == expected


@pytest.mark.parametrize(
    ("settings", "measured_flops", "expected"),
    [
        ({"minutes": 10}, 3e10, "dinov2-small"),
        ({"minutes": 10}, 1e11, "dinov2-base"),
        ({}, 1e10, "dinov2-small"),
        ({"steps": 100}, None, "dinov2-base"),
        ({"backbone": "dinov2-base"}, None, "dinov2-base"),
    ],
)
def test_train_selects_the_backbone_by_the_measured_speed(
    settings, measured_flops, expected, day_dataset, tmp_path, monkeypatch
):
    def interrupt_with_backbone(setup, config, loader):
        raise InterruptedError(config.model.backbone)

    monkeypatch.setattr(DeviceContext, "estimate_flops", lambda _: 2e11)
    monkeypatch.setattr(throughput, "measure_flops", measured_flops and (lambda _: measured_flops))
    monkeypatch.setattr(api.RunSetup, "build_model", interrupt_with_backbone)
    with pytest.raises(InterruptedError, match=expected):
        robustseg.train(day_dataset, tmp_path, device="cpu", head="none", **settings)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_measure_flops_divides_the_operation_count_by_the_fastest_pass(precision, monkeypatch):
    for name, value in (("_CHANNEL_COUNT", 48), ("_TOKEN_COUNT", 9)):
        monkeypatch.setattr(throughput, name, value)
    times = (index**2 for index in count())  # The passes take 1 s and 5 s.
    monkeypatch.setattr(throughput, "time", SimpleNamespace(perf_counter=lambda: next(times)))
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        flops = throughput.measure_flops(DeviceContext.select_device("cpu", precision))
    assert flops == counter.get_total_flops() / 2
