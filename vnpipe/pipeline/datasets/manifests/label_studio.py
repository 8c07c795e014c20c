"""Parses Label Studio exports, in which a task's ranges are JSON, even inside a CSV cell."""

import json
import re
from collections.abc import Iterator
from itertools import product
from typing import Any
from urllib.parse import unquote

from vnpipe.pipeline.datasets.clips import TimeUnit
from vnpipe.pipeline.datasets.manifests.cells import parse_time

_SERVED_FILE = re.compile(r"/data/(?:local-files/\?d=|upload/\d+/(?:[0-9a-f]{8}-)?)(.+)")


def is_timeline(cell: str) -> bool:
    """Return whether `cell` looks like a JSON list of labeled regions."""
    return cell.startswith(("[", "{")) and '"start"' in cell and 'labels"' in cell


def parse_timeline(cell: str) -> list[tuple[str, float, float, TimeUnit]]:
    """Return each range's label, 0-based start, exclusive end and unit.

    Label Studio's frames are 1-based, and `end` is inclusive. Its editor shows frame `n` at
    `(n - 1) / framerate` (`goToFrame` in VideoCanvas.tsx), and its ML backend labels the indices
    `start - 1` to `end - 1` (`convert_timelinelabels_to_probs`). At 25 fps, 101 to 150 is 4-6 s.
    """
    try:
        regions = json.loads(cell)
        return list(_parse_regions(regions if isinstance(regions, list) else [regions]))
    except json.JSONDecodeError, KeyError, TypeError, RecursionError:
        raise ValueError(f"{cell[:40]!r} is not a Label Studio timeline") from None


def _parse_regions(regions: list[Any]) -> Iterator[tuple[str, float, float, TimeUnit]]:
    for region in regions:
        if "ranges" in region:  # TimelineLabels, in frames
            for label, frame_range in product(region["timelinelabels"], region["ranges"]):
                first_frame, last_frame = (
                    parse_time(str(frame_range[key]), "frames") for key in ("start", "end")
                )
                yield str(label), max(0, first_frame - 1), last_frame, "frames"
        else:  # Labels on the audio track, in seconds
            start, end = (parse_time(str(region[key]), "seconds") for key in ("start", "end"))
            for label in region["labels"]:
                yield str(label), start, end, "seconds"


def flatten_task(task: dict[str, Any]) -> dict[str, Any]:
    """Convert a task of the full JSON export to a row of the CSV export."""
    values = [
        result["value"]
        for annotation in task["annotations"]
        if not annotation.get("was_cancelled")
        for result in annotation["result"]
    ]
    choices = sorted({choice for value in values for choice in value.get("choices", ())})
    regions = [value for value in values if "choices" not in value]
    return {**task["data"], "choice": " ".join(choices), "timeline": regions or ""}


def strip_server_prefix(cell: str) -> str:
    """Return the file path in a Label Studio URL path, or `cell` if it is not such a URL path."""
    match = _SERVED_FILE.fullmatch(cell)
    return unquote(match[1]) if match else cell
