"""Statistics of a clip's optical flow, and the region that contains most of its motion."""

import cv2
import numpy as np
from numpy.typing import NDArray

from vnpipe.models.data.examples import Example
from vnpipe.models.violencenet.preprocessing import downsample_frames

_GRID_SIZE = 56
_LOG_EPSILON = 1e-3  # frame widths per second; avoids log(0) for a static clip
_PERCENTILES = (50, 90, 97, 99.5)
_MIN_CROP_FRACTION = 0.4  # of the frame's side
_MIN_ENERGY_FRACTION = 0.7  # of the motion energy, that the crop must contain

type Velocity = NDArray[np.float32]  # (T, 2, _GRID_SIZE, _GRID_SIZE), in frame widths per second


def read_velocity(example: Example) -> Velocity:
    """Return the clip's downsampled flow, without the padded steps."""
    store, record = example.store, example.record
    flow = store.read("flow", example.index)[: max(1, record.length - 1)]
    scale = np.float32(store.recipe.size * record.frame_interval)
    return np.asarray(downsample_frames(flow, _GRID_SIZE) / scale)


def compute_motion_statistics(velocity: Velocity) -> NDArray[np.float32]:
    """Return 32 log statistics of speed, acceleration and oscillation, all high in a fight."""
    object_velocity = _remove_camera_motion(velocity)
    acceleration = np.diff(object_velocity, axis=0, prepend=object_velocity[:1])
    oscillation = object_velocity - object_velocity.mean(0)
    statistics = []
    for vectors in velocity, object_velocity, acceleration, oscillation:
        magnitudes = np.hypot(vectors[:, 0], vectors[:, 1]).reshape(len(vectors), -1)
        step_percentiles = np.percentile(magnitudes, _PERCENTILES, axis=1)
        statistics += [step_percentiles.mean(1), step_percentiles.std(1)]
    return np.asarray(np.log(np.concatenate(statistics) + _LOG_EPSILON), np.float32)


def crop_to_motion(frames: NDArray[np.uint8], velocity: Velocity) -> NDArray[np.uint8]:
    """Return the smallest square of `frames` (T, 3, H, H) that contains most of the motion.

    In surveillance video, people are only a few pixels tall: too small for an encoder to resolve.
    """
    energy = (_remove_camera_motion(velocity) ** 2).sum((0, 1))
    integral_image = cv2.integral(energy)
    for side in range(round(_MIN_CROP_FRACTION * _GRID_SIZE), _GRID_SIZE + 1):
        row_sums = integral_image[side:] - integral_image[:-side]
        crop_energies = row_sums[:, side:] - row_sums[:, :-side]
        if crop_energies.max() >= _MIN_ENERGY_FRACTION * energy.sum():
            break
    scale = frames.shape[-1] / _GRID_SIZE
    corner = np.unravel_index(crop_energies.argmax(), crop_energies.shape)
    top, left = (round(int(index) * scale) for index in corner)
    return frames[..., top : top + round(side * scale), left : left + round(side * scale)]


def _remove_camera_motion(velocity: Velocity) -> Velocity:
    object_velocity: Velocity = velocity - np.median(velocity, axis=(2, 3), keepdims=True)
    return object_velocity
