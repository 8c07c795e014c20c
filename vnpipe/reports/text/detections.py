"""The text output of `predict`."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from vnpipe.console import escape_line, format_count, format_names
from vnpipe.reports.text import format_table, format_threshold, format_timestamp

if TYPE_CHECKING:
    from vnpipe.detection.results import Detection

REVIEW_NOTICE = "A person must check every alarm."
MAX_LISTED_VIDEOS = 20  # if a report has all of them
REPORT_ADVICE = (
    "With `--out DIRECTORY`, the videos are ranked in a report, and the command can resume."
)


def get_rank_key(detection: Detection) -> float:
    """Return a key that sorts the highest score first, and videos without a score last."""
    return math.inf if detection.score is None else -detection.score


def format_prediction_result(detections: Sequence[Detection], output_directory: Path | None) -> str:
    """Return the table of segments, a count of the alarms, and the path of the report."""
    has_many_videos = len(detections) > MAX_LISTED_VIDEOS
    if has_many_videos and output_directory:
        ranked_detections = sorted(detections, key=get_rank_key)
        failures = [
            detection for detection in ranked_detections[MAX_LISTED_VIDEOS:] if detection.error
        ]
        lines = [
            f"The {MAX_LISTED_VIDEOS} highest scores:",
            format_detections(ranked_detections[:MAX_LISTED_VIDEOS] + failures[:MAX_LISTED_VIDEOS]),
        ]
    else:
        lines = [format_detections(detections)]
    if threshold := next((item.threshold for item in detections if item.score is not None), None):
        lines += ["", format_flagged_count(detections, threshold)]
    if any(detection.segments for detection in detections):
        lines.append(REVIEW_NOTICE)
    if output_directory:
        lines.append(escape_line(f"Ranked report: {output_directory / 'report.html'}"))
        lines.append(escape_line(f"Ranked table:  {output_directory / 'videos.csv'}"))
    elif has_many_videos:
        lines.append(REPORT_ADVICE)
    return "\n".join(lines)


def format_flagged_count(detections: Sequence[Detection], threshold: float) -> str:
    flagged_count = sum(bool(detection.segments) for detection in detections)
    failed_count = sum(detection.score is None for detection in detections)
    text = (
        f"{flagged_count:,} of {format_count(len(detections) - failed_count, 'video')} reached "
        f"the threshold of {format_threshold(threshold)}."
    )
    return f"{text} Another {failed_count:,} could not be scored." if failed_count else text


def format_detections(detections: Sequence[Detection]) -> str:
    """Return a table of segments, followed by a line for each gap and each failure."""
    table, footer = [["video", "start", "end", "score"]], []
    for detection in detections:
        video = detection.video
        table += [
            [video, format_timestamp(start), format_timestamp(end), f"{score:.2f}"]
            for start, end, score in detection.segments
        ]
        if detection.score is not None and not detection.segments:
            table.append([video, "-", "-", f"{detection.score:.2f} at most, under the threshold"])
        if gaps := [format_interval(*gap) for gap in detection.unscored]:
            footer.append(f"Not scored: {video}: no frames from {format_names(gaps)}")
        if detection.error:
            footer.append(f"Failed: {video}: {detection.error}")
    return "\n".join([*format_table(table), *map(escape_line, footer)])


def format_interval(start: float, end: float) -> str:
    return f"{format_timestamp(start)} to {format_timestamp(end)}"
