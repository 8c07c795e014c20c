"""Extraction of many clips, and of one long one. All the footage is synthetic.

python -m benchmarks.extraction.scale
"""

import tempfile
from pathlib import Path

from benchmarks.support.inputs import write_tiny_clips
from benchmarks.support.synthetic import write_video
from benchmarks.support.timing import VNPIPE, measure_command

with tempfile.TemporaryDirectory() as name:
    directory = Path(name)
    measurements = []
    for count in 2_000, 20_000:
        source, store = directory / str(count), directory / f"{count}.zarr"
        source.mkdir()
        write_tiny_clips(count, None, source)
        command = [*VNPIPE, "extract", source, "--out", store, "--size", 32, "--workers", 2]
        measurements.append(measurement := measure_command(*command))
        print(f"{count:,} clips: {measurement}, {1e3 * measurement.seconds / count:.2f} ms a clip")
        print(f"  with nothing to do: {measure_command(*command).seconds:.2f} s")
    wall_ms, driver_ms = (
        (getattr(measurements[1], name) - getattr(measurements[0], name)) / 18
        for name in ("seconds", "driver_seconds")
    )
    print(f"Each further clip: {wall_ms:.2f} ms, and {driver_ms:.2f} ms of driver CPU time")

    for title, repeat_count in ("Ten seconds", 10), ("Ten minutes", 600):
        video, store = directory / f"{repeat_count}.mp4", directory / f"{repeat_count}s.zarr"
        write_video(video, 1920, 1080, 30, repeat_count)
        measurement = measure_command(
            *VNPIPE, "extract", video, "--out", store, "--frames", 256, "--fit", "spread"
        )
        print(f"{title} of 1080p: {measurement}")

    for minutes in 6, 60:
        write_video(video := directory / f"{minutes}m.mp4", 64, 64, 30, 60 * minutes)
        (manifest := video.with_suffix(".csv")).write_text(f"path,start,end\n{video.name},10,20")
        out = video.with_suffix(".zarr")
        measurement = measure_command(
            *VNPIPE, "extract", manifest, "--window", 4, "--size", 32, "--out", out
        )
        print(f"{minutes} minutes in windows of 4 s: {measurement}")
