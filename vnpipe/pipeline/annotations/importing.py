"""`vnpipe annotations import`: applies the rows of a spreadsheet to a store."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable
from copy import replace
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vnpipe.console import Console, format_count, format_names
from vnpipe.errors import InputError
from vnpipe.execution.process.garbage_collection import pause_garbage_collection
from vnpipe.pipeline.annotations.rows import AnnotationRow, RowResolver, merge_values
from vnpipe.pipeline.datasets.clips import split_clip_id
from vnpipe.pipeline.datasets.manifests.table import ManifestTable, require_manifest_file
from vnpipe.stores.catalog.annotations import (
    EMPTY_ANNOTATION,
    RANGE_FIELDS,
    Annotation,
    get_label_outside,
    summarize_ranges,
)
from vnpipe.stores.catalog.annotations.editing import set_ranges, set_values, set_window_values
from vnpipe.stores.catalog.annotations.label_track import LabelTrack
from vnpipe.stores.catalog.catalog import Catalog
from vnpipe.stores.catalog.records import ClipRecord
from vnpipe.stores.formats.base import StoreFormat
from vnpipe.stores.integrity.edits import require_no_edits
from vnpipe.stores.locations import Location
from vnpipe.stores.transfer.annotation_update import update_annotations

_SOURCE = "import"
_VIDEO_FIELDS = EMPTY_ANNOTATION.keys() - RANGE_FIELDS


@dataclass
class AnnotationImport:
    """The result of `import_annotations`.

    Attributes:
        rows: The number of rows that were read.
        changed: The ids of the clips whose values or time ranges changed.
        changed_fields: The number of clips whose value changed, by column.
        added_ranges: The number of time ranges that were added to clips.
        removed_ranges: The number of time ranges that were removed from clips.
    """

    rows: int
    changed: list[str] = field(default_factory=list)
    changed_fields: Counter[str] = field(default_factory=Counter)
    added_ranges: int = 0
    removed_ranges: int = 0

    def _count_changes(self, previous: ClipRecord, record: ClipRecord) -> None:
        previous, record = previous.apply_annotations(), record.apply_annotations()
        fields = [
            name for name in EMPTY_ANNOTATION if getattr(previous, name) != getattr(record, name)
        ]
        old_ranges, new_ranges = set(previous.list_ranges()), set(record.list_ranges())
        self.changed_fields.update(fields)
        self.added_ranges += len(new_ranges - old_ranges)
        self.removed_ranges += len(old_ranges - new_ranges)
        if fields or old_ranges != new_ranges:
            self.changed.append(record.clip_id)


@pause_garbage_collection()
def import_table(
    location: Location, path: Path, violent_names: Collection[str], console: Console
) -> AnnotationImport:
    """Apply the spreadsheet at `path` to the store, or change nothing if a row is invalid."""
    require_manifest_file(path)
    table = ManifestTable.from_file(path, violent_names)
    if not table.fields and not table.has_ranges:
        raise InputError(
            f"{path} has nothing to import. Add a column named {', '.join(EMPTY_ANNOTATION)}, "
            "or start and end."
        )
    result, notes = AnnotationImport(len(table.entries)), list(table.notes)

    def update_catalog(store: StoreFormat, catalog: Catalog) -> bool:
        corrupt_keys = require_no_edits(store, catalog)
        previous = [record.annotations for record in catalog.clips]
        notes.extend(_Importer(table, catalog).apply_rows())
        for record, annotations in zip(catalog.clips, previous, strict=True):
            if record.annotations != annotations:
                result._count_changes(replace(record, annotations=annotations), record)
        return bool(corrupt_keys)

    update_annotations(location, update_catalog, console)
    for note in notes:
        console.print_message(note)
    return result


class _Importer:
    def __init__(self, table: ManifestTable, catalog: Catalog) -> None:
        self._table, self._resolver = table, RowResolver(table, catalog)
        self._overruled_locations: list[str] = []

    def apply_rows(self) -> list[str]:
        """Update the records in memory, and return messages for the user."""
        table, rows = self._table, self._resolver.resolve_rows()
        table.require_plausible_labels((row.values.get("label"), row.video_id) for row in rows)
        notes = []
        if infer_labels := _has_implicit_labels(table, rows):
            rows = [
                replace(
                    row,
                    clip_id="" if row.is_located_by_time else row.clip_id,
                    values=row.values | {"label": int(row.is_range)},
                )
                for row in rows
            ]
            notes.append(
                f"{table.path.name} has no label column: its ranges are violent, and the rest of "
                "its videos is not."
            )
        elif not table.fields:
            raise InputError(f"{table.path} has nothing to import. Add a label column.")
        for video_id, video_rows in _group_rows(rows, lambda row: row.video_id).items():
            self._annotate_video(video_id, video_rows, infer_labels=infer_labels)
        if locations := self._resolver.overrun_locations:
            notes.append(f"These ranges end after their video: {format_names(locations)}.")
        if locations := self._overruled_locations:
            notes.append(
                f"Violent ranges keep {format_count(len(locations), 'clip')} violent: "
                f"{format_names(locations)}. To change that, delete the rows of the ranges."
            )
        return notes

    def _annotate_video(
        self, video_id: str, rows: list[AnnotationRow], *, infer_labels: bool
    ) -> None:
        rows_by_clip = _group_rows(rows, lambda row: row.clip_id)
        video_rows = rows_by_clip.pop("", [])
        video_values = merge_values(video_rows, _VIDEO_FIELDS, self._table)
        default_values, ranges = self._merge_rows(video_rows)
        if infer_labels:
            default_values = {"label": 0} | default_values
        if "label" in default_values:
            default_values["label"] = get_label_outside(ranges, default_values["label"])
        timed_rows = [row for row in rows if row.is_located_by_time or not row.clip_id]
        replaced_fields = {name for row in timed_rows for name in row.values} & RANGE_FIELDS
        if "label" in replaced_fields:
            replaced_fields |= self._table.fields & RANGE_FIELDS

        for record in self._resolver.list_records(video_id):
            clip_rows = rows_by_clip.get(record.clip_id, [])
            if not split_clip_id(record.clip_id).time_range:
                self._annotate_clip(record, [*clip_rows, *video_rows])
                continue
            values = _select_window_values(record, default_values, ranges) if video_rows else {}
            if own_rows := [row for row in clip_rows if row.is_located_by_time]:
                values |= merge_values(clip_rows, RANGE_FIELDS, self._table)
                values |= merge_values(own_rows, _VIDEO_FIELDS, self._table)
            values = {**video_values, **values}
            set_values(
                record, {name: values.pop(name) for name in _VIDEO_FIELDS & {*values}}, _SOURCE
            )
            # An empty cell in the window's own row keeps its value.
            set_window_values(record, values, () if own_rows else replaced_fields)
            self._annotate_clip(record, [row for row in clip_rows if not row.is_located_by_time])

    def _annotate_clip(self, record: ClipRecord, rows: list[AnnotationRow]) -> None:
        """Apply rows that are about `record` as a whole, or about time ranges of it."""
        if not rows:
            return
        values, ranges = self._merge_rows(rows)
        values |= merge_values(rows, _VIDEO_FIELDS, self._table)
        if self._table.has_ranges and (ranges or record.annotations):
            has_labels = any("label" in row.values for row in rows)
            set_ranges(record, ranges, remove_others=has_labels)
            if any(item.label == 1 for item in record.list_ranges()):
                label = record.apply_annotations().label
                if values.pop("label", label) != label:
                    self._overruled_locations.append(rows[0].location)
            set_values(record, values, _SOURCE, keep_ranges=True)
        else:
            set_values(record, values, _SOURCE)

    def _merge_rows(self, rows: list[AnnotationRow]) -> tuple[dict[str, Any], list[Annotation]]:
        """Return the values of the rows without a range, and an annotation for each range."""
        values_by_range = {
            times: dict(merge_values(range_rows, RANGE_FIELDS, self._table))
            for times, range_rows in _group_rows(rows, lambda row: (row.start, row.end)).items()
        }
        return values_by_range.pop((None, None), {}), [
            Annotation(_SOURCE, start, end, **values)
            for (start, end), values in values_by_range.items()
        ]


def _has_implicit_labels(table: ManifestTable, rows: list[AnnotationRow]) -> bool:
    """Return whether `rows` list violent ranges, rather than identify clips by their times."""
    if "label" in table.fields or table.has_clip_ids:
        return False
    return not table.fields or any(row.is_range and not row.clip_id for row in rows)


def _select_window_values(
    record: ClipRecord, default_values: dict[str, Any], ranges: list[Annotation]
) -> dict[str, Any]:
    """Return the values that a video's `ranges` give one window, over `default_values`."""
    if not record.digests:  # its times are unknown
        return {} if ranges else dict(default_values)
    grid, (start, end) = record.frame_grid, record.bounds
    ranges = [item for item in ranges if item.bounds[0] < end and start < item.bounds[1]]
    ranges = [item for item in ranges if grid.has_frame(item.bounds, record.bounds)]
    values = default_values | summarize_ranges(ranges, start, end, EMPTY_ANNOTATION)
    if any(item.label is not None for item in ranges):
        set_window_values(record, {}, ["label"])
        label = default_values.get("label", record.get_whole_clip_values()["label"])
        values["label"] = LabelTrack.from_ranges(ranges, label, grid).get_span_label(start, end)
    return values


def _group_rows[Key: Hashable](
    rows: Iterable[AnnotationRow], get_key: Callable[[AnnotationRow], Key]
) -> dict[Key, list[AnnotationRow]]:
    rows_by_key = defaultdict(list)
    for row in rows:
        rows_by_key[get_key(row)].append(row)
    return rows_by_key
