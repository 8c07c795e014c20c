"""Identifies a clip's source files: by stamp (size and modification time), or by content hash."""

import os
import stat
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import xxhash

from vnpipe.errors import ClipError
from vnpipe.pipeline.datasets.clips import Clip, split_clip_id
from vnpipe.pipeline.datasets.listing import make_clip_id
from vnpipe.pipeline.media.containers.image_sequences import list_frame_files
from vnpipe.stores.files import compute_file_digest, get_file_signature


class MissingFileError(ClipError):
    """A clip's video or audio file does not exist."""


@dataclass(frozen=True)
class SourceState:
    """The `stat` state of a clip's files. They are not read again while it is unchanged."""

    stamp: str
    directory_hash: str  # of the video's resolved directory; stores contain no absolute paths


def read_source_states(clips: Iterable[Clip]) -> dict[Clip, SourceState | ClipError]:
    """Return each clip's state, or the error that prevents reading it."""
    get_stamp, get_directory_hash = cache(get_path_stamp), cache(hash_directory)

    def read_state(clip: Clip) -> SourceState | ClipError:
        if clip.error:
            return ClipError(clip.error)
        stamps = []
        for path in clip.files:
            file_description = (
                f"{clip.annotation_location}: {make_clip_id(path.name)}"
                if clip.annotation_location
                else "the file"
            )
            try:
                stamps.append(get_stamp(path))
            except FileNotFoundError:
                return MissingFileError(f"{file_description} does not exist")
            except OSError as error:
                return ClipError(f"{file_description} can't be read ({error.strerror})")
            if not stamps[-1]:
                return ClipError(f"{file_description} is not an ordinary file")
        return SourceState("+".join(stamps), get_directory_hash(clip.path.parent))

    return {clip: read_state(clip) for clip in clips}


def get_path_stamp(path: Path) -> str:
    """Return the stamp of a file or of a directory of frames, or "" for anything else."""
    if stat.S_ISREG((stat_result := path.stat()).st_mode):
        return get_file_signature(stat_result)
    stamps = [
        f"{frame_path.name}={get_file_signature(frame_path.stat())}"
        for frame_path in list_frame_files(path)
    ]
    return _hash_strings(stamps) if stamps else ""


def hash_path(path: Path, on_progress: Callable[[], None]) -> str:
    """Return one hash of the content of a file or of a directory of frames."""
    if path.is_dir():
        return _hash_strings(
            compute_file_digest(frame_path, on_progress) for frame_path in list_frame_files(path)
        )
    return compute_file_digest(path, on_progress)


def get_video_hash(source_hash: str) -> str:
    """Return the video hash in a record's `source_hash`, without the audio file and range."""
    return source_hash.partition("#")[0].partition("+")[0]


def get_video_id(clip_id: str) -> str:
    """Return a stored `clip_id` without its range and audio suffixes."""
    return split_clip_id(clip_id).video_id


def hash_directory(directory: Path) -> str:
    """Return a hash of the resolved path of `directory`, not of its content."""
    return xxhash.xxh32_hexdigest(os.fsencode(os.path.realpath(directory)))


def _hash_strings(strings: Iterable[str]) -> str:
    return xxhash.xxh3_128_hexdigest(os.fsencode("/".join(strings)))
