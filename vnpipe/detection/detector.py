"""Sliding-window scoring of video files and live sources with a run's first fold."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import pairwise
from pathlib import Path
from typing import Any

import msgspec

from vnpipe.console import format_count, format_names
from vnpipe.detection.operating_point import select_threshold
from vnpipe.detection.options import DetectionOptions
from vnpipe.detection.results import Detection, Interval, Span
from vnpipe.detection.schemas import EventSchema, RegionSchema
from vnpipe.detection.scorers import FrameScorer, ScoredWindow
from vnpipe.detection.sources.live import LiveSource
from vnpipe.errors import ClipError
from vnpipe.execution.threads import ThreadPool, count_usable_cores
from vnpipe.models.actions import is_action_run
from vnpipe.models.alarms.segments import find_segments, smooth_scores, track_segments
from vnpipe.models.runs import Run
from vnpipe.pipeline.extractors.actions.layout import Region
from vnpipe.pipeline.media.timing.scan import scan_timeline
from vnpipe.pipeline.media.timing.timeline import Timeline
from vnpipe.pipeline.media.video.decoder import FramesMissingError

_MAX_SHORT_VIDEO_WINDOWS = 4
_MIN_PROGRESS_WINDOWS = 50
_MAX_THREADS = 8  # each keeps a clip in memory


@dataclass(frozen=True)
class Detector:
    """A loaded run, with the options of one command. Create it with `open_detector`."""

    run: Run
    options: DetectionOptions
    scorer: FrameScorer
    pool: ThreadPool
    threshold: float

    def detect_videos(self, paths: Sequence[Path]) -> Iterator[Detection]:
        """Yield a result for each video, in order. An unreadable video's has an `error`."""
        console = self.options.console
        detections, videos_by_notice = self._score_videos(paths), defaultdict(list)
        if len(paths) > 1:
            detections = console.track_progress(detections, len(paths), "Scoring", "videos")
        for detection in detections:
            for notice in detection.notices:
                videos_by_notice[notice].append(detection.video)
            yield detection
        for notice, videos in videos_by_notice.items():
            console.print_message(
                f"{format_count(len(videos), 'video')} ({format_names(videos)}): {notice}."
            )

    def detect_video(self, path: Path) -> Detection:
        """Return one video's result. Thread-safe."""
        return self._finish_video(path, self._score_if_short(path))

    def watch_source(self, source: str) -> Iterator[dict[str, Any]]:
        """Yield an event when a segment reaches the threshold, and another when it ends."""
        previous_end = 0.0

        def report_gaps(windows: Iterable[ScoredWindow]) -> Iterator[ScoredWindow]:
            nonlocal previous_end
            for window in windows:
                if window.span.start - previous_end > self.scorer.sampling.interval:
                    self.options.console.print_message(
                        f"Not scored: {previous_end:.3f} s to {window.span.start:.3f} s."
                    )
                previous_end = window.span.end
                yield window

        live_source = self.scorer.create_live_source(source)
        self.scorer.load_models()  # loading them at the first motion could drop its frames
        with live_source:
            for sequence in live_source.read_sequences():
                windows = report_gaps(self.scorer.score_live_sequence(sequence))
                if self.scorer.has_overlap:  # smoothing delays each score until the next window
                    spans = smooth_scores(window.span for window in windows)
                    windows = (ScoredWindow(span, None) for span in spans)
                for segment, has_ended, region in _track_regions(windows, self.threshold):
                    yield _make_event(
                        live_source, segment, region, self.threshold, has_ended=has_ended
                    )

    def _score_videos(self, paths: Sequence[Path]) -> Iterator[Detection]:
        """Score short videos concurrently, and each long one with all cores."""
        results = self.pool.map(self._score_if_short, paths, buffersize=self.pool.thread_count)
        yield from map(self._finish_video, paths, results, strict=True)

    def _finish_video(self, path: Path, result: Detection | Timeline) -> Detection:
        if isinstance(result, Timeline):
            return self._score_video(path, result, is_parallel=True)
        return result

    def _score_if_short(self, path: Path) -> Detection | Timeline:
        """Return the result of a short or unreadable video, or the timeline of a long one."""
        try:
            _check_video_path(path)
            timeline = scan_timeline(path, default_fps=self.options.source_fps)
        except (ClipError, OSError) as error:
            return _make_failed_detection(path, error)
        if self.scorer.count_windows(timeline) > _MAX_SHORT_VIDEO_WINDOWS:
            return timeline
        return self._score_video(path, timeline, is_parallel=False)

    def _score_video(self, path: Path, timeline: Timeline, *, is_parallel: bool) -> Detection:
        """Return the result, or the error. Rescan if `timeline` lists undecodable frames."""
        try:
            try:
                return self._score_timeline(path, timeline, is_parallel=is_parallel)
            except FramesMissingError:
                source_fps = self.options.source_fps
                timeline = scan_timeline(path, by_decoding=True, default_fps=source_fps)
                return self._score_timeline(path, timeline, is_parallel=is_parallel)
        except (ClipError, OSError) as error:
            return _make_failed_detection(path, error)

    def _score_timeline(self, path: Path, timeline: Timeline, *, is_parallel: bool) -> Detection:
        notices = set(timeline.notices)
        results = self.scorer.score_file(path, timeline, notices, is_parallel=is_parallel)
        if (count := self.scorer.count_windows(timeline)) > _MIN_PROGRESS_WINDOWS:
            results = self.options.console.track_progress(results, count, "Scoring", "windows")
        windows, regions = map(list, zip(*results, strict=True))
        return Detection(
            video=str(path),
            score=max(span.score for span in smooth_scores(windows)),
            windows=windows,
            segments=find_segments(windows, self.threshold),
            unscored=[
                Interval(window.end, next_window.start)
                for window, next_window in pairwise(windows)
                if window.end < next_window.start
            ],
            notices=sorted(notices),
            timeline=timeline,
            regions=regions if self.scorer.has_regions else [],
            threshold=self.threshold,
        )


@contextmanager
def open_detector(run: Run, options: DetectionOptions) -> Iterator[Detector]:
    """Load the first fold of `run`. The detector's threads end with the block."""
    thread_count = min(count_usable_cores(), _MAX_THREADS)
    with ExitStack() as stack:
        scorer: FrameScorer
        if is_action_run(run):
            from vnpipe.detection.scorers.actions import ActionFrameScorer

            scorer = ActionFrameScorer(run, options, thread_count, stack)
        else:
            from vnpipe.detection.scorers.network import NetworkScorer  # imports PyTorch

            scorer = NetworkScorer(run, options, thread_count, stack)
        pool = stack.enter_context(ThreadPool(thread_count))
        detector = Detector(run, options, scorer, pool, threshold=1.0)
        yield replace(detector, threshold=select_threshold(run, options, detector.detect_videos))


def _track_regions(
    windows: Iterable[ScoredWindow], threshold: float
) -> Iterator[tuple[Span, bool, Region | None]]:
    """Like `track_segments` on disjoint `windows`, with the region of the highest score so far."""
    peak_score, peak_region = -1.0, None

    def record_peaks() -> Iterator[Span]:
        nonlocal peak_score, peak_region
        for span, region in windows:
            if span.score > peak_score:
                peak_score, peak_region = span.score, region
            yield span

    for segment, has_ended in track_segments(record_peaks(), threshold):
        yield segment, has_ended, peak_region
        if has_ended:
            peak_score = -1.0


def _check_video_path(path: Path) -> None:
    if not path.exists():
        raise ClipError("the file does not exist")
    if not (path.is_file() or path.is_dir()):
        raise ClipError("it is not a regular file; to read a pipe, pass - and use standard input")


def _make_failed_detection(path: Path, error: ClipError | OSError) -> Detection:
    reason = str(error) if isinstance(error, ClipError) else f"it can't be read ({error.strerror})"
    return Detection(str(path), None, error=reason)


def _make_event(
    source: LiveSource, segment: Span, region: Region | None, threshold: float, *, has_ended: bool
) -> dict[str, Any]:
    unix_time = source.clock.start_time + (segment.end if has_ended else segment.start)
    event = EventSchema(
        event="end" if has_ended else "start",
        time=datetime.fromtimestamp(unix_time).astimezone().isoformat(timespec="seconds"),
        source=source.name,
        start=float(segment.start),
        end=float(segment.end),
        score=segment.score,
        region=region and RegionSchema(*region),
        threshold=threshold,
    )
    return dict(msgspec.to_builtins(event))
