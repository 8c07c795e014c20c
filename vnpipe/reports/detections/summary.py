"""The values by which `videos.csv` and the report summarize a video."""

from typing import NamedTuple

from vnpipe.detection.results import Detection
from vnpipe.models.alarms.segments import smooth_scores


class VideoSummary(NamedTuple):
    """Times in seconds. The field names are columns of `videos.csv`."""

    peak_seconds: float  # the middle of the first span with the highest smoothed score
    flagged_seconds: float
    duration_seconds: float


def summarize_video(detection: Detection) -> VideoSummary | None:
    """Return None if the video was not scored."""
    if not detection.windows:
        return None
    peak = max(smooth_scores(detection.windows), key=lambda span: span.score)
    flagged_seconds = sum((segment.end - segment.start for segment in detection.segments), 0.0)
    values = (peak.start + peak.end) / 2, flagged_seconds, detection.windows[-1].end
    return VideoSummary(*(round(value, 3) for value in values))
