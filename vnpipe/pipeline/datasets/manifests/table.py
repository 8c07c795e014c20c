"""Parses the text of a manifest, without looking for its videos."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from vnpipe.console import format_names
from vnpipe.errors import InputError
from vnpipe.pipeline.datasets.class_directories import get_directory_label
from vnpipe.pipeline.datasets.manifests.cells import parse_label, parse_split
from vnpipe.pipeline.datasets.manifests.columns import ColumnLayout, score_header
from vnpipe.pipeline.datasets.manifests.entries import (
    ManifestEntry,
    is_data_row,
    locate_errors,
    parse_row,
)
from vnpipe.pipeline.datasets.manifests.escaping import CLEAR_CELL, unescape_cell
from vnpipe.pipeline.datasets.manifests.formats import parse_headerless, parse_json
from vnpipe.pipeline.datasets.names import ClassNames, normalize_name
from vnpipe.pipeline.datasets.text_tables import decode_file, parse_table
from vnpipe.stores.catalog.annotations import EMPTY_ANNOTATION

_JSON_SUFFIXES = {".json", ".jsonl"}
MANIFEST_SUFFIXES = {".csv", ".tsv", ".txt", ".list", ".lst", *_JSON_SUFFIXES}
WORKBOOK_SUFFIXES = {".xlsx", ".xls", ".ods", ".numbers"}
_STANDARD_CLASS_NAMES = ClassNames((), (), "labels")


def require_manifest_file(path: Path) -> None:
    """Raise `InputError` if `path` is missing, or is a workbook."""
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        raise InputError(f"{path} is a workbook. Save its sheet as CSV, and pass that file.")


@dataclass(frozen=True)
class ManifestTable:
    """The entries of a manifest, and how it was read."""

    path: Path
    encoding: str
    headings: list[str]
    has_header: bool
    columns: ColumnLayout
    entries: list[ManifestEntry]
    class_names: ClassNames
    has_violent_names: bool
    notes: list[str]  # messages on what was ignored

    @classmethod
    def from_file(cls, path: Path, violent_names: Collection[str]) -> Self:
        """Parse the file. `violent_names` extends the labels that mean violent."""
        text, encoding = decode_file(path)
        is_json = path.suffix.lower() in _JSON_SUFFIXES
        header_table = None if is_json else parse_table(path, text, score_header)
        table = header_table or (parse_json if is_json else parse_headerless)(path, text)
        rows = [row for row in table.rows if is_data_row(row, path.parent)]
        if not rows:
            raise InputError(f"{path} lists no clips under its header.")
        columns = ColumnLayout.from_table(replace(table, rows=rows), path)
        entries = []
        for row in rows:
            with locate_errors(path, row.location):
                entries += parse_row(row, columns)

        notes = []
        if columns.ignored_headings:
            headings = format_names(columns.ignored_headings, 20)
            notes.append(f"Ignoring these columns of {path.name}: {headings}.")
        if locations := {row.location for row in table.rows} - {row.location for row in rows}:
            names = format_names(sorted(locations))
            notes.append(f"Skipping totals and comments in {path.name}: {names}.")
        return cls(
            path,
            encoding,
            table.headings,
            header_table is not None,
            columns,
            entries,
            ClassNames({entry.label for entry in entries} - {""}, violent_names, "labels"),
            bool(violent_names),
            notes,
        )

    @property
    def fields(self) -> frozenset[str]:
        """The annotation fields that have a column."""
        timeline_fields = [] if self.columns.timeline_index is None else ["label"]
        return frozenset(EMPTY_ANNOTATION.keys() & {*self.columns.field_indices, *timeline_fields})

    @property
    def has_ranges(self) -> bool:
        """Whether there is a column for time ranges."""
        return bool(self.columns.time_indices) or self.columns.timeline_index is not None

    @property
    def has_clip_ids(self) -> bool:
        """Whether there is a column of store ids beside the paths, as in an export."""
        return "clip_id" in self.columns.field_indices

    @property
    def has_labels_as_categories(self) -> bool:
        """Whether the labels come from a column named `category`."""
        index = self.columns.field_indices.get("label")
        return index is not None and normalize_name(self.headings[index]) == "category"

    def parse_values(self, entry: ManifestEntry) -> dict[str, Any]:
        """Return the value of each annotation field whose cell is not empty."""
        return {
            name: self._parse_cell(name, cell)
            for name in EMPTY_ANNOTATION
            if (cell := getattr(entry, name))
        }

    def _parse_cell(self, name: str, cell: str) -> int | str:
        if name.endswith("label"):
            return parse_label(cell, self.class_names if name == "label" else _STANDARD_CLASS_NAMES)
        if cell == CLEAR_CELL:
            return ""
        return parse_split(cell) if name == "split" else unescape_cell(cell)

    def require_plausible_labels(self, labels_and_ids: Iterable[tuple[int | None, str]]) -> None:
        """Raise `InputError` if a headerless list gives every clip its directory's opposite label.

        Many scripts assign class indices alphabetically, which gives `Fight` 0 and `NonFight` 1.
        """
        if self.has_header or self.has_violent_names:
            return
        label_pairs = {(label, get_directory_label(clip_id)) for label, clip_id in labels_and_ids}
        if label_pairs == {(0, 1), (1, 0)}:
            raise InputError(
                f"{self.path} gives 0 to every clip in a violent directory, and 1 to all others. "
                "Specify the violent class index: --violent 0 or --violent 1."
            )
