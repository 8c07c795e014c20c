"""Infers the role of each manifest column from its heading and its cells."""

import re
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Literal, NamedTuple, Self

from vnpipe.errors import InputError
from vnpipe.pipeline.datasets.manifests.cells import is_blank
from vnpipe.pipeline.datasets.manifests.label_studio import is_timeline
from vnpipe.pipeline.datasets.names import normalize_name, parse_class_name
from vnpipe.pipeline.datasets.text_tables import TextTable

type TimeRole = Literal["start", "end", "duration"]
type Notation = Literal["seconds", "clock", "milliseconds", "minutes", "frames"]

# Unambiguous path headings. A CSV inside a source directory is its manifest only if it has one.
PATH_HEADINGS = ["path", "filepath", "videopath", "videofile", "filename", "file", "video"]
# Where a table has several headings of one field, the first one listed here is used.
_HEADINGS_BY_FIELD = {
    "path": " ".join(PATH_HEADINGS) + " videoname videofilename clippath clipname framedir clip"
    " videoid clipid name",
    "label": "label labels class classname labelname classlabel"
    " violent violence fight isviolent isviolence isfight",
    "group": "group groupid",
    "split": "split",
    "audio": "audio audiopath audiofile",
    "audio_label": "audiolabel",
    "visual_label": "visuallabel",
}
_FIELD_AND_RANK_BY_HEADING = {
    heading: (name, rank)
    for name, headings in _HEADINGS_BY_FIELD.items()
    for rank, heading in enumerate(headings.split())
}

# In order of preference, where a row gives one time in several notations, as ELAN does.
_NOTATIONS: dict[Notation, str] = {
    "seconds": "|s|secs?|seconds?|ssmsec",
    "clock": "(?:hh)?mmss(?:ms)?",
    "milliseconds": "ms|msecs?|millis|milliseconds?",
    "minutes": "mins?|minutes?",
    "frames": "frames?(?:idx|index|id|number|num|no)?",
}
_TIME_WORD = "(?:timestamp|time|ts|t)?"
_TIME_HEADING = re.compile(
    f"(?:event|segment|seg|clip|action|fight|violence)?{_TIME_WORD}(?P<before>frame|sec|ms)?"
    "(?:(?P<start>start|begin|onset|from)|(?P<end>end|stop|finish|offset|to)|duration|length)"
    f"{_TIME_WORD}(?:in)?(?P<after>{'|'.join(_NOTATIONS.values())})"
)
_AMBIGUOUS_HEADING = re.compile("from|to|offset", re.IGNORECASE)  # a time only in a start/end pair

_TIME_HINT = re.compile(
    r"time|start|begin|stop|frame|segment|range|interval|onset|offset|span|second"
    r"|(?<![a-z])(?:secs?|end|from|to|in|out|first|last|t|ts|tc|ms|tmin|tmax)(?![a-z])"
)
# Properties of a whole video or of its row, which are never positions in the video.
_METADATA_HEADING = re.compile(
    r"|unnamed\d*|index|idx|n[or]?|.*id|.*(?:width|height|fps|rate|size|bytes|count|score|duration)"
    r"|(?:num|n|nb|total)(?:of)?frames?|frames|length|confidence|weight|year|camera|leadtime"
)
_LENGTH_HINT = re.compile("frames|count|dur|len")  # applies to a start column with no end column
_NUMBER = re.compile(r"\d+(?:[.,]\d+)?")
_CLOCK_OR_RANGE = re.compile(
    r"[\[(\s]*\d+:\d\d.*|[\[(\s]*[\d.]+s?\s*(?:[-\u2013]|, |to)\s*[\d.]+\D*|\[[\[\s]*\d.*,.*"
)
_DATE = re.compile(r"\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?/\d\d?/\d{2,4}|\d\d?[-.]\d\d?[-.]\d{4}")


class TimeColumn(NamedTuple):
    role: TimeRole
    notation: Notation


def score_header(cells: list[str]) -> int:
    """Return the number of known headings in `cells`, or 0 if none is a path heading."""
    fields = {
        _FIELD_AND_RANK_BY_HEADING[name][0]
        for name in map(normalize_name, cells)
        if name in _FIELD_AND_RANK_BY_HEADING
    }
    time_count = sum(_parse_time_heading(cell) is not None for cell in cells)
    return len(fields) + time_count if "path" in fields else 0


@dataclass
class ColumnLayout:
    """The column indices of a manifest, by role."""

    field_indices: dict[str, int] = field(default_factory=dict)  # by `Clip` field
    time_indices: dict[TimeColumn, int] = field(default_factory=dict)  # in order of preference
    timeline_index: int | None = None  # the column of Label Studio ranges and labels
    ignored_headings: list[str] = field(default_factory=list)

    @classmethod
    def from_table(cls, table: TextTable, manifest_path: Path) -> Self:
        """Infer the layout. Raise `InputError` if an unknown column may contain times or labels."""
        cells_by_column = {
            index: [row.cells[index] for row in table.rows if not is_blank(row.cells[index])]
            for index, heading in enumerate(table.headings)
            if not heading.startswith("#") or normalize_name(heading) in _FIELD_AND_RANK_BY_HEADING
        }
        columns = cls()
        columns.timeline_index = next(
            (index for index in cells_by_column if any(map(is_timeline, cells_by_column[index]))),
            None,
        )
        headings = {
            index: table.headings[index]
            for index in cells_by_column
            if index != columns.timeline_index
        }
        columns._assign_fields(headings, manifest_path)
        columns._assign_times(headings, manifest_path)
        columns._assign_store_fields(table, cells_by_column)

        used_indices = {
            *columns.field_indices.values(),
            *columns.time_indices.values(),
            columns.timeline_index,
        }
        unused_columns = {
            index: cells
            for index, cells in cells_by_column.items()
            if index not in used_indices and cells
        }
        columns._reject_unknown_times(table, unused_columns, manifest_path)
        if "label" not in columns.field_indices and columns.timeline_index is None:
            columns._find_label_column(table, unused_columns, manifest_path)
        columns.ignored_headings = [
            table.headings[index] or f"column {index + 1}"
            for index in unused_columns
            if index != columns.field_indices.get("label")
        ]
        return columns

    def _assign_fields(self, headings: dict[int, str], manifest_path: Path) -> None:
        matches = [
            (*_FIELD_AND_RANK_BY_HEADING[name], index)
            for index, heading in headings.items()
            if (name := normalize_name(heading)) in _FIELD_AND_RANK_BY_HEADING
        ]
        ranks: dict[str, int] = {}
        for field_name, rank, index in sorted(matches):
            if ranks.get(field_name) == rank:
                raise InputError(f"{manifest_path}: two columns are the {field_name}. Rename one.")
            ranks.setdefault(field_name, rank)
            self.field_indices.setdefault(field_name, index)

    def _assign_store_fields(self, table: TextTable, cells_by_column: dict[int, list[str]]) -> None:
        """Assign `category` and `clip_id`, unless their cells are labels or the user's own ids."""
        path_index = self.field_indices["path"]
        for index, cells in cells_by_column.items():
            heading = normalize_name(table.headings[index])
            if heading == "category" and not self._may_be_labels(cells):
                self.field_indices.setdefault("category", index)
            elif (
                heading == "clipid"
                and index != path_index
                and any(
                    row.cells[index]
                    .lstrip("'")
                    .startswith(row.cells[path_index].lstrip("'./") or "/")
                    or row.cells[index] == row.cells[path_index]
                    for row in table.rows
                )
            ):
                self.field_indices["clip_id"] = index

    def _may_be_labels(self, cells: list[str]) -> bool:
        """Return whether `cells` have class names, and no other column has labels."""
        if "label" in self.field_indices or self.timeline_index is not None:
            return False
        labels = set(map(parse_class_name, set(cells)))
        return (bool(labels) and labels <= {0, 1}) or (0 in labels and bool(self.time_indices))

    def _assign_times(self, headings: dict[int, str], manifest_path: Path) -> None:
        matches = {
            index: column
            for index, heading in headings.items()
            if (column := _parse_time_heading(heading))
        }
        if not {"start", "end"} <= {column.role for column in matches.values()}:
            matches = {
                index: column
                for index, column in matches.items()
                if not _AMBIGUOUS_HEADING.match(headings[index])
            }
        has_start = any(column.role == "start" for column in matches.values())
        for index in sorted(
            matches, key=lambda index: [*_NOTATIONS].index(matches[index].notation)
        ):
            column = matches[index]
            if column.role == "duration" and not has_start:
                continue  # it is the duration of the whole video
            if self.time_indices.setdefault(column, index) != index:
                raise InputError(f"{manifest_path}: two columns are the {column.role}. Rename one.")

    def _reject_unknown_times(
        self, table: TextTable, unused_columns: dict[int, list[str]], manifest_path: Path
    ) -> None:
        """Raise `InputError` if an unused column may contain times, rather than ignore them."""
        candidate_indices = [
            index
            for index, cells in unused_columns.items()
            if not all(map(_DATE.match, cells))
            and not _METADATA_HEADING.fullmatch(normalize_name(table.headings[index]) or "?")
        ]
        time_like_indices = [
            index
            for index in candidate_indices
            if _is_time_like(table.headings[index], unused_columns[index])
        ]
        if not time_like_indices and not self.time_indices:
            pairs = (pair for pair in pairwise(candidate_indices) if _is_range_like(table, *pair))
            time_like_indices = list(next(pairs, ()))
        if not time_like_indices and {column.role for column in self.time_indices} == {"start"}:
            time_like_indices = [
                index
                for index in unused_columns
                if _LENGTH_HINT.search(table.headings[index].casefold())
            ]
        if time_like_indices:
            index = time_like_indices[0]
            heading, value = table.headings[index], unused_columns[index][0]
            raise InputError(
                f"{manifest_path}: the column {heading!r} may contain times, such as "
                f"{value[:40]!r}, and is not recognized. Use one range per row, in the columns "
                "start and end (seconds) or start_frame and end_frame. "
                "To ignore a column, put # before its heading."
            )

    def _find_label_column(
        self, table: TextTable, unused_columns: dict[int, list[str]], manifest_path: Path
    ) -> None:
        """Use a column of class names as the labels, under any heading (such as an ELAN tier)."""
        for index, cells in unused_columns.items():
            is_class_name = [parse_class_name(cell) in (0, 1) for cell in set(cells)]
            if not any(is_class_name):
                continue
            if not all(is_class_name) or "label" in self.field_indices:
                raise InputError(
                    f"{manifest_path}: the column {table.headings[index]!r} may contain labels. "
                    "If so, rename it to label. To ignore it, put # before its heading."
                )
            self.field_indices["label"] = index


def _parse_time_heading(heading: str) -> TimeColumn | None:
    match = _TIME_HEADING.fullmatch(normalize_name(heading))
    if match is None:
        return None
    unit = match["before"] or match["after"]
    notation = next(name for name, pattern in _NOTATIONS.items() if re.fullmatch(pattern, unit))
    return TimeColumn(
        "start" if match["start"] else "end" if match["end"] else "duration", notation
    )


def _is_time_like(heading: str, cells: list[str]) -> bool:
    """Return whether a column's heading or most of its cells suggest times."""
    if _TIME_HINT.search(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", heading).casefold()):
        return any(re.match(r"\W*\d|[\[{].*\d", cell) for cell in cells)
    return 2 * sum(bool(_CLOCK_OR_RANGE.fullmatch(cell)) for cell in cells) > len(cells)


def _is_range_like(table: TextTable, start_index: int, end_index: int) -> bool:
    """Return whether two columns are adjacent and numeric, with start <= end in every row."""
    pairs = [
        (
            float(row.cells[start_index].replace(",", ".")),
            float(row.cells[end_index].replace(",", ".")),
        )
        for row in table.rows
        if _NUMBER.fullmatch(row.cells[start_index]) and _NUMBER.fullmatch(row.cells[end_index])
    ]
    return (
        end_index == start_index + 1
        and any(start < end for start, end in pairs)
        and all(start <= end for start, end in pairs)
    )
