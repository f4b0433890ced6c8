"""Plot target-domain mIoU against latency. The recipes' networks are timed here, interleaved.

The scores are read from results/tradeoff.json. Latency depends on a network and its input size, and
hardly on its weights, so each recipe is trained for two steps on synthetic scenes of the source's size.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from statistics import median

import matplotlib
from common import describe_machine
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

import robustseg
from robustseg.config.loader import merge_settings
from robustseg.data.synthetic import draw_scene, write_synthetic_dataset

IMAGE_SIZE = (312, 640)
SCORES_FILE = Path(__file__).with_name("results") / "tradeoff.json"


def measure_latencies(recipes: dict[str, dict], round_count: int) -> dict[str, float]:
    """Return the median milliseconds per image of each of `recipes`, over `round_count` rounds."""
    rgb, _ = draw_scene("day", 9, IMAGE_SIZE)
    with tempfile.TemporaryDirectory() as directory:
        data = write_synthetic_dataset(Path(directory, "data"), "day", {"train": range(2)}, IMAGE_SIZE)
        short_run_settings = {"weights": "none", "steps": 2, "batch_size": 2, "crop": 64}
        models = {
            name: robustseg.load(
                robustseg.train(data, Path(directory, name), **merge_settings(recipe, short_run_settings))
            )
            for name, recipe in recipes.items()
        }
        times = {name: [] for name in models}
        for _ in range(round_count + 1):  # The first round is a warm-up.
            for name, model in models.items():
                start_time = time.perf_counter()
                model.predict(rgb)
                times[name].append(time.perf_counter() - start_time)
    return {name: 1e3 * median(durations[1:]) for name, durations in times.items()}


def plot_tradeoff(points: dict[str, tuple[float, float]], file: Path) -> None:
    """Save a scatter plot of `points`, the (latency, mIoU) of each recipe, to `file`."""
    figure = Figure((6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    for name, point in points.items():
        axes.scatter(*point, color="#1f5fa8")
        axes.annotate(name, point, xytext=(0, 7), textcoords="offset points", ha="center")
    axes.set(
        xscale="log", xlabel=f"ms for a frame of {IMAGE_SIZE[1]}×{IMAGE_SIZE[0]}", ylabel="Unseen mean mIoU"
    )
    axes.set_title(describe_machine(), fontsize=9)
    axes.margins(0.15)
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "tradeoff"}):
        figure.savefig(file, metadata={"Date": None} if file.suffix == ".svg" else None)


if __name__ == "__main__":
    robustseg.enable_heap_tuning()  # As the CLI does.
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[1] / "docs/tradeoff.svg")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    rows = json.loads(SCORES_FILE.read_text(encoding="utf-8"))
    latency = measure_latencies({name: row["settings"] for name, row in rows.items()}, arguments.rounds)
    print(describe_machine())
    for name, row in rows.items():
        print(f"{name:<12}{latency[name]:7,.0f} ms  {row['miou']:.1f} mIoU")
    plot_tradeoff({name: (latency[name], row["miou"]) for name, row in rows.items()}, arguments.out)
