"""`load_detector`: a run that stays loaded, for a server or another long-lived program."""

from __future__ import annotations

import io
import os
import shutil
import tempfile
from collections.abc import Buffer, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, Self

from vnpipe.api.arguments import PathLike, list_videos, open_run, require_train_extra, to_local_path
from vnpipe.api.stores import parse_feature_requests
from vnpipe.detection.options import DetectionOptions
from vnpipe.errors import InputError

if TYPE_CHECKING:
    from vnpipe.detection.detector import Detector
    from vnpipe.detection.results import Detection
    from vnpipe.models.runs import Run
    from vnpipe.pipeline.extractors.base import FeatureExtractor
    from vnpipe.pipeline.media.video.scaling import Crop


class LoadedDetector:
    """One copy of a run's model, which any number of threads can use at once.

    As a context manager, it calls `close` when the block ends.
    """

    def __init__(self, detector: Detector, exit_stack: ExitStack) -> None:
        self._detector: Detector | None = detector
        self._exit_stack = exit_stack

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def score_video(self, source: PathLike | Buffer | BinaryIO) -> Detection:
        """Detect the violent segments of one video, as `predict` does. It prints nothing.

        Args:
            source: A path, the bytes of a video file, or a binary file object. A file object need
                not be seekable. It is read from its current position, and is not closed. Bytes and
                file objects are copied to a temporary file, which is always removed.

        Returns:
            A `Detection`. An unreadable video raises no exception: its `score` is None, and its
            `error` gives the reason. Unless `source` is a path, its `video` is "<stream>".

        Raises:
            InputError: `source` has another type, or the detector is closed.
        """
        if (detector := self._detector) is None:
            raise InputError("The detector is closed. Call `load_detector` again.")
        if isinstance(source, str | os.PathLike):
            return detector.detect_video(to_local_path(source))
        file = io.BytesIO(source) if isinstance(source, Buffer) else source
        if not hasattr(file, "read") or isinstance(file.read(0), str):
            raise InputError(
                f"source must be a path, bytes or a binary file, got {type(source).__name__}."
            )
        with tempfile.NamedTemporaryFile(prefix="vnpipe-") as temporary_file:
            shutil.copyfileobj(file, temporary_file)
            temporary_file.flush()
            return replace(detector.detect_video(Path(temporary_file.name)), video="<stream>")

    def close(self) -> None:
        """Stop the detector's threads, and release its model. Call it after all scoring ends."""
        self._detector = None
        self._exit_stack.close()


def load_detector(
    run: Run | PathLike,
    *,
    threshold: float | None = None,
    false_alarms_per_hour: float | None = None,
    non_violent: PathLike | Iterable[PathLike] = (),
    crop: str | tuple[int, int, int, int] | None = None,
    source_fps: float | None = None,
    features: str | FeatureExtractor | Iterable[str | FeatureExtractor] = (),
    device: str | None = None,
) -> LoadedDetector:
    """Load a run once, to score many videos from any number of threads.

    Args:
        run: "builtin", a run directory or the result of `train`.
        threshold: As in `predict`.
        false_alarms_per_hour: As in `predict`.
        non_violent: As in `predict`.
        crop: As in `predict`.
        source_fps: As in `predict`.
        features: As in `predict`.
        device: "cuda", "cuda:N", "mps" or "cpu". The default is the fastest available.

    Returns:
        A `LoadedDetector`.

    Raises:
        InputError: An argument is invalid, or the run's model cannot be loaded.
    """
    options = DetectionOptions(
        threshold=threshold,
        false_alarms_per_hour=false_alarms_per_hour,
        non_violent_videos=list_videos(non_violent, quiet=False),
        crop=parse_crop(crop),
        source_fps=source_fps,
        features=parse_feature_requests(features),
        device_name=device,
    )
    with ExitStack() as stack:
        detector = stack.enter_context(open_run_detector(run, options))
        detector.scorer.load_models()
        quiet_detector = replace(detector, options=replace(detector.options, quiet=True))
        return LoadedDetector(quiet_detector, stack.pop_all())


def parse_crop(crop: str | tuple[int, ...] | None) -> Crop | None:
    from vnpipe.pipeline.media.video.scaling import Crop

    return None if crop is None else Crop.from_option(crop)


@contextmanager
def open_run_detector(run: Run | PathLike, options: DetectionOptions) -> Iterator[Detector]:
    with ExitStack() as stack:
        with require_train_extra():  # which modules are imported depends on the run
            from vnpipe.detection.detector import open_detector

            detector = stack.enter_context(open_detector(open_run(run), options))
        yield detector
