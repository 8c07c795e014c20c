"""Cuts one long video into windows, each with one label and no timestamp gap."""

from collections.abc import Container, Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from vnpipe.pipeline.datasets.clips import Clip, LabeledRange, TemporalAnnotations
from vnpipe.pipeline.datasets.temporal_annotations import assign_ranges
from vnpipe.pipeline.media.timing.timeline import Timeline
from vnpipe.stores.catalog.annotations import UNKNOWN

_MIN_WINDOW_FRAMES = 2
OVERRUN_TOLERANCE_SECONDS = 1.0  # a range that ends later than this after its video is reported


@dataclass
class WindowedVideo:
    """The windows of one video.

    Attributes:
        clips: The windows, followed by a clip with an `error` for each range that has no frame.
        dropped_seconds: The total duration of the remainders shorter than half a window.
        overrun_locations: The `annotation_location` of each range that ends after the video.
    """

    clips: list[Clip] = field(default_factory=list)
    dropped_seconds: float = 0.0
    overrun_locations: list[str] = field(default_factory=list)


def cut_video(video: Clip, video_timeline: Timeline, window_seconds: float) -> WindowedVideo:
    """Cut `video` into windows of at most `window_seconds`.

    A remainder shorter than half a window is dropped, unless it is the only window of an
    explicitly annotated range or of the video.
    """
    annotations = video.temporal_annotations or TemporalAnnotations()
    video = replace(video, group=video.group or video.clip_id, temporal_annotations=None)
    range_indices, errors = assign_ranges(annotations, video_timeline)
    # Index -1 selects the appended last item, which is for the frames outside all ranges.
    range_labels = [
        (labeled_range.label, labeled_range.audio_label, labeled_range.visual_label)
        for labeled_range in annotations.ranges
    ]
    frame_labels = np.array([*range_labels, (0, UNKNOWN, UNKNOWN)], np.int8)[range_indices]
    is_range_explicit = [
        labeled_range.label == 1 or not labeled_range.is_whole_video
        for labeled_range in annotations.ranges
    ]
    is_frame_explicit = np.array([*is_range_explicit, False])[range_indices]
    categories = [*(labeled_range.category for labeled_range in annotations.ranges), ""]

    frame_interval = video_timeline.interval
    frame_seconds = video_timeline.times - video_timeline.origin
    result = WindowedVideo(overrun_locations=_find_overruns(annotations, video_timeline, errors))
    for start_index, segment in _split_into_segments(video_timeline, frame_labels):
        is_explicit = is_frame_explicit[start_index : start_index + len(segment)].any()
        if errors and not is_explicit:
            continue  # an invalid range may have meant these frames, so their label is unknown
        label, audio_label, visual_label = frame_labels[start_index].tolist()
        template = replace(video, label=label, audio_label=audio_label, visual_label=visual_label)
        keep_first_window = is_explicit or len(segment) == len(video_timeline)
        windows = _cut_segment(segment, frame_interval, window_seconds)
        for window_index, (start, end, is_short) in enumerate(windows):
            if is_short and not (window_index == 0 and keep_first_window):
                result.dropped_seconds += end - start
            else:
                middle_index = np.searchsorted(frame_seconds, (start + end) / 2, "right") - 1
                category = categories[range_indices[middle_index]]
                window = replace(template, start=start or None, end=end, category=category)
                result.clips.append(_append_range_to_id(window))
    for labeled_range, error in errors.items():
        failed_clip = replace(
            video,
            start=labeled_range.start,
            end=labeled_range.end,
            unit=labeled_range.unit,
            label=labeled_range.label,
            annotation_location=labeled_range.annotation_location,
            error=error,
        )
        result.clips.append(_append_range_to_id(failed_clip))
    return result


def _append_range_to_id(clip: Clip) -> Clip:
    return replace(clip, clip_id=clip.clip_id + clip.time_range)


def _find_overruns(
    annotations: TemporalAnnotations,
    video_timeline: Timeline,
    invalid_ranges: Container[LabeledRange],
) -> list[str]:
    """Return the `annotation_location` of each valid range that ends after the video."""
    max_end_by_unit = {
        "seconds": video_timeline.end - video_timeline.origin + OVERRUN_TOLERANCE_SECONDS,
        "frames": len(video_timeline) + OVERRUN_TOLERANCE_SECONDS / video_timeline.interval,
    }
    return [
        labeled_range.annotation_location
        for labeled_range in annotations.ranges
        if (labeled_range.end or 0) > max_end_by_unit[labeled_range.unit]
        and labeled_range not in invalid_ranges
    ]


def _split_into_segments(
    video_timeline: Timeline, frame_labels: NDArray[np.int8]
) -> Iterator[tuple[int, Timeline]]:
    """Yield the start index and the frames of each segment with constant labels and no gap."""
    change_indices = np.flatnonzero(np.diff(frame_labels, axis=0).any(axis=1)) + 1
    for start_index, end_index in pairwise([0, *change_indices.tolist(), len(video_timeline)]):
        segment_start_index = start_index
        for segment in video_timeline.slice_frames(start_index, end_index).split_at_gaps():
            yield segment_start_index, segment
            segment_start_index += len(segment)


def _cut_segment(
    segment: Timeline, frame_interval: float, window_seconds: float
) -> Iterator[tuple[float, float, bool]]:
    """Yield each window's start and end in seconds, and whether it is shorter than half a window.

    `frame_interval` is the mean over the whole video, in seconds.
    """
    boundaries = np.append(segment.times, segment.end) - segment.origin
    # Rounded down to milliseconds, so that a window never starts after its first frame.
    times = (np.floor(1000 * boundaries + 0.05) / 1000).tolist()
    drift = boundaries - boundaries[0] - frame_interval * np.arange(len(boundaries))
    is_constant_rate = np.abs(drift[:-1]).max() < frame_interval / 2
    if is_constant_rate:  # all full windows get the same frame count
        frame_count = max(_MIN_WINDOW_FRAMES, round(window_seconds / frame_interval))
        for start, end in pairwise([*range(0, len(segment), frame_count), len(segment)]):
            yield times[start], times[end], 2 * (end - start) < frame_count
        return
    midpoints, start = (boundaries[:-1] + boundaries[1:]) / 2, 0
    while start < len(segment):
        nearest_index = int(np.searchsorted(midpoints, boundaries[start] + window_seconds))
        end = min(max(nearest_index, start + _MIN_WINDOW_FRAMES), len(segment))
        yield times[start], times[end], 2 * (times[end] - times[start]) < window_seconds - 1e-6
        start = end
