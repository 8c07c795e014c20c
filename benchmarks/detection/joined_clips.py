"""`predict` on a long video joined from clips that a run held out.

python -m benchmarks.detection.joined_clips RUN HOCKEY
"""

import sys
import tempfile
from pathlib import Path

import av
import numpy as np

import vnpipe
from benchmarks.support.timing import VNPIPE, measure_command
from vnpipe.models.runs import Run
from vnpipe.reports.text.runs import format_evaluation_result

RATE, FIGHT_CLIPS, NON_VIOLENT_CLIPS = 25, 3, 12  # a fifth of it is fights of about 5 s


def write_joined_video(path, clips, rate=RATE):
    """Write the clips one after another, and a CSV of the violent times beside them."""
    ranges, count = [], 0
    with av.open(path, "w") as out:
        stream = out.add_stream(
            "libx264", rate, {"preset": "veryfast", "crf": "18"}, width=360, height=288
        )
        for clip in clips:
            first = count
            with av.open(hockey / clip.clip_id) as video:
                for frame in video.decode(video=0):
                    if count * rate // RATE > (count - 1) * rate // RATE:
                        image = av.VideoFrame.from_ndarray(
                            frame.to_ndarray(format="rgb24"), "rgb24"
                        )
                        out.mux(stream.encode(image))
                    count += 1
            ranges += [f"{path.name},{first / RATE},{count / RATE}"] * clip.label
        out.mux(stream.encode())
    path.with_suffix(".csv").write_text(
        "\n".join(["path,start,end", *(ranges or [f"{path.name},,"])])
    )
    return count / RATE


run_path, hockey = map(Path, sys.argv[1:])
held_out = [
    prediction for prediction in Run.open(run_path).read_predictions() if prediction.fold == 1
]
np.random.default_rng(0).shuffle(held_out)
non_violent, fights = (
    [prediction for prediction in held_out if prediction.label == label] for label in (0, 1)
)
mixed = [
    clip
    for n in range(len(non_violent) // NON_VIOLENT_CLIPS)
    for clip in non_violent[n * NON_VIOLENT_CLIPS :][:NON_VIOLENT_CLIPS]
    + fights[n * FIGHT_CLIPS :][:FIGHT_CLIPS]
]

with tempfile.TemporaryDirectory() as name:
    directory = Path(name)
    for title, clips, rate in (
        ("mixed", mixed, RATE),
        ("slow", mixed, 12),
        ("non-violent", non_violent, RATE),
    ):
        seconds = write_joined_video(video := directory / f"{title}.mp4", clips, rate)
        print(f"{title}, {seconds:.0f} s at {rate} fps")
        print(
            format_evaluation_result(
                vnpipe.evaluate(
                    run_path, videos=video.with_suffix(".csv"), threshold=0.8, quiet=True
                )
            )
        )
        if title == "mixed":
            measurement = measure_command(*VNPIPE, "predict", run_path, video)
            print(
                f"The whole command: {measurement}, {seconds / measurement.seconds:.1f}x real time"
            )
