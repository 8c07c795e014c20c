"""The worker that batches a clip's steps for an extractor's model, and checks what it returns."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, override

import numpy as np
from numpy.typing import ArrayLike, NDArray

from vnpipe.errors import FeatureError, VnpipeError
from vnpipe.execution.process.watchdog import send_heartbeat
from vnpipe.pipeline.extractors.base import FeatureExtractor, FeatureWorker, StepWriter
from vnpipe.pipeline.media.audio.samples import SAMPLE_RATE, Samples
from vnpipe.pipeline.media.video.source_frame import SourceFrame
from vnpipe.stores.catalog.features.timing import FrameBounds

_MAX_BATCH_BYTES = 64 << 20
_AUDIO_JITTER_SAMPLES = SAMPLE_RATE // 500  # containers round timestamps to the millisecond


class BatchWorker(FeatureWorker):
    """A batch never spans clips, so a clip's values do not depend on how a job is scheduled."""

    def __init__(self, extractor: FeatureExtractor, device: str) -> None:
        self._extractor, self._spec = extractor, extractor.get_spec()
        self._model = extractor.load_model(device)

    @override
    def start_clip(self, bounds: FrameBounds, writer: StepWriter) -> None:
        super().start_clip(bounds, writer)
        self._batch: list[NDArray[Any]] = []
        self._frames: dict[int, NDArray[Any]] = {}  # prepared, by index
        self._step_index = 0
        self._frame_indices = _sample_frames(bounds, self._extractor.sampled_frames)
        self._is_sampled = np.bincount(self._frame_indices.ravel()) > 0

    @override
    def process_frame(self, index: int, frame: SourceFrame) -> None:
        if index >= len(self._is_sampled) or not self._is_sampled[index]:
            return
        self._frames[index] = self.prepare_frame(frame)
        for indices in self._frame_indices[self._step_index :]:
            self._frames = {key: self._frames[key] for key in self._frames if key >= indices[0]}
            if indices[-1] > index:
                break
            with isolate_errors():
                step = np.stack([self._frames[key] for key in indices])
            self._step_index += 1
            self._add_step(step)

    def prepare_frame(self, frame: SourceFrame) -> NDArray[Any]:
        """Return what the model gets for `frame`."""
        if self._spec.name in frame.prepared_images:
            return frame.prepared_images[self._spec.name]
        image = frame.image
        with isolate_errors():
            return self._extractor.prepare_frame(image)

    @override
    def process_audio(self, samples: Samples) -> None:
        if (
            self._batch
            and abs(len(samples) - (size := len(self._batch[0]))) <= _AUDIO_JITTER_SAMPLES
        ):
            samples = np.pad(samples[:size], (0, max(0, size - len(samples))))
        self._add_step(samples)

    @override
    def finish_clip(self) -> None:
        if not self._batch:
            return
        batch, self._batch = np.stack(self._batch), []
        send_heartbeat()
        with isolate_errors():
            steps = self._convert_output(self._model(batch), len(batch))
        for step in steps:
            self._writer.allocate_step()[...] = step

    def _add_step(self, step: NDArray[Any]) -> None:
        if self._batch and self._batch[0].shape != step.shape:
            self.finish_clip()
        self._batch.append(step)
        count = len(self._batch)
        if count >= self._extractor.batch_size or count * step.nbytes >= _MAX_BATCH_BYTES:
            self.finish_clip()

    def _convert_output(self, output: ArrayLike, step_count: int) -> NDArray[Any]:
        values, expected_shape = np.asarray(output), (step_count, *self._spec.step_shape)
        if values.shape != expected_shape:
            raise FeatureError(f"the model returned the shape {values.shape}, not {expected_shape}")
        if problem := self._spec.describe_invalid_values(values):
            raise FeatureError(f"the model returned {problem}")
        return values


def _sample_frames(bounds: FrameBounds, count: int) -> NDArray[np.intp]:
    """Return the indices (steps, count) of each step's middle frame, or of evenly spaced ones."""
    starts, stops = np.floor(bounds[:, :1]), np.ceil(bounds[:, 1:])
    if count == 1:
        return np.asarray((starts + stops) // 2, np.intp)
    offsets = np.linspace(0, (stops - starts - 1).ravel(), count, axis=1).round()
    return np.asarray(starts + offsets, np.intp)


@contextmanager
def isolate_errors() -> Iterator[None]:
    """Convert whatever an extractor's code raises to a failure of its feature alone."""
    try:
        yield
    except FeatureError:
        raise
    except (Exception, SystemExit) as error:
        reason = (
            str(error) if isinstance(error, VnpipeError) else f"{type(error).__name__}: {error}"
        )
        raise FeatureError(reason) from error
