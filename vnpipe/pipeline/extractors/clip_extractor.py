"""The feature computation that `extract` and `predict` share."""

from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vnpipe.errors import FeatureError
from vnpipe.pipeline.extractors.base import FeatureExtractor, FeatureWorker, StepWriter
from vnpipe.pipeline.extractors.standard import create_standard_extractor
from vnpipe.pipeline.media.audio.samples import SAMPLE_RATE, TimedAudioFrame, split_audio_segments
from vnpipe.pipeline.media.timing.timeline import Gap
from vnpipe.pipeline.media.video.source_frame import SourceFrame
from vnpipe.stores.catalog.features.layout import FeatureLayout
from vnpipe.stores.catalog.features.specs import FeatureSpec
from vnpipe.stores.catalog.features.standard import STANDARD_FEATURES
from vnpipe.stores.catalog.features.timing import FrameBounds, Segments
from vnpipe.stores.catalog.recipe import Recipe
from vnpipe.stores.catalog.records import AudioState

_SILENCE_AMPLITUDE = 1e-3  # -60 dB: above the noise that codecs add to digital silence


class FlowStepBuffer:
    """A `StepWriter` for flow that keeps only the last step. Each step is a new array."""

    def __init__(self, size: int) -> None:
        self._shape = 2, size, size
        self.last_step: NDArray[np.int16] | None = None

    def allocate_step(self) -> NDArray[Any]:
        self.last_step = np.empty(self._shape, np.int16)
        return self.last_step


class ClipExtractor:
    """Computes features from decoded frames and audio, for one clip at a time.

    Call `start_clip`, `process_frame` for each frame, `process_audio`, then `finish_clip`. It is
    not thread-safe. Each worker keeps one instance, so that buffers and models are loaded once.
    It has the standard features, and those of `extractors`.
    """

    def __init__(
        self,
        recipe: Recipe,
        extractors: Mapping[str, FeatureExtractor] | None = None,
        device: str = "cpu",
    ) -> None:
        self.recipe, self._device = recipe, device
        self._extractors = {
            name: create_standard_extractor(name, recipe) for name in STANDARD_FEATURES
        } | dict(extractors or {})
        self.specs = {name: extractor.get_spec() for name, extractor in self._extractors.items()}
        self._workers: dict[str, FeatureWorker] = {}

    def load_worker(self, feature: str) -> FeatureWorker:
        """Return the feature's worker. The first call loads its model, or its flow kernel."""
        if feature not in self._workers:
            extractor = self._extractors[feature]
            device = self._device if extractor.uses_device else "cpu"
            self._workers[feature] = extractor.create_worker(device)
        return self._workers[feature]

    def start_clip(
        self, frame_count: int, writers: Mapping[str, StepWriter], frame_interval: float = 0
    ) -> None:
        """Start a clip of `frame_count` frames. The keys of `writers` select the features."""
        self._frame_count, self._frame_interval = frame_count, frame_interval
        self._frame_seconds = array("d")
        self._errors: dict[str, str] = {}
        self._features: dict[str, list[str]] = {"video": [], "audio": []}
        for name, writer in writers.items():
            self.load_worker(name).start_clip(self._list_bounds(self.specs[name]), writer)
            self._features[self._extractors[name].media].append(name)

    def process_frame(self, frame: SourceFrame) -> None:
        """Write the steps that the clip's next frame completes."""
        index = len(self._frame_seconds)
        self._frame_seconds.append(frame.seconds)
        self._call_workers(
            self._features["video"], lambda worker: worker.process_frame(index, frame)
        )

    def process_audio(
        self,
        read_frames: Callable[[], Iterable[TimedAudioFrame] | None],
        start: float,
        end: float,
        gaps: Sequence[Gap] = (),
    ) -> AudioState:
        """Write the audio features of `start` to `end` seconds, and return the audio's state.

        `read_frames` starts reading the audio, once for each step timing. It returns None if there
        is no audio. To align audio with video steps, `gaps` are removed.
        """
        seconds = np.array(self._frame_seconds) - self._frame_seconds[0]
        for gap in reversed(gaps):
            seconds[seconds > (gap.start + gap.end) / 2 - start] -= gap.end - gap.start
        end -= sum(gap.end - gap.start for gap in gaps)
        features_by_timing = defaultdict(list)
        for name in self._features["audio"]:
            features_by_timing[self.specs[name].timing].append(name)
        peak = 0.0
        for features in features_by_timing.values() or [[]]:  # the state needs one pass
            spec = self.specs[features[0] if features else "envelope"]
            edges = self._list_sample_edges(spec, np.append(seconds, end - start))
            audio_frames = read_frames()
            for samples in split_audio_segments(audio_frames or [], start, end, edges, gaps):
                peak = max(peak, float(np.abs(samples).max()))
                self._call_workers(features, lambda worker: worker.process_audio(samples))  # noqa: B023
        if audio_frames is None:
            return "absent"
        return "present" if peak > _SILENCE_AMPLITUDE else "silent"

    def finish_clip(self) -> dict[str, str]:
        """Write the remaining steps, and return the error of each feature that has failed."""
        for features in self._features.values():
            self._call_workers(features, lambda worker: worker.finish_clip())
        return self._errors

    def _call_workers(self, features: list[str], call: Callable[[FeatureWorker], None]) -> None:
        for name in features:
            if name not in self._errors:
                try:
                    call(self._workers[name])
                except FeatureError as error:
                    self._errors[name] = str(error)

    def _list_bounds(self, spec: FeatureSpec) -> FrameBounds:
        frame_count, recipe = self._frame_count, self.recipe
        layout = FeatureLayout.from_recipe(spec, recipe, frame_count, self._frame_interval)
        padded_count = frame_count if layout.is_variable else recipe.fixed_frames
        return spec.timing.list_bounds(frame_count, layout.step_count, padded_count)

    def _list_sample_edges(self, spec: FeatureSpec, seconds: NDArray[np.float64]) -> list[int]:
        """Return the first sample of each step, and the end. `seconds` has the frames' edges."""
        if isinstance(spec.timing, Segments) and self.recipe.frames != "all":
            # The audio is padded with silence in the same proportion as the frames.
            duration = seconds[-1] * (self.recipe.frames / self._frame_count)
            count = spec.timing.count
            edges = np.linspace(0, max(count, duration * SAMPLE_RATE), count + 1)
        else:
            positions = np.append(self._list_bounds(spec)[:, 0], self._frame_count)
            edges = np.interp(positions, np.arange(len(seconds)), seconds) * SAMPLE_RATE
        offsets = np.arange(len(edges))  # every step gets at least one sample
        return list((np.maximum.accumulate(edges.round().astype(int) - offsets) + offsets).tolist())
