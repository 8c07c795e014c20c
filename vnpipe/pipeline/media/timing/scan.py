"""Building a video's timeline from its packets, which is far faster than decoding it."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer
from numpy.typing import NDArray

from vnpipe.errors import ClipError
from vnpipe.pipeline.media import notices
from vnpipe.pipeline.media.audio.tracks import has_simple_audio
from vnpipe.pipeline.media.containers.demuxing import (
    get_declared_rate,
    get_format_name,
    get_video_stream,
    has_timestamps,
    is_indexed,
    open_container,
)
from vnpipe.pipeline.media.containers.fragments import find_interruption
from vnpipe.pipeline.media.containers.truncation import check_truncation
from vnpipe.pipeline.media.timing.packet_table import read_packet_table
from vnpipe.pipeline.media.timing.timeline import Gap, Keyframe, Timeline
from vnpipe.pipeline.media.timing.timestamps import (
    Seconds,
    estimate_interval,
    has_variable_rate,
    interpolate_times,
    is_gap,
    repair_stalls,
)
from vnpipe.pipeline.media.video.color import is_hdr
from vnpipe.pipeline.media.video.decoder import VideoDecoder
from vnpipe.pipeline.media.video.images import ImageReader

ASSUMED_FPS = 25.0
_PROGRESSIVE_OR_UNKNOWN = (0, 1)  # FFmpeg's field orders
_MAX_EMPTY_MPEG4_FRAME_BYTES = 8
_RELIABLE_KEYFRAME_CODECS = {"h264", "hevc", "mpeg2video", "mpeg4", "vp9", "libdav1d", "mjpeg"}
# These store few display times or none. FFmpeg guesses the rest, incorrectly around B-frames.
_GUESSED_PTS_FORMATS = {"avi", "asf", "mpeg", "mpegvideo", "m4v", "h264", "hevc"}
_MAX_DRIFT_FRAMES = 3  # up to which sparse timestamps agree with the declared rate
_FIRST_KEYFRAME = Keyframe(packet_index=0, frame_index=0, pts=None)


def scan_timeline(
    path: Path, *, by_decoding: bool = False, default_fps: float | None = None
) -> Timeline:
    """Return the timeline of a video file or frame directory. Raises `ClipError` if it is corrupt.

    `by_decoding` counts the frames that decode instead of the packets. `default_fps` is the rate of
    a video that has neither timestamps nor a declared rate.
    """
    if path.is_dir():
        return _build_constant_rate(len(ImageReader(path).files), 0.0, None, default_fps)
    with open_container(path) as container:
        stream = get_video_stream(container)
        table = read_packet_table(container, stream)
        if get_format_name(container) == "jpeg_pipe" and len(table.rows) == 1:
            raise ClipError("the file is a still image, not a video")
        timeline = _build_timeline(container, stream, table.rows, default_fps)
        if find_interruption(path):
            timeline = _add_notice(timeline, notices.INTERRUPTED_RECORDING)
        else:
            codec_name, duration = stream.codec_context.codec.name, timeline.end - timeline.origin
            check_truncation(path, container, table.last_packet, codec_name, duration)
        by_decoding = by_decoding or _is_packet_count_unreliable(stream, table.rows)
        if is_hdr(stream.codec_context) or not has_simple_audio(container):
            timeline = replace(timeline, min_revision=2)
        elif table.has_recovery_points:
            timeline = replace(timeline, min_revision=max(1, timeline.min_revision))
    return _count_decoded_frames(path, timeline) if by_decoding else timeline


def _build_timeline(
    container: InputContainer,
    stream: av.VideoStream,
    rows: NDArray[np.void],
    default_fps: float | None,
) -> Timeline:
    """Return the timeline of the packet table's `rows`, assuming one frame for each packet."""
    key_rows = np.flatnonzero(rows["is_keyframe"]) if rows["is_keyframe"].any() else np.array([0])
    has_pts = container.format.name not in _GUESSED_PTS_FORMATS and np.isfinite(rows["pts"]).all()
    timestamps = rows["pts" if has_pts else "dts"] * float(stream.time_base or 0) + rows["offset"]
    is_displayed = (np.arange(len(rows)) >= key_rows[0]) & (rows["is_discarded"] == 0)
    if has_pts:
        is_displayed &= timestamps >= timestamps[key_rows[0]]
    if not is_displayed.any():
        raise ClipError("the video has no displayable frame")

    declared_rate = get_declared_rate(container, stream)
    display_times = np.sort(timestamps[is_displayed])
    start = float(np.nan_to_num(display_times[0]))  # NaN sorts last
    is_program_stream = get_format_name(container) == "mpeg"
    has_dense_timestamps = bool(display_times[-1] > display_times[0]) and not is_program_stream
    if is_program_stream:  # only a frame that starts a pack has a timestamp; FFmpeg adds the rest
        timestamps[np.isnan(rows["pos"])] = np.nan
    if not (declared_rate or has_timestamps(container)):
        timeline = None
    elif has_dense_timestamps:
        timeline = _build_from_timestamps(display_times)
    else:
        timeline = _build_from_sparse_timestamps(timestamps[is_displayed], declared_rate)
    if timeline is None:
        timeline = _build_constant_rate(len(display_times), start, declared_rate, default_fps)
        if has_dense_timestamps and has_timestamps(container):
            timeline = replace(_add_notice(timeline, notices.STALLED_TIMESTAMPS), min_revision=2)

    has_display_order = has_pts or not stream.codec_context.has_b_frames
    has_reliable_keyframes = stream.codec_context.codec.name in _RELIABLE_KEYFRAME_CODECS
    if not (has_dense_timestamps and has_display_order and has_reliable_keyframes):
        key_rows = key_rows[:1]
    seek_ticks = np.fmin(rows["pts"], rows["dts"])
    can_seek = is_indexed(container) and (np.diff(rows["pos"]) > 0).all() and has_dense_timestamps

    def create_keyframe(row: int) -> Keyframe:
        pts = int(rows["pts"][row]) if has_pts and has_dense_timestamps else None
        if row == key_rows[0]:
            return Keyframe(packet_index=row, frame_index=0, pts=pts)
        seek_position = (int(seek_ticks[row]), int(rows["pos"][row])) if can_seek else None
        frame_index = int(np.searchsorted(display_times, timestamps[row]))
        return Keyframe(row, frame_index, pts, seek_position)

    usable_rows = _drop_ambiguous_keyframes(key_rows, timestamps, display_times)
    return replace(
        timeline,
        keyframes=tuple(map(create_keyframe, usable_rows)),
        skipped_packets=int((rows["is_discarded"] == 0).sum() - is_displayed.sum()),
    )


def _drop_ambiguous_keyframes(
    key_rows: NDArray[np.intp], timestamps: Seconds, display_times: Seconds
) -> list[int]:
    """Return the row of the first I-frame, and of each later one whose timestamp is unique."""
    start, stop = (
        np.searchsorted(display_times, timestamps[key_rows[1:]], side) for side in ("left", "right")
    )
    return [int(key_rows[0]), *key_rows[1:][stop - start <= 1].tolist()]


def _build_from_timestamps(timestamps: Seconds) -> Timeline | None:
    """Return the timeline of sorted `timestamps`, or None if they never advance."""
    if (interval := estimate_interval(timestamps)) is None:
        return None
    times = repair_stalls(timestamps, interval)
    steps = np.diff(times)
    gap_steps = np.flatnonzero(is_gap(steps, interval))
    frame_rate = (len(steps) - len(gap_steps)) / (times[-1] - times[0] - steps[gap_steps].sum())
    timeline = _create_timeline(times, float(frame_rate), gap_steps)
    if np.abs(times - timestamps).max() > 2 * interval:
        timeline = _add_notice(timeline, notices.STALLED_TIMESTAMPS)
    if timeline.gaps:
        timeline = _add_notice(timeline, notices.TIMESTAMP_GAPS)
    is_irregular = timeline.gaps or times is not timestamps or has_variable_rate(times)
    return replace(timeline, min_revision=2 if is_irregular else 0)


def _build_from_sparse_timestamps(
    timestamps: Seconds, declared_rate: float | None
) -> Timeline | None:
    """Return the timeline of `timestamps` with NaNs; None if `declared_rate` describes them."""
    indices = np.flatnonzero(np.isfinite(timestamps))
    known_times = np.sort(timestamps[indices])
    if len(known_times) < 2 or known_times[-1] == known_times[0]:
        return None
    if declared_rate and np.ptp(known_times * declared_rate - indices) <= _MAX_DRIFT_FRAMES:
        return None
    steps = np.diff(known_times) / np.diff(indices)
    interval = float(np.quantile(steps[steps > 0], 0.5, method="lower"))
    times = interpolate_times(np.arange(len(timestamps)), indices, known_times, interval)
    timeline = _build_from_timestamps(times)
    return timeline and replace(timeline, min_revision=2)


def _build_constant_rate(
    frame_count: int, start: float, declared_rate: float | None, default_fps: float | None
) -> Timeline:
    frame_rate = declared_rate or default_fps or ASSUMED_FPS
    timeline = _create_timeline(start + np.arange(frame_count) / frame_rate, frame_rate)
    if declared_rate or default_fps or frame_count == 1:
        return timeline
    return _add_notice(timeline, notices.NO_FRAME_RATE)


def _create_timeline(times: Seconds, frame_rate: float, gap_steps: Iterable[int] = ()) -> Timeline:
    """Return a whole video's timeline. `gap_steps` indexes the frames that precede a gap."""
    return Timeline(
        frame_indices=np.arange(len(times), dtype=np.int32),
        times=times,
        end=float(times[-1] + 1 / frame_rate),
        origin=float(times[0]),
        frame_rate=frame_rate,
        keyframes=(_FIRST_KEYFRAME,),
        skipped_packets=0,
        gaps=tuple(
            Gap(int(index) + 1, float(times[index]) + 1 / frame_rate, float(times[index + 1]))
            for index in gap_steps
        ),
    )


def _add_notice(timeline: Timeline, notice: str) -> Timeline:
    return replace(timeline, notices=(*timeline.notices, notice))


def _is_packet_count_unreliable(stream: av.VideoStream, rows: NDArray[np.void]) -> bool:
    """Return whether `stream` may have packets that are not exactly one frame each."""
    if stream.codec_context.codec.name == "h264":  # interlaced video has a packet for each field
        return stream.codec_context.field_order not in _PROGRESSIVE_OR_UNKNOWN
    if stream.codec_context.codec.name == "mpeg4":  # placeholders for frames that were not coded
        return bool(rows["size"].min() <= _MAX_EMPTY_MPEG4_FRAME_BYTES)
    return stream.codec_context.codec.name == "vp8"  # reference frames that are never displayed


def _count_decoded_frames(path: Path, estimate: Timeline) -> Timeline:
    """Decode the video, and return its actual frames, spread over the times of `estimate`."""
    frame_count = VideoDecoder(path).count_frames(estimate.keyframes[0])
    if not frame_count:
        raise ClipError("no frame can be decoded")
    if frame_count == len(estimate):
        return replace(estimate, keyframes=estimate.keyframes[:1])
    packets_per_frame = len(estimate) / frame_count
    positions, interval = np.arange(frame_count) * packets_per_frame, 1 / estimate.frame_rate
    next_indices = np.searchsorted(positions, [gap.next_frame_index for gap in estimate.gaps])
    return replace(
        estimate,
        frame_indices=np.arange(frame_count, dtype=np.int32),
        times=interpolate_times(positions, estimate.frame_indices, estimate.times, interval),
        frame_rate=estimate.frame_rate / packets_per_frame,
        keyframes=estimate.keyframes[:1],
        gaps=tuple(
            gap._replace(next_frame_index=index)
            for gap, index in zip(estimate.gaps, next_indices.tolist(), strict=True)
            if index < frame_count
        ),
    )
