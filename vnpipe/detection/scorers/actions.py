"""Scoring steps of `action_embeddings` with the built-in head, or a probe trained from it.

Until a step has motion, it imports none of PyTorch, Numba and SciPy.
"""

from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vnpipe.detection.options import DetectionOptions
from vnpipe.detection.scorers import ScoredWindow
from vnpipe.detection.sources.frames import FrameSampling, FrameSequence
from vnpipe.detection.sources.live import LiveSource
from vnpipe.detection.sources.steps import (
    StepFrames,
    group_live_steps,
    list_section_bounds,
    read_file_steps,
)
from vnpipe.errors import InputError
from vnpipe.execution.process.garbage_collection import pause_garbage_collection
from vnpipe.execution.threads import ThreadPool, prefetch_items
from vnpipe.models.actions.head import ActionHead
from vnpipe.models.runs import Run
from vnpipe.pipeline.extractors.actions import layout
from vnpipe.pipeline.extractors.actions.extractor import ActionEncoder, ActionExtractor
from vnpipe.pipeline.extractors.actions.layout import Region
from vnpipe.pipeline.extractors.actions.views import MIN_STEP_FRAMES, StepViews, prepare_views
from vnpipe.pipeline.media.timing.timeline import Timeline
from vnpipe.pipeline.media.video.scaling import FrameScaler
from vnpipe.stores.catalog.recipe import Recipe

_EXTRA_PENDING_STEPS = 2  # beyond one for each encoder thread; a step's views are under 1 MB
_TOO_FEW_FRAMES_NOTICE = (
    f"motion cannot be detected with fewer than {MIN_STEP_FRAMES} frames in "
    f"{layout.TIMING.seconds:g} s, so such parts were scored as static"
)


class _PendingStep(NamedTuple):
    frames: StepFrames  # without its images
    values: Future[NDArray[np.float16]]


class ActionFrameScorer:
    """A `FrameScorer` whose windows are steps. Closing `stack` stops its threads."""

    sampling = FrameSampling(Recipe(frames=layout.SAMPLES_PER_STEP), layout.SAMPLE_INTERVAL_SECONDS)
    has_overlap, has_regions = False, True

    def __init__(
        self, run: Run, options: DetectionOptions, thread_count: int, stack: ExitStack
    ) -> None:
        if options.features:
            raise InputError(f"The run reads only {layout.ACTION_FEATURE}. Remove --features.")
        self._options, self._head = options, ActionHead.from_file(run.get_weights_path(1))
        choose_device = cache(partial(_choose_device_name, options))
        if options.device_name not in (None, "cpu"):
            choose_device()
        extractor = ActionExtractor.from_environment(options.console)
        self._encoder = ActionEncoder(extractor, choose_device)
        self._pool = stack.enter_context(ThreadPool(thread_count))

    def load_models(self) -> None:
        self._pool.submit(self._prepare_encoder_thread).result()

    def count_windows(self, timeline: Timeline) -> int:
        return sum(map(len, map(list_section_bounds, timeline.split_at_gaps())))

    def score_file(
        self, path: Path, timeline: Timeline, notices: set[str], *, is_parallel: bool
    ) -> Iterator[ScoredWindow]:
        scaler = FrameScaler(self.sampling.recipe.size, self._options.crop)
        # FFmpeg's frame threads wait for each other, so one more than the core count is faster.
        decoder_thread_count = self._pool.thread_count + 1 if is_parallel else 1
        steps = read_file_steps(path, timeline, scaler, decoder_thread_count)
        if is_parallel:
            steps = prefetch_items(steps, 1)
        yield from self._score_steps(steps, notices)
        notices.update(scaler.notices)

    def create_live_source(self, source: str) -> LiveSource:
        return LiveSource(source, self.sampling, self._options, decode_only=True)

    def score_live_sequence(self, sequence: FrameSequence) -> Iterator[ScoredWindow]:
        return self._score_steps(group_live_steps(sequence.frames), set())

    def _score_steps(
        self, steps: Iterable[StepFrames], notices: set[str]
    ) -> Iterator[ScoredWindow]:
        """Prepare the views in one background thread, and encode several steps at once."""

        def submit_step(step: StepFrames) -> _PendingStep:
            if len(step.frames) < MIN_STEP_FRAMES:
                notices.add(_TOO_FEW_FRAMES_NOTICE)
            values = self._pool.submit(self._encode_views, prepare_views(step.frames))
            return _PendingStep(step._replace(frames=()), values)

        pending_count = self._pool.thread_count + _EXTRA_PENDING_STEPS
        for step, future in prefetch_items(map(submit_step, steps), 1, batch_count=pending_count):
            values = future.result()
            (score,) = self._head.compute_scores(values[None]).tolist()
            region = self._convert_to_frame_region(layout.get_region(values), step.scaler)
            yield ScoredWindow.from_times(step.start, step.end, score, region)

    def _encode_views(self, views: StepViews | None) -> NDArray[np.float16]:
        if views is not None:
            self._prepare_encoder_thread()
        return self._encoder.encode_views(views)

    @pause_garbage_collection()
    def _prepare_encoder_thread(self) -> None:
        """Give this thread one PyTorch thread, so that values do not depend on the core count."""
        from vnpipe.detection.scorers.torch_setup import set_local_thread_count

        set_local_thread_count(1)
        self._encoder.load_models()

    def _convert_to_frame_region(self, region: Region | None, scaler: FrameScaler) -> Region | None:
        """Convert `region` from fractions of the `--crop` to fractions of the whole frame."""
        if region is None or (crop := self._options.crop) is None:
            return region
        pixels = np.multiply(region, (crop.width, crop.height) * 2)
        pixels[:2] += crop.x, crop.y
        return Region(*(pixels / ((scaler.width, scaler.height) * 2)).round(3).tolist())


def _choose_device_name(options: DetectionOptions) -> str:
    from vnpipe.detection.scorers.torch_setup import choose_device

    return str(choose_device(options).torch_device)
