"""`predict builtin` as a whole command: speed on 1080p at 30 fps, and memory over an hour.

python -m benchmarks.detection.builtin_speed CLIPS SCRATCH

CLIPS is a directory of real videos with motion. The inputs are generated once in SCRATCH, with
ffmpeg. A static scene is one real frame with synthetic sensor noise.
"""

import argparse
import subprocess
from itertools import cycle, islice
from pathlib import Path

from benchmarks.support.inputs import run_ffmpeg, sample_videos
from benchmarks.support.timing import VNPIPE, measure_command

PART_SECONDS, BUSY_PART_COUNT = 4, 5
BIT_RATES = {"1920:1080": "4M", "640:360": "700k"}
FREEZE_FILTER = "trim=end_frame=1,loop=-1:1,setpts=N/30/TB"
CLOCK_FILTER = (
    r"drawtext=text='%{pts\:gmtime\:1800000000}':x=40:y=40:fontsize=40:fontcolor=white:"
    "box=1:boxcolor=black"
)


def write_part(path, clip, size, first_filter="null", last_filter="null"):
    """Encode `PART_SECONDS` of `clip` as a camera would: H.264 with a keyframe every 2 s."""
    if not path.exists():
        filters = f"scale={size},setsar=1,{first_filter},fps=30,noise=alls=4:allf=t,{last_filter}"
        codec = f"-c:v libx264 -preset veryfast -b:v {BIT_RATES[size]} -g 60 -pix_fmt yuv420p"
        partial_path = path.with_stem("partial")
        run_ffmpeg([clip], f"-y -vf {filters} -t {PART_SECONDS} -an {codec}", partial_path)
        partial_path.rename(path)
    return path


def join_parts(path, parts, seconds):
    """Repeat `parts` for `seconds`, without encoding them again."""
    lines = (f"file {part.name}\n" for part in islice(cycle(parts), seconds // PART_SECONDS))
    (list_path := path.with_suffix(".txt")).write_text("".join(lines))
    command = ["ffmpeg", "-v", "error", "-y", "-f", "concat", "-i", list_path, "-c", "copy", path]
    subprocess.run(command, check=True)
    return path


def report_speed(title, video, seconds):
    measurement = measure_command(*VNPIPE, "predict", "builtin", video)
    print(f"{title}: {measurement}, {seconds / measurement.seconds:.1f}x real time", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clips", type=Path)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--seconds", type=int, default=60, help="of each input but the longest")
    parser.add_argument("--long-seconds", type=int, default=3600, help="0 skips memory")
    arguments = parser.parse_args()
    scratch, seconds = arguments.scratch, arguments.seconds // PART_SECONDS * PART_SECONDS
    scratch.mkdir(parents=True, exist_ok=True)
    clips = sample_videos(arguments.clips, min(BUSY_PART_COUNT, seconds // PART_SECONDS))
    full_hd, small = BIT_RATES
    parts_by_title = {
        "Busy": [
            write_part(scratch / f"busy-{n}.mp4", clip, full_hd) for n, clip in enumerate(clips)
        ],
        "Static": [write_part(scratch / "static.mp4", clips[0], full_hd, FREEZE_FILTER)],
        "Static, with a clock": [
            write_part(scratch / "clock.mp4", clips[0], full_hd, FREEZE_FILTER, CLOCK_FILTER)
        ],
    }
    for title, parts in parts_by_title.items():
        report_speed(title, join_parts(scratch / "input.mp4", parts, seconds), seconds)
    if arguments.long_seconds:
        busy = write_part(scratch / "small-busy.mp4", clips[0], small)
        static = write_part(scratch / "small-static.mp4", clips[0], small, FREEZE_FILTER)
        for duration in seconds, arguments.long_seconds:
            video = join_parts(scratch / "input.mp4", [busy] + [static] * 14, duration)
            report_speed(f"{duration} s at 360p, busy for 4 s a minute", video, duration)


main()
