"""Resolves manifest paths to files, and assigns their clip ids."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection
from functools import cache, cached_property
from pathlib import Path, PurePath
from statistics import multimode

from vnpipe.console import format_names
from vnpipe.pipeline.datasets.listing import (
    SourceListing,
    is_video_name,
    make_absolute,
    make_clip_id,
)


def normalize_path(cell: str) -> str:
    """Convert a Windows path, a `file:` URI or a path that starts with `~` to a POSIX path."""
    try:
        encoded = os.fsencode(cell)
    except UnicodeEncodeError as error:
        raise ValueError(
            f"the locale's encoding, {error.encoding}, can't represent the path. "
            "Set PYTHONUTF8=1 to use UTF-8"
        ) from None
    if b"\0" in encoded:
        raise ValueError("the path contains a NUL character")
    if cell.startswith("file:///"):
        cell = str(Path.from_uri(cell))
    cell = re.sub(r"^(?=[A-Za-z]:/)", "/", cell.replace("\\", "/"))
    return os.path.expanduser(cell)  # noqa: PTH111 (keeps `~clip.mp4`)


class FileResolver:
    """Resolves manifest paths, relative to `directory`, to files."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._list_directory = cache(_list_directory)

    def resolve_path(self, name: str) -> Path:
        """Return the file that the OS resolves, or else one in the other Unicode normal form."""
        path = make_absolute(self.directory / name)
        if str(path).isascii() or os.path.lexists(path):
            return path
        resolved_path = Path(path.anchor)
        for part in path.parts[1:]:
            exact_path = resolved_path / part
            entries = {} if os.path.lexists(exact_path) else self._list_directory(resolved_path)
            resolved_path = entries.get(_normalize_unicode(part), exact_path)
        return resolved_path

    def search_video(self, name: str) -> str | None:
        """Return the relative path of the video whose path ends in `name`, with any extension."""
        key = _normalize_unicode(os.path.normpath(name))
        matches = self._videos_by_suffix.get(key, [])
        same_depth_matches = [match for match in matches if match.count("/") == key.count("/")]
        if len(matches := same_depth_matches or matches) > 1:
            raise ValueError(f"{name!r} may mean {format_names(matches)}. Use its full path")
        return matches[0] if matches else None

    def search_root(self, names: Collection[str]) -> Path:
        """Return the directory, at or below `directory`, that has most of the videos `names`."""
        if any(os.path.lexists(self.resolve_path(name)) for name in names):
            return self.directory
        keys = [_normalize_unicode(os.path.normpath(name)) for name in names]
        roots = multimode(
            PurePath(match).parents[key.count("/")]
            for key in keys
            for match in self._videos_by_suffix.get(key, [])
        )
        if len(roots) > 1:
            raise ValueError(
                f"the videos may be in {format_names(sorted(map(str, roots)))}. "
                "Move this file into their directory"
            )
        return self.directory / roots[0] if roots else self.directory

    @cached_property
    def _videos_by_suffix(self) -> dict[str, list[str]]:
        paths_by_suffix = defaultdict(list)
        for clip in SourceListing.from_source(self.directory).videos:
            relative_path = clip.path.relative_to(self.directory)
            for depth in range(len(relative_path.parts)):
                suffix = _normalize_unicode("/".join(relative_path.parts[depth:]))
                paths_by_suffix[suffix].append(str(relative_path))
                if is_video_name(suffix):
                    paths_by_suffix[suffix.rpartition(".")[0]].append(str(relative_path))
        return paths_by_suffix


def _list_directory(directory: Path) -> dict[str, Path]:
    """Return the entries of `directory` by NFC-normalized name, or none if it can't be read."""
    try:
        return {_normalize_unicode(path.name): path for path in directory.iterdir()}
    except OSError:
        return {}


def _normalize_unicode(name: str) -> str:
    return unicodedata.normalize("NFC", name)


def assign_ids(names: Collection[str], directory: Path) -> tuple[Path, dict[str, str]]:
    """Return the root directory of the ids, and the id of each path in `names`.

    The root is `directory`, unless the ids of absolute paths would then reveal the names of
    directories above their common directory. If there are also relative paths, only the ids of
    absolute paths outside `directory` are shortened.
    """
    paths = {name: os.path.normpath(directory / name) for name in names}
    root, ids = directory, {name: os.path.relpath(path, directory) for name, path in paths.items()}
    absolute_names = [name for name in names if name.startswith("/")]
    if is_mixed := len(absolute_names) < len(names):
        absolute_names = [name for name in absolute_names if ids[name].startswith("../")]
    if absolute_names:
        common_directory = _find_common_directory([paths[name] for name in absolute_names])
        if directory not in (common_directory, common_directory.parent):
            root = directory if is_mixed else common_directory
            ids |= {name: os.path.relpath(paths[name], common_directory) for name in absolute_names}
        if len(set(ids.values())) < len(set(paths.values())):  # two paths have the same id
            root = _find_common_directory(list(paths.values()))
            ids = {name: os.path.relpath(path, root) for name, path in paths.items()}
    return root, {name: make_clip_id(relative_path) for name, relative_path in ids.items()}


def is_external_path(name: str, root: Path) -> bool:
    """Return whether `name` is an absolute path outside `root`, which its id can't locate."""
    return name.startswith("/") and not PurePath(os.path.normpath(name)).is_relative_to(root)


def _find_common_directory(paths: list[str]) -> Path:
    return Path(os.path.commonpath([PurePath(path).parent for path in paths]))
