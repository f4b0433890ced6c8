"""The overhead of `report` over its forward passes, that of the drift score, and the page of a large set."""

import argparse
import shutil
import subprocess
import tempfile
from pathlib import Path
from statistics import median

import torch
from common import describe_machine, measure_seconds

import robustseg
from robustseg.data.synthetic import draw_scene, write_synthetic_dataset
from robustseg.evaluation.corruption import SEVERITIES
from robustseg.formats.sizes import compute_input_size, resize_image
from robustseg.models.feature_names import EMBEDDING, LOGITS
from robustseg.models.optimize import prepare_for_inference
from robustseg.models.weights.serialization import load_for_inference
from robustseg.system.device import DTYPES, DeviceContext
from robustseg.system.memory import reuse_heap
from robustseg.transforms.corruptions import CORRUPTIONS

IMAGE_SIZE, IMAGE_COUNT = (360, 640), 100


def measure_report_overhead(model: robustseg.Model, dataset: Path, stress_limit: int) -> str:
    """Compare `report` of `model` on `dataset` with its forward passes, timed before and after it."""
    rgb = resize_image(draw_scene("day", 0, IMAGE_SIZE)[0], compute_input_size(IMAGE_SIZE, model.resize))
    pass_count = IMAGE_COUNT + stress_limit * (1 + len(CORRUPTIONS) * len(SEVERITIES))

    def time_passes() -> list[float]:
        return [
            measure_seconds(lambda: model.backend.predict_batch([rgb], IMAGE_SIZE))
            for _ in range(2 + pass_count // 20)
        ][2:]

    initial_times = time_passes()
    report_seconds = measure_seconds(
        lambda: robustseg.report(model, dataset, dataset, stress_limit=stress_limit, overwrite=True)
    )
    pass_seconds = pass_count * median(initial_times + time_passes())
    ratio = report_seconds / pass_seconds
    return f"report {report_seconds:.1f} s, its {pass_count} passes {pass_seconds:.1f} s: {ratio:.2f}×"


def measure_drift_overhead(model: robustseg.Model, round_count: int) -> str:
    """Return the median overhead of the drift score on a pass of `model`, over `round_count` rounds."""
    device_context, statistics = (
        DeviceContext.select_device("cpu", model.backend.precision),
        model.get_drift_statistics(),
    )
    network = prepare_for_inference(
        load_for_inference(model.path, model.metadata),
        device_context.device,
        DTYPES[device_context.precision],
    )
    rgb = torch.tensor(
        resize_image(draw_scene("day", 0, IMAGE_SIZE)[0], compute_input_size(IMAGE_SIZE, model.resize))
    )[None]

    def run_with_drift() -> float:
        return statistics.compute_score(network(rgb, [LOGITS, EMBEDDING])[EMBEDDING][0].numpy())

    with reuse_heap(), torch.inference_mode(), device_context.autocast():
        ratios = [
            measure_seconds(run_with_drift) / measure_seconds(lambda: network(rgb))
            for _ in range(1 + round_count)
        ]
    return f"drift adds {median(ratios[1:]) - 1:+.1%} to a pass"


def measure_large_page(path: str, dataset: Path, image_count: int) -> str:
    """Return the size and load time of the report of the model at `path` on `image_count` images.

    A low input size shortens the run, and changes only the numbers on the page.
    """
    for kind in ("images", "masks"):
        for index in range(IMAGE_COUNT, image_count):
            directory = dataset / kind / "val"
            (directory / f"{index:04}.png").hardlink_to(directory / f"{index % IMAGE_COUNT:04}.png")
    robustseg.report(robustseg.load(path, resize=10_000), dataset, dataset, overwrite=True)
    page = dataset / "index.html"
    result = f"The page for {image_count:,} images has {page.stat().st_size / 1e6:.2f} MB"
    if not shutil.which("chromium"):
        return result

    def time_page_load(url: str) -> float:
        flags = ["--headless", "--no-sandbox", "--disable-background-networking", "--dump-dom"]
        command = ["chromium", *flags, f"--user-data-dir={dataset / 'browser'}", url]
        return min(
            measure_seconds(lambda: subprocess.run(command, capture_output=True, check=True))
            for _ in range(3)
        )

    page_seconds, blank_seconds = time_page_load(page.as_uri()), time_page_load("about:blank")
    return f"{result}. Chromium takes {page_seconds:.2f} s for it, and {blank_seconds:.2f} s for a blank one"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", help="Models trained on street classes.")
    parser.add_argument("--stress-limit", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=20, help="Timed passes for the drift score.")
    parser.add_argument(
        "--large", type=int, default=10_000, help="Image count of the large page; 0 skips it."
    )
    arguments = parser.parse_args()
    print(describe_machine())
    with tempfile.TemporaryDirectory() as temp_directory:
        dataset = write_synthetic_dataset(
            Path(temp_directory), "day", {"val": range(IMAGE_COUNT)}, IMAGE_SIZE
        )
        for path in arguments.models:
            model = robustseg.load(path, "cpu")
            print(f"{path}: {measure_report_overhead(model, dataset, arguments.stress_limit)}", flush=True)
            if model.drift_statistics and model.backend.runtime == "torch":
                print(f"{path}: {measure_drift_overhead(model, arguments.rounds)}", flush=True)
        if arguments.large:
            print(measure_large_page(arguments.models[-1], dataset, arguments.large))


if __name__ == "__main__":
    robustseg.enable_heap_tuning()  # As the CLI does.
    main()
