"""Distinguish edits of a store's annotation arrays, made with zarr or h5py, from corruption.

The catalog contains the annotations, and the arrays are copies. Rewriting them would discard an
edit, so every command that writes or copies a store first calls `require_no_edits`.
"""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from vnpipe.console import format_count, format_names
from vnpipe.errors import DamagedStoreError, InputError
from vnpipe.stores.catalog.annotations import EMPTY_ANNOTATION
from vnpipe.stores.catalog.annotations.editing import set_values
from vnpipe.stores.catalog.catalog import Catalog
from vnpipe.stores.formats.base import StoreFormat
from vnpipe.stores.formats.tables import render_tables
from vnpipe.stores.formats.zarr_format import ZarrFormat


@dataclass(frozen=True)
class AnnotationEdit:
    row: int
    clip_id: str
    field: str  # a key of `EMPTY_ANNOTATION`
    recorded: int | str  # in the catalog
    edited: Any  # in the array


@dataclass(frozen=True)
class TableCheck:
    corrupt_keys: list[str]  # the keys of the changed tables that contain no edit
    edits: list[AnnotationEdit]


def check_tables(store: StoreFormat, catalog: Catalog) -> TableCheck:
    """Compare the metadata and per-clip arrays with `catalog`."""
    changed_keys = store.find_changed_tables(catalog)
    changed_arrays = {
        _get_array_name(key) for key in changed_keys or _find_unfinalized_changes(store, catalog)
    }
    clips = [clip.apply_annotations() for clip in catalog.clips] if changed_arrays else []
    edits = [
        AnnotationEdit(row, clip.clip_id, field, getattr(clip, field), value)
        for field in EMPTY_ANNOTATION
        if field in changed_arrays and (values := store.read_column(field, len(catalog.clips)))
        for row, (clip, value) in enumerate(zip(clips, values, strict=True))
        if value != getattr(clip, field) and (catalog.tables or clip.digests)
    ]
    edited_arrays = {edit.field for edit in edits}
    return TableCheck(
        [key for key in changed_keys if _get_array_name(key) not in edited_arrays], edits
    )


def require_no_edits(store: StoreFormat, catalog: Catalog) -> list[str]:
    """Raise if there are edits. Otherwise return the corrupt tables' keys: rewriting is safe."""
    check = check_tables(store, catalog)
    if check.edits:
        raise DamagedStoreError(describe_edits(str(store), check.edits))
    return check.corrupt_keys


def describe_edits(store_name: str, edits: list[AnnotationEdit]) -> str:
    counts = Counter(edit.field for edit in edits)
    fields = ", ".join(
        f"`{field}` of {format_count(count, 'clip')}" for field, count in counts.items()
    )
    clip_ids = format_names(list(dict.fromkeys(edit.clip_id for edit in edits)))
    return (
        f"{store_name} was edited outside vnpipe: {fields} ({clip_ids}). Run "
        f"`vnpipe verify {store_name} --edits keep` to record the new values, or "
        "`--edits discard` to restore the old ones."
    )


def apply_edits(catalog: Catalog, edits: list[AnnotationEdit]) -> None:
    """Add the edited values to `catalog` as annotations. Raise `InputError` if one is invalid."""
    for edit in edits:
        is_text = isinstance(edit.recorded, str)
        if not (isinstance(edit.edited, str) if is_text else edit.edited in (-1, 0, 1)):
            raise InputError(
                f"`{edit.field}` of {format_names([edit.clip_id])} was set to {edit.edited!r}, but "
                f"takes {'text' if is_text else '1, 0 or -1'}. Correct or discard the edit."
            )
        set_values(catalog.clips[edit.row], {edit.field: type(edit.recorded)(edit.edited)}, "edit")


def _find_unfinalized_changes(store: StoreFormat, catalog: Catalog) -> list[str]:
    """Return the changed annotation files of a store whose writer recorded no table digests.

    The root is written last, so the arrays can be stale only if the root's digest is stale too.
    """
    if catalog.tables is not None or not isinstance(store, ZarrFormat):
        return []
    attributes = catalog.build_attributes()
    if store.read_attributes().get("digest") != attributes["digest"]:
        return []
    return [
        key
        for key, data in render_tables(catalog, attributes, {}).items()
        if _get_array_name(key) in EMPTY_ANNOTATION and store.read_optional(key) != data
    ]


def _get_array_name(key: str) -> str:
    return key.partition("/")[0]
