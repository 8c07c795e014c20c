"""The lowest cosine between each named encoder in half precision and in float32, on real clips.

    python -m benchmarks.extraction.precision DEVICE VIDEO...

On a CPU, each matrix product takes and returns half-precision values but accumulates in float32,
as the hardware does. That needs no bfloat16 instructions.
"""

import subprocess
import sys
from dataclasses import replace
from itertools import islice

import av
import numpy as np
import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from vnpipe.execution.devices import Device
from vnpipe.pipeline.extractors import encoders
from vnpipe.pipeline.extractors.encoders.inference import BatchRunner

SNIPPET_SAMPLES = 30_720  # 16 frames at 25 fps


class EmulatedProducts(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if (
            function in (functional.linear, functional.scaled_dot_product_attention)
            and args[0].is_cpu
        ):
            return function(*(tensor.float() for tensor in args)).to(args[0].dtype)
        return function(*args, **kwargs or {})


def read_first_step(extractor, path):
    """Return the first snippet's input, or None if the video has no audio for it."""
    if extractor.media == "audio":
        command = ["ffmpeg", "-v", "quiet", "-i", path, "-ac", "1", "-ar", "48000", "-f", "f32le"]
        samples = np.frombuffer(subprocess.run([*command, "-"], capture_output=True).stdout, "f4")
        return samples[:SNIPPET_SAMPLES] if len(samples) >= SNIPPET_SAMPLES else None
    with av.open(path) as container:
        frames = islice(container.decode(video=0), 0, 2 * extractor.sampled_frames, 2)
        return np.stack(
            [extractor.prepare_frame(frame.to_ndarray(format="rgb24")) for frame in frames]
        )


def encode_batch(extractor, batch, precision):
    device = replace(Device.from_name(sys.argv[1]), precision=precision)
    with EmulatedProducts():
        return torch.tensor(BatchRunner(extractor.load_network(device), device, 4)(batch))


print("| Encoder | Steps | bfloat16 | float16 |\n|---|---|---|---|")
for name in encoders.ENCODER_DESCRIPTIONS:
    extractor = encoders.find_extractor(name, 16)
    steps = [read_first_step(extractor, path) for path in sys.argv[2:]]
    batch = np.stack([step for step in steps if step is not None])
    expected, *results = (
        encode_batch(extractor, batch, precision)
        for precision in (torch.float32, torch.bfloat16, torch.float16)
    )
    cosines = (f"{torch.cosine_similarity(actual, expected).min():.5f}" for actual in results)
    print(f"| {name} | {len(batch)} | {' | '.join(cosines)} |", flush=True)
