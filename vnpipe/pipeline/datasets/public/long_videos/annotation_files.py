"""Parsing that the datasets' headerless annotation files have in common."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from vnpipe.errors import InputError
from vnpipe.pipeline.datasets.listing import is_video_name
from vnpipe.pipeline.datasets.text_tables import read_text

CELL_PATTERN = re.compile(r"[^\s,;|\"]+")


def read_cells_by_line(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Yield the number and the cells of each non-empty line, with any common separator."""
    for line_number, line in enumerate(read_text(path).splitlines(), start=1):
        if cells := CELL_PATTERN.findall(line):
            yield line_number, cells


def parse_frame_ranges(cells: Sequence[str], location: str) -> list[tuple[int, int]]:
    """Parse `cells` as (start, end) frame pairs, skipping the placeholder pair (-1, -1)."""
    with suppress(ValueError):
        pairs = zip(map(int, cells[::2]), map(int, cells[1::2]), strict=True)
        frame_ranges: list[tuple[int, int]] = [pair for pair in pairs if pair != (-1, -1)]
        if all(0 <= start <= end for start, end in frame_ranges):
            return frame_ranges
    raise InputError(
        f"{location}: expected pairs of a start frame and an end frame, got {' '.join(cells)}."
    )


def get_video_key(name: str) -> str:
    """Return `name` case-folded and without a video extension, to match annotations to files.

    A name in an annotation file may contain dots, and may have no extension.
    """
    return (name.rpartition(".")[0] if is_video_name(name) else name).casefold()
