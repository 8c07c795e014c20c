"""Extracting to HDF5 beside Zarr, and two workers beside one.

python -m benchmarks.extraction.workers SOURCE
"""

import shutil
import sys
import tempfile
from pathlib import Path

from benchmarks.support.timing import VNPIPE, measure_command

with tempfile.TemporaryDirectory() as name:
    directory = Path(name)
    store, command = directory / "a.zarr", [*VNPIPE, "extract", sys.argv[1], "--out"]
    (directory / "few").mkdir()
    for video in sorted(Path(sys.argv[1]).rglob("*.[am][vp][i4]"))[:2]:
        shutil.copy(video, directory / "few")
    start_up = measure_command(
        *VNPIPE,
        "extract",
        directory / "few",
        "--out",
        directory / "few.zarr",
        "--frames",
        2,
        "--cluster",
    )
    one_worker = measure_command(*command, directory / "one.zarr", "--workers", 1, "--cluster")
    two_workers = measure_command(*command, store, "--workers", 2, "--cluster")
    speedup = (one_worker.seconds - start_up.seconds) / (two_workers.seconds - start_up.seconds)
    print(
        f"One worker {one_worker.seconds:.1f} s, two {two_workers.seconds:.1f} s, "
        f"start-up {start_up.seconds:.1f} s: {speedup:.2f}x"
    )

    hdf5 = measure_command(*command, directory / "a.h5", "--workers", 2, "--cluster")
    megabytes = (directory / "a.h5").stat().st_size / 1e6
    print(f"HDF5 {hdf5}, {megabytes:.0f} MB: {hdf5.seconds / two_workers.seconds:.2f}x")
