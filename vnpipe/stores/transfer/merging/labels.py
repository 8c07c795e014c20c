"""Merges the ids, source values and annotations of two records of one clip."""

from copy import copy
from itertools import product

from msgspec.structs import replace

from vnpipe.stores.catalog.annotations import (
    EMPTY_ANNOTATION,
    Annotation,
    list_value_history,
    resolve_annotations,
)
from vnpipe.stores.catalog.annotations.editing import (
    MANIFEST_SOURCE,
    remove_fields,
    set_manifest_ranges,
    set_ranges,
)
from vnpipe.stores.catalog.records import ClipRecord


def merge_labels(clip: ClipRecord, other: ClipRecord) -> str:
    """Update `clip` from `other`. Return a description of their first contradiction, or ""."""
    if conflict := _merge_annotations(clip, other):
        return conflict
    annotated_fields = resolve_annotations(clip.annotations).keys()
    for name in "clip_id", *EMPTY_ANNOTATION:
        value, other_value = getattr(clip, name), getattr(other, name)
        if value == other_value or clip.supersedes(other, name):
            continue
        if other.supersedes(clip, name) or value == EMPTY_ANNOTATION.get(name):
            history = {key: hashes for key, hashes in other.superseded.items() if key == name}
            clip.update_fields(**{name: other_value}, superseded=clip.superseded | history)
        elif name not in ("clip_id", *annotated_fields) and other_value != EMPTY_ANNOTATION[name]:
            return f"its {name} is {value!r} and {other_value!r}"
    return ""


def _merge_annotations(clip: ClipRecord, other: ClipRecord) -> str:
    """Add what only `other` annotates. A manifest's ranges yield to any annotated label."""
    if clip.annotations == other.annotations:
        return ""
    _remove_replaced_values(clip, other)
    _remove_replaced_values(other := copy(other), clip)
    own_values, other_values = (resolve_annotations(item.annotations) for item in (clip, other))
    for name, value in own_values.items():
        if other_values.get(name, value) != value:
            return f"its {name} is annotated as {value!r} and {other_values[name]!r}"
    (own_ranges, own_manifest), (other_ranges, other_manifest) = map(_split_ranges, (clip, other))
    if own_manifest and other_manifest and own_manifest != other_manifest:
        return "its manifests give different time ranges"
    if conflict := _describe_range_conflict(own_ranges, other_ranges):
        return conflict
    label, other_label = (item.apply_annotations().label for item in (clip, other))
    has_own_label = own_ranges - other_ranges or "label" in own_values.keys() - other_values.keys()
    has_other_label = (
        other_ranges - own_ranges or "label" in other_values.keys() - own_values.keys()
    )
    if has_own_label and has_other_label and {label, other_label} == {0, 1}:
        return f"its label is annotated as {label} and {other_label}"
    whole_clip_items = (
        remove_fields(item, own_values) for item in other.annotations if not item.is_range
    )
    manifest_ranges = [
        item
        for item in (clip if own_manifest else other).list_ranges()
        if item.annotation_source == MANIFEST_SOURCE
    ]
    clip.annotations = (
        *(item for item in clip.annotations if item.annotation_source != MANIFEST_SOURCE),
        *(item for item in whole_clip_items if item.values),
    )
    new_ranges = [item for item in other.list_ranges() if item.annotation_source != MANIFEST_SOURCE]
    set_ranges(clip, new_ranges, remove_others=False)
    set_manifest_ranges(clip, manifest_ranges)
    return ""


def _remove_replaced_values(clip: ClipRecord, other: ClipRecord) -> None:
    """Remove each annotated value of `clip` that `other` once had, and has changed since."""
    names = []
    for name in resolve_annotations(clip.annotations):
        history, other_history = (
            list_value_history(item.annotations, name) for item in (clip, other)
        )
        if history == other_history[:-1][: len(history)]:
            names.append(name)
    items = (remove_fields(item, names) for item in clip.annotations)
    clip.annotations = tuple(item for item in items if item.values)


def _split_ranges(clip: ClipRecord) -> tuple[set[Annotation], set[Annotation]]:
    """Return the ranges that were annotated in the store, and those of a manifest."""
    ranges = set(clip.list_ranges())
    manifest = {item for item in ranges if item.annotation_source == MANIFEST_SOURCE}
    return {replace(item, annotation_source="") for item in ranges - manifest}, manifest


def _describe_range_conflict(own_ranges: set[Annotation], other_ranges: set[Annotation]) -> str:
    for own, other in product(own_ranges - other_ranges, other_ranges - own_ranges):
        start, end = max(own.bounds[0], other.bounds[0]), min(own.bounds[1], other.bounds[1])
        for name, value in own.values.items():
            is_compared = own.bounds == other.bounds or (start < end and name == "label")
            if is_compared and (other_value := other.values.get(name, value)) != value:
                return f"its {name} at {start:g} s is annotated as {value!r} and {other_value!r}"
    return ""
