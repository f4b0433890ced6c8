"""Checks that are too slow for the tests: resuming after many kills, memory growth, and checkpoint time."""

import argparse
import hashlib
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from common import describe_machine

from robustseg.data.synthetic import write_synthetic_dataset

BASE_SETTINGS = {"backbone": "resnet18", "weights": "none", "batch_size": 2, "crop": 64, "device": "cpu"}


def start_training(data: Path, run_directory: Path, *cli_arguments: str, **settings: object) -> psutil.Popen:
    """Return a process that trains on `data` into `run_directory`, with `cli_arguments` and `settings`."""
    overrides = [f"--set={key}={value}" for key, value in (BASE_SETTINGS | settings).items()]
    command = [
        sys.executable,
        "-m",
        "robustseg",
        "train",
        data,
        "--out",
        run_directory,
        *cli_arguments,
        *overrides,
    ]
    return psutil.Popen(command, stderr=subprocess.PIPE, text=True)


def wait_for_success(process: psutil.Popen) -> str:
    """Wait until `process` exits with status 0, and return its standard error."""
    stderr = process.communicate()[1]
    assert process.returncode == 0, stderr
    return stderr


def read_last_logged_step(run_directory: Path) -> int:
    """Return the last step in the CSV log of `run_directory`, or 0."""
    file = run_directory / "logs/csv/metrics.csv"
    rows = file.read_text().split("\n")[1:-1] if file.exists() else []
    return int(rows[-1].partition(",")[0]) if rows else 0


def check_resume_after_kills(directory: Path, count: int, devices: int) -> None:
    """Kill a run on `devices` processes `count` times, and compare it with an uninterrupted one."""
    data = write_synthetic_dataset(
        directory / "data", "day", {"train": range(40), "val": range(40, 44)}, (96, 144)
    )
    settings = {"steps": 12 * count, "batch_size": 2 * devices, "checkpoint_every": 2, "log_every": 1}
    settings |= {"mask_trials": 6, "mask_images": 40}
    cli_arguments, run_directory, rng = ("--devices", str(devices)), directory / "killed", random.Random(0)
    wait_for_success(start_training(data, directory / "uninterrupted", *cli_arguments, **settings))
    # Kill during start-up (0), before ISW's mask estimation, and after random steps.
    target_steps = [0, 0, *[round(0.1161 * settings["steps"])] * 2]
    target_steps += [rng.randrange(1, settings["steps"] - 20) for _ in range(count - len(target_steps))]
    kill_steps = []
    for target_step in sorted(target_steps):
        process = start_training(data, run_directory, *cli_arguments, **settings)
        if target_step:
            next(line for line in process.stderr if "crops of" in line)
            while read_last_logged_step(run_directory) < target_step and process.poll() is None:
                time.sleep(0.01)
        time.sleep(rng.uniform(0, 0.7 if target_step else 5))
        process.kill()
        process.communicate()
        assert process.returncode < 0, "The run ended before it was killed."
        kill_steps.append(
            f"{read_last_logged_step(run_directory)}{'*' * any(run_directory.glob('.partial-*'))}"
        )
    wait_for_success(start_training(data, run_directory, *cli_arguments, **settings))
    hashes = {
        hashlib.sha256(b"".join(file.read_bytes() for file in sorted((path / "model").iterdir()))).digest()
        for path in (run_directory, directory / "uninterrupted")
    }
    print(f"{devices} process(es), killed after steps {' '.join(kill_steps)} (* with a save unfinished)")
    print("  the model is", "the same, bit for bit" if len(hashes) == 1 else "DIFFERENT")


def measure_memory_growth(directory: Path, image_count: int, steps: int) -> None:
    """Print the peak resident memory in each fifth of a run of `steps` on `image_count` images."""
    splits = {"train": range(image_count), "val": range(image_count, image_count + 20)}
    data = write_synthetic_dataset(directory / "data", "day", splits, (312, 640))
    process, peaks = start_training(data, directory / "run", steps=steps), [0] * 5
    while process.poll() is None:
        fifth = min(4, 5 * read_last_logged_step(directory / "run") // steps)
        peaks[fifth] = max(peaks[fifth], process.memory_info().rss)
        time.sleep(0.5)
    seconds, checkpoint_seconds = re.search(
        r"Trained in (\S+) s, of which checkpoints took (\S+) s", wait_for_success(process)
    ).groups()
    print(f"{image_count:,} images, {steps:,} steps: checkpoints took {checkpoint_seconds} of {seconds} s")
    print("  highest resident GB in each fifth:", *(f"{peak / 1e9:.2f}" for peak in peaks))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=["kills", "memory"])
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--images", type=int, default=600)
    parser.add_argument("--steps", type=int, default=5000)
    arguments = parser.parse_args()
    print(describe_machine())
    with tempfile.TemporaryDirectory() as temp_directory:
        if arguments.check == "kills":
            check_resume_after_kills(Path(temp_directory), arguments.kills, arguments.devices)
        else:
            measure_memory_growth(Path(temp_directory), arguments.images, arguments.steps)
