"""The baseline: the script that people write instead of using vnpipe.

A process pool; VideoCapture, resize, Farnebäck, the HSV image and pseudo-flow; Zarr's defaults.

    python benchmarks/opencv_script.py SOURCE STORE WORKERS SIZE
"""

import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import cv2
import numpy as np
import zarr


def count_frames(path):
    return cv2.VideoCapture(str(path)).get(cv2.CAP_PROP_FRAME_COUNT)


def render_flow(flow):
    magnitude, angle = cv2.cartToPolar(flow[..., 0], flow[..., 1])
    hsv = np.full((*magnitude.shape, 3), 255, np.uint8)
    hsv[..., 0] = angle * 90 / np.pi
    hsv[..., 2] = cv2.normalize(magnitude, None, 0, 255, cv2.NORM_MINMAX)
    return cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB)


def extract_clip(store, length, size, row, path):
    cv2.setNumThreads(1)
    capture, frames = cv2.VideoCapture(str(path)), []
    while len(frames) < length and (frame := capture.read()[1]) is not None:
        frames.append(cv2.cvtColor(cv2.resize(frame, (size, size)), cv2.COLOR_BGR2RGB))
    gray_frames = [cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY) for frame in frames]

    # Padded steps stay zero rather than being computed, which favors this script.
    images = np.zeros((length - 1, size, size, 3), np.uint8)
    differences = np.zeros(images.shape, np.int16)
    for n in range(len(frames) - 1):
        flow = cv2.calcOpticalFlowFarneback(
            gray_frames[n], gray_frames[n + 1], None, 0.5, 3, 15, 3, 5, 1.2, 0
        )
        images[n] = render_flow(flow)
        differences[n] = frames[n].astype(np.int16) - frames[n + 1]
    root = zarr.open_group(store)
    root["flow"][row], root["pseudo_flow"][row] = images, differences


def main(source, store, workers, size):
    paths = sorted(path for path in Path(source).rglob("*") if path.suffix in (".avi", ".mp4"))
    with ProcessPoolExecutor(workers, get_context("spawn")) as pool:
        length = round(np.mean(list(pool.map(count_frames, paths))))
        root, clip = zarr.open_group(store, mode="w"), (length - 1, size, size, 3)
        for name, dtype in ("flow", "uint8"), ("pseudo_flow", "int16"):
            root.create_array(name, shape=(len(paths), *clip), chunks=(1, *clip), dtype=dtype)
        list(pool.map(partial(extract_clip, store, length, size), range(len(paths)), paths))


if __name__ == "__main__":
    main(*sys.argv[1:3], *map(int, sys.argv[3:]))
