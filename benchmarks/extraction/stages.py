"""One worker's milliseconds per frame in each stage. Decoding alone is the lower bound.

python -m benchmarks.extraction.stages VIDEO_DIRECTORY...
"""

import cProfile
import pstats
import sys
import tempfile
from pathlib import Path
from statistics import fmean

from vnpipe.pipeline.datasets import find_clips
from vnpipe.pipeline.extraction.tasks import (
    ClipTask,
    WorkerConfig,
    extract_clip,
    probe_file,
    warm_up_worker,
)
from vnpipe.stores.backends.directory import DirectoryBackend
from vnpipe.stores.backends.sentinel import write_sentinel
from vnpipe.stores.catalog.features.standard import DEFAULT_FEATURES
from vnpipe.stores.catalog.recipe import Recipe

FEATURES = (*DEFAULT_FEATURES, "fingerprint")
# Each stage is the cumulative time of one function, identified by its file and name.
STAGES = {
    "decoding": ("decoder.py", "decode_frames"),
    "scaling": ("scaling.py", "__call__"),
    "flow": ("farneback.py", "compute_flow"),
    "audio": ("clip_extractor.py", "process_audio"),
    "compressing and writing": ("shards.py", "_flush_chunk"),
    "probing": ("tasks.py", "probe_file"),
}


def extract_clips(sentinel, clips):
    """Extract `clips` in this process, and return their total frame count."""
    probes = [probe_file(None, [clip])[0] for clip in clips]
    recipe = Recipe(frames=round(fmean(len(probe.timeline) for probe in probes)))
    config = WorkerConfig(recipe, FEATURES)
    tasks = (
        ClipTask(clip, probe.timeline, row_index, FEATURES)
        for row_index, (clip, probe) in enumerate(zip(clips, probes, strict=True))
    )
    return sum(extract_clip(sentinel, config, task).metadata["length"] for task in tasks)


warm_up_worker(WorkerConfig(Recipe(), FEATURES))
print("| Input |", " | ".join([*STAGES, "other", "total"]), "|")
for source in map(Path, sys.argv[1:]):
    clips, profile = find_clips(source, None, ()).clips, cProfile.Profile()
    with (
        tempfile.TemporaryDirectory() as directory,
        write_sentinel(DirectoryBackend(Path(directory)), "sentinel") as sentinel,
    ):
        frame_count = profile.runcall(extract_clips, sentinel, clips[:: max(1, len(clips) // 40)])
    stats = pstats.Stats(profile)
    cumulative_seconds = {
        (Path(file).name, name): times[3] for (file, _, name), times in stats.stats.items()
    }
    seconds = [cumulative_seconds[function] for function in STAGES.values()]
    seconds += [stats.total_tt - sum(seconds), stats.total_tt]
    cells = (f"{1e3 * stage_seconds / frame_count:.2f}" for stage_seconds in seconds)
    print(f"| {source.name} |", " | ".join(cells), "|")
