"""Converts headerless lists and JSON manifests to a `TextTable`."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vnpipe.errors import InputError
from vnpipe.pipeline.datasets.listing import is_video_name
from vnpipe.pipeline.datasets.manifests.columns import score_header
from vnpipe.pipeline.datasets.manifests.label_studio import flatten_task
from vnpipe.pipeline.datasets.names import parse_split_name
from vnpipe.pipeline.datasets.text_tables import SEPARATORS, TableRow, TextTable, split_rows

_HEADER_ADVICE = "Add a header row that names the columns, such as path,label or path,start,end."
# A path with an extension and a class name, or any path and integers. Paths may contain spaces.
_LIST_LINE = re.compile(r"(.+\.\w{2,4})\s+([^\s.]+)|(.+?)((?:\s+-?\d+)*)")


def parse_headerless(path: Path, text: str) -> TextTable:
    """Parse lines of a path and an optional label, or mmaction2's `directory frame_count label`."""
    separator = next(
        (
            candidate
            for candidate in SEPARATORS
            if re.search(rf"\.\w+\"? *{re.escape(candidate)}", text)
        ),
        None,
    )
    lines = split_rows(text, separator) if separator else _split_at_spaces(text)
    rows = [
        (line_number, cells)
        for line_number, cells in lines
        if any(cells) and not cells[0].startswith("#")
    ]
    if not rows or not (
        is_video_name(rows[0][1][0]) or any(cell.isdecimal() for cell in rows[0][1][1:])
    ):
        raise InputError(f"{path} has no header row with a `path` column, as in: path,label")

    table_rows = []
    for line_number, (name, *other_cells) in rows:
        has_frame_count = not separator and len(other_cells) == 2 and not is_video_name(name)
        label, *extra_cells = other_cells[has_frame_count:] or [""]
        if any(extra_cells):
            raise InputError(
                f"{path}, line {line_number}: expected a path and a label. {_HEADER_ADVICE}"
            )
        table_rows.append(TableRow(f"line {line_number}", [name, label]))
    return TextTable(
        ["path", "label"] if any(row.cells[1] for row in table_rows) else ["path"], table_rows
    )


def _split_at_spaces(text: str) -> Iterator[tuple[int, list[str]]]:
    for line_number, line in enumerate(map(str.strip, text.splitlines()), start=1):
        if match := _LIST_LINE.fullmatch(line):
            name, other_cells = match[1] or match[3], match[2] or match[4]
            yield line_number, [name.strip().strip('"'), *other_cells.split()]


def parse_json(path: Path, text: str) -> TextTable:
    """Parse ActivityNet's layout, a Label Studio export, a list of rows, or labels by path."""
    try:
        if path.suffix.lower() == ".jsonl":
            document = [json.loads(line) for line in text.split("\n") if line.strip()]
        else:
            document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from None
    try:
        records = list(_list_records(document))
    except KeyError, TypeError, AttributeError, ValueError:
        records = []
    headings = list(dict.fromkeys(key for _, record in records for key in record))
    if not score_header(headings):
        raise InputError(
            f"{path} is JSON in a layout that vnpipe does not read. Convert it to ActivityNet's "
            "layout, or to a CSV with the columns path,label,start,end."
        )
    rows = [
        TableRow(location, [_format_cell(record.get(key)) for key in headings])
        for location, record in records
    ]
    return TextTable(headings, rows)


def _list_records(document: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each row's location, and its values by heading."""
    if isinstance(document, list):
        for entry_number, item in enumerate(document, start=1):
            is_task = "data" in item and "annotations" in item
            yield f"entry {entry_number}", flatten_task(item) if is_task else {**item}
        return
    is_activitynet = "database" in document
    for entry_number, (name, entry) in enumerate(
        document.get("database", document).items(), start=1
    ):
        if isinstance(entry, dict) and (is_activitynet or "annotations" in entry):
            for record in _list_activitynet_records(entry):
                yield f"entry {entry_number}", {"path": name, **record}
        elif is_video_name(name):
            fields = entry if isinstance(entry, dict) else {"label": entry}
            yield f"entry {entry_number}", {**fields, "path": name}
        else:
            raise ValueError(name)


def _list_activitynet_records(entry: dict[str, Any]) -> Iterator[dict[str, Any]]:
    split = {"split": entry["subset"]} if "subset" in entry else {}
    annotations = entry.get("annotations")
    for annotation in annotations or ():
        start, end = annotation["segment"]
        yield {"start": start, "end": end, "label": annotation["label"], **split}
    if not annotations:  # a test subset's annotations are withheld, not empty
        is_withheld = annotations is None or parse_split_name(entry.get("subset", "")) == "test"
        yield {"label": "" if is_withheld else 0, **split}


def _format_cell(value: Any) -> str:
    return value.strip() if isinstance(value, str) else json.dumps(value)
