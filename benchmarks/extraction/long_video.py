"""`--frames all` on one clip, looped to a minute and to an hour. Needs ffmpeg.

python -m benchmarks.extraction.long_video VIDEO SCRATCH [EXTRACT_OPTION...]
"""

import shutil
import sys
import time
from pathlib import Path
from statistics import median

import numpy as np

import vnpipe
from benchmarks.support.inputs import H264, run_ffmpeg
from benchmarks.support.timing import VNPIPE, measure_command

STEP_COUNT = 16


def measure_read_milliseconds(store, feature):
    """Return the median milliseconds to read `STEP_COUNT` steps at a random position."""
    last_start = max(0, store.count_steps(feature, 0) - STEP_COUNT)
    milliseconds = []
    for start in np.random.default_rng(0).integers(last_start + 1, size=100):
        start_time = time.perf_counter()
        store.read(feature, 0, slice(start, start + STEP_COUNT))
        milliseconds.append(1e3 * (time.perf_counter() - start_time))
    return median(milliseconds)


clip, scratch, options = Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:]
scratch.mkdir(exist_ok=True)
if not (scratch / "60.mp4").exists():
    run_ffmpeg([clip], f"-t 60 {H264}", scratch / "1.mp4")
    run_ffmpeg([scratch / "1.mp4"], "-t 3600 -c copy", scratch / "60.mp4")
for minutes in 1, 60:
    shutil.rmtree(path := scratch / f"{minutes}.zarr", ignore_errors=True)
    command = "extract", scratch / f"{minutes}.mp4", "--out", path, "--frames", "all", *options
    print(f"{minutes} min: {measure_command(*VNPIPE, *command)}")
    store = vnpipe.open_store(path)
    has_frames = {"keyframes", "pseudo_flow"} <= store.specs.keys()
    for feature in [*store.features, *["rgb"] * has_frames]:
        print(
            f"  {STEP_COUNT} steps of {feature}: {measure_read_milliseconds(store, feature):.2f} ms"
        )
