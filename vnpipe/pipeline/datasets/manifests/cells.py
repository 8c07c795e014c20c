"""Parses single manifest cells. An invalid cell raises `ValueError`."""

import re
import unicodedata

from vnpipe.pipeline.datasets.names import ClassNames, normalize_name, parse_split_name
from vnpipe.stores.catalog.annotations import UNKNOWN

_BLANK_CELLS = {"", "-", "\u2013", "\u2014", "na", "n/a", "#n/a", "nan", "none", "null"}
_LABELS_BY_CELL = {
    **dict.fromkeys(["1", "true", "yes", "y"], 1),
    **dict.fromkeys(["0", "false", "no", "n"], 0),
    **dict.fromkeys(["", "-1", "?", "unknown", "unsure"], UNKNOWN),
}
_TIME = re.compile(r"(?:(?:(\d+):)?(\d+):)?(\d+\.?\d*|\.\d+)(?:\s*s|(e[-+]?\d{1,2}))?")
_THOUSANDS_SEPARATOR = re.compile(r"(?<=\d)(?:,(?=\d{3}\.\d)|\.(?=\d{3},\d)| (?=\d{3}\b))")


def is_blank(cell: str) -> bool:
    """Return whether `cell` is empty or a missing-value marker such as `NaN`."""
    return cell.casefold() in _BLANK_CELLS


def _normalize_cell(cell: str) -> str:
    """Return `cell` in lower case, with full-width characters and special spaces as ASCII."""
    return unicodedata.normalize("NFKC", cell).casefold()


def parse_label(cell: str, class_names: ClassNames) -> int:
    """Return 1, 0 or UNKNOWN for a number, a boolean or a class name."""
    class_label = class_names.get_label(cell)
    if class_label in (0, 1):
        return class_label
    label = _LABELS_BY_CELL.get(re.sub(r"(?<=\d)[.,]0+$", "", _normalize_cell(cell)))
    if class_names.are_others_non_violent and UNKNOWN not in (label, class_label):
        # With `--violent 2`, the numbers are class indices, and 1 is just another class.
        return 0 if label is None or class_names.has_class_indices else label
    if label is None:
        raise ValueError(
            f"{cell!r} is not a label. Use 1 for violent, 0 for non-violent, or leave it "
            "empty; or pass each violent label with --violent"
        )
    return label


def parse_split(cell: str) -> str:
    """Return "train", "val", "test", "fold<N>", or "" for an empty cell."""
    if fold_match := re.fullmatch(r"(?:fold)?(\d+)", normalize_name(cell.removesuffix(".0"))):
        return f"fold{int(fold_match[1])}"
    split = parse_split_name(cell) if cell else ""
    if split is None:
        raise ValueError(f"{cell!r} is not a split. Use train, val, test or a fold number")
    return split


def parse_time(cell: str, notation: str) -> float:
    """Return a frame index if `notation` is "frames", and otherwise seconds."""
    if notation == "frames":
        if not (match := re.fullmatch(r"(\d{1,12})(?:\.0+)?", cell)) or cell.endswith(".000"):
            raise ValueError(f"{cell!r} is not a frame index. Use a non-negative integer")
        return int(match[1])
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", cell):
        raise ValueError(
            f"{cell!r} may mean {cell.replace(',', '.')} or {cell.replace(',', '')}. "
            "Write it as one of those"
        )
    text = _THOUSANDS_SEPARATOR.sub("", _normalize_cell(cell))
    match = _TIME.fullmatch(text.replace(",", "."))
    if match is None or len(cell) > 40:
        raise ValueError(f"{cell!r} is not a time. Use seconds, m:ss or h:mm:ss")
    hours, minutes, number, exponent = match.groups("")
    scale = 1 if minutes else {"milliseconds": 1e-3, "minutes": 60}.get(notation, 1)
    seconds = 3600 * int(hours or 0) + 60 * int(minutes or 0) + scale * float(number + exponent)
    return round(seconds, 9)
