"""Temporal annotations of long videos: merges manifest rows, and assigns labels to frames."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vnpipe.console import format_count, format_names
from vnpipe.errors import ClipError, InputError
from vnpipe.pipeline.datasets.clips import (
    Clip,
    Dataset,
    LabeledRange,
    TemporalAnnotations,
    convert_range,
)
from vnpipe.pipeline.media.timing.timeline import Timeline
from vnpipe.stores.catalog.annotations import UNKNOWN, get_label_outside


def group_by_video(dataset: Dataset, *, labeled_only: bool) -> Dataset:
    """Return one clip for each annotated video, with its ranges in `temporal_annotations`.

    `labeled_only` also omits the videos in which a range has an unknown label.
    """
    rows_by_video = defaultdict(list)
    for clip in dataset.clips:
        rows_by_video[clip.path].append(clip)
    # Without a label column, a row with a range is violent, and a row without one is non-violent.
    infer_labels = "label" not in dataset.annotation_fields and dataset.has_time_columns
    videos = [
        rows[0] if dataset.has_long_videos else _merge_rows(rows, infer_labels=infer_labels)
        for rows in rows_by_video.values()
    ]
    annotated_videos = [
        video
        for video in videos
        if video.temporal_annotations
        and (video.temporal_annotations.is_fully_labeled or not labeled_only)
    ]
    omitted_ids = sorted(
        {video.clip_id for video in videos} - {video.clip_id for video in annotated_videos}
    )
    if not annotated_videos:
        raise InputError(
            f"No times are known for {format_names(omitted_ids)}. Put the dataset's annotation "
            "files next to its videos, or pass a CSV of path,start,end."
        )
    notes = list(dataset.notes)
    if omitted_ids:
        notes.append(
            f"Skipping {format_count(len(omitted_ids), 'video')} whose violent times are unknown: "
            f"{format_names(omitted_ids)}."
        )
    return replace(
        dataset,
        clips=annotated_videos,
        notes=notes,
        has_long_videos=True,
        annotation_fields=dataset.annotation_fields | {"label"},
    )


def _merge_rows(rows: list[Clip], *, infer_labels: bool) -> Clip:
    """Merge the manifest rows of one video into a clip that covers the whole video."""
    ranges = tuple(
        labeled_range
        for row in rows
        for labeled_range in _list_ranges(row, infer_labels=infer_labels)
    )
    first_row = rows[0]
    return Clip(
        first_row.video_id,
        first_row.path,
        group=_get_shared_value(rows, "group", default=first_row.video_id),
        split=_get_shared_value(rows, "split", default=""),
        audio=_get_shared_value(rows, "audio", default=None),
        audio_id=_get_shared_value(rows, "audio_id", default=""),
        annotation_location=first_row.annotation_location,
        temporal_annotations=TemporalAnnotations(ranges),
        error=first_row.error,
    )


def _list_ranges(row: Clip, *, infer_labels: bool) -> Iterator[LabeledRange]:
    """Yield the range that `row` covers, and then those that are annotated within it."""
    label = int(row.start is not None or row.end is not None) if infer_labels else row.label
    yield LabeledRange(
        row.start,
        row.end,
        row.unit,
        get_label_outside(row.range_annotations, label),
        row.audio_label,
        row.visual_label,
        row.annotation_location,
        row.category,
    )
    for item in row.range_annotations:
        if item.label is not None:
            values: dict[str, Any] = {"category": row.category} | item.values
            yield LabeledRange(
                item.start,
                item.end,
                "seconds",
                annotation_location=row.annotation_location,
                **values,
            )


def _get_shared_value(rows: list[Clip], field_name: str, *, default: Any) -> Any:
    """Return the rows' value of `field_name`, or `default`. Raise `InputError` if they conflict."""
    rows_with_value = [row for row in rows if getattr(row, field_name) not in ("", None, default)]
    for previous_row, row in pairwise(rows_with_value):
        if getattr(previous_row, field_name) != getattr(row, field_name):
            raise InputError(
                f"{row.annotation_location}: {row.video_id} has a different {field_name} at "
                f"{previous_row.annotation_location}. "
                f"A video that is cut into windows must have one {field_name}."
            )
    return getattr(rows_with_value[0], field_name) if rows_with_value else default


def assign_ranges(
    annotations: TemporalAnnotations, video_timeline: Timeline
) -> tuple[NDArray[np.intp], dict[LabeledRange, str]]:
    """Return each frame's index in `annotations.ranges` or -1, and an error for each empty range.

    Where ranges overlap, a partial range takes priority over a whole-video range. Among the rest,
    the priority is violent, then unknown, then non-violent.
    """

    def get_priority(range_index: int) -> tuple[bool, int]:
        labeled_range = annotations.ranges[range_index]
        return not labeled_range.is_whole_video, (0, UNKNOWN, 1).index(labeled_range.label)

    range_indices, errors = np.full(len(video_timeline), -1, np.intp), {}
    for range_index in sorted(range(len(annotations.ranges)), key=get_priority):
        labeled_range = annotations.ranges[range_index]
        try:
            start, end = convert_range(
                labeled_range.start, labeled_range.end, labeled_range.unit, video_timeline
            )
            frame_indices = video_timeline.select_time_range(start, end).frame_indices
        except ClipError as error:
            errors[labeled_range] = f"{labeled_range.annotation_location}: {error}"
        else:
            range_indices[np.searchsorted(video_timeline.frame_indices, frame_indices)] = (
                range_index
            )
    return range_indices, errors


def annotate_frames(
    annotations: TemporalAnnotations, video_timeline: Timeline
) -> tuple[NDArray[np.bool_], NDArray[np.object_]]:
    """Return whether each frame is violent, and its category.

    Raise `ClipError` if a range contains no frame.
    """
    range_indices, errors = assign_ranges(annotations, video_timeline)
    if errors:
        raise ClipError("; ".join(errors.values()))
    is_violent = np.array([*(item.label == 1 for item in annotations.ranges), False])
    categories = np.array([*(item.category for item in annotations.ranges), ""], object)
    return is_violent[range_indices], categories[range_indices]
