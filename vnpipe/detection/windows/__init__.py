"""Overlapping windows over a frame sequence, and their features."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice

from vnpipe.detection.sources.frames import AudioBuffer, Frame
from vnpipe.detection.windows.embeddings import EmbeddingModels, Embeddings
from vnpipe.detection.windows.in_memory_clip import InMemoryClip, finish_clip
from vnpipe.execution.threads import ThreadPool
from vnpipe.models.data.clip_window import MIN_INTERVAL_SECONDS
from vnpipe.pipeline.extractors.audio_images import AUDIO_RENDERERS
from vnpipe.pipeline.extractors.clip_extractor import ClipExtractor, FlowStepBuffer
from vnpipe.pipeline.media.video.source_frame import SourceFrame
from vnpipe.stores.catalog.features.standard import build_standard_specs
from vnpipe.stores.catalog.recipe import Recipe
from vnpipe.stores.catalog.records import ClipRecord

_FLOW_BATCH_STEPS = 24  # for one thread; each batch preprocesses one frame a second time


class WindowExtractor:
    """Computes windows' features with `ClipExtractor`, as `extract` does. It is thread-safe.

    Flow is attached to the frames before they are windowed, so that overlapping windows share it.
    """

    def __init__(
        self, recipe: Recipe, features: Iterable[str], models: EmbeddingModels | None = None
    ) -> None:
        self._recipe, self.features = recipe, tuple(features)
        self.models = models or EmbeddingModels(recipe, {})
        specs = build_standard_specs(recipe) | self.models.specs
        self._specs = [specs[name] for name in self.features]
        self._idle_extractors: list[ClipExtractor] = []

    def attach_flow(self, frames: Iterable[Frame]) -> Iterator[Frame]:
        """Yield each of `frames` as soon as it arrives, with its flow. The first has none."""
        buffer = FlowStepBuffer(self._recipe.size)
        with self._acquire_extractor() as extractor:
            extractor.start_clip(0, {"flow": buffer})  # flow does not use the frame count
            for frame in frames:
                extractor.process_frame(SourceFrame.from_rgb(frame.start, frame.rgb))
                yield frame._replace(flow=buffer.last_step)

    def attach_flow_parallel(self, frames: Iterable[Frame], pool: ThreadPool) -> Iterator[Frame]:
        """Like `attach_flow`, but read ahead and compute batches of frames in `pool`."""
        batches = pool.map(
            lambda batch: list(self.attach_flow(batch)),
            _iter_flow_batches(frames),
            buffersize=pool.thread_count,
        )
        for index, batch in enumerate(batches):
            yield from batch[1:] if index else batch

    def build_clip(
        self, window: Sequence[Frame], audio: AudioBuffer, embeddings: Embeddings
    ) -> InMemoryClip:
        """Return the features of `window`, from its attached flow and its video `embeddings`."""
        start, end, step_count = window[0].start, window[-1].end, len(window) - 1
        interval = (window[-1].start - start) / step_count if step_count else end - start
        record = ClipRecord(
            "", length=len(window), frame_interval=max(interval, MIN_INTERVAL_SECONDS)
        )
        clip = InMemoryClip(self._recipe, self._specs, record)
        writers = clip.writers.copy()
        if flow_writer := writers.pop("flow", None):
            for frame in window[1:]:
                flow_writer.allocate_step()[:] = frame.flow
        for name in self.models.video_features:
            writers.pop(name).values[: len(embeddings[name])] = embeddings[name]
        model_writers = {name: writers.pop(name) for name in self.models.audio_features}
        for acquire_extractor, selected_writers in (
            (self._acquire_extractor, writers),
            (self.models.acquire_extractor, model_writers),
        ):
            if not selected_writers:
                continue
            with acquire_extractor() as extractor:
                extractor.start_clip(len(window), selected_writers)
                for frame in window:
                    extractor.process_frame(SourceFrame.from_rgb(frame.start, frame.rgb))
                if selected_writers.keys() & {*AUDIO_RENDERERS, *model_writers}:
                    record.audio = extractor.process_audio(
                        partial(audio.read_range, start, end), start, end
                    )
                finish_clip(extractor)
        return clip

    @contextmanager
    def _acquire_extractor(self) -> Iterator[ClipExtractor]:
        """Reserve an extractor for the block. Reusing it avoids allocating flow buffers again."""
        try:
            extractor = self._idle_extractors.pop()
        except IndexError:
            extractor = ClipExtractor(self._recipe)
        yield extractor
        self._idle_extractors.append(extractor)


def _iter_flow_batches(frames: Iterable[Frame]) -> Iterator[list[Frame]]:
    """Yield batches of `frames`. Each starts with the last frame of the previous batch."""
    remaining = iter(frames)
    yield (batch := list(islice(remaining, 1 + _FLOW_BATCH_STEPS)))
    while new_frames := list(islice(remaining, _FLOW_BATCH_STEPS)):
        yield (batch := batch[-1:] + new_frames)
