"""`predict`'s report: a ranked table of all videos, and pages with each one's scores and frames."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from vnpipe.console import escape_line
from vnpipe.detection.results import Detection
from vnpipe.models.alarms.segments import smooth_scores
from vnpipe.pipeline.datasets.listing import make_clip_id
from vnpipe.reports.detections.summary import summarize_video
from vnpipe.reports.html import write_page
from vnpipe.reports.text import format_threshold, format_timestamp
from vnpipe.reports.text.detections import (
    REVIEW_NOTICE,
    format_flagged_count,
    format_interval,
)

_REPORT_NAME = "report.html"
_PAGES_DIRECTORY = "report-pages"
_MAX_PAGE_VIDEOS = 50
_MAX_PAGE_FILMSTRIP_BYTES = 10**7  # unless one video has more


class ReportEntry(NamedTuple):
    detection: Detection
    filmstrips: Sequence[str]
    peak_frame_path: Path  # of a data URI, if the video has a region


def write_report(directory: Path, entries: Sequence[ReportEntry], threshold: float) -> None:
    """Write report.html, and further pages if it cannot hold all `entries`, which are ranked."""
    pages = _split_into_pages(entries)
    page_names = [_REPORT_NAME]
    page_names += [f"{_PAGES_DIRECTORY}/{index + 1}.html" for index in range(1, len(pages))]
    links = {
        index: f"{page_name if page is not pages[0] else ''}#video-{index + 1}"
        for page_name, page in zip(page_names, pages, strict=True)
        for index in page
    }
    rows = [
        _describe_row(entry.detection) | {"link": links.get(index)}
        for index, entry in enumerate(entries)
    ]
    summary = format_flagged_count([entry.detection for entry in entries], threshold)
    for page_index, page in enumerate(pages):
        write_page(
            directory / page_names[page_index],
            "detections.html",
            review_notice=REVIEW_NOTICE,
            summary=summary,
            rows=[] if page_index else rows,
            videos=[rows[index] | _describe_details(entries[index], index + 1) for index in page],
            threshold=threshold,
            threshold_text=format_threshold(threshold),
            page_index=page_index,
            page_links=[f"../{name}" if page_index else name for name in page_names],
        )
    for path in set((directory / _PAGES_DIRECTORY).glob("*.html")).difference(
        directory / name for name in page_names
    ):
        if path.stem.isdigit():
            path.unlink()


def _split_into_pages(entries: Sequence[ReportEntry]) -> list[list[int]]:
    """Return each page's indices into `entries`. A video that was not scored is on no page."""
    pages: list[list[int]] = [[]]
    page_bytes = 0
    for index, entry in enumerate(entries):
        if entry.detection.windows:
            size_bytes = sum(map(len, entry.filmstrips))
            is_too_large = pages[-1] and page_bytes + size_bytes > _MAX_PAGE_FILMSTRIP_BYTES
            if is_too_large or len(pages[-1]) == _MAX_PAGE_VIDEOS:
                pages.append([])
                page_bytes = 0
            pages[-1].append(index)
            page_bytes += size_bytes
    return pages


def _describe_row(detection: Detection) -> dict[str, Any]:
    """Return the template variables of one video's row in the table."""
    summary = summarize_video(detection)
    peak, flagged, duration = map(_format_tenths, summary) if summary else ("", "", "")
    return {
        "name": escape_line(make_clip_id(detection.video)),
        "score": "" if detection.score is None else f"{detection.score:.3f}",
        "is_flagged": bool(detection.segments),
        "peak": peak,
        "flagged": flagged,
        "duration": duration,
        "error": escape_line(detection.error),
    }


def _describe_details(entry: ReportEntry, rank: int) -> dict[str, Any]:
    """Return the template variables of one scored video's section."""
    detection, peak_frame = entry.detection, ""
    with suppress(OSError, ValueError):
        peak_frame = entry.peak_frame_path.read_text()
    line_starts = {0, *(gap.end for gap in detection.unscored)}
    return {
        "rank": rank,
        "peak_frame": peak_frame,
        "notices": detection.notices,
        "unscored": detection.unscored,
        "duration_seconds": detection.windows[-1].end,
        "score_path": "".join(
            f"{'M' if start in line_starts else 'L'}{start} {1 - score:.3f}H{end}"
            for start, end, score in smooth_scores(detection.windows)
        ),
        "segments": [
            (segment, format_interval(segment.start, segment.end), filmstrip)
            for segment, filmstrip in zip_longest(detection.segments, entry.filmstrips)
        ],
    }


def _format_tenths(seconds: float) -> str:
    return format_timestamp(round(seconds, 1))[:-2]
