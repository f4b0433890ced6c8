"""Presets, config files, validation of the user's settings, and the overhead budget."""

import subprocess
import sys

import pytest
from configs import make_config
from support import write_text

import robustseg
from robustseg import UserError
from robustseg.config.loader import load_user_config
from robustseg.config.overhead_budget import plan_validation
from robustseg.formats.metadata import Architecture, ModelMetadata
from robustseg.formats.stored_recipe import StoredRecipe
from robustseg.formats.yaml_files import serialize_yaml
from robustseg.training.initial_model import build_run_objectives

CITYSCAPES_SIZE, CITYSCAPES_PIXELS, CITYSCAPES_IMAGE_COUNT = (1024, 2048), 1024 * 2048, 2_975


def test_paper_preset_has_the_published_settings():
    published = {"backbone": "resnet50", "method": "isw", "steps": 40_000, "batch_size": 16, "crop": 768}
    published |= {"lr": 0.01, "lr_power": 0.9, "momentum": 0.9, "weight_decay": 5e-4, "aux_weight": 0.4}
    published |= {"whitening_weight": 0.6, "clusters": 3, "scale": [0.5, 2.0], "class_uniform": 0.5}
    assert robustseg.recipe("paper").items() >= published.items()
    config = make_config("paper", source_sizes=[12_388], image_size=(1052, 1914))
    plan = build_run_objectives(config)["whitening"].plan
    assert (plan.step, plan.trial_count, plan.images_per_trial) == (4_644, 10, 500)


@pytest.mark.parametrize(
    ("preset", "backbone", "batch_size", "site_count", "whitening_weight", "clusters_or_margin"),
    [
        ("gtav-isw", "resnet50", 16, 3, 0.6, 3),
        ("gtav-irw", "resnet50", 16, 3, 0.6, 1 / 64),
        ("gtav-iw", "resnet50", 16, 3, 0.8, None),
        ("cityscapes-isw", "resnet50", 8, 3, 0.6, 2),
        ("cityscapes-irw", "resnet50", 8, 3, 0.6, 1 / 32),
        ("cityscapes-iw", "resnet50", 8, 3, 0.6, None),
        ("gtav-resnet101", "resnet101", 16, 4, 0.6, 3),
        ("cityscapes-resnet101", "resnet101", 8, 3, 0.6, 2),
        ("gtav-mobilenetv2", "mobilenetv2", 16, 3, 1.0, 20),
        ("gtav-shufflenetv2", "shufflenetv2", 16, 3, 0.8, 2),
    ],
)
def test_presets_of_published_runs_have_their_settings(
    preset, backbone, batch_size, site_count, whitening_weight, clusters_or_margin
):
    config = make_config(preset, source_sizes=[CITYSCAPES_IMAGE_COUNT], image_size=CITYSCAPES_SIZE)
    whitening = config.whitening
    assert (config.model.backbone, config.data.batch_size) == (backbone, batch_size)
    assert (len(whitening.sites), config.schedule.steps) == (site_count, 40_000)
    assert whitening.whitening_weight == whitening_weight
    assert (whitening.clusters or whitening.margin) == clusters_or_margin
    if whitening.method == "isw":
        assert build_run_objectives(config)["whitening"].plan.step == (4_644 if batch_size == 16 else 2_232)


def test_recipes_does_not_import_torch():
    code = "import sys, robustseg; assert 'paper' in robustseg.recipes(); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)


@pytest.mark.parametrize("preset", robustseg.recipes())
def test_recipe_output_loads_as_the_same_settings(preset, tmp_path):
    path = write_text(tmp_path / "custom.yaml", serialize_yaml(robustseg.recipe(preset)))
    assert robustseg.recipe(path) == robustseg.recipe(preset)


def test_config_file_extends_the_defaults_or_the_preset_that_it_names(tmp_path):
    default = robustseg.recipe(write_text(tmp_path / "a.yaml", "minutes: 10"))
    assert (default["backbone"], default["steps"], default["optimiser"]) == ("auto", "auto", "adamw")
    paper = robustseg.recipe(write_text(tmp_path / "b.yaml", "recipe: paper\nminutes: 10\ncrop: auto"))
    assert (paper["backbone"], paper["optimiser"]) == ("resnet50", "sgd")
    assert (paper["steps"], paper["crop"]) == ("auto", "auto")
    assert robustseg.recipe(tmp_path / "b.yaml", steps=5)["minutes"] is None
    with pytest.raises(UserError, match="Did you mean 'paper'"):
        robustseg.recipe(write_text(tmp_path / "c.yaml", "recipe: papr"))


def test_method_override_drops_the_settings_of_the_previous_method(tmp_path):
    path = write_text(tmp_path / "custom.yaml", "method: isw\nclusters: 20\nwhitening_weight: 1.0\nlr: 1e-4")
    assert robustseg.recipe(path, method="isw")["clusters"] == 20
    overridden = robustseg.recipe(path, method="iw")
    assert "clusters" not in overridden
    assert (overridden["whitening_weight"], overridden["lr"]) == (0.8, 0.0001)


def test_load_user_config_parses_text_values():
    settings = {"method": "irw", "margin": "1/32", "sites": "[stem, layer1]", "scale": "1,2", "flip": "no"}
    config = load_user_config(
        "paper", settings | {"resize": "1024x512", "steps": "40_000", "workers": "auto"}
    )
    assert (config.margin, config.sites) == (1 / 32, ["stem", "layer1"])
    assert (config.scale, config.flip) == ((1, 2), False)
    assert (config.resize, config.steps, config.workers) == (524_288, 40_000, None)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"batchsize": 4}, "unknown key 'batchsize'. Did you mean 'batch_size'"),
        ({"steps": "many"}, "^keyword arguments: steps is 'many'"),
        ({"weight": 1}, "Did you mean 'weights' or '.*weight.*' or '.*weight.*'"),
        ({"epochs": 5}, "unknown key 'epochs'.*`steps`"),
        ({"lr": "nan"}, "lr is 'nan'"),
        ({"crop": None}, "crop is None"),
        ({"backbone": "vgg"}, "backbone.*'vgg'.*vgg19.*resnet18"),
        ({"backbone": "hf-hub:someone/resnet18"}, "backbone.*hf-hub"),
        ({"head": "lite"}, "head.*'lite'.*light"),
        ({"minutes": 3, "steps": 5}, "both give the run's length"),
        ({"steps": 10, "revisions": {5: 8, 9: 20}}, "do not fit `steps`"),
        ({"minutes": 3, "revisions": {5: 8}}, "do not fit `steps`"),
        ({"batch_size": 1}, "batch norm.*2 or more"),
        ({"method": "baseline", "clusters": 3}, "'clusters' is a setting of isw"),
        ({"resize": 1024}, "resize.*1024.*side"),
        ({"insensitive": 3}, "less than `clusters`"),
        ({"scale": "1"}, "1,1 for no scaling"),
        ({"class_uniform": "1e-12"}, "too small a fraction"),
        ({"scale": "2,1"}, "smaller factor first"),
        ({"rotation": 360}, "rotation is 360.*180"),
    ],
)
def test_load_user_config_explains_an_invalid_setting(settings, message):
    with pytest.raises(UserError, match=message):
        load_user_config("paper", settings)


def test_load_user_config_suggests_a_preset_for_an_unknown_name():
    with pytest.raises(UserError, match="Did you mean 'paper'"):
        load_user_config("papr")


def test_stored_recipe_has_none_for_missing_keys_and_rejects_invalid_values():
    def read_recipe(recipe):
        architecture = Architecture(backbone="resnet18")
        metadata = ModelMetadata(architecture=architecture, classes=["a"], colours=["#000000"], recipe=recipe)
        return StoredRecipe.from_metadata(metadata)

    assert read_recipe(None).flip is None
    recipe = read_recipe(make_config("paper", method="iw").to_dict())
    assert (recipe.method, recipe.flip, recipe.insensitive) == ("iw", True, None)
    with pytest.raises(UserError, match=r"model\.json: hue is 'red'"):
        read_recipe({"hue": "red"})


@pytest.mark.parametrize(
    ("settings", "source_sizes", "expected"),
    [
        ({"batch_size": 8}, [2_975], (10, 500)),
        ({"steps": 12}, [2_975], (1, 5)),
        ({"steps": 1}, [2_975], (1, 4)),
        ({}, [30], (10, 30)),
        ({"steps": 1}, [2], (1, 2)),
        ({"steps": 1, "mask_trials": 3, "mask_images": 50}, [2_975], (3, 50)),
    ],
)
def test_mask_estimation_shrinks_with_the_step_count_and_the_source(settings, source_sizes, expected):
    config = make_config("paper", source_sizes=source_sizes, image_size=CITYSCAPES_SIZE, **settings)
    assert (config.whitening.mask_trials, config.whitening.mask_images) == expected


@pytest.mark.parametrize("steps", [10, 600, 40_000])
@pytest.mark.parametrize("available_count", [1, 500, 6_382])
def test_plan_validation_limits_its_pixels_and_includes_the_last_step(steps, available_count):
    plan = plan_validation(make_config("paper", steps=steps), available_count, CITYSCAPES_PIXELS)
    assert steps in plan.steps
    assert min(20, available_count) <= plan.image_count <= available_count
    validated_pixels = len(plan.steps) * plan.image_count * CITYSCAPES_PIXELS
    assert validated_pixels <= max(20 * CITYSCAPES_PIXELS, 0.2 * steps * 16 * 768**2)
