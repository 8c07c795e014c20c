"""Selecting a command's threshold from its options, its run or its non-violent videos."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import compress
from pathlib import Path

from vnpipe.console import escape_line, format_count, format_names
from vnpipe.detection.options import DetectionOptions
from vnpipe.detection.results import Detection
from vnpipe.errors import ClipError
from vnpipe.models.alarms.thresholds import (
    choose_threshold,
    format_duration,
    read_run_threshold,
    require_duration,
    summarize_non_violent_scores,
)
from vnpipe.models.runs import Run
from vnpipe.pipeline.media.timing.scan import scan_timeline

type DetectVideos = Callable[[Sequence[Path]], Iterable[Detection]]

_DURATION_MESSAGE = "the usable videos of --non-violent have", "Add videos"


def select_threshold(run: Run, options: DetectionOptions, detect_videos: DetectVideos) -> float:
    """Return the threshold that `options` select. `detect_videos` scores `--non-violent`."""
    if options.threshold is not None:
        return float(options.threshold)
    rate = options.false_alarms_per_hour
    if rate is None or not options.non_violent_videos:
        return read_run_threshold(run, rate)

    paths, console = _exclude_training_videos(run, options), options.console
    # Scanning is much faster than scoring, so too little footage is reported at once.
    seconds = sum(_measure_duration(path, options.source_fps) for path in paths)
    require_duration(seconds, rate, *_DURATION_MESSAGE)
    console.print_message(f"Choosing the threshold from {format_count(len(paths), 'video')}.")
    detections = list(detect_videos(paths))
    for detection in detections:
        if detection.error:
            console.print_message(escape_line(f"Failed: {detection.video}: {detection.error}"))
    scores = summarize_non_violent_scores(detection.windows for detection in detections)
    require_duration(scores.seconds, rate, *_DURATION_MESSAGE)
    threshold = choose_threshold(scores, rate)
    console.print_message(
        f"Chose the threshold from {format_duration(scores.seconds)} of non-violent footage. "
        f"`--threshold {threshold}` selects it without scoring that footage again."
    )
    return threshold


def _exclude_training_videos(run: Run, options: DetectionOptions) -> list[Path]:
    """Return the non-violent videos except the run's training files, whose scores are too low."""
    from vnpipe.trainers.data.training_footage import TrainingFootage  # it imports SciPy

    paths = options.non_violent_videos
    is_seen = TrainingFootage(run).find_seen_files(paths)
    if seen_names := list(map(str, compress(paths, is_seen))):
        options.console.print_message(
            f"Leaving out the videos that the run was trained on: {format_names(seen_names)}."
        )
    return list(compress(paths, ~is_seen))


def _measure_duration(path: Path, source_fps: float | None) -> float:
    """Return the seconds of video without gaps, or 0 if it cannot be read."""
    with suppress(ClipError, OSError):
        sections = scan_timeline(path, default_fps=source_fps).split_at_gaps()
        return sum(section.end - float(section.times[0]) for section in sections)
    return 0.0
