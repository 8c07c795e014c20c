"""Escapes the text that a spreadsheet or the manifest parser would evaluate or change."""

import re
from urllib.parse import quote, unquote

from vnpipe.pipeline.datasets.manifests.cells import is_blank

CLEAR_CELL = "?"  # sets a field to its empty value

_FORMULA_START = "=+\\-@\uff1d\uff0b\uff0d\uff20"  # also in full width
# A formula, an error value, or what Excel converts to a number, a date, a time or a boolean.
_CONVERTED_TEXT = re.compile(
    rf"[{_FORMULA_START}'#].*|\?|true|false"
    r"|(?!(?:0|[1-9]\d{0,10})\Z)[$(]?[\d.,]*\d[\d\s.,:/%)+-]*(?:e[+-]?\d+|[ap]m?)?"
    r"|(?=.*\d)[\d\s,./-]*(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}[\d\s,./-]*",
    re.IGNORECASE | re.DOTALL,
)
# Characters that the parser drops or converts, or that start a formula under another separator.
_UNSAFE_CHARACTER = re.compile(
    rf"\A\s|\s\Z|[\x00-\x09\x0b-\x1f\\]|[;\n](?=[\s\"]*[{_FORMULA_START}])"
)
_ESCAPED_BYTE = re.compile(r"\\x([89a-f][0-9a-f])")  # as `make_clip_id` writes it


def escape_cell(text: str) -> str:
    """Return `text`, or if it would not stay text, an apostrophe and its percent-encoded form."""
    if text and (
        is_blank(text) or _CONVERTED_TEXT.fullmatch(text) or _UNSAFE_CHARACTER.search(text)
    ):
        return "'" + _UNSAFE_CHARACTER.sub(lambda match: quote(match[0]), text.replace("%", "%25"))
    return text


def unescape_cell(cell: str) -> str:
    """Reverse `escape_cell`. Other text that starts with an apostrophe is unchanged."""
    if cell.startswith("'") and escape_cell(text := unquote(cell[1:])) == cell:
        return text
    return cell


def escape_path(path: str) -> str:
    """Like `escape_cell`, but prefer a `./` prefix, which other programs also understand."""
    needs_prefix = path.startswith("~") or escape_cell(path) != path
    return escape_cell(f"./{path}") if needs_prefix else path


def unescape_path(cell: str) -> str | None:
    """Return the exact path in a cell that `escape_path` percent-encoded, or else None."""
    if not cell.startswith("'./") or (path := unescape_cell(cell)) == cell:
        return None
    return _ESCAPED_BYTE.sub(lambda match: chr(0xDC00 + int(match[1], 16)), path)
