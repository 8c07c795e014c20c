"""Text that the commands print: the formatting that they share."""

from collections.abc import Mapping, Sequence

from vnpipe.console import escape_line
from vnpipe.models.options import count_threshold_decimals


def format_fields(title: str, fields: Mapping[str, str]) -> str:
    width = max(map(len, fields))
    lines = [title, *(f"  {name:{width}}  {value}" for name, value in fields.items() if value)]
    return "\n".join(map(escape_line, lines))


def format_count_list(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{n:,} {name.replace('_', '-')}" for name, n in counts.items() if n) or "none"


def format_percent(value: float | None, spread: float | None = None) -> str:
    if value is None:
        return "-"
    return f"{value:.1%}" if spread is None else f"{100 * value:.1f} ± {spread:.1%}"


def format_threshold(threshold: float) -> str:
    """Return three digits of the distance to 0 or 1, as a threshold from a rate has."""
    return f"{threshold:.{count_threshold_decimals(threshold)}f}".rstrip("0").rstrip(".")


def format_table(table: Sequence[Sequence[str]]) -> list[str]:
    table = [list(map(escape_line, row)) for row in table]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["  ".join(map(str.ljust, row, widths, strict=False)).rstrip() for row in table]


def format_timestamp(seconds: float) -> str:
    minutes, milliseconds = divmod(round(1000 * seconds), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"
