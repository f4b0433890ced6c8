"""Wall time of each CLI command that runs a model: one image and many, small and 4K, and a video."""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cv2
from common import describe_machine

from robustseg.data.synthetic import draw_scene, write_synthetic_dataset


def time_command(*command_arguments: object) -> str:
    """Run robustseg with `command_arguments` in a new process, and return its wall time as text."""
    start_time = time.perf_counter()
    subprocess.run(
        [sys.executable, "-m", "robustseg", *map(str, command_arguments)], capture_output=True, check=True
    )
    return f"{time.perf_counter() - start_time:.2f} s"


def write_inputs(directory: Path, image_count: int) -> dict[str, Path]:
    """Write up to `image_count` inputs of each kind to `directory`. Return their paths by description."""
    scene = draw_scene("day", 0, (540, 960))[0][..., ::-1]
    inputs = {}
    for size, count in (
        ((320, 240), 1),
        ((320, 240), image_count),
        ((3840, 2160), 1),
        ((3840, 2160), image_count // 50),
    ):
        input_directory = inputs[f"{count} of {size[0]}×{size[1]}"] = directory / f"{size[0]}-{count}"
        input_directory.mkdir(exist_ok=True)
        content = cv2.imencode(".jpg", cv2.resize(scene, size))[1].tobytes()
        for index in range(count):
            (input_directory / f"{index}.jpg").write_bytes(content)
    video = inputs[f"a video of {image_count // 5} frames of 1280×720"] = directory / "video.mp4"
    writer = cv2.VideoWriter(str(video), cv2.VideoWriter.fourcc(*"mp4v"), 30, (1280, 720))
    for _ in range(image_count // 5):
        writer.write(cv2.resize(scene, (1280, 720)))
    writer.release()
    return inputs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", help="Models trained on street classes.")
    parser.add_argument("--image-count", type=int, default=1000)
    arguments = parser.parse_args()
    print(f"{describe_machine()}\n--help: {time_command('--help')}")
    with tempfile.TemporaryDirectory() as temp_directory:
        inputs = write_inputs(directory := Path(temp_directory), arguments.image_count)
        dataset = write_synthetic_dataset(directory / "scenes", "day", {"val": range(100)}, (360, 640))
        for model_index, model in enumerate(arguments.models):
            output_directory = directory / f"out-{model_index}"
            for index, (title, input_path) in enumerate(inputs.items()):
                print(
                    f"{model}, predict {title}:",
                    time_command("predict", model, input_path, "--out", output_directory / str(index)),
                )
            print(f"{model}, evaluate 100 of 640×360:", time_command("evaluate", model, dataset))
            print(
                f"{model}, report on them:",
                time_command("report", model, "--data", dataset, "--out", output_directory),
            )


if __name__ == "__main__":
    main()
