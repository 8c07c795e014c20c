"""Timing whole commands, and measuring their peak memory."""

import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass

import psutil

VNPIPE = [sys.executable, "-m", "vnpipe"]


@dataclass
class Measurement:
    seconds: float = 0
    driver_seconds: float = 0  # CPU time
    driver_mb: float = 0  # peak resident memory of the command's own process
    worker_mb: float = 0  # peak resident memory of its largest child process

    def __str__(self):
        return (
            f"{self.seconds:.2f} s (driver {self.driver_mb:.0f} MB, worker {self.worker_mb:.0f} MB)"
        )


def get_peak_mb(process):
    with suppress(OSError), open(f"/proc/{process.pid}/status") as status:  # noqa: PTH123
        return next((int(line.split()[1]) / 1000 for line in status if "VmHWM" in line), 0)
    return 0


def measure_command(*command):
    subprocess.run(["sync"], check=True)  # excludes the previous command's pending writes
    measurement, start_time = Measurement(), time.perf_counter()
    process = psutil.Popen(
        list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    )
    while process.returncode is None:
        try:
            stderr = process.communicate(timeout=0.25)[1]
        except subprocess.TimeoutExpired:
            measurement.driver_seconds = sum(process.cpu_times()[:2])
            measurement.driver_mb = max(measurement.driver_mb, get_peak_mb(process))
            measurement.worker_mb = max(
                measurement.worker_mb, *map(get_peak_mb, process.children(recursive=True)), 0
            )
    measurement.seconds = time.perf_counter() - start_time
    if process.returncode:
        sys.exit(stderr.decode())
    return measurement
