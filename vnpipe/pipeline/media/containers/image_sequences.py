"""Directories of numbered frames. This module does not import PyAV."""

import os
import re
from collections import defaultdict
from pathlib import Path

_FRAME_NAME = re.compile(r"(?!\.)(.*?)(\d+)(\D*\.(?:jpe?g|png|bmp|tiff?|webp))", re.IGNORECASE)
_FLOW_PREFIX = re.compile(r"flow|[xy]_$", re.IGNORECASE)  # as denseflow and mmaction2 write
_MIN_FRAMES = 2


def list_frame_files(directory: Path) -> list[Path]:
    """Return the frames in `directory` in numeric order, or [] if it is not an image sequence.

    Frames have names that differ only in their last number. They must be most of the numbered
    images there, apart from precomputed flow, and must not be thumbnails of other files there.
    """
    try:
        names = os.listdir(directory)  # noqa: PTH208 - far faster than creating `Path` objects
    except OSError:
        return []
    sequences = defaultdict[tuple[str, str], list[tuple[int, str]]](list)
    other_stems = set()
    for name in names:
        if match := _FRAME_NAME.fullmatch(name):
            if not _FLOW_PREFIX.match(match[1]):
                sequences[match[1], match[3].lower()].append((int(match[2]), name))
        elif not name.lower().endswith((".txt", ".xml", ".json")):  # per-frame annotations
            other_stems.add(name.rpartition(".")[0])
    longest_sequence = max(sequences.values(), key=len, default=[])
    frame_names = [name for _, name in sorted(longest_sequence)]
    image_count = sum(map(len, sequences.values()))
    if len(frame_names) < _MIN_FRAMES or 2 * len(frame_names) <= image_count:
        return []
    if any(name.rpartition(".")[0] in other_stems for name in frame_names):
        return []
    return [directory / name for name in frame_names]
