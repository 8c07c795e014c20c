"""Labels and splits from directory names, such as `train/fight/`."""

import os
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from functools import cache

from vnpipe.console import format_count, format_names
from vnpipe.pipeline.datasets.clips import Clip, Dataset
from vnpipe.pipeline.datasets.names import ClassNames, parse_class_name, parse_split_name
from vnpipe.stores.catalog.annotations import UNKNOWN
from vnpipe.stores.catalog.catalog import Origin

_SAMPLE_BYTES = 4096

type _Subtree = dict[str, Clip]  # by case-folded path relative to the subtree's root


def get_directory_label(clip_id: str) -> int | None:
    """Return the label of the innermost class directory in `clip_id`, or None if it has none."""
    labels = map(parse_class_name, reversed(clip_id.split("/")[:-1]))
    return next((label for label in labels if label is not None), None)


def get_directory_split(clip_id: str) -> str:
    """Return the split of the innermost split directory in `clip_id`, or "" if it has none."""
    return next(filter(None, map(parse_split_name, reversed(clip_id.split("/")[:-1]))), "")


def read_class_directories(videos: list[Clip], violent_names: Collection[str]) -> Dataset:
    """Label `videos` by directory. `violent_names` extends the known violent class names."""
    directories = {clip.clip_id.rpartition("/")[0] for clip in videos}
    labels_by_directory, notes = _assign_labels(directories, violent_names)
    clips = [
        replace(
            clip,
            label=labels_by_directory[clip.clip_id.rpartition("/")[0]],
            split=get_directory_split(clip.clip_id),
        )
        for clip in videos
    ]
    if unlabeled_ids := [clip.clip_id for clip in clips if clip.label == UNKNOWN]:
        notes.append(
            f"No directory name gives a label to {format_count(len(unlabeled_ids), 'clip')} "
            f"({format_names(unlabeled_ids)}). To train on them, pass each violent directory as "
            "--violent NAME, move the non-violent clips into normal/, or write a CSV manifest."
        )
    has_labels = any(get_directory_label(f"{directory}/") is not None for directory in directories)
    fields = frozenset({"label", "split"} if violent_names or has_labels else {"split"})
    return Dataset(Origin("folders"), clips, notes, annotation_fields=fields)


def _assign_labels(
    directories: set[str], violent_names: Collection[str]
) -> tuple[dict[str, int], list[str]]:
    """Return each directory's label, and a note that lists the implicitly non-violent ones."""
    parts_by_directory = {
        directory: directory.split("/") if directory else [] for directory in directories
    }
    names = {name for parts in parts_by_directory.values() for name in parts}
    class_names = ClassNames(names, violent_names, "directories that contain videos")
    # The ancestors of a violent directory contain both classes, so they are not class directories.
    violent_ancestors = {
        "/".join(parts[:depth])
        for parts in parts_by_directory.values()
        for index, name in enumerate(parts)
        if class_names.is_declared_violent(name)
        for depth in range(index + 1)
    }
    labels_by_directory, implicitly_non_violent = {}, []
    for directory, parts in sorted(parts_by_directory.items()):
        labels = [label for label in map(class_names.get_label, parts) if label is not None]
        is_class = directory not in violent_ancestors and not all(map(parse_split_name, parts))
        if not labels and is_class and class_names.are_others_non_violent:
            labels = [0]
            implicitly_non_violent.append(f"{directory}/")
        labels_by_directory[directory] = labels[-1] if labels else UNKNOWN
    note = (
        f"Not named by --violent, and so non-violent: {format_names(implicitly_non_violent, 10)}."
    )
    return labels_by_directory, [note] if implicitly_non_violent else []


def remove_duplicate_directories(dataset: Dataset) -> Dataset:
    """Remove subtrees that duplicate another subtree. Some archives contain a dataset twice."""
    subtrees: dict[str, _Subtree] = defaultdict(dict)  # by root directory
    for clip in dataset.clips:
        *directories, file_name = clip.clip_id.split("/")
        depth = next(
            (index for index, name in enumerate(directories) if _is_layout_directory(name)),
            len(directories),
        )
        relative_path = "/".join([*directories[depth:], file_name]).casefold()
        subtrees["/".join(directories[:depth])][relative_path] = clip

    originals: list[_Subtree] = []
    duplicate_clips: set[Clip] = set()
    notes = list(dataset.notes)
    for root in sorted(subtrees, key=lambda root: (-len(subtrees[root]), root.count("/"), root)):
        subtree = subtrees[root]
        if not {0, 1} <= {clip.label for clip in subtree.values()}:
            continue
        if any(_is_duplicate(subtree, original) for original in originals):
            duplicate_clips.update(subtree.values())
            notes.append(f"Skipping {root}/: its {len(subtree):,} clips are a second copy.")
        else:
            originals.append(subtree)
    clips = [clip for clip in dataset.clips if clip not in duplicate_clips]
    return replace(dataset, clips=clips, notes=notes)


@cache
def _is_layout_directory(name: str) -> bool:
    """Return whether `name` is a class name, a split name or a fold number."""
    return (
        parse_class_name(name) is not None or parse_split_name(name) is not None or name.isdigit()
    )


def _is_duplicate(subtree: _Subtree, original: _Subtree) -> bool:
    try:
        return subtree.keys() <= original.keys() and all(
            _sample_file(clip) == _sample_file(original[path]) for path, clip in subtree.items()
        )
    except OSError:
        return False


def _sample_file(clip: Clip) -> tuple[int, bytes]:
    """Return the size of the clip's file, and bytes from its start, middle and end."""
    size = clip.path.stat().st_size
    if not size:
        return 0, b""
    with clip.path.open("rb") as file:
        offsets = 0, size // 2, max(0, size - _SAMPLE_BYTES)
        return size, b"".join(os.pread(file.fileno(), _SAMPLE_BYTES, offset) for offset in offsets)
