"""The functions that workers run: `probe_file` and `extract_clip`.

The driver imports this module only to reference them, so slow imports are inside the functions.
"""

import pickle
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from copy import replace
from dataclasses import dataclass, field
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from vnpipe.errors import ClipError, InputError, VnpipeError
from vnpipe.execution.process.garbage_collection import pause_garbage_collection
from vnpipe.execution.process.watchdog import send_heartbeat
from vnpipe.pipeline.datasets.clips import Clip
from vnpipe.pipeline.extraction.source_files import get_path_stamp, hash_path
from vnpipe.pipeline.media.timing.timeline import Timeline
from vnpipe.stores.backends.base import WritableBackend
from vnpipe.stores.backends.sentinel import StorageSentinel
from vnpipe.stores.catalog.features.layout import FeatureLayout
from vnpipe.stores.catalog.recipe import Recipe
from vnpipe.stores.catalog.records import WrittenFeature
from vnpipe.stores.formats.journal import ReplacementBackend
from vnpipe.stores.formats.shards import FeatureWriter

if TYPE_CHECKING:
    from vnpipe.pipeline.extractors.base import FeatureExtractor
    from vnpipe.pipeline.extractors.clip_extractor import ClipExtractor
    from vnpipe.pipeline.extractors.clip_features import ClipMetadata


@dataclass(frozen=True)
class WorkerConfig:
    """What a worker loads for a job. It keeps the result while its tasks have an equal config."""

    recipe: Recipe
    features: tuple[str, ...]
    device: str | None = None
    # Unpickled by the task, so that a plug-in that can't be imported is an error and not a crash.
    pickled_extractors: bytes = field(default=pickle.dumps({}), repr=False)
    import_path: tuple[str, ...] = ()  # the driver's, which Ray's workers do not inherit

    @classmethod
    def from_extractors(
        cls,
        recipe: Recipe,
        features: tuple[str, ...],
        device: str | None,
        extractors: Mapping[str, FeatureExtractor],
    ) -> WorkerConfig:
        if not extractors:
            return cls(recipe, features)
        import cloudpickle  # it also pickles a class that is defined in a script or a notebook

        try:
            data = cloudpickle.dumps(dict(extractors))
        except Exception as error:
            raise InputError(f"An extractor can't be pickled for the workers: {error}") from error
        return cls(recipe, features, device, data, tuple(map(str, sys.path)))


@dataclass(frozen=True)
class ClipProbe:
    """What probing learns about a clip without decoding it."""

    timeline: Timeline  # the clip's frames at the recipe's rate, before padding or trimming
    source_hash: str


type ProbeResults = Mapping[Clip, ClipProbe | ClipError]


@dataclass(frozen=True)
class ClipTask:
    """The features to compute for one clip, and the store row to write them to."""

    clip: Clip
    timeline: Timeline
    row_index: int
    features: tuple[str, ...]
    is_replacement: bool = False  # whether existing files must be kept until the next commit
    is_outdated: bool = False  # whether the stored features came from other frames
    frame_limit: int | None = None  # the stored length, if `merge` took it from a trimmed clip


@dataclass(frozen=True)
class ClipResult:
    """What a worker returns after it has written a clip's features."""

    metadata: ClipMetadata | None  # None if the worker was lost before it wrote a feature
    written_features: dict[str, WrittenFeature]
    feature_errors: dict[str, str]
    notices: tuple[str, ...]


def probe_file(
    fps: float | None, clips: Sequence[Clip], source_fps: float | None = None
) -> list[ClipProbe | ClipError]:
    """Probe `clips`, which are all ranges of one video file, with one scan of that file."""
    from vnpipe.pipeline.media.timing.scan import scan_timeline

    video_timeline = scan_timeline(clips[0].path, default_fps=source_fps)
    get_file_hash = cache(partial(hash_path, on_progress=send_heartbeat))

    def probe_clip(clip: Clip) -> ClipProbe | ClipError:
        try:
            timeline = clip.select_frames(video_timeline).limit_fps(fps)
            time_range = clip.convert_to_seconds(video_timeline).time_range
        except ClipError as error:
            return error
        return ClipProbe(timeline, "+".join(map(get_file_hash, clip.files)) + time_range)

    return [probe_clip(clip) for clip in clips]


@lru_cache(1)
@pause_garbage_collection()
def load_extractor(config: WorkerConfig) -> ClipExtractor:
    """Return this worker's extractor, with its flow kernel compiled and its models loaded."""
    from vnpipe.pipeline.extractors.clip_extractor import ClipExtractor

    sys.path.extend(path for path in config.import_path if path not in sys.path)
    extractors, device = pickle.loads(config.pickled_extractors), "cpu"
    if any(extractor.uses_device for extractor in extractors.values()):
        from vnpipe.execution.devices import Device

        device = str(Device.from_name(config.device).torch_device)
    clip_extractor = ClipExtractor(config.recipe, extractors, device)
    for name in config.features:
        try:
            clip_extractor.load_worker(name)
        except ImportError, VnpipeError:
            raise
        except Exception as error:
            raise InputError(f"{name} does not load: {type(error).__name__}: {error}") from error
    return clip_extractor


def warm_up_worker(config: WorkerConfig) -> None:
    """Do the slow imports and the loading, which a clip's timeout must not include."""
    import cv2
    from numcodecs import blosc

    from vnpipe.pipeline.extractors import clip_features as _  # noqa: F401

    cv2.setNumThreads(1)  # there is a worker process for each core
    blosc.use_threads = False
    load_extractor(config)


def extract_clip(
    sentinel: StorageSentinel, config: WorkerConfig, task: ClipTask, source_fps: float | None = None
) -> ClipResult:
    """Compute one clip's features, and write them directly to the store of `sentinel`."""
    from vnpipe.pipeline.media.video.decoder import FramesMissingError

    sentinel.require_visible()
    backend: WritableBackend = sentinel.backend
    if task.is_replacement:
        backend = ReplacementBackend(backend, sentinel.job_id)
    try:
        return _write_features(backend, load_extractor(config), task, task.timeline)
    except FramesMissingError:  # the packet scan listed frames that the decoder does not return
        clip = task.clip
        video_timeline = _scan_by_decoding(clip.path, get_path_stamp(clip.path), source_fps)
        timeline = clip.select_frames(video_timeline).limit_fps(config.recipe.fps)
        return _write_features(backend, load_extractor(config), task, timeline)


@lru_cache(1)
def _scan_by_decoding(path: Path, _stamp: str, source_fps: float | None) -> Timeline:
    """Return the exact timeline. It is cached, so that a video's ranges share one full decode."""
    from vnpipe.pipeline.media.timing.scan import scan_timeline

    return scan_timeline(path, by_decoding=True, default_fps=source_fps)


def _write_features(
    backend: WritableBackend, extractor: ClipExtractor, task: ClipTask, timeline: Timeline
) -> ClipResult:
    from vnpipe.pipeline.extractors.clip_features import compute_features

    recipe = extractor.recipe
    stored_timeline = timeline.limit_frame_count(
        replace(recipe, frames=task.frame_limit) if task.frame_limit else recipe
    )
    with ExitStack() as stack:
        writers = {}
        for name in task.features:
            layout = FeatureLayout.from_recipe(
                extractor.specs[name], recipe, len(stored_timeline), stored_timeline.interval
            )
            writers[name] = stack.enter_context(FeatureWriter(backend, layout, task.row_index))
        clip = compute_features(task.clip, stored_timeline, len(timeline), extractor, writers)
        written_features = {
            name: writer.finish_feature()
            for name, writer in writers.items()
            if name not in clip.feature_errors
        }
    return ClipResult(clip.metadata, written_features, clip.feature_errors, clip.notices)
