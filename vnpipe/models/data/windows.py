"""The windows that stand for a `--frames all` clip in training and in scoring.

A clip of a store with a fixed frame count is its own only window.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
from numpy.typing import NDArray

from vnpipe.models.data.clip_window import ClipWindow
from vnpipe.models.data.examples import Example, Labels, Scores
from vnpipe.models.data.window_layout import list_window_starts
from vnpipe.stores.catalog.annotations import UNKNOWN
from vnpipe.stores.catalog.features.timing import sample_middle_indices
from vnpipe.stores.reader import Store

# Of one clip and label. It bounds the caches, and the work of a pretrained encoder.
_MAX_TRAINING_WINDOWS = 36


@dataclass(frozen=True)
class ClipScores:
    """The uncalibrated scores of stored clips, and of the windows in which they were read."""

    scores: Scores
    window_labels: Labels
    window_scores: Scores
    seconds_per_clip: float  # including a pretrained encoder's time


def has_own_length(clip: Example) -> bool:
    return clip.store.recipe.frames == "all"


def has_window_labels(clip: Example) -> bool:
    """Return whether annotated time ranges label the clip's windows."""
    ranges = clip.record.list_ranges()
    return has_own_length(clip) and any(item.label is not None for item in ranges)


def list_scoring_windows(clip: Example, frame_count: int) -> list[Example]:
    """Return the windows that `predict` scores in a video of the clip's frames."""
    if not has_own_length(clip):
        return [clip]
    starts = list_window_starts(clip.record.length, frame_count)
    return [_to_example(clip, window) for window in _create_windows(clip, starts, frame_count)]


def combine_window_scores(windows: Sequence[Example], scores: Scores) -> float:
    """Return the highest mean of the `scores` of the windows that cover one frame."""
    if len(windows) == 1:
        return float(scores[0])
    readers = [window.store for window in windows if isinstance(window.store, ClipWindow)]
    starts = np.array([reader.start for reader in readers])
    stops = starts + readers[0].frame_count
    frames = np.union1d(starts, stops)[:-1]  # where the set of covering windows changes
    firsts, ends = (np.searchsorted(edges, frames, side="right") for edges in (stops, starts))
    return max(float(scores[first:end].mean()) for first, end in zip(firsts, ends, strict=True))


class TrainingWindows:
    """The labeled windows that training may read, spread evenly over each clip."""

    def __init__(self, frame_count: int) -> None:
        self._list_groups = cache(partial(_list_window_groups, frame_count=frame_count))

    def list_windows(self, clips: Iterable[Example]) -> list[Example]:
        return [window for clip in clips for group in self._list_groups(clip) for window in group]

    def find_classes(self, clips: Sequence[Example]) -> NDArray[np.bool_]:
        """Return whether each clip has a non-violent and a violent window, as (clips, 2)."""
        labels = [{group[0].record.label for group in self._list_groups(clip)} for clip in clips]
        return np.array([(0 in values, 1 in values) for values in labels], bool).reshape(-1, 2)

    def sample_windows(
        self, clips: Iterable[Example], rng: np.random.Generator | None = None
    ) -> list[Example]:
        """Return one epoch's windows: random ones, or evenly spaced ones without `rng`.

        Of a clip's N windows with one label it takes the square root of N, so that a long video
        outweighs a short clip only by a small factor.
        """
        windows = []
        for group in (group for clip in clips for group in self._list_groups(clip)):
            count = round(math.sqrt(len(group)))
            if rng is None or len(group) == 1:
                windows += _select_evenly(group, count)
            else:
                windows += [group[index] for index in rng.choice(len(group), count, replace=False)]
        return windows


def _list_window_groups(clip: Example, frame_count: int) -> list[list[Example]]:
    """Return the clip's training windows, in one list for each label that occurs."""
    if not has_own_length(clip):
        return [[clip]]
    length, windows_by_label = clip.record.length, defaultdict(list)
    starts = list_window_starts(length, frame_count)
    if len(starts) == 2 and 4 * starts[1] < frame_count:  # nearly the same frames
        del starts[1]
    windows = _create_windows(clip, starts, frame_count)
    for window in windows:
        windows_by_label[window.label].append(window)
    windows_by_label.pop(UNKNOWN, None)
    return [
        [_to_example(clip, window) for window in _select_evenly(group, _MAX_TRAINING_WINDOWS)]
        for group in windows_by_label.values()
    ]


def _select_evenly[Item](items: Sequence[Item], max_count: int) -> list[Item]:
    """Return the middle item of each of at most `max_count` equal parts of `items`."""
    count = min(max_count, len(items))
    return [items[index] for index in sample_middle_indices(count, len(items))]


def _create_windows(clip: Example, starts: Iterable[int], frame_count: int) -> list[ClipWindow]:
    assert isinstance(clip.store, Store)
    return [ClipWindow(clip.store, clip.index, start, frame_count) for start in starts]


def _to_example(clip: Example, window: ClipWindow) -> Example:
    return replace(clip, store=window, index=0)
