"""The loader beframe_size one that reads flow from JPEG frames, on one core.

python -m benchmarks.training.loader STORE
"""

import sys
import tempfile
import timeit
from functools import partial

import cv2
import numpy as np

import vnpipe
from vnpipe.execution.devices import Device
from vnpipe.models.data.examples import list_examples
from vnpipe.models.violencenet.preprocessing import WholeClipPipeline
from vnpipe.trainers.data.loader import BatchLoader

JPEG_RANGE = 20  # pixels each way, as the usual flow extractors clip it


def write_jpeg_frames(directory):
    for example in examples:
        levels = store.read("flow", example.index).reshape(-1, frame_size, frame_size) / JPEG_RANGE
        for index, plane in enumerate(np.uint8(127.5 * (levels.clip(-1, 1) + 1))):
            cv2.imwrite(f"{directory}/{example.index}-{index}.jpg", plane)


def read_jpeg_frames(directory, size):
    for example in examples:
        paths = (f"{directory}/{example.index}-{index}.jpg" for index in range(2 * step_count))
        planes = (cv2.imread(path, cv2.IMREAD_GRAYSCALE) for path in paths)
        np.stack(
            [cv2.resize(plane, (size, size), interpolation=cv2.INTER_AREA) for plane in planes]
        )


def read_epoch(loader):
    for _ in loader.sample_batches(examples, 4, np.random.default_rng(0)):
        pass


store = vnpipe.open_store(sys.argv[1])
examples = list_examples([store])[:: max(1, len(store) // 60)]
step_count, frame_size = store.recipe.frames - 1, store.recipe.size
cv2.setNumThreads(1)
with tempfile.TemporaryDirectory() as scratch:
    write_jpeg_frames(scratch)
    for size in frame_size, 56:
        times = timeit.repeat(partial(read_jpeg_frames, scratch, size), number=1, repeat=1)
        pipeline = WholeClipPipeline(("flow",), size, step_count)
        with BatchLoader(pipeline, Device.from_name("cpu"), examples, thread_count=1) as loader:
            times += timeit.repeat(partial(read_epoch, loader), number=1, repeat=2)
        jpeg, first, later = (len(examples) / seconds for seconds in times)
        print(f"Flow at {size}, clips/s: JPEG {jpeg:.0f}, epoch 1 {first:.0f}, later {later:.0f}")
