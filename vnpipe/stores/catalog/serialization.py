"""A catalog and its annotations to and from bytes: JSON, in the chunk of a Zarr string array.

A catalog is untrusted input, so decoding validates its size, types, ranges and names.
"""

import re
from collections.abc import Mapping
from compression import zstd
from copy import replace
from numbers import Integral
from typing import Any

import msgspec
import numpy as np

from vnpipe.errors import DamagedStoreError, InputError
from vnpipe.execution.process.garbage_collection import pause_garbage_collection
from vnpipe.stores.catalog.annotations import Annotation
from vnpipe.stores.catalog.catalog import FORMAT_VERSION, Catalog, Origin
from vnpipe.stores.catalog.columns import describe_spec_conflict
from vnpipe.stores.catalog.features.specs import FeatureSpec
from vnpipe.stores.catalog.format_1 import upgrade_catalog
from vnpipe.stores.catalog.recipe import Recipe
from vnpipe.stores.catalog.records import ClipRecord
from vnpipe.stores.files import CRC_BYTES, encode_table_chunk, strip_verified_crc

# Records compress about 10 times, and 250 times if every clip failed. A zstd bomb reaches 30,000.
_MAX_COMPRESSION_RATIO = 1000
_MIN_SIZE_LIMIT_BYTES = 16 << 20
_VLEN_HEADER_BYTES = 8  # the string count, which is 1, and the string's length
_TABLE_KEY = re.compile(r"(\w+/)?\w[\w.]*")


class _NewerFormatError(InputError):
    """A later release wrote the store."""


class _CatalogHeader(msgspec.Struct):
    """The top-level keys of a serialized catalog, apart from `clips` and those of `Origin`."""

    format_version: int
    recipe: Recipe
    features: tuple[str, ...]
    versions: dict[str, str]
    table_digests: dict[str, str] | None = msgspec.field(name="tables")
    source_fps: float = 0.0
    omitted: dict[str, str] = msgspec.field(default_factory=dict)
    feature_specs: dict[str, FeatureSpec] = msgspec.field(default_factory=dict)


class _AnnotationFile(msgspec.Struct):
    annotations: dict[int, tuple[Annotation, ...]]  # by row
    # If the annotations are newer than the catalog with this checksum, it has these tables.
    catalog_checksum: bytes = b""
    table_digests: dict[str, str] | None = msgspec.field(name="tables", default=None)


def encode_catalog(catalog: Catalog) -> bytes:
    """Return the content of `CATALOG_KEY`, which ends in its CRC32C."""
    clips = [replace(clip, annotations=()) if clip.annotations else clip for clip in catalog.clips]
    return _encode_json(
        catalog.build_attributes()
        | {
            "clips": clips,
            "tables": catalog.tables,
            "source_fps": catalog.source_fps,
            "omitted": catalog.omitted,
        }
    )


def encode_annotations(catalog: Catalog, *, with_tables: bool = False) -> bytes:
    """Return the content of `ANNOTATIONS_KEY`. `with_tables` is for a catalog that is unchanged."""
    rows = {row: clip.annotations for row, clip in enumerate(catalog.clips) if clip.annotations}
    tables = (catalog.checksum, catalog.tables) if with_tables else ()
    return _encode_json(_AnnotationFile(rows, *tables))


def load_annotations(catalog: Catalog, data: bytes) -> None:
    """Add the annotations in `data` to `catalog`. Raise `DamagedStoreError` if they are invalid."""
    try:
        file = msgspec.json.decode(_decompress_json(data), type=_AnnotationFile)
        if not all(map(_TABLE_KEY.fullmatch, file.table_digests or {})):
            raise ValueError("a table key is outside the store")
    except ValueError, zstd.ZstdError:
        raise DamagedStoreError("is not a valid annotation file") from None
    for row, annotations in file.annotations.items():
        if 0 <= row < len(catalog.clips):  # the file is written before the catalog that adds a row
            catalog.clips[row].annotations = annotations
    if file.catalog_checksum == catalog.checksum:
        catalog.tables = file.table_digests


@pause_garbage_collection()
def decode_catalog(store_name: str, data: bytes) -> Catalog:
    """Return the catalog that `data` encodes. Raise `DamagedStoreError` if it is invalid."""
    try:
        raw_values = msgspec.json.decode(_decompress_json(data), type=dict[str, msgspec.Raw])
        attributes = {
            key: msgspec.json.decode(raw_values[key]) for key in raw_values.keys() - {"clips"}
        }
        require_supported_version(store_name, attributes)  # first: a newer schema may differ
        header = msgspec.convert(attributes, _CatalogHeader)
        catalog = Catalog(
            recipe=header.recipe,
            specs=header.feature_specs,
            origin=msgspec.convert(attributes, Origin),
            versions=header.versions,
            clips=msgspec.json.decode(raw_values["clips"], type=list[ClipRecord]),
            tables=header.table_digests,
            source_fps=header.source_fps,
            omitted=header.omitted,
            format_version=header.format_version,
            checksum=data[-CRC_BYTES:],
        )
        if catalog.format_version == 1:
            upgrade_catalog(catalog, header.features, raw_values["clips"])
        if catalog.features == header.features and _is_consistent(catalog):
            return catalog
    except _NewerFormatError:
        raise
    except InputError, KeyError, RecursionError, ValueError, zstd.ZstdError:
        pass
    raise DamagedStoreError("is not a valid catalog")


def require_supported_version(store_name: str, attributes: Mapping[str, Any]) -> None:
    """Raise `InputError` if the root `attributes` declare a newer format version."""
    version = attributes.get("format_version") if attributes.get("format") == "vnpipe" else 0
    if isinstance(version, Integral) and int(version) > FORMAT_VERSION:
        raise _NewerFormatError(
            f"{store_name} has format version {version}, and this vnpipe reads up to "
            f"{FORMAT_VERSION}. Upgrade vnpipe."
        )


def _encode_json(document: object) -> bytes:
    text = msgspec.json.encode(document, enc_hook=np.generic.item).decode()
    return encode_table_chunk(np.array([text], object))


def _decompress_json(data: bytes) -> memoryview:
    decompressor = zstd.ZstdDecompressor()
    limit_bytes = max(_MIN_SIZE_LIMIT_BYTES, _MAX_COMPRESSION_RATIO * len(data))
    chunk = decompressor.decompress(strip_verified_crc(data), limit_bytes)
    if not decompressor.eof:
        raise ValueError(f"the catalog is truncated, or larger than {limit_bytes} bytes")
    return memoryview(chunk)[_VLEN_HEADER_BYTES:]


def _is_consistent(catalog: Catalog) -> bool:
    """Return whether `catalog` meets the constraints that its field types cannot express."""
    features, frames = catalog.specs.keys(), catalog.recipe.frames
    variable_features = set(filter(catalog.is_variable, features))
    return (
        bool(features)
        # Feature names and table keys become paths, which must stay inside the store.
        and all(name == spec.name for name, spec in catalog.specs.items())
        and all(map(_TABLE_KEY.fullmatch, catalog.tables or {}))
        and not describe_spec_conflict(catalog)
        and all(
            clip.sizes.keys() == clip.digests.keys() <= features
            and variable_features.intersection(clip.digests) <= clip.step_counts.keys()
            and (frames == "all" or clip.length <= frames)
            for clip in catalog.clips
        )
    )
