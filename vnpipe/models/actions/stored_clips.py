"""Scoring the stored clips of `action_embeddings`, and converting their labels to bags.

Each step is one window.
"""

import time
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from vnpipe.console import Console
from vnpipe.models.actions.fitting import Bag
from vnpipe.models.actions.head import ActionHead
from vnpipe.models.data.examples import Example, Labels
from vnpipe.models.data.windows import ClipScores, has_window_labels
from vnpipe.pipeline.extractors.actions.layout import ACTION_FEATURE
from vnpipe.stores.reader import Store


class ActionScorer:
    """Scores stored clips as `predict` scores their videos."""

    def __init__(self, head: ActionHead) -> None:
        self.head = head

    def score_clips(self, clips: Sequence[Example], console: Console) -> ClipScores:
        start_time, score_groups = time.perf_counter(), []
        for clip in console.track_progress(clips, len(clips), "Scoring", "clips"):
            steps = clip.store.read(ACTION_FEATURE, clip.index)
            score_groups.append(self.head.compute_scores(steps))
        return ClipScores(
            scores=np.array([scores.max() for scores in score_groups]),
            window_labels=np.concatenate(list(map(list_window_labels, clips))),
            window_scores=np.concatenate(score_groups),
            seconds_per_clip=(time.perf_counter() - start_time) / len(clips),
        )


def find_window_classes(clips: Sequence[Example]) -> NDArray[np.bool_]:
    """Return whether each clip has a non-violent and a violent window, as (clips, 2)."""
    return np.array([np.isin([0, 1], list_window_labels(clip)) for clip in clips]).reshape(-1, 2)


def list_bags(prior: ActionHead, clip: Example) -> list[Bag]:
    """Return a bag for each class of the clip's windows."""
    descriptors = prior.compute_descriptors(clip.store.read(ACTION_FEATURE, clip.index))
    labels = list_window_labels(clip)
    is_whole_clip = not has_window_labels(clip)
    return [
        Bag.from_windows(
            prior, descriptors[labels == label], label, is_weak=is_whole_clip and label == 1
        )
        for label in (0, 1)
        if label in labels
    ]


def list_window_labels(clip: Example) -> Labels:
    store, record = clip.store, clip.record
    assert isinstance(store, Store)
    if not has_window_labels(clip):
        return np.full(store.count_steps(ACTION_FEATURE, clip.index), record.label)
    edges = [*store.read_timestamps(ACTION_FEATURE, clip.index).tolist(), record.end_seconds]
    return np.array([record.get_span_label(start, end) for start, end in pairwise(edges)])
