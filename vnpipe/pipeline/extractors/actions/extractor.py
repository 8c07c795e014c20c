"""The extractor of `action_embeddings`, and the encoder that it shares with detection."""

import os
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Self, override

import numpy as np
from numpy.typing import NDArray

from vnpipe.console import Console
from vnpipe.errors import InputError
from vnpipe.execution.process.watchdog import send_heartbeat
from vnpipe.execution.worker_placement import get_worker_thread_count
from vnpipe.pipeline.extractors import encoders
from vnpipe.pipeline.extractors.actions import layout
from vnpipe.pipeline.extractors.actions.views import StepViews, prepare_views, sample_step_frames
from vnpipe.pipeline.extractors.base import (
    BatchFunction,
    FeatureExtractor,
    FeatureWorker,
    StepWriter,
)
from vnpipe.pipeline.extractors.batching import isolate_errors
from vnpipe.pipeline.media.video.source_frame import SourceFrame
from vnpipe.stores.catalog.features.specs import FeatureSpec, Provenance
from vnpipe.stores.catalog.features.timing import FrameBounds

ENCODER_DIRECTORY_VARIABLE = "VNPIPE_ENCODER_DIRECTORY"
_ENCODER_NAMES = "siglip2", "xclip"


@dataclass(frozen=True, kw_only=True)
class ActionExtractor(FeatureExtractor):
    image_extractor: FeatureExtractor
    video_extractor: FeatureExtractor

    uses_device: ClassVar[bool] = True

    @classmethod
    def from_environment(cls, console: Console | None = None) -> Self:
        """Locate the encoders in $VNPIPE_ENCODER_DIRECTORY, or else download them."""
        directory = os.environ.get(ENCODER_DIRECTORY_VARIABLE)
        path, console = Path(directory) if directory else None, console or Console(quiet=True)
        try:
            image_extractor, video_extractor = (
                encoders.find_named_extractor(name, path, console) for name in _ENCODER_NAMES
            )
        except encoders.MissingEncoderError as error:
            commands = "\n  ".join(map(encoders.format_download_command, _ENCODER_NAMES))
            raise InputError(
                f"{error} On a machine with a connection, run:\n  {commands}\nThen copy the "
                f"directory `encoders` here, and set {ENCODER_DIRECTORY_VARIABLE} to its path."
            ) from error
        return cls(image_extractor=image_extractor, video_extractor=video_extractor)

    @override
    def get_spec(self) -> FeatureSpec:
        return layout.ACTION_SPEC

    @override
    def get_provenance(self) -> Provenance:
        return layout.ACTION_SPEC.provenance

    @override
    def get_model_bytes(self) -> int:
        return self.image_extractor.get_model_bytes() + self.video_extractor.get_model_bytes()

    @override
    def create_worker(self, device: str) -> FeatureWorker:
        encoder = ActionEncoder(self, lambda: device)
        encoder.load_models()  # now, so that it does not count toward a clip's timeout
        return _ActionWorker(encoder)


class ActionEncoder:
    """Converts views to steps, with one copy of each model for all threads.

    Until a step has motion, it imports no PyTorch, and does not call `choose_device`.
    """

    def __init__(self, extractor: ActionExtractor, choose_device: Callable[[], str]) -> None:
        self._extractor, self._choose_device = extractor, choose_device
        self._lock = threading.Lock()
        self._models: list[BatchFunction] = []

    def load_models(self) -> list[BatchFunction]:
        with self._lock:
            if not self._models:
                device = self._choose_device()
                extractors = self._extractor.image_extractor, self._extractor.video_extractor
                self._models = [extractor.load_model(device) for extractor in extractors]
        return self._models

    def encode_views(self, views: StepViews | None) -> NDArray[np.float16]:
        """Return one step. Its values do not depend on other steps."""
        step = np.zeros(layout.STEP_SIZE, np.float16)
        if views is None:
            return step
        inputs = (layout.IMAGE_EMBEDDING, views.image), (layout.VIDEO_EMBEDDING, views.video)
        for model, (columns, frames) in zip(self.load_models(), inputs, strict=True):
            embedding = np.asarray(model(frames[None]))[0]
            step[columns] = embedding / np.linalg.norm(embedding)
        step[layout.MOTION], step[layout.REGION] = views.statistics, views.region
        return step


class _ActionWorker(FeatureWorker):
    """Prepares each step while the worker's threads encode the previous ones."""

    def __init__(self, encoder: ActionEncoder) -> None:
        self._encoder, self._thread_count = encoder, get_worker_thread_count()
        self._pool = ThreadPoolExecutor(self._thread_count)

    @override
    def start_clip(self, bounds: FrameBounds, writer: StepWriter) -> None:
        super().start_clip(bounds, writer)
        self._step_indices = (sample_step_frames(start, stop) for start, stop in bounds.tolist())
        self._indices = next(self._step_indices)
        self._frames: list[SourceFrame] = []
        self._pending = deque[Future[NDArray[np.float16]]]()

    @override
    def process_frame(self, index: int, frame: SourceFrame) -> None:
        if index not in self._indices:
            return
        self._frames.append(frame)
        if index == self._indices[-1]:
            views = prepare_views(self._frames)
            self._frames, self._indices = [], next(self._step_indices, [])
            self._write_steps(max_pending_count=self._thread_count - 1)
            self._pending.append(self._pool.submit(self._encoder.encode_views, views))

    @override
    def finish_clip(self) -> None:
        self._write_steps(max_pending_count=0)

    def _write_steps(self, max_pending_count: int) -> None:
        while len(self._pending) > max_pending_count:
            with isolate_errors():
                step = self._pending.popleft().result()
            self._writer.allocate_step()[:] = step
            send_heartbeat()
