"""Annotations that are made in the store. They outrank those of the source."""

import json
import math
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Annotated, Any

import msgspec
import xxhash

UNKNOWN = -1

type Label = Annotated[int, msgspec.Meta(ge=UNKNOWN, le=1)]

# The fields that an annotation sets, with their empty values.
EMPTY_ANNOTATION: dict[str, int | str] = {
    "label": UNKNOWN,
    "audio_label": UNKNOWN,
    "visual_label": UNKNOWN,
    "category": "",
    "group": "",
    "split": "",
}
RANGE_FIELDS = frozenset({"label", "audio_label", "visual_label", "category"})  # vary over time


class Annotation(msgspec.Struct, frozen=True, omit_defaults=True):
    """Values for a clip, or for a time range of it. A field that is None sets no value."""

    annotation_source: str  # such as "import", or "edit" for `verify --edits keep`
    start: float | None = None  # seconds after the video's first frame
    end: float | None = None
    label: Label | None = None
    audio_label: Label | None = None
    visual_label: Label | None = None
    category: str | None = None
    group: str | None = None
    split: str | None = None
    # Each field and hashed value that this replaced, by which `merge` detects an older copy.
    history: tuple[tuple[str, str], ...] = ()

    @property
    def is_range(self) -> bool:
        return self.start is not None or self.end is not None

    @property
    def bounds(self) -> tuple[float, float]:
        return self.start or 0.0, math.inf if self.end is None else self.end

    @property
    def values(self) -> dict[str, int | str]:
        return {
            name: value for name in EMPTY_ANNOTATION if (value := getattr(self, name)) is not None
        }


@lru_cache(maxsize=4096)  # most annotated clips share a few combinations of values
def resolve_annotations(annotations: tuple[Annotation, ...]) -> Mapping[str, Any]:
    """Return the values that `annotations` give a whole clip. A later one takes precedence."""
    return {
        name: value
        for annotation in annotations
        if not annotation.is_range
        for name, value in annotation.values.items()
    }


def list_value_history(annotations: Iterable[Annotation], name: str) -> list[str]:
    """Return the hash of each value that the whole clip's field `name` was annotated with."""
    items = [item for item in annotations if not item.is_range and name in item.values]
    if not items:
        return []
    earlier_hashes = [value for field, value in items[-1].history if field == name]
    return [*earlier_hashes, hash_value(items[-1].values[name])]


def hash_value(value: int | str) -> str:
    """Return a hash that identifies a replaced value without keeping its text."""
    return xxhash.xxh32_hexdigest(json.dumps(value).encode())


def get_label_outside(ranges: Iterable[Annotation], whole_clip_label: int) -> int:
    """Return the label of the time outside `ranges`. Violent ranges locate all of the violence."""
    return 0 if any(item.label == 1 for item in ranges) else whole_clip_label


def summarize_ranges(
    ranges: Iterable[Annotation], start: float, end: float, values: Mapping[str, Any]
) -> dict[str, Any]:
    """Return a value for each field that is empty in `values`, from the ranges in a time span.

    Violent ranges take precedence, and then the range that covers most of the span.
    """

    def get_overlap(item: Annotation) -> float:
        return min(item.bounds[1], end) - max(item.bounds[0], start)

    return {
        name: value
        for item in sorted(ranges, key=lambda item: (item.label == 1, get_overlap(item)))
        if get_overlap(item) > 0
        for name, value in item.values.items()
        if values[name] == EMPTY_ANNOTATION[name]
    }
