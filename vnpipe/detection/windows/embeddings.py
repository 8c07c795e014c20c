"""Computing a run's embeddings from the source's pixels, as the frames arrive."""

import math
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from vnpipe.detection.sources.frames import Frame
from vnpipe.detection.windows.grid import WindowGrid
from vnpipe.detection.windows.in_memory_clip import ArrayWriter, finish_clip
from vnpipe.errors import FeatureError
from vnpipe.pipeline.extractors.base import FeatureExtractor
from vnpipe.pipeline.extractors.batching import BatchWorker, isolate_errors
from vnpipe.pipeline.extractors.clip_extractor import ClipExtractor
from vnpipe.pipeline.media.video.source_frame import SourceFrame
from vnpipe.stores.catalog.features.timing import Snippets
from vnpipe.stores.catalog.recipe import Recipe

type Embeddings = dict[str, Sequence[NDArray[Any]] | NDArray[Any]]  # a window's steps, by feature


class EmbeddingModels:
    """One copy of each extractor's model. Threads take turns, so it need not be thread-safe."""

    def __init__(
        self, recipe: Recipe, extractors: Mapping[str, FeatureExtractor], device: str = "cpu"
    ) -> None:
        self._extractor, self._lock = ClipExtractor(recipe, extractors, device), threading.Lock()
        self.specs = {name: self._extractor.specs[name] for name in extractors}
        self.audio_features = [name for name in extractors if extractors[name].media == "audio"]
        self.video_features = [name for name in extractors if name not in self.audio_features]
        self._batch_workers: dict[str, BatchWorker] = {}
        for name in extractors:
            try:
                with isolate_errors():
                    worker = self._extractor.load_worker(name)
            except FeatureError as error:
                raise FeatureError(f"The model of {name} cannot be loaded: {error}") from error
            if isinstance(worker, BatchWorker) and name in self.video_features:
                self._batch_workers[name] = worker
        # The features whose steps depend only on their own frames, so that windows can share them.
        self.snippet_timings = {
            name: timing
            for name in self._batch_workers
            if isinstance(timing := self.specs[name].timing, Snippets)
        }

    @contextmanager
    def acquire_extractor(self) -> Iterator[ClipExtractor]:
        with self._lock:
            yield self._extractor

    def create_grid(self, window_length: int) -> WindowGrid:
        """Return windows that start where snippets do, if they are at least two snippets long."""
        strides = (timing.frames - timing.overlap for timing in self.snippet_timings.values())
        alignment = math.lcm(*strides)
        return WindowGrid(window_length, alignment if 2 * alignment <= window_length else 1)

    def reduce_frame(self, frame: SourceFrame) -> SourceFrame:
        """Return `frame` with only what the models read, for a queue. Thread-safe."""
        prepared = {
            name: worker.prepare_frame(frame) for name, worker in self._batch_workers.items()
        }
        reduced = SourceFrame.from_rgb(frame.seconds, frame.rgb)
        if len(prepared) < len(self.video_features):
            image = frame.image
            reduced = replace(reduced, convert_frame=lambda: image)
        return replace(reduced, prepared_images=prepared)

    def compute_steps(self, feature: str, frames: Sequence[SourceFrame]) -> NDArray[Any]:
        """Return the padded steps of a clip of `frames`. Thread-safe."""
        with self.acquire_extractor() as extractor:
            writer = ArrayWriter(self.specs[feature], extractor.recipe)
            extractor.start_clip(len(frames), {feature: writer})
            for frame in frames:
                extractor.process_frame(frame)
            finish_clip(extractor)
        return writer.values


class SequenceEmbedder:
    """Computes the video embeddings of one sequence's windows, and appends them to `results`.

    A snippet is computed once, when its last frame arrives, so only one snippet's source frames are
    kept. A feature whose steps cannot be shared needs those of one window.
    """

    def __init__(self, models: EmbeddingModels, grid: WindowGrid) -> None:
        self._models, self._grid = models, grid
        self._shared_timings = {
            name: timing
            for name, timing in models.snippet_timings.items()
            if grid.alignment % (timing.frames - timing.overlap) == 0
            and timing.frames <= grid.length
        }
        frame_counts = [
            self._shared_timings[name].frames if name in self._shared_timings else grid.length
            for name in models.video_features
        ]
        self._sources = deque[SourceFrame](maxlen=max(frame_counts, default=0))
        self._snippets: dict[tuple[str, int], NDArray[Any]] = {}  # by feature and first frame
        self.results = deque[Embeddings]()

    def process_frames(self, frames: Iterable[Frame]) -> Iterator[Frame]:
        """Yield `frames` without their sources. A window's result precedes its last frame."""
        frame_count = 0
        for frame_count, frame in enumerate(frames, start=1):
            if frame.source is not None:
                self._sources.append(frame.source)
            for name, timing in self._shared_timings.items():
                start = frame_count - timing.frames
                if start >= 0 and start % (timing.frames - timing.overlap) == 0:
                    self._snippets[name, start] = self._compute_snippet(name, timing.frames)
            if self._grid.is_window_end(frame_count):
                self._finish_window(frame_count)
            yield frame._replace(source=None)
        if frame_count and not self._grid.is_window_end(frame_count):
            self._finish_window(frame_count)

    def _finish_window(self, stop: int) -> None:
        start = self._grid.get_window_start(stop)
        self._snippets = {key: step for key, step in self._snippets.items() if key[1] >= start}
        embeddings: Embeddings = {}
        for name in self._models.video_features:
            if (timing := self._shared_timings.get(name)) is None:
                sources = list(self._sources)[start - stop :]
                embeddings[name] = self._models.compute_steps(name, sources)
                continue
            stride = timing.frames - timing.overlap
            embeddings[name] = [
                self._snippets[name, first]
                if first + timing.frames <= stop
                else self._compute_snippet(name, stop - first)
                for first in range(start, stop, stride)[: timing.count_steps(stop - start)]
            ]
        self.results.append(embeddings)

    def _compute_snippet(self, feature: str, frame_count: int) -> NDArray[Any]:
        """Return the step of the last `frame_count` frames."""
        sources = list(self._sources)[-frame_count:]
        step: NDArray[Any] = self._models.compute_steps(feature, sources)[0].copy()
        return step
