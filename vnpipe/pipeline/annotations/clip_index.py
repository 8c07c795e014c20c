"""Finds a store's clips by the paths that a spreadsheet gives."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property

from vnpipe.console import format_names
from vnpipe.pipeline.datasets.clips import split_clip_id
from vnpipe.pipeline.datasets.listing import is_video_name, make_clip_id
from vnpipe.pipeline.datasets.names import normalize_case

_LEADING_DIRECTORIES = re.compile(r"^(?:\.\./|/)+")


class ClipIndex:
    """The ids of a store's clips, by video."""

    def __init__(self, clip_ids: Iterable[str]) -> None:
        self.clip_ids_by_video: dict[str, list[str]] = {}
        self.clip_ids_by_range: dict[str, list[str]] = {}  # by id without the audio suffix
        for clip_id in clip_ids:
            video_id, time_range, _ = split_clip_id(clip_id)
            self.clip_ids_by_video.setdefault(video_id, []).append(clip_id)
            self.clip_ids_by_range.setdefault(video_id + time_range, []).append(clip_id)

    def find_video(self, path: str) -> str:
        """Return the id of the video at `path`. Raise `ValueError` unless there is exactly one.

        `path` may have more or fewer leading directories than the id, and may omit the extension.
        Letter case and Unicode normal form matter only between videos that differ in nothing else.
        """
        name = path if path in self.clip_ids_by_video else make_clip_id(posixpath.normpath(path))
        if name in self.clip_ids_by_video:
            return name
        keys = _list_suffixes(name)
        matches = (
            self._videos_by_name.get(keys[0])
            or self._videos_by_suffix.get(keys[0])
            or next(filter(None, map(self._videos_by_name.get, keys)), [])
        )
        if not matches:
            examples = format_names(list(self.clip_ids_by_video), 2)
            raise ValueError(f"the store has no clip of {path!r}. Its videos are {examples}")
        exact_matches = [match for match in matches if f"/{name}".endswith(f"/{match}")]
        if len(matches := exact_matches or matches) > 1:
            raise ValueError(f"{path!r} may mean {format_names(matches)}. Use its full path")
        return matches[0]

    @cached_property
    def _videos_by_name(self) -> dict[str, list[str]]:
        return self._group_videos(suffix_count=1)

    @cached_property
    def _videos_by_suffix(self) -> dict[str, list[str]]:
        return self._group_videos(suffix_count=None)

    def _group_videos(self, suffix_count: int | None) -> dict[str, list[str]]:
        videos_by_key = defaultdict(list)
        for video_id in self.clip_ids_by_video:
            for key in _list_suffixes(video_id)[:suffix_count]:
                videos_by_key[key].append(video_id)
                if is_video_name(key):
                    videos_by_key[key.rpartition(".")[0]].append(video_id)
        return videos_by_key


def _list_suffixes(path: str) -> list[str]:
    """Return the case-folded `path` without its first 0, 1, ... directories."""
    parts = _LEADING_DIRECTORIES.sub("", normalize_case(path)).split("/")
    return ["/".join(parts[depth:]) for depth in range(len(parts))]
