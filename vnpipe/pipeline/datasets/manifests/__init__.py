"""Reads manifests: files that list clips with their labels, ranges, audio files and groups."""

import os
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from vnpipe.pipeline.datasets.clips import Clip, Dataset, format_time_range, split_clip_id
from vnpipe.pipeline.datasets.listing import is_video_name, make_clip_id
from vnpipe.pipeline.datasets.manifests.columns import PATH_HEADINGS, score_header
from vnpipe.pipeline.datasets.manifests.entries import ManifestEntry, locate_errors
from vnpipe.pipeline.datasets.manifests.escaping import CLEAR_CELL
from vnpipe.pipeline.datasets.manifests.paths import FileResolver, assign_ids, is_external_path
from vnpipe.pipeline.datasets.manifests.table import ManifestTable
from vnpipe.pipeline.datasets.names import normalize_name
from vnpipe.pipeline.datasets.text_tables import parse_table, read_text
from vnpipe.stores.catalog.annotations import RANGE_FIELDS, Annotation
from vnpipe.stores.catalog.annotations.editing import MANIFEST_SOURCE
from vnpipe.stores.catalog.catalog import Origin

_ORIGIN = Origin("manifest")
_SEGMENTS_HEADER = ["video", "start", "end", "score"]  # of `predict --out`


def has_path_column(path: Path) -> bool:
    """Return whether a CSV has a path column, which identifies it as a manifest."""
    table = parse_table(path, read_text(path), score_header)
    return table is not None and _has_path_heading(table.headings)


def read_manifest(manifest_path: Path, violent_names: Collection[str] = ()) -> Dataset:
    """Return a manifest's clips. `violent_names` extends the labels that mean violent."""
    table = ManifestTable.from_file(manifest_path, violent_names)
    entries, base_directory = table.entries, manifest_path.parent
    if [heading.casefold() for heading in table.headings[:4]] == _SEGMENTS_HEADER:
        base_directory = _find_segments_directory(entries, base_directory)
    elif table.has_clip_ids:
        with locate_errors(manifest_path, entries[0].location):
            base_directory = FileResolver(base_directory).search_root(
                {entry.path for entry in entries}
            )
    resolver = FileResolver(base_directory)
    entries, ranges_by_clip_id = _separate_ranges(table)
    if (
        not table.has_header
        or table.columns.timeline_index is not None
        or not _has_path_heading(table.headings)
    ):
        entries = _search_videos(entries, resolver, manifest_path)
    root, video_ids = assign_ids({entry.path for entry in entries}, base_directory)
    clips = _build_clips(entries, ranges_by_clip_id, root, video_ids, resolver, table)
    table.require_plausible_labels((clip.label, clip.clip_id) for clip in clips)
    if table.encoding == "cp1252":
        clips = [_mark_encoding_error(clip) for clip in clips]
    return Dataset(
        _ORIGIN,
        clips,
        table.notes,
        annotation_fields=table.fields,
        root=root,
        has_time_columns=bool(table.columns.time_indices),
    )


def _has_path_heading(headings: list[str]) -> bool:
    return any(normalize_name(heading) in PATH_HEADINGS for heading in headings)


def _separate_ranges(
    table: ManifestTable,
) -> tuple[list[ManifestEntry], dict[str, list[Annotation]]]:
    """Return the entries that are clips, and the time ranges within them by `clip_id` cell."""

    def is_whole_clip(entry: ManifestEntry) -> bool:
        time_range = format_time_range(entry.start, entry.end, entry.unit)
        return time_range == split_clip_id(entry.clip_id).time_range

    listed_ids = {
        entry.clip_id for entry in table.entries if entry.clip_id and is_whole_clip(entry)
    }
    clip_entries, ranges_by_clip_id = [], defaultdict(list)
    for entry in table.entries:
        if entry.clip_id not in listed_ids or is_whole_clip(entry) or entry.unit == "frames":
            clip_entries.append(entry)
            continue
        with locate_errors(table.path, entry.location):
            values = table.parse_values(entry)
        values = {name: values[name] for name in RANGE_FIELDS & values.keys()}
        annotation = Annotation(MANIFEST_SOURCE, entry.start or 0.0, entry.end, **values)
        ranges_by_clip_id[entry.clip_id].append(annotation)
    return clip_entries, ranges_by_clip_id


def _find_segments_directory(entries: list[ManifestEntry], directory: Path) -> Path:
    """Return the directory that the relative paths in a `segments.csv` start from.

    Release 0.2.0 wrote them relative to the working directory of `predict`.
    """
    relative_paths = {entry.path for entry in entries if not entry.path.startswith("/")}
    candidates = directory, Path.cwd(), *directory.parents
    return next(
        (
            candidate
            for candidate in candidates
            if any(os.path.lexists(candidate / path) for path in relative_paths)
        ),
        directory,
    )


def _search_videos(
    entries: list[ManifestEntry], resolver: FileResolver, manifest_path: Path
) -> list[ManifestEntry]:
    """Complete the paths that lack an extension, or a directory prefix that all paths share."""
    missing_paths = {
        entry.path for entry in entries if not os.path.lexists(resolver.resolve_path(entry.path))
    }
    lacks_prefix = all(entry.path in missing_paths for entry in entries)
    completed_entries = []
    for entry in entries:
        completed_path = None
        if entry.path in missing_paths and (lacks_prefix or not is_video_name(entry.path)):
            with locate_errors(manifest_path, entry.location):
                completed_path = resolver.search_video(entry.path)
        completed_entries.append(replace(entry, path=completed_path or entry.path))
    return completed_entries


def _build_clips(
    entries: list[ManifestEntry],
    ranges_by_clip_id: dict[str, list[Annotation]],
    root: Path,
    video_ids: dict[str, str],
    resolver: FileResolver,
    table: ManifestTable,
) -> list[Clip]:
    """Return one clip for each distinct entry. Raise `InputError` for conflicting entries."""
    _, audio_ids = assign_ids({entry.audio for entry in entries} - {""}, resolver.directory)
    clips: dict[tuple[str, str], Clip] = {}
    for entry in entries:
        with locate_errors(table.path, entry.location):
            clip = Clip(
                clip_id=video_ids[entry.path],
                path=resolver.resolve_path(entry.path),
                start=entry.start,
                end=entry.end,
                unit=entry.unit,
                audio=resolver.resolve_path(entry.audio) if entry.audio else None,
                annotation_location=f"{make_clip_id(table.path.name)}, {entry.location}",
                is_external=is_external_path(entry.path, root),
                audio_id=audio_ids.get(entry.audio, ""),
                range_annotations=tuple(ranges_by_clip_id.get(entry.clip_id, ())),
                **table.parse_values(entry),
            )
            if entry.group == CLEAR_CELL and not table.has_clip_ids:
                clip = replace(clip, group=entry.group)  # only an export clears a group
            if any("\n" in str(path) and not os.path.lexists(path) for path in clip.files):
                raise ValueError("a path contains a newline; check for an unclosed quote above")
            if suffix := clip.time_range:  # ranges of one video share a group by default
                clip = replace(
                    clip, clip_id=clip.clip_id + suffix, group=clip.group or clip.clip_id
                )
            first_clip = clips.setdefault((clip.clip_id, clip.audio_id), clip)
            if first_clip is not clip and not _is_same_clip(clip, first_clip):
                raise ValueError(
                    f"{clip.clip_id} is listed differently at {first_clip.annotation_location}. "
                    "Keep one of the rows"
                )
    id_counts = Counter(clip_id for clip_id, _ in clips)
    return [
        replace(clip, clip_id=f"{clip_id}#audio={audio_id}")
        if audio_id and id_counts[clip_id] > 1
        else clip
        for (clip_id, audio_id), clip in clips.items()
    ]


def _is_same_clip(clip: Clip, other: Clip) -> bool:
    """Compare two clips with one id, ignoring location, category and a `start` of 0 versus None."""
    return other == replace(
        clip,
        start=other.start,
        category=other.category,
        annotation_location=other.annotation_location,
    )


def _mark_encoding_error(clip: Clip) -> Clip:
    """Set `error` on a clip whose non-ASCII path does not exist, with advice on the encoding.

    Most legacy encodings, such as GBK, also decode as Windows-1252, but to other characters.
    """
    if clip.clip_id.isascii() or os.path.lexists(clip.path):
        return clip
    return replace(
        clip,
        error=f"{clip.annotation_location}: {clip.video_id} does not exist. "
        "The manifest was read as Windows-1252; if that name is garbled, save it as UTF-8",
    )
