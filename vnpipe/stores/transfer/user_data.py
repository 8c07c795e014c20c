"""Copy the arrays, files and attributes that the user added to a store into another store."""

import json
import tempfile
from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import NDArray

from vnpipe.stores.backends.base import ReadableBackend, WritableBackend
from vnpipe.stores.backends.directory import DirectoryBackend, has_symlink
from vnpipe.stores.catalog.card import CARD_KEY
from vnpipe.stores.catalog.catalog import FORMAT_VERSION, Catalog
from vnpipe.stores.catalog.columns import list_reserved_names
from vnpipe.stores.formats.base import StoreFormat
from vnpipe.stores.formats.tables import ROOT_KEY, JsonObject
from vnpipe.stores.formats.user_metadata import (
    UserMetadata,
    is_listable,
    list_user_keys,
    read_nodes,
    read_user_metadata,
)
from vnpipe.stores.formats.zarr_format import ZarrFormat
from vnpipe.stores.transfer.selection import ABSENT_ROW, StoreSelection

if TYPE_CHECKING:
    from vnpipe.stores.formats.hdf5 import Hdf5Format

_MAX_CONVERTED_VALUES = 1 << 28  # an array is converted in memory


@dataclass
class UserData:
    """The additions to `source`, by top-level name.

    Between stores of one format with the same rows, they are copied unchanged. Otherwise only
    arrays of numbers or strings are converted, and per-clip arrays are reduced to `rows`.
    """

    source: StoreFormat
    catalog: Catalog  # the source's
    rows: list[int] | None = None  # the source's rows in the target's order; None for all
    skipped: set[str] = field(default_factory=set)  # the names that are not copied

    def __post_init__(self) -> None:
        self._included: list[tuple[UserData, dict[str, int]]] = []
        self._keys_by_name = defaultdict[str, list[str]](list)
        if not isinstance(store := self.source, ZarrFormat):
            self._keys_by_name.update(
                {name: [] for name in self._hdf5.list_user_objects(self.catalog)}
            )
            self._attributes = self._hdf5.read_user_attributes(self.catalog)
            self._array_attributes = self._hdf5.read_array_attributes(self.catalog)
            return
        metadata = read_user_metadata(store, self.catalog)
        self._attributes, self._array_attributes = metadata.attributes, metadata.array_attributes
        for key in list_user_keys(store, self.catalog) + [CARD_KEY] * metadata.is_card_edited:
            self._keys_by_name[name := key.partition("/")[0]].append(key)
            if has_symlink(store.backend, key):  # its target may be a private file
                self.skipped.add(name)

    @property
    def _hdf5(self) -> Hdf5Format:
        return cast("Hdf5Format", self.source)

    def list_names(self) -> list[str]:
        return sorted(self._keys_by_name.keys() - self.skipped)

    def list_sources(self) -> list[UserData]:
        return [self, *(other for other, _ in self._included)]

    @property
    def has_included(self) -> bool:
        return any(
            other.list_names() or other._attributes or other._array_attributes
            for other, _ in self._included
        )

    def include_additions(self, other: UserData, rows_by_clip_id: dict[str, int]) -> None:
        """Copy the additions to another store too, unless their names are taken."""
        if CARD_KEY in other._keys_by_name:  # it does not describe the merged store
            other.skipped.add(CARD_KEY)
        for existing in self.list_sources():
            for name in set(other._keys_by_name).intersection(existing._keys_by_name):
                if not other._has_same_content(name, existing):
                    other.skipped.add(name)
                # Fewer of the same files are the result of an interrupted merge.
                elif not set(existing._keys_by_name[name]) < set(other._keys_by_name[name]):
                    other.skipped.discard(name)
                    del other._keys_by_name[name]
            other.skipped |= {
                f"attribute {key}" for key in _pop_shared(other._attributes, existing._attributes)
            }
            other.skipped |= {
                f"attributes of {name}"
                for name in _pop_shared(other._array_attributes, existing._array_attributes)
            }
        self._included.append((other, rows_by_clip_id))

    def select_rows(self, selection: StoreSelection) -> None:
        """Align the per-clip arrays with the clips of `selection`."""
        self._set_rows(selection.source_rows)
        clips = selection.catalog.clips
        for other, rows_by_clip_id in self._included:
            other._set_rows([rows_by_clip_id.get(clip.clip_id, ABSENT_ROW) for clip in clips])

    def _set_rows(self, rows: list[int]) -> None:
        rows = list(rows)
        while rows and rows[-1] == ABSENT_ROW:  # as after `extract`, new clips have no row
            rows.pop()
        self.rows = None if rows == list(range(len(self.catalog.clips))) else rows

    def skip_conflicts(self, existing: UserData) -> None:
        """Skip the names that copying would overwrite in `existing` with other content."""
        for item in self.list_sources():
            item.skipped |= {
                name
                for name in set(item.list_names()).intersection(existing._keys_by_name)
                if not item._has_same_files(name, existing)
            }

    def _has_same_files(self, name: str, existing: UserData) -> bool:
        keys = existing._keys_by_name[name]
        return bool(keys) and all(self._read_file(key) == existing._read_file(key) for key in keys)

    def _has_same_content(self, name: str, existing: UserData) -> bool:
        if self._has_same_files(name, existing):
            return True
        array, existing_array = self._load_array(name), existing._load_array(name)
        return bool(
            array
            and existing_array
            and array[0].shape == existing_array[0].shape
            and np.array_equal(
                array[0],
                existing_array[0],
                equal_nan=array[0].dtype.kind == existing_array[0].dtype.kind == "f",
            )
        )

    def find_reserved_names(self, target_catalog: Catalog) -> set[str]:
        """Return the names that the arrays of `target_catalog` need, once it is written."""
        written_catalog = replace(target_catalog, format_version=FORMAT_VERSION)
        return list_reserved_names(written_catalog).intersection(self.list_names())

    def skip_additions(self) -> None:
        """Copy nothing, and list every addition in `skipped`."""
        self.skipped |= {*self._keys_by_name, *(f"attribute {key}" for key in self._attributes)}
        self.skipped |= {f"attributes of {name}" for name in self._array_attributes}
        self._attributes, self._array_attributes = {}, {}

    def write_zarr(self, target: WritableBackend) -> UserMetadata:
        """Write the arrays and files, and return the metadata for the target's root."""
        nodes: JsonObject = {}
        for name in self.list_names():
            if isinstance(store := self.source, ZarrFormat) and self._is_file_copy_possible(
                store, name
            ):
                nodes |= _copy_files(store.backend, self._keys_by_name[name], target)
            elif array := self._read_array(name):
                nodes |= _write_zarr_array(name, *array, target)
        metadata = UserMetadata(
            _convert_to_json(self._attributes),
            nodes,
            CARD_KEY in self.list_names(),
            _convert_to_json(self._array_attributes),
        )
        return self.write_included_zarr(target, metadata)

    def write_included_zarr(self, target: WritableBackend, metadata: UserMetadata) -> UserMetadata:
        """Write only the other stores' additions, and return `metadata` with theirs."""
        for other, _ in self._included:
            metadata = metadata.merge_metadata(other.write_zarr(target))
        return metadata

    def write_hdf5(self, file: Any) -> None:
        """Write the arrays and root attributes to an open HDF5 file."""
        is_zarr = isinstance(self.source, ZarrFormat)
        self._write_hdf5_attributes(file, self._attributes)
        for name in self.list_names():
            if not is_zarr and self.rows is None:
                self._hdf5.copy_user_object(name, file)
            elif array := self._read_array(name):
                file.create_dataset(name, data=array[0]).attrs.update(_convert_to_hdf5(array[1]))
        for other, _ in self._included:
            other.write_hdf5(file)

    def write_hdf5_array_attributes(self, file: Any) -> None:
        """Add the user's attributes to vnpipe's arrays, which must exist in `file`."""
        for item in self.list_sources():
            for name, attributes in item._array_attributes.items():
                item._write_hdf5_attributes(file[name], attributes)

    def _write_hdf5_attributes(self, node: Any, attributes: JsonObject) -> None:
        is_zarr = isinstance(self.source, ZarrFormat)
        node.attrs.update(_convert_to_hdf5(attributes) if is_zarr else attributes)

    def _read_file(self, key: str) -> bytes | None:
        return self.source.read_optional(key) if isinstance(self.source, ZarrFormat) else None

    def _is_file_copy_possible(self, store: ZarrFormat, name: str) -> bool:
        is_node = f"{name}/{ROOT_KEY}" in self._keys_by_name[name]
        return not is_node or (self.rows is None and is_listable(store.backend))

    def _load_array(self, name: str) -> tuple[NDArray[Any], JsonObject] | None:
        """Return an array's values and attributes, or None if it can't be converted."""
        from vnpipe.stores.formats.plain_zarr import read_array

        if isinstance(self.source, ZarrFormat):
            array = read_array(self.source.backend, name, _MAX_CONVERTED_VALUES)
        else:
            array = self._hdf5.read_user_array(name, _MAX_CONVERTED_VALUES)
        return array if array and array[0].dtype.kind in "biufT" else None

    def _read_array(self, name: str) -> tuple[NDArray[Any], JsonObject] | None:
        """Return an array with the target's rows, or None after adding `name` to `skipped`."""
        if array := self._load_array(name):
            values, attributes = array[0], _convert_to_json(array[1])
            if self.rows is None or values.shape[:1] != (len(self.catalog.clips),):
                return values, attributes
            if ABSENT_ROW not in self.rows:
                return values[self.rows], attributes
        self.skipped.add(name)
        return None


def _pop_shared(attributes: JsonObject, existing: JsonObject) -> list[str]:
    """Remove the keys that `existing` has too, and return those whose values differ."""
    shared = {key: attributes.pop(key) for key in attributes.keys() & existing.keys()}
    existing_values = _convert_to_json(existing)
    return [key for key, value in _convert_to_json(shared).items() if value != existing_values[key]]


def _copy_files(source: ReadableBackend, keys: list[str], target: WritableBackend) -> JsonObject:
    """Copy the files, and return the metadata of the arrays and groups among them, by path."""
    for key in keys:
        with target.open_atomic_writer(key) as file:
            file.write(source.read(key))
    return read_nodes(ZarrFormat(source), keys)


def _write_zarr_array(
    name: str, values: NDArray[Any], attributes: JsonObject, target: WritableBackend
) -> JsonObject:
    import zarr

    with tempfile.TemporaryDirectory() as path:
        zarr.create_array(Path(path, name), data=values, attributes=attributes)
        directory = DirectoryBackend(Path(path))
        return _copy_files(directory, [file.key for file in directory.list_files()], target)


def _convert_to_json(attributes: dict[str, Any]) -> JsonObject:
    def convert_value(value: Any) -> Any:
        return value.tolist() if hasattr(value, "tolist") else str(value)

    return dict(json.loads(json.dumps(attributes, default=convert_value)))


def _convert_to_hdf5(attributes: JsonObject) -> dict[str, Any]:
    """Return `attributes` with non-scalar values as JSON text, like vnpipe's own attributes."""
    return {
        key: value if isinstance(value, str | int | float) else json.dumps(value)
        for key, value in attributes.items()
    }
