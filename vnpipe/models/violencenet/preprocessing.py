"""ViolenceNet's preprocessing of stored integers: downsampling, padding and view selection.

The ONNX export builds its graph from these same functions.
"""

import math
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from vnpipe.models.base import ClipArrays
from vnpipe.models.data.examples import Example
from vnpipe.stores.catalog.features.standard import FLOW_UNITS_PER_PIXEL
from vnpipe.stores.catalog.features.timing import sample_even_indices
from vnpipe.stores.catalog.recipe import Recipe
from vnpipe.stores.reader.base import FeatureReader
from vnpipe.stores.reader.derived import RGB_SOURCES, read_features

INPUT_CHANNEL_COUNTS = {"flow": 2, "pseudo_flow": 3, "rgb": 3}
MOTION_INPUTS = ("flow", "pseudo_flow")


@dataclass(frozen=True)
class WholeClipPipeline:
    """The paper's pipeline: each clip is one view, cut or padded to `step_count` steps."""

    inputs: tuple[str, ...]
    frame_size: int
    step_count: int

    @property
    def view_shape(self) -> tuple[int, ...]:
        return (self.step_count,)

    def read_clip(self, example: Example) -> ClipArrays:
        """Return each input (T, C, frame_size, frame_size), and the scalars that give its units."""
        store, step_count = example.store, self.count_steps(example)
        features = read_features(store, self.inputs, example.index)
        if "rgb" in self.inputs:  # each step gets its first frame
            features["rgb"] = features["rgb"][:-1]
        clip = {
            name: fit_step_count(
                name, downsample_frames(features[name], self.frame_size), step_count
            )
            for name in self.inputs
        }
        return clip | {
            "step_seconds": np.array(example.record.frame_interval, np.float32),
            "flow_units_per_width": np.array(get_flow_units_per_width(store.recipe), np.float32),
        }

    def is_worth_caching(self, example: Example) -> bool:
        return self.frame_size < example.store.recipe.size

    def count_steps(self, example: Example) -> int:
        return self._count_input_steps(example.record.length)

    def list_view_starts(self, example: Example) -> list[int]:
        return self.list_window_starts(example.record.length)

    def list_window_starts(self, frame_count: int) -> list[int]:
        """Return the starts of the fewest views that cover a clip of `frame_count` real frames."""
        clip_step_count = self._count_input_steps(frame_count)
        view_count = math.ceil(clip_step_count / self.step_count)
        starts = sample_even_indices(view_count, clip_step_count - self.step_count + 1)
        return list(starts.tolist())

    def _count_input_steps(self, frame_count: int) -> int:
        return self.step_count


class WindowPipeline(WholeClipPipeline):
    """Trains on one random window of `step_count` steps, and scores windows that cover the clip."""

    def _count_input_steps(self, frame_count: int) -> int:
        """Exclude the padding, unless one window needs it: clip length can leak the label."""
        return max(frame_count - 1, self.step_count)


def get_required_features(inputs: tuple[str, ...], store: FeatureReader) -> set[str]:
    """Return the features of `store` that supply `inputs`. `rgb` can be reconstructed."""
    can_reconstruct = "rgb" not in store.features or RGB_SOURCES.issubset(store.features)
    if "rgb" in inputs and "rgb" not in store.complete_features and can_reconstruct:
        return {*inputs, *RGB_SOURCES} - {"rgb"}
    return set(inputs)


def get_flow_units_per_width(recipe: Recipe) -> int:
    """Return the stored flow value of a displacement by one frame width."""
    return FLOW_UNITS_PER_PIXEL * recipe.size


def downsample_frames(frames: NDArray[Any], size: int) -> NDArray[Any]:
    """Resize square `frames` (..., H, H) to (..., size, size) by area averaging."""
    *leading_shape, _, width = frames.shape
    if width == size:
        return frames
    # One call resizes all planes stacked vertically. No output row spans two planes.
    output_size = size, math.prod(leading_shape) * size
    planes = cv2.resize(frames.reshape(-1, width), output_size, interpolation=cv2.INTER_AREA)
    return planes.reshape(*leading_shape, size, size)


def fit_step_count[Steps: (NDArray[Any], Tensor)](name: str, steps: Steps, count: int) -> Steps:
    """Cut or pad the input `name` to `count` steps. Padding is zero motion, or the last frame."""
    output = steps[[min(index, len(steps) - 1) for index in range(count)]]
    if name in MOTION_INPUTS:
        output[len(steps) :] = 0
    return output
