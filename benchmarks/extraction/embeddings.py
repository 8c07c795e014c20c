"""`extract` with a pretrained encoder beside the usual script: whole commands, and their agreement.

    python -m benchmarks.extraction.embeddings DATA SCRATCH [--device cuda] [--inputs hockey,1080p]

An input is a directory in DATA, or one that `benchmarks.support.inputs` generates. The models are
downloaded first. Both commands use every core, and run alternately.
"""

import argparse
import os
import shutil
import sys
from pathlib import Path

import numpy as np

import vnpipe
from benchmarks.support.inputs import prepare_input, sample_videos
from benchmarks.support.timing import VNPIPE, measure_command
from vnpipe.pipeline.extractors import encoders

SCRIPT = Path(__file__).parents[1] / "transformers_script.py"


def copy_videos(source_directory, directory, count):
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir()
    for index, path in enumerate(sample_videos(source_directory, count)):
        shutil.copy(path, directory / f"{index}{path.suffix}")


def compute_cosines(store_path, feature, reference_directory):
    """Return the cosine of every step with the script's."""
    store, cosines = vnpipe.open_store(store_path), []
    for index, clip_id in enumerate(store.clip_ids):
        actual = store.read(feature, index).astype(np.float32)
        expected = np.load(reference_directory / f"{Path(clip_id).stem}.npy")
        norms = np.linalg.norm(actual, axis=1) * np.linalg.norm(expected, axis=1)
        cosines.extend((actual * expected).sum(1) / norms)
    return cosines


def measure_seconds(command):
    """Return the elapsed time, and the CPU time of the command and its workers."""
    cpu_seconds = sum(os.times()[2:4])
    return measure_command(*command).seconds, sum(os.times()[2:4]) - cpu_seconds


def print_row(encoder, input_name, video_directory, options):
    store_path, reference_directory = options.scratch / "embeddings.zarr", options.scratch / "npy"
    flags = ["--features", encoder, "--frames", "all", "--device", options.device]
    commands = {
        reference_directory: [
            sys.executable,
            SCRIPT,
            encoder,
            video_directory,
            reference_directory,
            options.device,
        ],
        store_path: [*VNPIPE, "extract", video_directory, "--out", store_path, *flags],
    }
    seconds = {path: [] for path in commands}
    for _ in range(options.repeats):
        for path, command in commands.items():
            shutil.rmtree(path, ignore_errors=True)
            seconds[path].append(measure_seconds(command))
    script_seconds, extract_seconds = np.median(list(seconds.values()), axis=1)
    cosines = compute_cosines(store_path, encoders.get_feature_name(encoder), reference_directory)
    times = "".join(
        f"{script:.1f} | {extract:.1f} | {script / extract:.2f} | "
        for script, extract in zip(script_seconds, extract_seconds, strict=True)
    )
    print(f"| {encoder} | {input_name} | {len(cosines)} | {times}{min(cosines):.5f} |", flush=True)


parser = argparse.ArgumentParser()
parser.add_argument("data", type=Path)
parser.add_argument("scratch", type=Path)
parser.add_argument("--device", default="cpu")
parser.add_argument("--encoders", default="siglip2,xclip,whisper")
parser.add_argument("--inputs", default="hockey,1080p")
parser.add_argument("--clips", type=int, default=40, help="the maximum number from each input")
parser.add_argument("--repeats", type=int, default=1)
arguments = parser.parse_args()
arguments.scratch.mkdir(parents=True, exist_ok=True)
for name in arguments.encoders.split(","):
    encoders.find_extractor(name, 16)
os.environ["HF_HUB_OFFLINE"] = "1"  # so that neither command waits for the hub
print("| Encoder | Input | Steps | Script (s) | Command (s) | Speedup ", end="")
print("| Script (CPU s) | Command (CPU s) | Ratio | Lowest cosine |\n" + "|---" * 10 + "|")
for input_name in arguments.inputs.split(","):
    source = prepare_input(input_name, arguments.data, arguments.scratch)
    copy_videos(source, videos := arguments.scratch / "videos", arguments.clips)
    for name in arguments.encoders.split(","):
        print_row(name, input_name, videos, arguments)
