"""Frame-level metrics of a run on long videos with annotated time ranges."""

from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vnpipe.console import escape_line, format_count
from vnpipe.detection.detector import Detector
from vnpipe.detection.results import Detection
from vnpipe.errors import ClipError, InputError
from vnpipe.models.alarms.segments import smooth_scores
from vnpipe.pipeline.datasets.clips import Clip, Dataset
from vnpipe.pipeline.datasets.temporal_annotations import annotate_frames
from vnpipe.trainers.data.training_footage import TrainingFootage
from vnpipe.trainers.metrics import compute_metrics, compute_recall_by_category

_SCORE_METRICS = ("roc_auc", "average_precision")
_SEGMENT_METRICS = ("accuracy", "precision", "recall", "f1")


class _FrameTable(NamedTuple):
    """Arrays with one element for each frame."""

    is_violent: NDArray[np.bool_]
    is_flagged: NDArray[np.bool_]  # inside a detected segment
    scores: NDArray[np.float64]  # smoothed
    durations: NDArray[np.float64]  # seconds, excluding any gap after the frame
    categories: NDArray[np.object_]


def evaluate_videos(detector: Detector, dataset: Dataset) -> dict[str, Any]:
    """Return the metrics on the official test videos, or on all videos if there are none.

    Videos that the run was trained on, or that chose the threshold, are excluded.
    """
    videos = [video for video in dataset.clips if video.split == "test"] or dataset.clips
    training_footage = TrainingFootage(detector.run)
    is_seen = training_footage.find_seen_videos([video.path for video in videos])
    unseen_videos, seen_count = list(compress(videos, ~is_seen)), int(is_seen.sum())
    if non_violent_videos := detector.options.non_violent_videos:
        training_footage.add_videos(non_violent_videos)
        paths = [video.path for video in unseen_videos]
        # A directory of frames has no file hash.
        named_paths = {path.resolve() for path in non_violent_videos}
        is_named = np.array([path.resolve() in named_paths for path in paths], bool)
        is_seen = is_named | training_footage.find_seen_videos(paths)
        unseen_videos = list(compress(unseen_videos, ~is_seen))
    non_violent_count = len(videos) - seen_count - len(unseen_videos)
    detections = detector.detect_videos([video.path for video in unseen_videos])
    tables, failures, false_alarm_count = [], {}, 0
    for video, detection in zip(unseen_videos, detections, strict=True):
        try:
            table, video_false_alarm_count = _compare_frames(video, detection)
        except ClipError as error:
            failures[video.clip_id] = str(error)
            continue
        tables.append(table)
        false_alarm_count += video_false_alarm_count
    if not tables:
        first_failure = next((f" {name}: {reason}." for name, reason in failures.items()), "")
        raise InputError(
            f"No video can be evaluated: {format_count(seen_count, 'video')} trained on, "
            f"{f'{non_violent_count} chose the threshold, ' if non_violent_count else ''}"
            f"{len(failures)} failed.{escape_line(first_failure)}"
        )

    frames = _FrameTable(*map(np.concatenate, zip(*tables, strict=True)))
    return {
        **_compute_frame_metrics(frames, false_alarm_count),
        "threshold": detector.threshold,
        "videos": len(tables),
        "frames": len(frames.scores),
        "left_out_trained_on": seen_count,
        "left_out_chose_threshold": non_violent_count,
        "clips_unchecked_for_copies": 0 if training_footage.has_sketches else len(tables),
        "failures": failures,
    }


def _compute_frame_metrics(frames: _FrameTable, false_alarm_count: int) -> dict[str, Any]:
    labels = frames.is_violent.astype(np.int64)
    score_metrics = compute_metrics(labels, frames.scores)
    segment_metrics = compute_metrics(labels, frames.is_flagged.astype(float))
    non_violent_seconds = float(frames.durations[~frames.is_violent].sum())
    false_alarm_seconds = float(frames.durations[frames.is_flagged & ~frames.is_violent].sum())
    alarm_rate = 3600 * false_alarm_count / non_violent_seconds if non_violent_seconds else None
    alarm_share = false_alarm_seconds / non_violent_seconds if non_violent_seconds else None
    return {
        **{name: score_metrics[name] for name in _SCORE_METRICS},
        **{name: segment_metrics[name] for name in _SEGMENT_METRICS},
        "false_alarms": false_alarm_count,
        "false_alarms_per_hour": alarm_rate,
        "false_alarm_seconds": false_alarm_seconds,
        "false_alarm_share": alarm_share,
        "calm_hours": non_violent_seconds / 3600,
        "footage_hours": float(frames.durations.sum()) / 3600,
        "categories": compute_recall_by_category(
            frames.categories, labels, frames.is_flagged, "frames"
        ),
    }


def _compare_frames(video: Clip, detection: Detection) -> tuple[_FrameTable, int]:
    """Return the video's frame table, and the count of its segments that have no violent frame."""
    timeline = detection.timeline
    if timeline is None or video.temporal_annotations is None:
        raise ClipError(detection.error)
    is_violent, categories = annotate_frames(video.temporal_annotations, timeline)
    times = timeline.times - timeline.origin + 1e-3  # spans are rounded to milliseconds
    is_flagged, false_alarm_count = np.zeros(len(times), bool), 0
    for start, end, _ in detection.segments:
        segment_frames = slice(*np.searchsorted(times, (start, end)))
        is_flagged[segment_frames] = True
        false_alarm_count += not is_violent[segment_frames].any()
    span_starts, _, span_scores = np.array(list(smooth_scores(detection.windows))).T
    scores = span_scores[np.searchsorted(span_starts, times, "right").clip(1) - 1]
    durations = [np.diff(section.times, append=section.end) for section in timeline.split_at_gaps()]
    table = _FrameTable(is_violent, is_flagged, scores, np.concatenate(durations), categories)
    return table, false_alarm_count
