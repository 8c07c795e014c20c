"""A constructed set that needs both modalities: Hockey clips with ESC-10 recordings as audio.

A clip is positive only if it is a fight and its audio is a chainsaw or crying. No clip or
recording is on two sides of the split. Clips are split by number, and recordings by ESC's folds.

python -m benchmarks.training.audio_visual HOCKEY ESC10 DIRECTORY
"""

import csv
import re
import sys
from pathlib import Path

import numpy as np

import vnpipe
from vnpipe.reports.text.runs import format_experiment_result

POSITIVE_AUDIO_CLASSES = ("chainsaw", "baby_cry")
POSITIVE_AUDIO_FRACTION = 0.25  # of either class's clips, so 1 in 8 is positive

hockey, recordings_directory, directory = (Path(argument).absolute() for argument in sys.argv[1:])
directory.mkdir(parents=True, exist_ok=True)
rng = np.random.default_rng(0)
with (directory / "constructed.csv").open("w", newline="") as file:
    writer = csv.writer(file)
    writer.writerow(["path", "label", "split", "audio", "visual_label", "audio_label"])
    for video in sorted(hockey.rglob("*.avi")):
        is_test = int(re.search(r"\d+", video.name)[0]) > 200
        is_fight, is_positive_audio = (
            video.name.startswith("fi"),
            rng.random() < POSITIVE_AUDIO_FRACTION,
        )
        recordings = [
            path
            for path in sorted(recordings_directory.rglob("*.ogg"))
            if (path.parent.name in POSITIVE_AUDIO_CLASSES, path.name[0] == "3")
            == (is_positive_audio, is_test)
        ]
        label, split = is_fight and is_positive_audio, "test" if is_test else "train"
        writer.writerow(
            [
                video,
                int(label),
                split,
                rng.choice(recordings),
                int(is_fight),
                int(is_positive_audio),
            ]
        )

features = "pseudo_flow,keyframes,envelope,spectrogram"
extraction = vnpipe.extract(
    directory / "constructed.csv", out=directory / "constructed.zarr", features=features
)
print(
    format_experiment_result(
        vnpipe.experiment("fusion", extraction.store, out=directory / "experiment")
    )
)
