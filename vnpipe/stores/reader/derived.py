"""Values that are computed from what a clip has stored: its frames, and its steps' times."""

from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vnpipe.console import escape_line
from vnpipe.errors import InputError
from vnpipe.stores.catalog.features.timing import FrameBounds, sample_even_indices
from vnpipe.stores.catalog.records import ClipRecord
from vnpipe.stores.reader.base import FeatureReader

RGB_SOURCES = frozenset({"keyframes", "pseudo_flow"})


def is_derived(feature: str, stored_features: Collection[str]) -> bool:
    """Return whether `feature` is not in `stored_features`, but can be rebuilt from them."""
    return feature == "rgb" and feature not in stored_features and {*stored_features} >= RGB_SOURCES


def rebuild_frames(store: FeatureReader, index: int, start: int, stop: int) -> NDArray[np.uint8]:
    """Return frames `start` to `stop`, from the preceding keyframe and the differences after it."""
    positions = sample_even_indices(
        store.count_steps("keyframes", index), store.clips[index].length
    )
    keyframe_index = int(np.searchsorted(positions, start, side="right")) - 1
    first = int(positions[keyframe_index])
    differences = store.read_stored("pseudo_flow", index, slice(first, stop - 1))
    # Only a whole feature is checked against its digest, as a whole clip's frames must be.
    is_whole = start == 0 and stop >= store.clips[index].length
    keyframes = store.read_stored(
        "keyframes", index, slice(keyframe_index, None if is_whole else keyframe_index + 1)
    )
    return _apply_differences(keyframes[:1], differences)[start - first :]


def read_features(
    store: FeatureReader, features: Collection[str], index: int
) -> dict[str, NDArray[Any]]:
    """Return a clip's stored values by feature. A derived `rgb` reuses the `pseudo_flow` read."""
    is_shared = {"rgb", "pseudo_flow"} <= {*features} and is_derived(
        "rgb", store.clips[index].digests
    )
    values = {
        name: store.read_stored(name, index, slice(1 if is_shared and name == "rgb" else None))
        for name in features
    }
    if is_shared:
        values["rgb"] = _apply_differences(values["rgb"], values["pseudo_flow"])
    return values


def _apply_differences(first_frame: NDArray[Any], differences: NDArray[Any]) -> NDArray[np.uint8]:
    frames = np.empty((1 + len(differences), *differences.shape[1:]), np.uint8)
    frames[:1] = first_frame
    for step, difference in enumerate(differences):
        np.subtract(frames[step], difference, out=frames[step + 1], casting="unsafe")
    return frames


def read_frame_times(store: FeatureReader, index: int) -> NDArray[np.float64]:
    """Return the seconds of each of a clip's frames, without its padding."""
    clip = store.clips[index]
    if "timestamps" in clip.digests:
        return store.read_stored("timestamps", index)[: clip.length]
    if clip.has_irregular_times:
        raise InputError(
            f"{store.path}: clip {escape_line(clip.clip_id)} has gaps or a variable frame rate, "
            "and its frames' times are not stored. Run `vnpipe extract --features timestamps`."
        )
    return compute_regular_times(clip)


def compute_regular_times(clip: ClipRecord) -> NDArray[np.float64]:
    """Return the seconds of each frame of a clip that has a constant frame interval."""
    return clip.start_seconds + clip.frame_interval * np.arange(clip.length, dtype=np.float64)


def compute_step_times(
    store: FeatureReader, index: int, bounds: FrameBounds
) -> NDArray[np.float64]:
    """Return the seconds at which steps start. `bounds` may be between two frames."""
    times = read_frame_times(store, index)
    frame_indices, fractions = np.divmod(bounds[:, 0], 1)
    return times[frame_indices.astype(np.intp)] + fractions * store.clips[index].frame_interval
