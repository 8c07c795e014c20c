"""Resolves the rows of a spreadsheet to the clips and time ranges of a store."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from vnpipe.console import format_names
from vnpipe.errors import InputError
from vnpipe.pipeline.annotations.clip_index import ClipIndex
from vnpipe.pipeline.datasets.clips import format_time_range, split_clip_id
from vnpipe.pipeline.datasets.manifests.entries import ManifestEntry, locate_errors
from vnpipe.pipeline.datasets.manifests.table import ManifestTable
from vnpipe.pipeline.datasets.windows import OVERRUN_TOLERANCE_SECONDS
from vnpipe.stores.catalog.catalog import Catalog
from vnpipe.stores.catalog.records import ClipRecord


@dataclass(frozen=True)
class AnnotationRow:
    """The values that one row sets, and what it applies to."""

    location: str  # such as `line 3`
    video_id: str
    clip_id: str  # of the clip that the row names, or "" if it names only a video
    values: dict[str, Any]  # by field; an empty cell has none
    start: float | None = None  # in seconds; both are None for the whole clip or video
    end: float | None = None
    is_located_by_time: bool = False  # whether its times name the clip, rather than its id

    @property
    def is_range(self) -> bool:
        return (self.start, self.end) != (None, None)


class RowResolver:
    """Resolves the entries of `table`. An invalid row raises an `InputError` with its line."""

    def __init__(self, table: ManifestTable, catalog: Catalog) -> None:
        self._table, self._catalog = table, catalog
        self.records = {clip.clip_id: clip for clip in catalog.clips if not clip.is_tombstone}
        self._index = ClipIndex([*self.records, *catalog.omitted])
        self._records_by_video: dict[str, list[ClipRecord]] = {}
        self._durations_by_video: dict[str, float] = {}
        self.overrun_locations: list[str] = []

    def list_records(self, video_id: str) -> list[ClipRecord]:
        """Return the clips of a video."""
        if video_id not in self._records_by_video:
            clip_ids = self._index.clip_ids_by_video[video_id]
            records = [self.records[clip_id] for clip_id in clip_ids if clip_id in self.records]
            self._records_by_video[video_id] = records
        return self._records_by_video[video_id]

    def resolve_rows(self) -> list[AnnotationRow]:
        """Return the rows, except those of clips that `copy` omitted."""
        rows = []
        for entry in self._table.entries:
            with locate_errors(self._table.path, entry.location):
                row = self._resolve_entry(entry)
            if row.clip_id not in self._catalog.omitted and self.list_records(row.video_id):
                rows.append(row)
        return rows

    def _resolve_entry(self, entry: ManifestEntry) -> AnnotationRow:
        path, time_range, audio_suffix = split_clip_id(entry.path)
        video_id = self._index.find_video(path)
        row_range = format_time_range(entry.start, entry.end, entry.unit)
        row = AnnotationRow(entry.location, video_id, "", self._table.parse_values(entry))
        if entry.label and self._table.has_labels_as_categories:
            row.values["category"] = entry.label
        if self._has_clip(entry.clip_id) and split_clip_id(entry.clip_id).video_id == video_id:
            clip_id = entry.clip_id
        elif time_range or audio_suffix:
            if not self._has_clip(clip_id := video_id + time_range + audio_suffix):
                raise ValueError(
                    f"the store has no clip {entry.path!r}. For another time range of that video, "
                    "use the columns start and end"
                )
        else:
            clip_id = self._find_clip(video_id + row_range, entry.audio)
            row = replace(row, is_located_by_time=bool(clip_id and row_range))
        if row_range and (row.is_located_by_time or row_range != split_clip_id(clip_id).time_range):
            row = self._set_range(row, entry)
        return replace(row, clip_id=clip_id)

    def _has_clip(self, clip_id: str) -> bool:
        return clip_id in self.records or clip_id in self._catalog.omitted

    def _find_clip(self, clip_id: str, audio_path: str) -> str:
        """Return `clip_id` with its audio suffix, if any, or "" if there is no such clip."""
        if self._has_clip(clip_id) and not audio_path:
            return clip_id
        matches = self._index.clip_ids_by_range.get(clip_id, [])
        if len(matches) > 1:
            audio_index = ClipIndex(match.rpartition("#audio=")[2] for match in matches)
            if not audio_path:
                raise ValueError(
                    f"{clip_id!r} may mean {format_names(matches)}. Add an audio or clip_id column"
                )
            return f"{clip_id}#audio={audio_index.find_video(audio_path)}"
        return matches[0] if matches else ""

    def _set_range(self, row: AnnotationRow, entry: ManifestEntry) -> AnnotationRow:
        """Return `row` with the range of `entry` in seconds, if the video has a frame in it."""
        records = self.list_records(row.video_id)
        record = next((record for record in records if record.frame_rate), None)
        if record is None:
            if row.is_located_by_time or not records:
                return row
            raise ValueError(f"{row.video_id!r} has no features, so its duration is unknown")
        start, end = entry.start or 0, entry.end
        if entry.unit == "frames":
            if record.has_irregular_times and not row.is_located_by_time:
                raise ValueError(f"{row.video_id!r} has an irregular frame rate. Use seconds")
            start = round(start / record.frame_rate, 6)
            end = end and round(end / record.frame_rate, 6)
        if not row.is_located_by_time:
            duration = self._get_duration(row.video_id)
            if not record.frame_grid.has_frame((start, end or duration), (0, duration)):
                raise ValueError(
                    f"the range holds no frame of {row.video_id!r}, which ends at about "
                    f"{duration:.6g} s"
                )
            if (end or 0) > duration + OVERRUN_TOLERANCE_SECONDS:
                self.overrun_locations.append(entry.location)
        return replace(row, start=float(start), end=end and float(end))

    def _get_duration(self, video_id: str) -> float:
        if video_id not in self._durations_by_video:
            ends = map(self._estimate_video_end, self.list_records(video_id))
            self._durations_by_video[video_id] = max(ends)
        return self._durations_by_video[video_id]

    def _estimate_video_end(self, record: ClipRecord) -> float:
        """Return the end of the clip before trimming, plus a remainder that a window may omit."""
        trimmed_share = {"head": 1.0, "center": 0.5, "spread": 0.0}[self._catalog.recipe.fit]
        trimmed_frames = trimmed_share * (record.source_frames - record.length)
        end = record.end_seconds + trimmed_frames * record.frame_interval
        is_window = bool(split_clip_id(record.clip_id).time_range)
        return end + is_window * (end - record.start_seconds) / 2


def merge_values(
    rows: Iterable[AnnotationRow], fields: Collection[str], table: ManifestTable
) -> Mapping[str, Any]:
    """Return the values that `rows` give `fields`. Raise `InputError` if two rows differ."""
    rows_by_field: dict[str, AnnotationRow] = {}
    for row in rows:
        for name, value in row.values.items():
            if (
                name in fields
                and (first := rows_by_field.setdefault(name, row)).values[name] != value
            ):
                raise InputError(
                    f"{table.path}, {row.location}: {row.clip_id or row.video_id!r} has a "
                    f"different {name} at {first.location}. Keep one of the rows."
                )
    return {name: row.values[name] for name, row in rows_by_field.items()}
