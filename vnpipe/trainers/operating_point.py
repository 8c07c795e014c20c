"""The windows of stored clips in time, so that trainers flag clips as `predict` flags videos."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from vnpipe.models.actions import is_action_run
from vnpipe.models.actions.stored_clips import list_window_labels
from vnpipe.models.alarms.calibration import Calibration
from vnpipe.models.alarms.segments import Span, smooth_scores
from vnpipe.models.alarms.thresholds import require_duration, summarize_non_violent_scores
from vnpipe.models.data.clip_window import ClipWindow
from vnpipe.models.data.examples import Example
from vnpipe.models.data.windows import ClipScores, list_scoring_windows
from vnpipe.models.runs import NonViolentScores, Run
from vnpipe.trainers.data.splits import Fold


class _Window(NamedTuple):
    start: float
    end: float
    label: int


def require_validation_footage(run: Run, folds: Sequence[Fold]) -> None:
    """Raise `InputError` if a fold has too little footage for the run's false alarm rate."""
    if not (false_alarms_per_hour := run.config.false_alarms_per_hour):
        return
    seconds = min(
        summarize_non_violent_scores(
            [Span(start, end, 1) for start, end, label in _list_windows(run, clip) if label == 0]
            for clip in fold.validation
        ).seconds
        for fold in folds
    )
    require_duration(
        seconds,
        false_alarms_per_hour,
        "the validation clips have",
        "They are about a tenth of the training clips, if there are at least 50. Add clips, give "
        "the option to `predict` with --non-violent PATH",
    )


def summarize_validation_scores(
    run: Run, clips: Sequence[Example], result: ClipScores, calibration: Calibration
) -> NonViolentScores:
    """Return the duration and the calibrated peaks of the non-violent windows of `clips`."""
    return summarize_non_violent_scores(
        [span for span, label in windows if label == 0]
        for windows in _calibrate_windows(run, clips, result, calibration)
    )


def smooth_calibrated_scores(
    run: Run, clips: Sequence[Example], result: ClipScores, calibration: Calibration
) -> ClipScores:
    """Return `result` with the raw clip scores that `calibration` maps to `predict`'s scores.

    `predict` averages windows after calibration, which does not commute with the average.
    """
    if calibration == Calibration():
        return result
    scores = np.array(result.scores)
    for index, windows in enumerate(_calibrate_windows(run, clips, result, calibration)):
        if len(windows) > 1:
            peak = max(span.score for span in smooth_scores(span for span, _ in windows))
            scores[index] = calibration.to_raw_score(peak)
    return replace(result, scores=scores)


def _calibrate_windows(
    run: Run, clips: Sequence[Example], result: ClipScores, calibration: Calibration
) -> Iterator[list[tuple[Span, int]]]:
    """Yield each clip's windows, with their calibrated scores and their labels."""
    scores = map(calibration, result.window_scores.tolist())
    for clip in clips:
        windows = _list_windows(run, clip)
        yield [
            (Span(window.start, window.end, score), window.label)
            for window, score in zip(windows, islice(scores, len(windows)), strict=True)
        ]


def _list_windows(run: Run, clip: Example) -> list[_Window]:
    seconds = clip.record.length * clip.record.frame_interval
    if is_action_run(run):
        labels = list_window_labels(clip).tolist()
        edges = np.linspace(0, seconds, len(labels) + 1).tolist()
        return list(map(_Window, edges[:-1], edges[1:], labels, strict=True))
    return [
        _Window(*window.store.time_range, window.store.label)
        if isinstance(window.store, ClipWindow)
        else _Window(0, seconds, clip.record.label)
        for window in list_scoring_windows(clip, run.recipe.fixed_frames)
    ]
