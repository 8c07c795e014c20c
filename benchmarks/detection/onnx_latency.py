"""An exported run in onnxruntime beside PyTorch: latency for one clip, and score difference.

python -m benchmarks.detection.onnx_latency RUN STORE

The store needs `rgb` if the run reads it.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime

import vnpipe
from vnpipe.execution.devices import Device
from vnpipe.models.data.examples import list_examples
from vnpipe.models.runs import Run
from vnpipe.models.scorer import WindowScorer

run, store = Run.open(Path(sys.argv[1])), vnpipe.open_store(sys.argv[2])
with tempfile.TemporaryDirectory() as directory:
    session = onnxruntime.InferenceSession(vnpipe.export(run, out=Path(directory, "model.onnx")))

onnx_seconds, torch_seconds, differences = [], [], []
with WindowScorer(run, Device.from_name("cpu")) as scorer:
    for example in list_examples([store])[:: max(1, len(store) // 4)]:
        inputs = {
            name: store.read_stored(name, example.index)[None] for name in scorer.config.inputs
        }
        inputs["step_seconds"] = np.float32([example.record.frame_interval])
        start_time = time.perf_counter()
        (actual,) = session.run(None, inputs)
        split_time = time.perf_counter()
        expected = scorer.score_examples([example])
        torch_seconds.append(time.perf_counter() - split_time)
        onnx_seconds.append(split_time - start_time)
        differences.append(abs(actual - expected)[0])
print(
    f"{scorer.config}: onnxruntime {np.median(onnx_seconds):.2f} s, "
    f"PyTorch {np.median(torch_seconds):.2f} s, largest difference {max(differences):.1e}"
)
