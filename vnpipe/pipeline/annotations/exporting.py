"""`vnpipe annotations export`: writes a store's annotations as a manifest."""

import csv
import io
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from vnpipe.console import Console, format_count
from vnpipe.errors import InputError
from vnpipe.execution.process.garbage_collection import pause_garbage_collection
from vnpipe.pipeline.datasets.clips import split_clip_id
from vnpipe.pipeline.datasets.manifests.escaping import CLEAR_CELL, escape_cell, escape_path
from vnpipe.stores.catalog.annotations import EMPTY_ANNOTATION
from vnpipe.stores.catalog.records import ClipRecord
from vnpipe.stores.files import open_atomic_writer, require_writable, write_text_atomically
from vnpipe.stores.integrity.edits import require_no_edits
from vnpipe.stores.locations import Location
from vnpipe.stores.transfer.staging_directory import open_format

_FIXED_HEADINGS = "path", "label", "category", "group", "split", "start", "end"
_OPTIONAL_HEADINGS = "start_frame", "end_frame", "audio", "audio_label", "visual_label"
_UNKNOWN_AUDIO = "unknown-audio-file"  # an empty cell would select the video's own track


@pause_garbage_collection()
def export_table(location: Location, path: Path, console: Console, *, overwrite: bool) -> None:
    """Write a row for each clip of the store, and for each of its annotated time ranges."""
    if path.suffix.lower() != ".csv":
        raise InputError(f"FILE takes a name that ends in .csv, not {path}.")
    require_writable(path)
    catalog = (store := open_format(location)).read_catalog()
    require_no_edits(store, catalog)
    records = [record for record in catalog.clips if not record.is_tombstone]
    rows = [row for record in records for row in _build_rows(record)]
    optional_headings = [name for name in _OPTIONAL_HEADINGS if any(row.get(name) for row in rows)]
    headings = [*_FIXED_HEADINGS, *optional_headings, "clip_id"]
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerows([headings, *([row.get(name, "") for name in headings] for row in rows)])
    text = buffer.getvalue()
    text = text if text.isascii() else f"\ufeff{text}"  # Excel needs this to detect UTF-8
    if path.exists() and not overwrite:
        _require_export(path)
        if (old_content := path.read_bytes()) != text.encode():  # it may have unimported edits
            backup_path = path.with_name(f"{path.name}.bak")
            with open_atomic_writer(backup_path, durable=True) as file:
                file.write(old_content)
            console.print_message(f"Keeping the previous {path.name} as {backup_path}.")
    write_text_atomically(path, text)

    if unknown_count := sum(row.get("audio") == _UNKNOWN_AUDIO for row in rows):
        console.print_message(
            f"The store has no name for the audio file of {format_count(unknown_count, 'clip')}. "
            f"To extract from {path.name}, replace {_UNKNOWN_AUDIO} in it."
        )
    video_ids = [split_clip_id(record.clip_id).video_id for record in records[:100]]
    if not any(os.path.lexists(path.parent / video_id) for video_id in video_ids):
        console.print_message(
            f"To extract from {path.name}, keep it in the videos' directory, or in one above it."
        )


def _require_export(path: Path) -> None:
    """Raise `InputError` unless `path` is empty or has the header of an export."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        header = file.readline(1000).rstrip()
    if header and not (header.startswith("path") and header.endswith("clip_id")):
        raise InputError(
            f"{path} exists, and is not an export. Choose another name, or pass --overwrite."
        )


def _build_rows(record: ClipRecord) -> Iterator[dict[str, str]]:
    video_id, time_range, audio_suffix = split_clip_id(record.clip_id)
    audio_path = record.audio_id or audio_suffix.removeprefix("#audio=")
    has_audio_file = "+" in record.source_hash.partition("#")[0]
    identity = {
        "path": escape_path(video_id),
        "audio": escape_path(audio_path or _UNKNOWN_AUDIO * has_audio_file),
        "clip_id": escape_cell(record.clip_id),
    }
    values, ranges = record.get_whole_clip_values(), record.list_ranges()
    if any(item.label == 1 for item in ranges):
        values["label"] = record.apply_annotations().label
    # An empty value is written only if it overrides the source's.
    values = {
        name: value
        for name, value in values.items()
        if not value == getattr(record, name) == EMPTY_ANNOTATION[name]
    }
    unit, _, times = time_range.partition("=")
    time_headings = ("start_frame", "end_frame") if unit == "#frames" else ("start", "end")
    yield (
        identity | _format_values(values) | dict(zip(time_headings, times.split(","), strict=False))
    )
    for item in ranges:
        end = "" if item.end is None else f"{item.end:.12g}"
        yield (
            identity | _format_values(item.values) | {"start": f"{item.bounds[0]:.12g}", "end": end}
        )


def _format_values(values: Mapping[str, Any]) -> dict[str, str]:
    return {
        name: CLEAR_CELL if value == EMPTY_ANNOTATION[name] else escape_cell(str(value))
        for name, value in values.items()
    }
