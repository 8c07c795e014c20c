"""The values of one step of `action_embeddings`. Reading them needs only NumPy."""

from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vnpipe.stores.catalog.features.specs import FeatureSpec, Provenance
from vnpipe.stores.catalog.features.timing import TimedSegments

type ActionSteps = NDArray[np.floating[Any]]  # (steps, STEP_SIZE)

ACTION_FEATURE = "action_embeddings"
TIMING = TimedSegments(seconds=2.0)
SAMPLES_PER_STEP = 20
SAMPLE_INTERVAL_SECONDS = TIMING.seconds / SAMPLES_PER_STEP


class Region(NamedTuple):
    """A rectangle, in fractions of the image's width and height from its top left corner.

    Attributes:
        x: The left edge.
        y: The top edge.
        width: The width.
        height: The height.
    """

    x: float
    y: float
    width: float
    height: float


class MotionStatistics(NamedTuple):
    """The motion at the core of a step's region. Lengths are in pixels of the flow image."""

    mean_reversal: float
    peak_reversal: float
    background_reversal: float  # the median over the whole image
    camera_speed: float
    speed: float
    acceleration: float
    brightness_change: float  # in gray levels
    vertical_speed: float
    side: float


_SIZES = 768, 512, len(MotionStatistics._fields), len(Region._fields)
# Both embeddings have unit length. A step without motion is all zeros.
IMAGE_EMBEDDING, VIDEO_EMBEDDING, MOTION, REGION = (
    slice(*bounds) for bounds in pairwise(accumulate(_SIZES, initial=0))
)
STEP_SIZE = sum(_SIZES)

ACTION_SPEC = FeatureSpec(
    ACTION_FEATURE,
    "float16",
    (STEP_SIZE,),
    TIMING,
    provenance=Provenance(ACTION_FEATURE, revision="1"),  # increment it when the values change
)


def find_moving_steps(steps: ActionSteps) -> NDArray[np.bool_]:
    return np.asarray(steps[:, REGION].any(axis=1))


def get_region(step: ActionSteps) -> Region | None:
    """Return the region that was encoded in one `step`, or None if it has no motion."""
    values = step[REGION].tolist()
    return Region(*(round(value, 3) for value in values)) if any(values) else None
