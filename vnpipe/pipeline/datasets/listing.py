"""Lists the videos and the other files under a source directory."""

import os
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from vnpipe.console import Console, format_count, format_names
from vnpipe.errors import InputError
from vnpipe.pipeline.datasets.clips import Clip
from vnpipe.pipeline.datasets.names import parse_class_name
from vnpipe.pipeline.media.containers.image_sequences import list_frame_files
from vnpipe.pipeline.media.containers.sniffing import is_video_file

ARCHIVE_SUFFIXES = {".zip", ".rar", ".7z", ".tar", ".gz", ".tgz"}

_VIDEO_NAME = re.compile(
    r"\.(3gpp?2?|3g2|h?26[45]|asf|avi|dav|divx|dv|f4v|flv|gif|hevc|ivf|m2ts?|m[124]v|mjpe?g|mkv|mod|mov"
    r"|mp4|mpe?g|mpe|mts|mxf|nut|obu|ogv|qt|rm|rmvb|tod|ts|vob|webm|wmv|wtv|xvid|y4m)$",
    re.IGNORECASE,
)
# Files with these names are skipped without inspecting their content.
_NON_VIDEO_NAME = re.compile(
    r"\.(txt|[ct]sv|jsonl?|xml|eaf|ya?ml|toml|md|html?|pdf|docx?|xlsx?|log|srt|vtt|py|ipynb|sh"
    r"|np[yz]|pkl|pth?|h5|mat|jpe?g|png|bmp|tiff?|webp|wav|flac|mp3|m4a|aac|zip|rar|7z|tar|t?gz)$"
    r"|(^|/)(licen[cs]e|copying|notice|readme|makefile)$",
    re.IGNORECASE,
)
_SYSTEM_NAMES = {
    *("__macosx", "@eadir", "$recycle.bin", "system volume information", "lost+found"),
    *("thumbs.db", "desktop.ini"),
}


def is_video_name(name: str) -> bool:
    """Return whether `name` ends in a known video extension."""
    return _VIDEO_NAME.search(name) is not None


def is_video(path: str) -> bool:
    """Return whether `path` is a video, by its extension if known, or else by its content."""
    return is_video_name(path) or (not _NON_VIDEO_NAME.search(path) and is_video_file(Path(path)))


def make_clip_id(relative_path: str) -> str:
    """Return `relative_path` as valid Unicode, with backslash escapes for non-UTF-8 bytes."""
    return os.fsencode(relative_path).decode(errors="backslashreplace")


def get_natural_sort_key(name: str) -> tuple[list[str | int], str]:
    """Return a sort key that orders digit sequences numerically: `clip2` before `clip10`."""
    parts = re.split(r"([0-9]+)", name.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


def make_absolute(path: Path) -> Path:
    """Return an absolute path to the same file, without `..`.

    Symlinks are preserved, except before a `..`, where they are resolved as the OS does.
    """
    parts = path.absolute().parts
    if ".." not in parts:
        return path.absolute()
    tail_index = len(parts) - parts[::-1].index("..")
    return Path(os.path.realpath(Path(*parts[:tail_index])), *parts[tail_index:])


@dataclass(frozen=True)
class SourceListing:
    """The files of a source, in natural sort order."""

    root: Path  # the directory that clip ids are relative to
    videos: list[Clip]  # files, and directories of numbered frames
    other_files: list[Path]

    @classmethod
    def from_source(cls, source: Path) -> Self:
        """List a directory recursively. A file or a directory of frames is a single video."""
        if not source.is_dir():
            return cls(source.parent, [Clip(make_clip_id(source.name), source)], [])
        video_names, other_names = _walk_directory(str(source), "", frozenset())
        if not video_names and list_frame_files(source):
            return cls(source.parent, [Clip(make_clip_id(source.absolute().name), source)], [])
        return cls(
            source,
            [
                Clip(make_clip_id(name), source / name)
                for name in sorted(video_names, key=get_natural_sort_key)
            ],
            [source / name for name in sorted(other_names, key=get_natural_sort_key)],
        )

    def describe_contents(self) -> str:
        """Return a summary of the videos, or else of the file types, for an error message."""
        if self.videos:
            clip_ids = [clip.clip_id for clip in self.videos]
            return f"{format_count(len(clip_ids), 'video')}: {format_names(clip_ids)}"
        suffix_counts = Counter(path.suffix.lower() or "extensionless" for path in self.other_files)
        summary = format_names(
            [format_count(count, f"{suffix} file") for suffix, count in suffix_counts.most_common()]
        )
        advice = "; unpack archives first" if suffix_counts.keys() & ARCHIVE_SUFFIXES else ""
        return f"{summary or 'no files'}, where .mp4, .avi or the like were expected{advice}"

    def describe_skipped(self, *, unknown_types_only: bool = False) -> list[str]:
        """Return a note that lists the non-video files, or an empty list if there are none."""
        # Unknown types come first, since they may be videos that can't be read.
        paths = [path for path in self.other_files if not _NON_VIDEO_NAME.search(path.name)]
        if not unknown_types_only:
            paths += [path for path in self.other_files if _NON_VIDEO_NAME.search(path.name)]
        names = [make_clip_id(str(path.relative_to(self.root))) for path in paths]
        note = f"Skipping {format_count(len(names), 'file')} with no video: {format_names(names)}."
        return [note] if names else []

    def find_annotation_files(self, pattern: str) -> list[Path]:
        """Return the files whose names match `pattern`, under `root` or in nearby directories.

        Archives often keep their annotations above or next to the video directory.
        """
        parent = self.root.parent
        directories = [parent, *parent.glob("annotation*"), *parent.glob("*/annotations")]
        directories += [*parent.parent.glob("annotation"), *parent.parent.glob("*/annotations")]
        files = {
            *self.other_files,
            *(path for directory in directories for path in directory.glob("*")),
        }
        return sorted(path for path in files if re.fullmatch(pattern, path.name, re.IGNORECASE))


def list_video_paths(source: Path, console: Console | None = None) -> list[Path]:
    """Return the video paths of a directory or a single file, and print the skipped files."""
    if not source.exists():
        raise InputError(f"{source} does not exist.")
    listing = SourceListing.from_source(source)
    notes = listing.describe_skipped()
    if not listing.videos:
        raise InputError(" ".join([f"{source} has no videos.", *notes]))
    if console and notes:
        console.print_message(*notes)
    return [clip.path for clip in listing.videos]


def _walk_directory(
    directory: str, prefix: str, ancestor_paths: frozenset[str]
) -> tuple[list[str], list[str]]:
    """Return the relative paths of the videos under `directory`, and of the other files."""
    real_path = os.path.realpath(directory)
    if real_path in ancestor_paths:  # a symlink cycle
        return [], []
    try:
        entries = list(os.scandir(directory))
    except OSError as error:
        raise InputError(f"Can't list {directory}: {error.strerror}.") from None
    video_names, other_names = list[str](), list[str]()
    video_stems = {entry.name.rpartition(".")[0] for entry in entries if is_video_name(entry.name)}
    for entry in entries:
        name = prefix + entry.name
        if entry.name.startswith(".") or entry.name.casefold() in _SYSTEM_NAMES:
            continue
        if not entry.is_dir():
            (video_names if is_video(entry.path) else other_names).append(name)
        elif not entry.name.endswith(".zarr"):
            nested_video_names, nested_other_names = _walk_directory(
                entry.path, f"{name}/", ancestor_paths | {real_path}
            )
            # Images in a class directory are unrelated stills. Images in a directory that is
            # named after a video are that video's frames, and would duplicate it.
            may_be_clip = parse_class_name(entry.name) is None and entry.name not in video_stems
            if not nested_video_names and may_be_clip and list_frame_files(Path(entry.path)):
                video_names.append(name)
            else:
                video_names += nested_video_names
                other_names += nested_other_names
    return video_names, other_names
