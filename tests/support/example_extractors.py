"""Plug-in extractors for tests. Worker processes can import this module."""

import os
import time
from dataclasses import dataclass

import numpy as np

import vnpipe


@dataclass(frozen=True, kw_only=True)
class FrameIndices(vnpipe.FeatureExtractor):
    """The indices that `make_indexed_frames` encoded in the frames that the model gets.

    `fault` is what the model does if one of them is `faulty_index`.
    """

    name: str = "indices"
    sampled_frames: int = 1
    overlap: int = 0
    fault: str = ""
    faulty_index: int = -1

    batch_size = 3

    def get_spec(self):
        timing = vnpipe.Snippets(self.snippet_frames, self.overlap)
        return vnpipe.FeatureSpec(self.name, "float16", (self.sampled_frames,), timing)

    def load_model(self, device):
        if self.fault == "load":
            raise RuntimeError("no weights")
        return self.decode_indices

    def decode_indices(self, frames):
        stripes = frames.mean((2, 4)).reshape(*frames.shape[:2], 8, -1).mean(3)
        indices = np.packbits(stripes > 127, axis=2)[..., 0].astype(float)
        match self.fault if (indices == self.faulty_index).any() else "":
            case "raise":
                raise ValueError("bad frame")
            case "exit":
                raise SystemExit(1)
            case "hang":
                time.sleep(600)
            case "crash":
                os.abort()
            case "shape":
                return indices[..., None]
            case "nan":
                return indices * np.nan
            case "overflow":
                return indices * 1e6
        return indices


class Loudness(vnpipe.FeatureExtractor):
    media = "audio"

    def get_spec(self):
        return vnpipe.FeatureSpec("loudness", "float32", (), vnpipe.Snippets(self.snippet_frames))

    def load_model(self, device):
        return lambda samples: np.sqrt(np.square(samples).mean(1))
