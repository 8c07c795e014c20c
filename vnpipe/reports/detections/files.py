"""Writers of `predict`'s CSV files, WebVTT subtitles and segment clips."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from vnpipe.console import escape_line
from vnpipe.detection.results import Detection, Span
from vnpipe.pipeline.datasets.listing import make_clip_id
from vnpipe.pipeline.datasets.manifests.escaping import escape_cell
from vnpipe.pipeline.media.cutting import write_video_segment
from vnpipe.reports.detections.frames import select_segment_frames
from vnpipe.reports.detections.summary import VideoSummary, summarize_video
from vnpipe.reports.text import format_timestamp
from vnpipe.stores.files import write_text_atomically


def write_segments_csv(path: Path, detections: Mapping[Path, Detection]) -> None:
    """Write a row for each segment. Paths must be absolute, so none is a spreadsheet formula."""
    rows = (
        [make_clip_id(str(video)), *segment]
        for video, detection in detections.items()
        for segment in detection.segments
    )
    _write_csv(path, ["video", "start", "end", "score"], rows)


def write_videos_csv(path: Path, detections: Mapping[Path, Detection]) -> None:
    """Write a row for each video, in the given order. Paths must be absolute."""
    rows = (
        [
            escape_cell(make_clip_id(str(video))),
            detection.score,
            *(summarize_video(detection) or [None] * len(VideoSummary._fields)),
            detection.threshold,
            escape_cell(escape_line(detection.error)),
        ]
        for video, detection in detections.items()
    )
    _write_csv(path, ["video", "score", *VideoSummary._fields, "threshold", "error"], rows)


def write_subtitles(path: Path, segments: Sequence[Span]) -> None:
    cues = (
        f"{format_timestamp(start)} --> {format_timestamp(end)}\nViolence ({score:.2f})\n"
        for start, end, score in segments
    )
    write_text_atomically(path, "\n".join(["WEBVTT\n", *cues]))


def write_segment_clip(path: Path, detection: Detection, segment: Span) -> None:
    write_video_segment(Path(detection.video), select_segment_frames(detection, segment), path)


def _write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    writer = csv.writer(text := io.StringIO())
    writer.writerow(header)
    writer.writerows(rows)
    write_text_atomically(path, text.getvalue())
