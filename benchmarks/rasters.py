"""Time and peak memory of `predict` on a generated GeoTIFF, relative to the network's own passes."""

import argparse
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
import rasterio
from common import describe_machine

import robustseg
from robustseg.data.synthetic import draw_scene

BLOCK_SIDE = 512


def write_raster(path: Path, side: int) -> None:
    """Write a tiled RGB GeoTIFF of `side` × `side` pixels to `path`, one block at a time."""
    scenes = [np.moveaxis(draw_scene("day", index, (BLOCK_SIDE,) * 2)[0], 2, 0) for index in range(7)]
    profile = {"height": side, "width": side, "count": 3, "dtype": "uint8", "crs": "EPSG:32633"}
    layout = {"tiled": True, "blockxsize": BLOCK_SIDE, "blockysize": BLOCK_SIDE, "bigtiff": "yes"}
    transform = rasterio.Affine(0.5, 0, 500_000, 0, -0.5, 4_100_000)
    with (
        rasterio.Env(GDAL_CACHEMAX=64 << 20),
        rasterio.open(path, "w", "GTiff", transform=transform, **profile, **layout) as file,
    ):
        for index, (_, window) in enumerate(file.block_windows()):
            file.write(scenes[index % len(scenes)][:, : window.height, : window.width], window=window)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="An RGB model.")
    parser.add_argument("--side", type=int, default=30_000)
    arguments = parser.parse_args()
    model, pass_seconds = robustseg.load(arguments.model), []
    predict_batch = model.backend.predict_batch

    def time_pass(*batch):
        start_time, predictions = time.perf_counter(), predict_batch(*batch)
        pass_seconds.append(time.perf_counter() - start_time)
        return predictions

    model.backend.predict_batch = time_pass
    with tempfile.TemporaryDirectory() as directory:
        write_raster(path := Path(directory, "raster.tif"), arguments.side)
        start_time = time.perf_counter()
        robustseg.predict(model, path, Path(directory, "out"), formats="geotiff")
        seconds = time.perf_counter() - start_time
    peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(describe_machine())
    ratio = seconds / sum(pass_seconds)
    print(f"{seconds:.1f} s, {ratio:.2f}× its {len(pass_seconds):,} passes; {peak_gb:.2f} GB")


if __name__ == "__main__":
    robustseg.enable_heap_tuning()  # As the CLI does.
    main()
