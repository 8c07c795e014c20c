"""The public calls that use a trained run."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vnpipe.api.arguments import (
    PathLike,
    list_videos,
    open_run,
    require_train_extra,
    to_optional_path,
    to_output_path,
)
from vnpipe.api.detectors import open_run_detector, parse_crop
from vnpipe.api.stores import open_stores, parse_feature_requests
from vnpipe.detection.options import DetectionOptions
from vnpipe.errors import InputError
from vnpipe.reports.text.detections import MAX_LISTED_VIDEOS, REPORT_ADVICE

if TYPE_CHECKING:
    from vnpipe.detection.results import Detection
    from vnpipe.models.runs import Run
    from vnpipe.pipeline.extractors.base import FeatureExtractor


def evaluate(
    run: Run | PathLike,
    store: PathLike | Iterable[PathLike] | None = None,
    *,
    videos: PathLike | None = None,
    dataset: str | None = None,
    threshold: float | None = None,
    false_alarms_per_hour: float | None = None,
    non_violent: PathLike | Iterable[PathLike] = (),
    source_fps: float | None = None,
    features: str | FeatureExtractor | Iterable[str | FeatureExtractor] = (),
    device: str | None = None,
    quiet: bool = False,
) -> dict[str, Any]:
    """Compute a run's metrics on the clips of stores, or on the frames of annotated long videos.

    It uses the model of the run's first fold, and excludes footage that this model was trained on.

    Args:
        run: "builtin", a run directory or the result of `train`.
        store: The path or URL of a store, or several. Without it, `videos` or `dataset`, the
            store in `features/` is used.
        videos: A directory of an annotated dataset, or a CSV file of violent time ranges.
        dataset: The name of a public dataset with annotated videos. Without `videos`, it is read
            from the directory of that name in `$VNPIPE_DATA`, or else in `data/`.
        threshold: As in `predict`, and on the scale of its scores.
        false_alarms_per_hour: As in `predict`.
        non_violent: As in `predict`. These videos and their clips are excluded from the metrics.
        source_fps: The frame rate of videos that have none, 25 by default. For videos only.
        features: As in `predict`. For videos only.
        device: "cuda", "cuda:N", "mps" or "cpu". The default is the fastest available.
        quiet: Whether to suppress messages and progress on stderr.

    Returns:
        The metrics by name, as `vnpipe evaluate --json` prints them.

    Raises:
        InputError: An argument is invalid, both a store and videos are given, or no clip or
            video can be evaluated.
        DamagedStoreError: A store is corrupt.
    """
    options = DetectionOptions(
        threshold=threshold,
        false_alarms_per_hour=false_alarms_per_hour,
        non_violent_videos=list_videos(non_violent, quiet),
        source_fps=source_fps,
        features=parse_feature_requests(features),
        device_name=device,
        quiet=quiet,
    )
    if videos or dataset:
        from vnpipe.pipeline.datasets import discover_dataset

        if store:
            raise InputError("Pass either --store, or --videos and --dataset, but not both.")
        annotated_videos = discover_dataset(
            to_optional_path(videos),
            dataset,
            [],
            options.console,
            whole_videos=True,
            labeled_only=True,
        )
        with open_run_detector(run, options) as detector:
            from vnpipe.detection.frame_metrics import evaluate_videos

            return evaluate_videos(detector, annotated_videos)
    if source_fps is not None and not options.non_violent_videos:
        raise InputError("--source-fps is for --videos. A store records its clips' frame rates.")
    if features and not options.non_violent_videos:
        raise InputError("--features is for --videos. A store's features are read as they are.")
    stores = open_stores(store)
    with require_train_extra():
        from vnpipe.execution.devices import Device
        from vnpipe.models.alarms.thresholds import read_run_threshold
        from vnpipe.trainers.evaluation import evaluate_run

    opened_run = open_run(run)
    if options.non_violent_videos:
        with open_run_detector(run, options) as detector:
            threshold = detector.threshold
    elif threshold is None:
        threshold = read_run_threshold(opened_run, false_alarms_per_hour)
    return evaluate_run(
        opened_run,
        stores,
        Device.from_name(device),
        options.console,
        threshold,
        options.non_violent_videos,
    )


def predict(
    run: Run | PathLike,
    videos: PathLike | Iterable[PathLike],
    *,
    threshold: float | None = None,
    false_alarms_per_hour: float | None = None,
    non_violent: PathLike | Iterable[PathLike] = (),
    crop: str | tuple[int, int, int, int] | None = None,
    source_fps: float | None = None,
    features: str | FeatureExtractor | Iterable[str | FeatureExtractor] = (),
    out: PathLike | None = None,
    cut: bool = False,
    device: str | None = None,
    quiet: bool = False,
) -> list[Detection]:
    """Detect the violent segments of video files.

    Args:
        run: "builtin", a run directory or the result of `train`. Its first fold's model is used.
        videos: A video file, a directory of videos or a directory of numbered frames, or several.
        threshold: The score that a segment must reach, between 0 and 1. A lower threshold detects
            more violence, with more false alarms. The default is the run's, at which `train` and
            `evaluate` report their metrics.
        false_alarms_per_hour: Choose the threshold for this many segments in an hour of
            non-violent footage: that of `non_violent`, or else the run's validation clips. It needs
            at least `1 / false_alarms_per_hour` hours.
        non_violent: Videos without violence from the same cameras, in any form that `videos` takes.
        crop: The region to score, as `(x, y, width, height)` or "X,Y,W,H", in pixels of the
            upright image. The default is the whole image.
        source_fps: The frame rate of videos that have none, 25 by default.
        features: The plug-ins and local encoders whose stored features the run reads, as they were
            given to `extract`. A run never imports them by itself.
        out: A directory for a ranked HTML report, CSV files and subtitles. Each result is saved
            there when its video finishes, and a later call reuses it.
        cut: Whether to also save each segment as a video clip in `out`.
        device: "cuda", "cuda:N", "mps" or "cpu". The default is the fastest available.
        quiet: Whether to suppress messages and progress on stderr.

    Returns:
        A `Detection` for each video, in order. An unreadable video raises no exception: its
        `score` is None, and its `error` gives the reason.

    Raises:
        InputError: An argument is invalid, the run reads a feature that cannot be computed,
            there is too little non-violent footage for `false_alarms_per_hour`, or
            `out` contains other files or results of other settings.
    """
    from vnpipe.stores.files import require_writable

    options = DetectionOptions(
        threshold=threshold,
        false_alarms_per_hour=false_alarms_per_hour,
        non_violent_videos=list_videos(non_violent, quiet),
        crop=parse_crop(crop),
        source_fps=source_fps,
        features=parse_feature_requests(features),
        output_directory=to_optional_path(out),
        cut_segments=cut,
        device_name=device,
        quiet=quiet,
    )
    if options.output_directory is not None:
        require_writable(options.output_directory, is_directory=True)
    paths = list_videos(videos, quiet)
    if len(paths) > MAX_LISTED_VIDEOS and options.output_directory is None:
        options.console.print_message(REPORT_ADVICE)
    with open_run_detector(run, options) as detector:
        if options.output_directory is None:
            return list(detector.detect_videos(paths))
        from vnpipe.reports.detections.directory import detect_into_directory

        return detect_into_directory(detector, paths)


def watch(
    run: Run | PathLike,
    source: str,
    *,
    threshold: float | None = None,
    false_alarms_per_hour: float | None = None,
    non_violent: PathLike | Iterable[PathLike] = (),
    crop: str | tuple[int, int, int, int] | None = None,
    source_fps: float | None = None,
    features: str | FeatureExtractor | Iterable[str | FeatureExtractor] = (),
    device: str | None = None,
    quiet: bool = False,
) -> Iterator[dict[str, Any]]:
    """Detect violence in a live source, and yield events as they occur.

    A lost stream is reconnected until the iterator is closed. Iteration over standard input stops
    at the end of the input.

    Args:
        run: "builtin", a run directory or the result of `train`. Its first fold's model is used.
        source: An RTSP, RTMP, RTP, HTTP, HTTPS, TCP or UDP URL, or "-" for standard input.
        threshold: As in `predict`.
        false_alarms_per_hour: As in `predict`.
        non_violent: As in `predict`.
        crop: The region to score, as `(x, y, width, height)` or "X,Y,W,H", in pixels of the
            upright image. The default is the whole image.
        source_fps: The frame rate of a source that has none. By default, a camera's frames are
            timed on arrival, and other sources are assumed to have 25 fps.
        features: As in `predict`.
        device: "cuda", "cuda:N", "mps" or "cpu". The default is the fastest available.
        quiet: Whether to suppress messages on stderr.

    Returns:
        An iterator of events. Each is a dict with `event` ("start" when a segment reaches the
        threshold, or "end"), `time` (ISO 8601), `source` (the URL without credentials or path),
        `start` and `end` (seconds from the first frame), `score`, `region` (a dict of a
        `Region`'s attributes at that score, or None) and `threshold`.

    Raises:
        InputError: An argument is invalid, or the source is not a video.
        VnpipeError: The first connection delivers no video, or reading standard input fails.
    """
    options = DetectionOptions(
        threshold=threshold,
        false_alarms_per_hour=false_alarms_per_hour,
        non_violent_videos=list_videos(non_violent, quiet),
        crop=parse_crop(crop),
        source_fps=source_fps,
        features=parse_feature_requests(features),
        device_name=device,
        quiet=quiet,
    )
    with open_run_detector(run, options) as detector:
        yield from detector.watch_source(source)


def export(run: Run | PathLike, *, out: PathLike | None = None) -> Path:
    """Export the model of a ViolenceNet run's first fold to ONNX.

    Args:
        run: A run directory, or the result of `train`.
        out: The file to write, ending in `.onnx`. The default is `model.onnx` in the run directory.

    Returns:
        The path of the ONNX file.

    Raises:
        InputError: The run is not a ViolenceNet run, or `out` is invalid or not writable.
    """
    with require_train_extra():
        from vnpipe.detection.onnx_export import export_run, require_exportable
        from vnpipe.stores.files import require_writable

    opened_run = open_run(run)
    require_exportable(opened_run)
    output_path = to_output_path(out or opened_run.path / "model.onnx", ".onnx")
    require_writable(output_path)
    export_run(opened_run, output_path)
    return output_path
