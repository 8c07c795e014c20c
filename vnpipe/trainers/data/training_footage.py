"""The footage that a run's first fold was trained on, which evaluation must exclude."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from vnpipe.errors import ClipError, InputError
from vnpipe.models.data.examples import Example
from vnpipe.models.runs import Run
from vnpipe.pipeline.extractors.frame_features import hash_frame
from vnpipe.pipeline.media.timing.scan import scan_timeline
from vnpipe.pipeline.media.video.decoder import VideoDecoder
from vnpipe.pipeline.media.video.scaling import FrameScaler
from vnpipe.stores.catalog.features.standard import FINGERPRINT_BYTES
from vnpipe.stores.files import compute_file_digest, open_atomic_writer
from vnpipe.trainers.data.duplicates import ClipSignatures, VideoRangeIndex, get_footage_hash
from vnpipe.trainers.data.fingerprints import (
    SKETCH_BYTES,
    FrameHashes,
    compute_sketch,
    drop_redundant_frames,
)


def list_training_hashes(run: Run, examples: Sequence[Example]) -> list[str]:
    """Return the footage hashes of `examples`, and of all that the run's initial weights saw."""
    inherited = run.initial_run.read_fold(1).training_video_hashes if run.initial_run else []
    return sorted({*map(get_footage_hash, examples), *inherited})


def save_training_sketches(run: Run, examples: Sequence[Example]) -> None:
    """Write the sketches of `examples` and of the initial run, unless there are none."""
    sketches = list(filter(len, ClipSignatures.from_examples(examples).sketches))
    sketches += _load_training_sketches(run.initial_run) if run.initial_run else []
    if sketches:
        frame_counts = np.array(list(map(len, sketches)))
        with open_atomic_writer(run.sketches_path, durable=True) as file:
            file.write(save({"sketches": np.concatenate(sketches), "frame_counts": frame_counts}))


def _load_training_sketches(run: Run) -> list[FrameHashes]:
    try:
        arrays = load_file(run.sketches_path)
        sketches = arrays["sketches"].astype(np.uint8).reshape(-1, SKETCH_BYTES)
        return np.split(sketches, np.cumsum(arrays["frame_counts"])[:-1])
    except FileNotFoundError:  # an older run, or one trained without `fingerprint`
        return []
    except KeyError, SafetensorError, TypeError, ValueError:
        raise InputError(f"{run.sketches_path} is corrupt. Copy the run again.") from None


class TrainingFootage:
    """Recognizes training footage by file hash and time range, and copies by fingerprint."""

    def __init__(self, run: Run) -> None:
        video_hashes = run.read_fold(1).training_video_hashes
        self._signatures = ClipSignatures(video_hashes, _load_training_sketches(run))
        self._frame_size = run.recipe.size
        self._get_video_sketch = cache(self._compute_video_sketch)

    def add_videos(self, paths: Sequence[Path]) -> None:
        """Also recognize the videos at `paths`, such as those that chose the threshold."""
        self._signatures = ClipSignatures(
            [*self._signatures.video_hashes, *filter(None, map(_hash_file, paths))],
            [*self._signatures.sketches, *filter(len, map(self._get_video_sketch, paths))],
        )

    @property
    def has_sketches(self) -> bool:
        """Whether remuxed and re-encoded copies can be recognized."""
        return bool(self._signatures.sketches)

    def find_seen_clips(self, examples: Sequence[Example]) -> NDArray[np.bool_]:
        """Return, for each stored clip, whether any part of it was trained on."""
        return self._signatures.find_shared_clips(ClipSignatures.from_examples(examples))

    def find_seen_videos(self, paths: Sequence[Path]) -> NDArray[np.bool_]:
        """Return, for each video, whether any part of it was trained on. False if unreadable."""
        file_hashes = list(map(_hash_file, paths))
        sketches = list(map(self._get_video_sketch, paths))
        return self._signatures.find_shared_clips(ClipSignatures(file_hashes, sketches))

    def find_seen_files(self, paths: Sequence[Path]) -> NDArray[np.bool_]:
        """Like `find_seen_videos`, but decode nothing, and so recognize no copy."""
        ranges = VideoRangeIndex(self._signatures.video_hashes)
        return np.array([ranges.has_overlap(_hash_file(path)) for path in paths], bool)

    def _compute_video_sketch(self, path: Path) -> FrameHashes:
        """Return a sketch of all frames, because a training clip may be any range of the video."""
        hash_bytes = bytearray()
        if self.has_sketches:
            with suppress(ClipError, OSError):  # scoring the video reports the error
                scaler = FrameScaler(self._frame_size, None)
                for rgb in VideoDecoder(path).decode_rgb(scan_timeline(path), scaler):
                    hash_bytes += hash_frame(rgb).tobytes()
        fingerprint = np.frombuffer(hash_bytes, np.uint8).reshape(-1, FINGERPRINT_BYTES)
        return compute_sketch(drop_redundant_frames(fingerprint))


def _hash_file(path: Path) -> str:
    """Return the file's digest, or "" if it cannot be read."""
    try:
        return compute_file_digest(path)
    except OSError:
        return ""
