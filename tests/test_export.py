"""ONNX export, the ONNX backend and INT8 quantisation."""

import copy
import hashlib
import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from importlib.metadata import packages_distributions
from pathlib import Path

import cv2
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from inference_support import assert_uses_frozen_statistics
from safetensors.torch import load_file, save_file
from support import TINY_SETTINGS, make_noise_image, snapshot_directory, write_random_model
from tiny_backbones import SHALLOW_VIT
from torchvision.models import ShuffleNetV2

import robustseg
from robustseg import UserError
from robustseg.data.synthetic import draw_scene
from robustseg.deploy import onnx_export, quantization
from robustseg.deploy.export import _build_export_metadata
from robustseg.deploy.onnx_wrapper import wrap_network
from robustseg.formats.sizes import compute_input_size, resize_image
from robustseg.models.backbones.robustnet import STAGES
from robustseg.models.registry import BACKBONES
from robustseg.models.weights.serialization import load_for_inference

pytestmark = pytest.mark.usefixtures("_cached_onnx_registry", "_cached_traces")

REPOSITORY_ROOT = Path(__file__).parents[1]
RUNTIMES = ["openvino", "onnxruntime"]
# Together, these cover every backbone family, every head and the layers of every method.
ROBUSTNET_ARCHITECTURES = {
    "resnet50": {"norms": {"stem": "instance", "layer1": "instance_affine"}, "after_norm": "conv"},
    "resnet101": {"norms": {"stem_a": "instance", "layer2": "instance"}, "after_norm": "blend"},
    "mobilenetv2": {"norms": {"stem": "switchable", "layer1": "iternorm"}},
    "shufflenetv2": {"norms": {"stem": "instance", "pool": "instance"}, "after_norm": "affine"},
}
ARCHITECTURES = ROBUSTNET_ARCHITECTURES | {
    SHALLOW_VIT: {"head": "detail", "resize": 30_000},  # It contains the head `patches`.
    "tf_mobilenetv3_small_minimal_100": {"head": "light"},
    "test_convnext": {},
}


@pytest.fixture(scope="module")
def _cached_traces():
    """Cache traced graphs by backbone and weights, since tracing is nearly all of an export's time."""
    graphs, trace_segmentor = {}, onnx_export.trace_segmentor

    def trace_with_cache(segmentor, backbone_name):
        weights = b"".join(tensor.numpy().tobytes() for tensor in segmentor.state_dict().values())
        if (key := (backbone_name, hashlib.sha256(weights).digest())) not in graphs:
            graphs[key] = trace_segmentor(segmentor, backbone_name)
        return copy.deepcopy(graphs[key])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(onnx_export, "trace_segmentor", trace_with_cache)
        yield


@pytest.fixture(scope="module")
def onnx_file(trained_run, tmp_path_factory):
    """The export of `trained_run`."""
    return robustseg.export(trained_run, tmp_path_factory.mktemp("exported") / "model.onnx").file


def build_shallow_spec(backbone_name):
    """Return the spec of a RobustNet backbone with every block type but few repeats, to shorten tracing."""
    spec = BACKBONES[backbone_name]
    if backbone_name.startswith("resnet"):
        network = spec.network_factory(layers=(2, 1, 1, 1), channels=(16,) * 4)
        spec = spec.with_stage_channels(64, 64, 64, 64)
    elif backbone_name == "shufflenetv2":
        network = ShuffleNetV2([2, 1, 1], [24, *(spec.site_channels[stage] for stage in STAGES)])
    else:
        network = spec.network_factory()
        for index in range(4, 17):
            if network.features[index].use_res_connect:
                network.features[index] = torch.nn.Identity()
    return replace(spec, network_factory=lambda: copy.deepcopy(network))


def list_modules_outside_edge_install(runtime):
    """Return the installed top-level modules that an install of requirements-edge.txt and `runtime` lacks."""
    edge_lines = (REPOSITORY_ROOT / "requirements-edge.txt").read_text().splitlines()
    edge_packages = {re.match(r"[\w-]*", line)[0] for line in edge_lines}
    pyproject = (REPOSITORY_ROOT / "pyproject.toml").read_text()
    full_packages = {*re.findall(r'^    "([\w-]+)>=', pyproject, re.MULTILINE), "nncf", "onnxscript"}
    missing_packages = (full_packages - edge_packages) | (set(RUNTIMES) - {runtime})
    return [
        module_name
        for module_name, packages in packages_distributions().items()
        if {package.lower() for package in packages} <= missing_packages
    ]


@pytest.mark.parametrize("backbone", ARCHITECTURES)
def test_export_matches_torch_at_odd_sizes_in_both_runtimes(backbone, tmp_path, monkeypatch):
    if backbone in ROBUSTNET_ARCHITECTURES:
        monkeypatch.setitem(BACKBONES, backbone, build_shallow_spec(backbone))
    model_directory = write_random_model(tmp_path / "model", backbone=backbone, **ARCHITECTURES[backbone])
    onnx_path = robustseg.export(model_directory, tmp_path / "model.onnx").file
    torch_model = robustseg.load(model_directory, "cpu", "float32")
    openvino_model = robustseg.load(onnx_path, precision="float32", runtime="openvino")
    session = onnxruntime.InferenceSession(onnx_path)
    for size in ((1, 1), (33, 47), (203, 151)):
        rgb = cv2.resize(draw_scene("day", 7, (203, 151))[0], size[::-1])
        expected = torch_model.logits(rgb)
        np.testing.assert_allclose(openvino_model.logits(rgb), expected, atol=3e-3 * np.ptp(expected))
        masks, drift_scores = session.run(["mask", "drift"], {"image": np.stack([255 - rgb, rgb])})
        assert (masks[1] == expected.argmax(0)).mean() >= 0.995
        assert drift_scores[1] == pytest.approx(torch_model.drift(rgb), rel=0.02)


@pytest.mark.parametrize("size", [(64, 96), (20, 31), (128, 192), (701, 333), (70, 99), (3, 900)])
def test_wrap_network_resizes_like_resize_image(size, trained_model):
    identity_network = onnx.parser.parse_model(
        """<ir_version: 10, opset_import: ["": 18]>
        identity (uint8[n, h, w, 3] working) => (float[n, h, w, 3] logits) { logits = Cast<to=1>(working) }"""
    )
    metadata = trained_model.metadata.model_copy(
        update={"resize": 64 * 96, "drift": None, "classes": ["r", "g", "b"]}
    )
    session = onnxruntime.InferenceSession(wrap_network(identity_network, metadata).SerializeToString())
    rgb = make_noise_image(*size)
    expected = resize_image(rgb, compute_input_size(size, 64 * 96))
    np.testing.assert_allclose(session.run(["logits"], {"image": rgb[None]})[0][0], expected, atol=1)


def test_export_stores_the_metadata_and_no_local_paths(onnx_file, trained_model):
    onnx.checker.check_model(onnx_file)
    properties = onnxruntime.InferenceSession(onnx_file).get_modelmeta().custom_metadata_map
    assert json.loads(properties["classes"]) == trained_model.classes
    assert json.loads(properties["colours"]) == trained_model.colours
    assert json.loads(properties["resize"]) is None
    assert robustseg.load(onnx_file).metadata == trained_model.metadata
    assert not re.search(rb"site-packages|robustseg/models", onnx_file.read_bytes())


def test_export_runs_the_documented_onnx_runtime_example(
    onnx_file, trained_model, night_dataset, tmp_path, monkeypatch
):
    page = (REPOSITORY_ROOT / "docs/deploy.md").read_text()
    example = re.search(r"```python\n(import json\n.*?)```", page, re.DOTALL)[1]
    image_path = next((night_dataset / "images/val").iterdir())
    (tmp_path / "model.onnx").symlink_to(onnx_file)
    (tmp_path / "street.jpg").symlink_to(image_path)
    monkeypatch.chdir(tmp_path)
    exec(example, namespace := {})
    assert (namespace["mask"] == trained_model.predict(image_path)).mean() > 0.999


def test_export_writes_no_file_if_verification_fails(trained_model, tmp_path, monkeypatch):
    model_directory, metadata = (
        shutil.copytree(trained_model.path, tmp_path / "model"),
        trained_model.metadata,
    )
    segmentor = load_for_inference(model_directory, metadata)
    outdated_graph = onnx_export.trace_segmentor(segmentor, metadata.architecture.backbone)
    weights = load_file(trained_model.path / "model.safetensors")
    weights["head.classify.weight"] = 1.05 * weights["head.classify.weight"]
    save_file(weights, model_directory / "model.safetensors")
    monkeypatch.setattr(onnx_export, "trace_segmentor", lambda *_: outdated_graph)
    with pytest.raises(UserError, match="differs from the model"):
        robustseg.export(model_directory, tmp_path / "model.onnx")
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_export_metadata_omits_local_paths_and_drift_statistics_of_another_resolution(trained_run):
    resized_model = robustseg.load(trained_run, "cpu", resize="128x128")
    with pytest.raises(UserError, match="at this resolution"):
        resized_model.drift(make_noise_image(9, 9))
    resized_model.metadata.recipe.update(
        teacher="/home/me/runs/first", objectives={"/home/me/loss.py:Loss": {}}
    )
    metadata = _build_export_metadata(resized_model)
    assert (metadata.drift, metadata.resize) == (None, 128 * 128)
    assert "/home" not in metadata.model_dump_json()


def test_export_rejects_invalid_arguments_without_writing(
    run_cli, trained_run, onnx_file, day_dataset, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    initial_files = snapshot_directory(onnx_file.parent)
    for arguments, expected_message in (
        ([trained_run, "--out", "a.bin"], "must have the suffix .onnx"),
        ([trained_run, "--out", "a.onnx", "--int8"], "requires --data"),
        ([trained_run, "--out", "a.onnx", "--target", day_dataset], "require --int8"),
        ([trained_run, "--out", onnx_file], "already exists"),
        ([onnx_file, "--out", "a.onnx"], "is an exported file"),
    ):
        _, _, stderr = run_cli("export", *arguments)
        assert expected_message in stderr
    with pytest.raises(UserError, match="test-time augmentation"):
        robustseg.export(robustseg.load(trained_run, "cpu", flip=True), "a.onnx")
    assert (snapshot_directory(onnx_file.parent), snapshot_directory(tmp_path)) == (initial_files, {})


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_onnx_backend_matches_torch_with_a_sliding_window(runtime, onnx_file, trained_run):
    onnx_model = robustseg.load(onnx_file, precision="float32", tile=20_000, runtime=runtime)
    assert_uses_frozen_statistics(onnx_model)
    rgb, _ = draw_scene("day", 3, (150, 260))
    expected = robustseg.load(trained_run, "cpu", "float32", tile=20_000).logits(rgb)
    np.testing.assert_allclose(onnx_model.logits(rgb), expected, atol=1e-3 * np.ptp(expected))


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_onnx_backend_runs_without_torch_and_without_telemetry(
    runtime, onnx_file, trained_model, night_dataset, tmp_path
):
    blocked_modules = list_modules_outside_edge_install(runtime)
    assert "torch" in blocked_modules
    onnx_path, dataset_path = str(onnx_file), str(night_dataset)
    script = f"""
import sys
sys.modules.update(dict.fromkeys({blocked_modules}))
from robustseg.cli.app import app, main
for arguments in (
    ["predict", {onnx_path!r}, {dataset_path + "/images"!r}, "--out", "out", "--drift", "--confidence"],
    ["predict", {onnx_path!r}, {dataset_path + "/images"!r}, "--out", "tta", "--flip", "--scales", "2",
     "--tile", "8192"],
    ["evaluate", {onnx_path!r}, {dataset_path!r}, "--json", "evaluation.json", "--precision", "float32"],
):
    app(arguments, standalone_mode=False)
assert not sys.modules["openvino_telemetry"]
sys.argv[1:] = ["evaluate", {str(trained_model.path)!r}, {dataset_path!r}]
main()
"""
    process = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert process.stderr.endswith(
        "torch is not installed. Install robustseg's clone or wheel without --no-deps, as in: pip install .\n"
    ), process.stderr
    evaluation = json.loads((tmp_path / "evaluation.json").read_text())
    expected_miou = robustseg.evaluate(trained_model, night_dataset).datasets["night"].miou
    assert evaluation["protocol"]["runtime"] == runtime
    assert evaluation["datasets"]["night"]["miou"] == pytest.approx(expected_miou, abs=0.05)


def test_load_rejects_third_party_and_corrupt_onnx_files(onnx_file, tmp_path):
    model_without_metadata = onnx.load(onnx_file)
    del model_without_metadata.metadata_props[:]
    for content, expected_message in (
        (model_without_metadata.SerializeToString(), "not written by `robustseg export`"),
        (onnx_file.read_bytes()[:100_000], "is damaged"),
        (b"", "is damaged"),
        (b"<html>", "is damaged"),
    ):
        (tmp_path / "a.onnx").write_bytes(content)
        with pytest.raises(UserError, match=expected_message):
            robustseg.load(tmp_path / "a.onnx")


def test_load_suggests_the_closest_runtime_name(onnx_file):
    with pytest.raises(UserError, match="Did you mean 'openvino'"):
        robustseg.load(onnx_file, runtime="openvin")


def test_int8_export_calibrates_on_training_images_and_evaluates_corruptions_and_targets(
    run_cli, day_dataset, night_dataset, tmp_path, monkeypatch
):
    settings = TINY_SETTINGS | {"backbone": "test_resnet", "steps": 40}
    run_directory = robustseg.train(day_dataset, tmp_path / "run", "edge", **settings)
    calibration_samples, read_calibration_set = [], quantization.read_calibration_set

    def record_calibration_samples(samples, metadata):
        calibration_samples.extend(samples)
        return read_calibration_set(samples, metadata)

    monkeypatch.setattr(quantization, "_MAX_CALIBRATION_SAMPLES", 18)
    monkeypatch.setattr(quantization, "read_calibration_set", record_calibration_samples)
    onnx_path = tmp_path / "int8.onnx"
    exit_code, stdout, stderr = run_cli(
        "export",
        run_directory,
        "--out",
        onnx_path,
        "--int8",
        "--data",
        day_dataset,
        "--target",
        night_dataset,
    )
    assert exit_code == 0, stderr
    assert {sample.image.parent for sample in calibration_samples} == {day_dataset / "images/train"}

    # Each table row has a name, then the image count of 3, the mIoU before and the mIoU after.
    row_matches = re.finditer(r"^ *([a-z() ]+?) +(3 .*)$", stdout, re.MULTILINE)
    cells_by_row = {match[1]: match[2].split() for match in row_matches}
    assert {"clean", "dark", "fog", "rain", "colour cast", "night (target)"} <= cells_by_row.keys()
    int8_model = robustseg.load(onnx_path)
    expected_miou = robustseg.evaluate(int8_model, night_dataset).datasets["night"].miou
    assert float(cells_by_row["night (target)"][2]) == pytest.approx(expected_miou, abs=0.06)

    assert int8_model.backend.precision == "int8"
    assert onnx_path.stat().st_size < 0.7 * (run_directory / "model/model.safetensors").stat().st_size
    rgb, _ = draw_scene("day", 99, (75, 101))
    expected_mask = robustseg.load(run_directory, "cpu", "float32").predict(rgb)
    for model in (int8_model, robustseg.load(onnx_path, runtime="onnxruntime")):
        assert (model.predict(rgb) == expected_mask).mean() > 0.95


def test_int8_export_quantizes_only_the_weights_of_a_transformer(day_dataset, tmp_path):
    model_directory = write_random_model(tmp_path / "model", backbone=SHALLOW_VIT, head="patches")
    metadata_path = model_directory / "model.json"
    metadata = json.loads(metadata_path.read_text()) | {"classes": ["road", "sky", "a", "b", "c"]}
    metadata_path.write_text(json.dumps(metadata))
    result = robustseg.export(model_directory, tmp_path / "model.onnx", int8=True, data=day_dataset, limit=1)
    op_types = {node.op_type for node in onnx.load(result.file).graph.node}
    assert op_types & {"QuantizeLinear", "DequantizeLinear"} == {"DequantizeLinear"}
    assert result.changes["clean"].agreement > 95


@pytest.mark.parametrize("float16", [False, True])
@pytest.mark.parametrize("resize", [None, 5000, 20_000])
def test_export_size_writes_a_graph_without_dynamic_shapes(resize, float16, trained_run, tmp_path):
    file = robustseg.export(
        trained_run, tmp_path / "a.onnx", size="120x80", resize=resize, float16=float16
    ).file
    graph, rgb = onnx.load(file).graph, draw_scene("day", 5, (80, 120))[0]
    onnx.checker.check_model(file, full_check=True)
    assert {"Shape", "If", "Range"}.isdisjoint(node.op_type for node in graph.node)
    session, model = onnxruntime.InferenceSession(file), robustseg.load(trained_run, resize=resize)
    assert session.get_inputs()[0].shape == [1, 80, 120, 3]
    assert all(isinstance(length, int) for output in session.get_outputs() for length in output.shape)
    assert (session.run(["mask"], {"image": rgb[None]})[0][0] == model.predict(rgb)).mean() > 0.98
    for runtime in RUNTIMES:
        exported_model = robustseg.load(file, runtime=runtime, precision="float32")
        assert (exported_model.predict(rgb) == model.predict(rgb)).mean() > 0.98
        assert exported_model.predict(make_noise_image(50, 33)).shape == (50, 33)
    with pytest.raises(UserError, match="has a static size"):
        robustseg.load(file, tile=5000)


def test_export_float16_halves_the_weights_and_runs_in_tiles(trained_run, onnx_file, tmp_path):
    file, rgb = (
        robustseg.export(trained_run, tmp_path / "a.onnx", float16=True).file,
        draw_scene("day", 5, (80, 120))[0],
    )

    def count_weight_bytes(path):
        return sum(onnx.numpy_helper.to_array(tensor).nbytes for tensor in onnx.load(path).graph.initializer)

    assert count_weight_bytes(file) < 0.55 * count_weight_bytes(onnx_file)
    for runtime in RUNTIMES:
        actual, expected = (
            robustseg.load(path, runtime=runtime, tile=5000).predict(rgb) for path in (file, onnx_file)
        )
        assert (actual == expected).mean() > 0.98
