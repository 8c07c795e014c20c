"""Changes the annotations of one record. A value that the clip already has adds no annotation."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from msgspec.structs import replace

from vnpipe.stores.catalog.annotations import Annotation, list_value_history, resolve_annotations
from vnpipe.stores.catalog.records import ClipRecord

MANIFEST_SOURCE = "manifest"  # of the ranges that `extract` reads, and replaces
_WINDOW_SOURCE = "import_range"  # of the values that a window has from the rows of its video


def set_values(
    record: ClipRecord, values: Mapping[str, Any], source: str, *, keep_ranges: bool = False
) -> None:
    """Give the whole clip `values`. A new label removes its ranges, unless `keep_ranges`."""
    if not keep_ranges and "label" in values and record.list_ranges():
        if values["label"] == record.apply_annotations().label:
            values = {name: value for name, value in values.items() if name != "label"}
        else:
            set_ranges(record, [], remove_others=True)
    current_values = record.get_whole_clip_values()
    if changes := {name: value for name, value in values.items() if value != current_values[name]}:
        _add_values(record, changes, source)


def _add_values(record: ClipRecord, values: Mapping[str, Any], source: str) -> None:
    """Replace the whole-clip annotations of these fields."""
    kept = [remove_fields(item, values) for item in record.annotations]
    history = tuple(
        (name, value) for name in values for value in list_value_history(record.annotations, name)
    )
    annotation = Annotation(source, history=history, **values)
    record.annotations = (*(item for item in kept if item.values), annotation)


def set_ranges(record: ClipRecord, ranges: Iterable[Annotation], *, remove_others: bool) -> None:
    """Add `ranges`. Each updates the values of an existing range that has the same bounds."""
    old_ranges = {item.bounds: item for item in record.list_ranges()}
    new_ranges = {} if remove_others else dict(old_ranges)
    for item in ranges:
        old_range = old_ranges.get(item.bounds, item)
        is_unchanged = item.values.items() <= old_range.values.items()
        new_ranges[item.bounds] = (
            old_range if is_unchanged else replace(item, **old_range.values | item.values)
        )
    new_ranges = {bounds: new_ranges[bounds] for bounds in sorted(new_ranges)}
    if new_ranges != old_ranges:
        record.annotations = (
            *(item for item in record.annotations if not item.is_range),
            *(item for item in new_ranges.values() if item.values),
        )


def set_manifest_ranges(record: ClipRecord, ranges: Iterable[Annotation]) -> None:
    """Replace the ranges that came from a manifest, unless an annotation outranks them."""
    own = tuple(item for item in record.annotations if item.annotation_source != MANIFEST_SOURCE)
    if not any(item.is_range or item.label is not None for item in own):
        record.annotations = (*own, *sorted(ranges, key=lambda item: item.bounds))


def set_window_values(
    record: ClipRecord, values: Mapping[str, Any], removed_fields: Collection[str]
) -> None:
    """Set the values that a window has from its video's rows, and remove `removed_fields`.

    The window's own annotations are kept, and apply again once these values are removed.
    """
    previous = record.annotations
    old_values = {
        name: value
        for item in previous
        if item.annotation_source == _WINDOW_SOURCE
        for name, value in item.values.items()
    }
    record.annotations = tuple(
        item for item in previous if item.annotation_source != _WINDOW_SOURCE
    )
    own_values = record.get_whole_clip_values()
    kept_values = {name: old_values[name] for name in old_values if name not in removed_fields}
    new_values: dict[str, Any] = {
        name: value
        for name, value in (kept_values | dict(values)).items()
        if value != own_values[name]
    }
    if new_values == old_values:
        record.annotations = previous
    elif new_values:
        record.annotations += (Annotation(_WINDOW_SOURCE, **new_values),)


def remove_fields(annotation: Annotation, fields: Iterable[str]) -> Annotation:
    """Return a whole-clip `annotation` without `fields`. A range is returned unchanged."""
    return annotation if annotation.is_range else replace(annotation, **dict.fromkeys(fields))


def agrees_with_annotations(record: ClipRecord, other: ClipRecord) -> bool:
    """Return whether `record` has every value and time range that is annotated in `other`."""
    if not other.annotations or other.annotations == record.annotations:
        return True
    values, other_values = record.apply_annotations(), other.apply_annotations()
    return all(
        getattr(values, name) == getattr(other_values, name)
        for name in resolve_annotations(other.annotations)
    ) and {replace(item, annotation_source="") for item in other.list_ranges()} <= {
        replace(item, annotation_source="") for item in record.list_ranges()
    }
