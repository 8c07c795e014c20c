"""Scoring overlapping windows with the network of a run's first fold."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import torch

from vnpipe.detection.options import DetectionOptions
from vnpipe.detection.scorers import ScoredWindow
from vnpipe.detection.scorers.torch_setup import choose_device, set_local_thread_count
from vnpipe.detection.sources.files import limit_frame_rate, read_sequences
from vnpipe.detection.sources.frames import FrameSampling, FrameSequence
from vnpipe.detection.sources.letterbox import create_file_scaler
from vnpipe.detection.sources.live import LiveSource
from vnpipe.detection.sources.training_margins import find_training_margins
from vnpipe.detection.windows import WindowExtractor
from vnpipe.detection.windows.embeddings import EmbeddingModels, SequenceEmbedder
from vnpipe.detection.windows.grid import WindowGrid
from vnpipe.detection.windows.in_memory_clip import InMemoryClip
from vnpipe.detection.windows.run_extractors import find_run_extractors
from vnpipe.execution.threads import ThreadPool, count_usable_cores, prefetch_items
from vnpipe.models.alarms.thresholds import fit_calibration
from vnpipe.models.encoders.config import EncoderConfig
from vnpipe.models.runs import Run
from vnpipe.models.scorer import WindowScorer
from vnpipe.pipeline.media.timing.timeline import Timeline

_PREFETCH_FRAME_COUNT = 16


class NetworkScorer:
    """A `FrameScorer`. Closing `stack` stops its threads."""

    has_overlap, has_regions = True, False

    def __init__(
        self, run: Run, options: DetectionOptions, thread_count: int, stack: ExitStack
    ) -> None:
        self._options, device = options, choose_device(options)
        scorer = WindowScorer(run, device, thread_count=1, activate_device=False)
        self._device, fold = device, run.read_fold(1)
        self.sampling = FrameSampling(
            run.recipe, fold.frame_interval, scorer.min_frame_count, find_training_margins(run)
        )
        specs = scorer.config.embedding_specs if isinstance(scorer.config, EncoderConfig) else ()
        extractors = find_run_extractors(specs, run.recipe, options.features)
        models = EmbeddingModels(run.recipe, extractors, str(device.torch_device))
        self._extractor = WindowExtractor(run.recipe, scorer.config.inputs, models)
        self._calibration = fit_calibration(run, fold.validation_predictions)
        # The other half of the cores computes flow.
        self._torch_thread_count = max(1, min(torch.get_num_threads(), count_usable_cores() // 2))
        self._scorer = stack.enter_context(scorer)
        self._flow_pool = stack.enter_context(ThreadPool(thread_count))
        self._network_pool = stack.enter_context(ThreadPool(thread_count))

    def load_models(self) -> None:
        """The constructor has loaded them."""

    def count_windows(self, timeline: Timeline) -> int:
        return sum(
            self._create_grid(section.interval).count_windows(len(section))
            for section in limit_frame_rate(timeline, self.sampling).split_at_gaps()
        )

    def score_file(
        self, path: Path, timeline: Timeline, notices: set[str], *, is_parallel: bool
    ) -> Iterator[ScoredWindow]:
        scaler = create_file_scaler(path, timeline, self.sampling, self._options.crop)
        sampled_timeline = limit_frame_rate(timeline, self.sampling)
        for sequence in read_sequences(path, sampled_timeline, scaler, notices):
            yield from self._score_windows(
                sequence, timeline.origin, prefetch=is_parallel, is_parallel=is_parallel
            )
        notices.update(scaler.notices)

    def create_live_source(self, source: str) -> LiveSource:
        models = self._extractor.models
        reduce_frame = models.reduce_frame if models.video_features else None
        return LiveSource(source, self.sampling, self._options, reduce_frame)

    def score_live_sequence(self, sequence: FrameSequence) -> Iterator[ScoredWindow]:
        return self._score_windows(sequence, 0, prefetch=True)

    def _create_grid(self, frame_interval: float) -> WindowGrid:
        return self._extractor.models.create_grid(self.sampling.count_window_frames(frame_interval))

    def _score_windows(
        self, sequence: FrameSequence, origin: float, *, prefetch: bool, is_parallel: bool = False
    ) -> Iterator[ScoredWindow]:
        """Yield each window's calibrated score, timed from `origin`.

        `prefetch` prepares the next window in a background thread while the network runs.
        `is_parallel` decodes in another thread, and computes flow in a pool.
        """
        extractor, grid = self._extractor, self._create_grid(sequence.interval)
        embedder = SequenceEmbedder(extractor.models, grid)
        frames = embedder.process_frames(sequence.frames)
        if is_parallel:
            frames = prefetch_items(frames, _PREFETCH_FRAME_COUNT)
        if "flow" in extractor.features and is_parallel:
            frames = extractor.attach_flow_parallel(frames, self._flow_pool)
        elif "flow" in extractor.features:
            frames = extractor.attach_flow(frames)
        windows = grid.slide_windows(frames)
        for window in prefetch_items(windows, 1) if prefetch else windows:
            clip = extractor.build_clip(window, sequence.audio, embedder.results.popleft())
            score = self._network_pool.submit(self._score_clip, clip).result()
            yield ScoredWindow.from_times(window[0].start - origin, window[-1].end - origin, score)

    def _score_clip(self, clip: InMemoryClip) -> float:
        set_local_thread_count(self._torch_thread_count)
        with self._device.activate():  # its settings are process-wide, so only during the call
            return self._calibration(self._scorer.score_window(clip))
