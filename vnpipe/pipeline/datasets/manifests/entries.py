"""Converts manifest rows to entries: one for each range, with its times parsed."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from vnpipe.errors import InputError
from vnpipe.pipeline.datasets.clips import TimeUnit
from vnpipe.pipeline.datasets.listing import is_video_name
from vnpipe.pipeline.datasets.manifests.cells import is_blank, parse_time
from vnpipe.pipeline.datasets.manifests.columns import ColumnLayout, TimeRole
from vnpipe.pipeline.datasets.manifests.escaping import unescape_cell, unescape_path
from vnpipe.pipeline.datasets.manifests.label_studio import parse_timeline, strip_server_prefix
from vnpipe.pipeline.datasets.manifests.paths import normalize_path
from vnpipe.pipeline.datasets.text_tables import TableRow

# Matches the first cell of a totals row, a comment, a code fence or a Markdown rule.
_NON_DATA_CELL = re.compile(
    r"(?:(?:grand |sub)?totals?|sum|count|average|mean)\b[^./]*|#[^/]*|```\w*|:?-{3,}:?",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class ManifestEntry:
    """One range of a manifest row. Its labels and its split are not parsed yet."""

    location: str  # such as `line 3`
    path: str = ""
    label: str = ""
    group: str = ""
    split: str = ""
    audio: str = ""
    audio_label: str = ""
    visual_label: str = ""
    category: str = ""
    clip_id: str = ""  # of a stored clip, if that is not the path column
    start: float | None = None
    end: float | None = None
    unit: TimeUnit = "seconds"


@contextmanager
def locate_errors(manifest_path: Path, location: str) -> Iterator[None]:
    """Convert a `ValueError` to an `InputError` that names `location` in `manifest_path`."""
    try:
        yield
    except ValueError as error:
        raise InputError(f"{manifest_path}, {location}: {error}.") from None


def is_data_row(row: TableRow, directory: Path) -> bool:
    """Return False for totals, comments and Markdown syntax, unless a cell names a file."""
    first_cell = next(filter(None, row.cells), "")
    return not _NON_DATA_CELL.fullmatch(first_cell) or any(
        is_video_name(cell) or os.path.lexists(directory / cell) for cell in row.cells if cell
    )


def parse_row(row: TableRow, columns: ColumnLayout) -> list[ManifestEntry]:
    """Return one entry, or one for each range of a Label Studio timeline."""
    cells = ["" if is_blank(cell) else cell for cell in row.cells]
    fields = {name: cells[index] for name, index in columns.field_indices.items()}
    if not fields["path"]:
        raise ValueError("the path is empty")
    fields["path"] = _parse_path(strip_server_prefix(fields["path"]))
    fields["audio"] = _parse_path(fields.get("audio", ""))
    fields["clip_id"] = unescape_cell(fields.get("clip_id", ""))
    start, end, unit = _parse_range(cells, columns)
    entries = [ManifestEntry(row.location, **fields, start=start, end=end, unit=unit)]
    if columns.timeline_index is not None and cells[columns.timeline_index]:
        entries = [
            replace(entries[0], label=label, start=start, end=end, unit=unit)
            for label, start, end, unit in parse_timeline(cells[columns.timeline_index])
        ] or entries
    for entry in entries:
        if entry.end is not None and entry.end <= (entry.start or 0):
            raise ValueError(f"the end, {entry.end:.12g}, is not after the start")
    return entries


def _parse_path(cell: str) -> str:
    return cell and (unescape_path(cell) or normalize_path(cell))


def _parse_range(
    cells: list[str], columns: ColumnLayout
) -> tuple[float | None, float | None, TimeUnit]:
    """Return the start, the end and their unit, from the preferred non-empty time columns."""
    times: dict[TimeRole, tuple[float, TimeUnit]] = {}
    for (role, notation), index in columns.time_indices.items():
        if cells[index] and role not in times:
            unit: TimeUnit = "frames" if notation == "frames" else "seconds"
            times[role] = parse_time(cells[index], notation), unit
    start, end = times.get("start"), times.get("end")
    if start and not end and (duration := times.get("duration")):
        end = round(start[0] + duration[0], 9), duration[1]
    if start and end and start[1] != end[1]:
        raise ValueError(f"the start is in {start[1]}, and the end in {end[1]}. Use one unit")
    unit = (start or end or (0, "seconds"))[1]
    return start[0] if start else None, end[0] if end else None, unit
