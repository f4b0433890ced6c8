"""Time and peak memory of a whole training step of ResNet-50 ISW, data included, against plain PyTorch.

Each variant runs in its own process, and the variants alternate. The robustseg variant is `robustseg.train`
with the whitening loss enabled from the first step, timed by its CSV log.
"""

import argparse
import csv
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch

WARMUP_STEPS = 2


def run_plain_steps(arguments: argparse.Namespace) -> list[float]:
    """Train the plain network as `arguments` specify, and return the end time of each step."""
    from plain import PlainNetwork, load_plain_sample

    from robustseg.system.threads import count_usable_cores

    files = sorted((arguments.data / "images/train").iterdir())
    device = arguments.device

    class PlainDataset(torch.utils.data.Dataset):
        def __len__(self) -> int:
            return arguments.steps * arguments.batch_size

        def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
            file = files[index % len(files)]
            return load_plain_sample(file, arguments.data / "masks/train" / file.name, arguments.crop)

    network = PlainNetwork().to(device)
    masks = [(torch.rand(width, width) < 0.3).triu(1).float().to(device) for width in (64, 256, 512)]
    optimizer = torch.optim.SGD(network.parameters(), 0.01, momentum=0.9, weight_decay=5e-4)
    workers = 0 if device == "cpu" else count_usable_cores()
    end_times = []
    for images, labels in torch.utils.data.DataLoader(
        PlainDataset(), arguments.batch_size, num_workers=workers
    ):
        optimizer.zero_grad()
        total = network.compute_loss(images.to(device), labels.to(device), masks)
        total.backward()
        optimizer.step()
        total.item()
        end_times.append(time.perf_counter())
    return end_times


def run_robustseg_steps(arguments: argparse.Namespace, **method: object) -> list[float]:
    """Train with `arguments` and the settings in `method`, and return the end time of each step."""
    import robustseg

    settings = {key: getattr(arguments, key) for key in ("steps", "batch_size", "crop", "device")}
    with tempfile.TemporaryDirectory() as directory:
        robustseg.enable_heap_tuning()  # As the CLI does.
        run_directory = robustseg.train(
            arguments.data, directory, "paper", weights="none", log_every=1, **method, **settings
        )
        with (run_directory / "logs/csv/metrics.csv").open() as log:
            return [float(row["seconds"]) for row in csv.DictReader(log)]


VARIANTS = {
    "plain": run_plain_steps,
    "robustseg": partial(run_robustseg_steps, mask_after=0),
    # The whitening loss is enabled only in the last step, which is not timed.
    "no loss": partial(run_robustseg_steps, mask_after=0.999),
    "sw": partial(run_robustseg_steps, method="sw"),
    "iternorm": partial(run_robustseg_steps, method="iternorm"),
}


def measure_variant(arguments: argparse.Namespace) -> dict[str, float]:
    """Return the mean step time and the peak memory of `arguments.variant`, run in this process."""
    end_times = VARIANTS[arguments.variant](arguments)[:-1]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    if arguments.device.startswith("cuda"):
        peak = torch.cuda.max_memory_allocated(arguments.device)
    return {"seconds": float(np.diff(end_times[WARMUP_STEPS - 1 :]).mean()), "peak_gb": peak / 1e9}


def compare_variants(arguments: argparse.Namespace) -> None:
    """Run each of `arguments.variants` in subprocesses, and print their step times and peak memory."""
    from common import describe_machine, write_cityscapes_like_dataset

    results = {variant: [] for variant in arguments.variants}
    with tempfile.TemporaryDirectory() as directory:
        data = write_cityscapes_like_dataset(Path(directory), 8)
        for _ in range(arguments.rounds):
            for variant, rounds in results.items():
                command = [sys.executable, __file__, *sys.argv[1:], "--variant", variant, "--data", str(data)]
                output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
                rounds.append(json.loads(output.splitlines()[-1]))
    seconds = {
        variant: statistics.median(result["seconds"] for result in rounds)
        for variant, rounds in results.items()
    }
    peaks = {variant: max(result["peak_gb"] for result in rounds) for variant, rounds in results.items()}
    print(f"{describe_machine()}; {arguments.batch_size} × {arguments.crop}² on {arguments.device}")
    reference = arguments.variants[0]
    for variant in results:
        print(
            f"{variant:<10} {seconds[variant]:7.3f} s/step  "
            f"{seconds[reference] / seconds[variant]:5.2f}× {reference}  "
            f"peak {peaks[variant]:5.2f} GB  {peaks[variant] / peaks[reference]:4.0%} of it"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--crop", type=int, default=768)
    parser.add_argument("--steps", type=int, default=9)
    parser.add_argument(
        "--variants", nargs="+", choices=VARIANTS, default=["plain", "robustseg"], help="the first is 1×"
    )
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--variant", help=argparse.SUPPRESS)
    parser.add_argument("--data", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.variant:
        print(json.dumps(measure_variant(arguments)))
    else:
        compare_variants(arguments)
