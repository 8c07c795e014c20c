"""Read and write a store in one HDF5 file.

Chunks use the shuffle and deflate filters, which every HDF5 reader supports. vnpipe applies both
itself, with ISA-L: that is several times as fast as HDF5's zlib, runs on every core, and raises for
a missing chunk, which HDF5 would read as zeros.
"""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import xxhash
from isal import isal_zlib
from numpy.typing import NDArray

from vnpipe.errors import DamagedStoreError, InputError, NotAStoreError, VnpipeError
from vnpipe.stores.backends.base import ProcessLocal
from vnpipe.stores.catalog.card import render_card
from vnpipe.stores.catalog.catalog import FORMAT_VERSION, Catalog
from vnpipe.stores.catalog.columns import build_columns, list_array_names, list_reserved_names
from vnpipe.stores.catalog.features.layout import FeatureLayout
from vnpipe.stores.catalog.serialization import (
    decode_catalog,
    encode_annotations,
    encode_catalog,
    load_annotations,
    require_supported_version,
)
from vnpipe.stores.files import CRC_BYTES
from vnpipe.stores.formats.tables import filter_user_attributes

_H5PY_ERRORS = (KeyError, OSError, RuntimeError, TypeError, ValueError)
_ATTRIBUTES_KEY = "attributes"  # in `Catalog.tables`: the digest of the root attributes
_DIMENSION_KEYS = {"DIMENSION_LABELS", "DIMENSION_LIST", "REFERENCE_LIST", "CLASS", "NAME"}


class Hdf5Format:
    """The `StoreFormat` of an HDF5 file."""

    def __init__(self, path: Path) -> None:
        self._name = str(path)
        self._file = ProcessLocal(partial(_open_file, path.absolute(), self._name))

    def __str__(self) -> str:
        return self._name

    def read_catalog(self, *, allow_backup: bool = False) -> Catalog:
        file = self._file()
        try:
            require_supported_version(self._name, file.attrs)
            if "catalog" not in file and file.attrs.get("format") != "vnpipe":
                raise NotAStoreError(f"{self} is not a vnpipe store.")
            catalog = decode_catalog(self._name, _read_bytes(file, "catalog"))
            if catalog.format_version > 1:
                load_annotations(catalog, _read_bytes(file, "catalog_annotations"))
            return catalog
        except (DamagedStoreError, *_H5PY_ERRORS):
            raise DamagedStoreError(f"{self}: its catalog is damaged. Copy it again.") from None

    def read_catalog_checksum(self) -> bytes:
        try:
            return bytes(_get_internal_dataset(self._file(), "catalog")[-CRC_BYTES:])
        except _H5PY_ERRORS:
            return b""

    def find_changed_tables(self, catalog: Catalog) -> list[str]:
        file, tables = self._file(), (catalog.tables or {}).items()
        return [name for name, digest in tables if _hash_table(file, name, catalog) != digest]

    def read_column(self, name: str, row_count: int) -> list[Any] | None:
        return _read_column(self._file(), name, row_count)

    def list_user_objects(self, catalog: Catalog) -> list[str]:
        """Return the names of the top-level datasets, groups and links that the user added."""
        return sorted(self._file().keys() - list_reserved_names(catalog))

    def read_user_attributes(self, catalog: Catalog) -> dict[str, Any]:
        attributes = self._file().attrs
        return {
            key: attributes[key] for key in attributes.keys() - _list_reserved_attributes(catalog)
        }

    def read_array_attributes(self, catalog: Catalog) -> dict[str, Any]:
        """Return the attributes that the user added to vnpipe's arrays, by array name."""
        by_array = {}
        for name in list_array_names(catalog):
            with suppress(*_H5PY_ERRORS):
                attributes = filter_user_attributes(
                    catalog, name, _get_internal_dataset(self._file(), name).attrs
                )
                by_array[name] = {
                    key: value for key, value in attributes.items() if key not in _DIMENSION_KEYS
                }
        return {name: attributes for name, attributes in by_array.items() if attributes}

    def read_user_array(
        self, name: str, max_size: int
    ) -> tuple[NDArray[Any], dict[str, Any]] | None:
        """Return the values and attributes of a dataset of up to `max_size` values, or None."""
        try:
            array = _get_internal_dataset(self._file(), name)
            if array.size > max_size:
                return None
            values = (array.astype("T") if h5py.check_string_dtype(array.dtype) else array)[()]
            return np.asarray(values), dict(array.attrs)
        except _H5PY_ERRORS:
            return None

    def copy_user_object(self, name: str, target: Any) -> None:
        """Copy to the open HDF5 file `target`. A link is copied as a link, never followed."""
        file = self._file()
        if isinstance(link := file.get(name, getlink=True), h5py.HardLink):
            file.copy(name, target)
        else:
            target[name] = link

    def read_chunks(
        self, layout: FeatureLayout, row: int, first_chunk: int, out: NDArray[Any]
    ) -> None:
        try:
            array = _get_internal_dataset(self._file(), layout.name)
            for chunk_index, chunk in enumerate(out, start=first_chunk):
                _, compressed = array.id.read_direct_chunk(
                    _get_chunk_offset(layout, row, chunk_index)
                )
                decompressor = isal_zlib.decompressobj()
                planes = np.frombuffer(
                    decompressor.decompress(compressed, chunk.nbytes + 1), np.uint8
                )
                if not decompressor.eof:
                    raise ValueError("the chunk is truncated, or larger than its shape")
                _unshuffle_bytes(planes.reshape(chunk.itemsize, chunk.size), chunk)
        except (isal_zlib.error, *_H5PY_ERRORS):  # type: ignore[misc]
            raise DamagedStoreError(f"a chunk of {layout.name} is missing or damaged") from None


class Hdf5Writer:
    """Writes a new file: call `write_feature` from any thread, then `write_tables` once."""

    def __init__(self, path: Path, catalog: Catalog) -> None:
        self._catalog, catalog.format_version = catalog, FORMAT_VERSION
        # From version 1.10, HDF5's metadata structures have checksums.
        self.file = h5py.File(path, "w", libver=("v110", "v110"), locking=False)
        self._arrays = {name: self._add_feature(name) for name in catalog.features}

    def write_feature(self, feature: str, row: int, blocks: Iterable[NDArray[Any]]) -> int:
        """Write one clip's `blocks` of steps, and return their compressed size in bytes."""
        layout = self._catalog.get_layout(feature, self._catalog.clips[row])
        step_count, size_bytes = layout.chunk_steps, 0
        chunks = (
            block[start : start + step_count]
            for block in blocks
            for start in range(0, len(block), step_count)
        )
        for chunk_index, chunk in enumerate(chunks):
            compressed = isal_zlib.compress(_shuffle_bytes(chunk, layout).data, 1)
            offset = _get_chunk_offset(layout, row, chunk_index)
            self._arrays[layout.name].id.write_direct_chunk(offset, compressed)
            size_bytes += len(compressed)
        return size_bytes

    def write_tables(self) -> None:
        """Write the root attributes, the per-clip arrays and the catalog."""
        file, catalog = self.file, self._catalog
        attributes = catalog.build_attributes()
        attributes["card"] = render_card(catalog, attributes["digest"])
        for name, value in attributes.items():
            file.attrs[name] = json.dumps(value) if isinstance(value, dict | list) else value
        tables = build_columns(catalog)
        for name, values in tables.items():
            if values.dtype.kind == "T":
                file.create_dataset(name, data=values.tolist(), dtype=h5py.string_dtype())
            else:
                file[name] = values
            file[name].dims[0].label = "clip"
        catalog.tables = {
            name: _hash_table(file, name, catalog) for name in [*tables, _ATTRIBUTES_KEY]
        }
        file["catalog"] = np.frombuffer(encode_catalog(catalog), np.uint8)
        file["catalog_annotations"] = np.frombuffer(encode_annotations(catalog), np.uint8)

    def close(self) -> None:
        self.file.close()

    def _add_feature(self, name: str) -> Any:
        layout, spec = self._catalog.get_array_layout(name), self._catalog.specs[name]
        array = self.file.create_dataset(
            name,
            (len(self._catalog.clips), *layout.shape),
            layout.dtype,
            chunks=(1, *layout.chunk_shape),
            # With two unlimited axes the chunk index is a B-tree, which omits absent chunks.
            maxshape=(None, None, *spec.step_shape) if layout.is_variable else None,
            fillvalue=layout.fill_value,
            shuffle=True,
            compression="gzip",
        )
        array.attrs.update(spec.array_attributes)
        for dimension, label in zip(array.dims, ["clip", *spec.dimension_names], strict=True):
            dimension.label = label
        return array


def _open_file(path: Path, name: str) -> Any:
    """Open a file that the caller may also have open with h5py.

    vnpipe only ever replaces the file, so it needs no lock. With its own driver, this handle is
    independent of the caller's. A file that is open for writing opens only by sharing that handle,
    which needs the default driver and the caller's `locking`.
    """
    for options in {"driver": "stdio", "locking": False}, {}, {"locking": False}:
        try:
            return h5py.File(path, "r", **options)
        except OSError as error:
            last_error = error
    if "already open for write" in str(last_error):
        raise VnpipeError(
            f"Another program has {name} open for writing. Close it there. If that program has "
            f"crashed, run: h5clear -s {name}"
        )
    if last_error.errno:
        raise InputError(f"Can't read {name}: {os.strerror(last_error.errno)}.")
    raise InputError(f"{name} is truncated, or is not an HDF5 file. Copy it again.")


def _get_internal_dataset(file: Any, name: str) -> Any:
    """Return the dataset `name`. Raise `KeyError` if its data may be in another file."""
    if not isinstance(file.get(name, getlink=True), h5py.HardLink):
        raise KeyError(name)
    array = file[name]
    if not isinstance(array, h5py.Dataset) or array.external or array.is_virtual:
        raise KeyError(name)
    return array


def _read_bytes(file: Any, name: str) -> bytes:
    array = _get_internal_dataset(file, name)
    if array.nbytes > file.id.get_filesize():
        raise DamagedStoreError(f"{name} is larger than the file")
    return bytes(array[()].tobytes())


def _list_reserved_attributes(catalog: Catalog) -> set[str]:
    """Return the names of the root attributes that vnpipe writes."""
    return {"card", *replace(catalog, clips=[]).build_attributes()}


def _read_column(file: Any, name: str, row_count: int) -> list[Any] | None:
    try:
        array = _get_internal_dataset(file, name)
        if array.shape != (row_count,):
            return None
        return list((array.asstr() if h5py.check_string_dtype(array.dtype) else array)[()].tolist())
    except _H5PY_ERRORS:
        return None


def _hash_table(file: Any, name: str, catalog: Catalog) -> str:
    try:
        if name == _ATTRIBUTES_KEY:
            values: Any = [
                f"{key}={file.attrs[key]}" for key in sorted(_list_reserved_attributes(catalog))
            ]
        else:
            values = _read_column(file, name, len(catalog.clips))
        return xxhash.xxh3_128_hexdigest(json.dumps(values).encode())
    except _H5PY_ERRORS:
        return ""


def _get_chunk_offset(layout: FeatureLayout, row: int, chunk_index: int) -> tuple[int, ...]:
    """Return the coordinates of a chunk's first element, by which HDF5 addresses the chunk."""
    return row, chunk_index * layout.chunk_steps, *(0 for _ in layout.shape[1:])


def _shuffle_bytes(steps: NDArray[Any], layout: FeatureLayout) -> NDArray[np.uint8]:
    """Return the byte planes of `steps`, least significant first, filled up to a whole chunk."""
    values = steps.ravel().view(f"u{steps.itemsize}")
    planes = np.empty((steps.itemsize, layout.chunk_bytes // steps.itemsize), np.uint8)
    fill_bytes = np.array([layout.fill_value], layout.dtype).view(np.uint8)
    planes[:, values.size :] = fill_bytes[:, None]
    for byte, plane in enumerate(planes):  # shifts are vectorized, and strided copies are not
        np.right_shift(values, 8 * byte, out=plane[: values.size], casting="unsafe")
    return planes


def _unshuffle_bytes(planes: NDArray[np.uint8], chunk: NDArray[Any]) -> None:
    """Fill `chunk` from its byte `planes` (item size, value count)."""
    values = chunk.reshape(-1).view(f"u{chunk.itemsize}")
    values[:] = planes[-1]
    for plane in planes[-2::-1]:
        values <<= 8
        values |= plane
