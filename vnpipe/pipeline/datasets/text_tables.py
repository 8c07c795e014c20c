"""Reads delimited text tables, detecting the encoding, the separator and the header row."""

import codecs
import csv
import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from vnpipe.errors import InputError

_MAX_FILE_BYTES = 256 << 20
SEPARATORS = ",;\t|"
_MAX_HEADER_SEARCH_ROWS = 50
# All byte strings are valid Latin-1, so that result means that the encoding is unsupported.
_ENCODINGS = "utf-8", "cp1252", "latin-1"


class TableRow(NamedTuple):
    location: str  # such as `line 3`
    cells: list[str]  # one for each heading


@dataclass(frozen=True)
class TextTable:
    headings: list[str]
    rows: list[TableRow]


def decode_file(path: Path) -> tuple[str, str]:
    """Return the text of a UTF-8, UTF-16 or Windows-1252 file, and the encoding's name."""
    from bs4 import UnicodeDammit

    try:
        if not path.is_file():
            raise InputError(f"{path} is not a regular file.")
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise InputError(f"{path} exceeds the limit of {_MAX_FILE_BYTES >> 20} MB for a table.")
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror}.") from None
    if data in (b"", codecs.BOM_UTF8):  # UnicodeDammit logs a warning for these
        return "", "utf-8"
    decoded = UnicodeDammit(data, user_encodings=_ENCODINGS)
    text, encoding = decoded.unicode_markup or "", decoded.original_encoding or ""
    if encoding == "latin-1" or "\0" in text:
        raise InputError(f"{path} is not UTF-8, UTF-16 or Windows-1252 text. Save it as UTF-8.")
    return text, encoding


def read_text(path: Path) -> str:
    """Return the text of a file in any encoding that `decode_file` supports."""
    return decode_file(path)[0]


def parse_table(
    path: Path, text: str, score_header: Callable[[list[str]], int]
) -> TextTable | None:
    """Parse `text`, using the first row with the highest `score_header` as the header.

    Return None if every row scores 0. `path` is used only in error messages.
    """
    candidates = [
        (score_header(cells), line_number, separator, cells)
        for separator in SEPARATORS
        for line_number, cells in islice(split_rows(text, separator), _MAX_HEADER_SEARCH_ROWS)
    ]
    if not any(score for score, *_ in candidates):
        return None
    _, header_line_number, separator, headings = max(
        candidates, key=lambda candidate: (candidate[0], -candidate[1])
    )

    rows, normalized_header = [], _normalize_cells(headings)
    try:
        for line_number, cells in split_rows(text, separator, strict=True):
            if line_number <= header_line_number or _normalize_cells(cells) in (
                normalized_header,
                [],
            ):
                continue
            if any(cells[len(headings) :]):
                raise InputError(
                    f"{path}, line {line_number}: more cells than the header has. "
                    f"Put quotes around any cell that contains {separator!r}."
                )
            rows.append(
                TableRow(f"line {line_number}", (cells + [""] * len(headings))[: len(headings)])
            )
    except csv.Error as error:
        raise InputError(f"{path}: {error}. Check its quotes.") from None
    return TextTable(headings, rows)


def split_rows(
    text: str, separator: str, *, strict: bool = False
) -> Iterator[tuple[int, list[str]]]:
    """Yield each row's line number and cells. Unless `strict`, stop at the first CSV error."""
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
    try:
        for cells in reader:
            yield reader.line_num, [cell.strip() for cell in cells]
    except csv.Error:
        if strict:
            raise


def _normalize_cells(cells: list[str]) -> list[str]:
    """Return the non-empty cells, case-folded and without a byte order mark."""
    return [cell.casefold().lstrip("\ufeff") for cell in cells if cell]
