"""The Farnebäck kernel beside OpenCV's on one core: speed, and mean distance between results.

python -m benchmarks.extraction.kernel VIDEO_DIRECTORY [MIDDLEBURY_DIRECTORY]
"""

import sys
import time
from itertools import islice, pairwise
from pathlib import Path

import av
import cv2
import numpy as np

from benchmarks.support.inputs import sample_videos
from vnpipe.pipeline.extractors.flow.farneback import Farneback


def read_gray_frames(path, width, height):
    with av.open(path) as video:
        frames = islice(video.decode(video=0), 30)
        return [f.to_ndarray(width=width, height=height, format="gray").copy() for f in frames]


def compare_kernels(title, clips):
    vnpipe_seconds = opencv_seconds = 0
    distances = []
    for frames in clips:
        estimator = Farneback(*frames[0].shape)
        estimator.set_first_frame(frames[0])
        estimator.compute_flow(frames[1])  # compiles, and touches the buffers

        start_time = time.perf_counter()
        estimator.set_first_frame(frames[0])
        actual = [estimator.compute_flow(frame).copy() for frame in frames[1:]]
        split_time = time.perf_counter()
        expected = [
            cv2.calcOpticalFlowFarneback(a, b, None, 0.5, 3, 15, 3, 5, 1.2, 0)
            for a, b in pairwise(frames)
        ]
        vnpipe_seconds += split_time - start_time
        opencv_seconds += time.perf_counter() - split_time
        distances.append(np.linalg.norm(np.moveaxis(actual, 1, -1) - expected, axis=-1).mean())
    pair_count = sum(len(frames) - 1 for frames in clips)
    print(
        f"{title:12} vnpipe {1e3 * vnpipe_seconds / pair_count:5.2f} ms, "
        f"OpenCV {1e3 * opencv_seconds / pair_count:5.2f} ms: "
        f"{opencv_seconds / vnpipe_seconds:4.1f}x; "
        f"distance {np.mean(distances):.6f} px, worst clip {max(distances):.6f}"
    )


def compare_sizes(directory):
    cv2.setNumThreads(1)
    videos = sample_videos(directory, 12)
    for width, height in (224, 224), (112, 112), (448, 448), (321, 241):
        compare_kernels(
            f"{width}x{height}", [read_gray_frames(path, width, height) for path in videos]
        )


if __name__ == "__main__":
    compare_sizes(Path(sys.argv[1]))
    for directory in sorted(Path(sys.argv[2]).iterdir()) if sys.argv[2:] else []:
        paths = sorted(directory.glob("*.png"))
        compare_kernels(
            directory.name, [[cv2.imread(str(path), cv2.IMREAD_GRAYSCALE) for path in paths]]
        )
