"""The tables: the metadata and per-clip arrays that let plain zarr and xarray open a store.

They follow the Zarr v3 specification. Writing them with zarr-python would add its import time of
0.4 s to every job.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vnpipe.stores.catalog.annotations import EMPTY_ANNOTATION
from vnpipe.stores.catalog.catalog import Catalog
from vnpipe.stores.catalog.columns import build_columns
from vnpipe.stores.catalog.features.layout import FeatureLayout
from vnpipe.stores.files import encode_table_chunk
from vnpipe.stores.formats.shards import BLOSC_CONFIG

JsonObject = dict[str, Any]

ROOT_KEY = "zarr.json"

_ROWS_PER_CHUNK = 4096
_CRC_CODEC = {"name": "crc32c"}


def filter_user_attributes(
    catalog: Catalog, array_name: str, attributes: Mapping[str, Any]
) -> JsonObject:
    """Return the `attributes` of one of vnpipe's arrays that vnpipe does not write."""
    reserved = catalog.specs[array_name].array_attributes if array_name in catalog.specs else {}
    return {key: attributes[key] for key in attributes if key not in reserved}


def render_tables(
    catalog: Catalog,
    attributes: JsonObject,
    user_nodes: JsonObject,
    array_attributes: JsonObject | None = None,
) -> dict[str, bytes]:
    """Return each file by key, in a safe write order: `status` after the other arrays, root last.

    `user_nodes` is the metadata of the arrays and groups that the user added, by path.
    `array_attributes` has the attributes that the user added to vnpipe's arrays, by array name.
    """
    row_count, nodes = len(catalog.clips), dict(user_nodes)
    files: dict[str, bytes] = {}

    def add_array(name: str, metadata: JsonObject) -> None:
        metadata["attributes"] |= (array_attributes or {}).get(name, {})
        nodes[name], files[f"{name}/zarr.json"] = metadata, json.dumps(metadata).encode()

    add_array("catalog", _build_table_metadata(np.dtype("T"), [], []) | _build_key_encoding("/"))
    for name in catalog.features:
        add_array(name, _build_feature_metadata(catalog.get_array_layout(name), row_count))
    for name, values in build_columns(catalog).items():
        files |= {f"{name}/c.{index}": chunk for index, chunk in enumerate(_encode_column(values))}
        metadata = _build_table_metadata(values.dtype, [row_count], [_ROWS_PER_CHUNK])
        metadata["fill_value"] = EMPTY_ANNOTATION.get(name, metadata["fill_value"])
        add_array(name, metadata | {"dimension_names": ["clip"]})
    # Consolidated metadata puts every shape in one file, so all arrays are resized atomically.
    root = {
        "zarr_format": 3,
        "node_type": "group",
        "attributes": attributes,
        "consolidated_metadata": {"kind": "inline", "must_understand": False, "metadata": nodes},
    }
    return files | {ROOT_KEY: json.dumps(root).encode()}


def is_metadata_equivalent(data: bytes, rendered: bytes) -> bool:
    """Return whether `data` is `rendered` as zarr rewrites it, with the user's additions."""
    try:
        expected, actual = json.loads(rendered), dict(json.loads(data))
    except ValueError, TypeError, RecursionError:
        return False
    if not actual.get("consolidated_metadata"):
        expected.pop("consolidated_metadata", None)
    return len(data) != len(rendered) and _is_subset(expected, actual)  # a bit error keeps the size


def _is_subset(expected: Any, actual: Any) -> bool:
    """Return whether `actual` equals `expected`, ignoring additional object keys at any depth."""
    match expected, actual:
        case {"name": "bytes"}, {"name": "bytes"}:  # zarr omits the byte order of 8-bit types
            return True
        case dict(), dict():
            keys = expected.keys() - {"fill_value"}  # it was 0 for labels up to release 0.2.0
            return all(key in actual and _is_subset(expected[key], actual[key]) for key in keys)
        case list(), list():
            return len(expected) == len(actual) and all(
                map(_is_subset, expected, actual, strict=True)
            )
    return bool(expected == actual)


def _build_extension(name: str, **configuration: Any) -> JsonObject:
    """Return a Zarr extension object: a codec, a chunk grid or a chunk key encoding."""
    return {"name": name, "configuration": configuration}


def _build_key_encoding(separator: str) -> JsonObject:
    return {"chunk_key_encoding": _build_extension("default", separator=separator)}


def _build_bytes_codec(dtype: np.dtype[Any]) -> JsonObject:
    if dtype.kind == "T":
        return _build_extension("vlen-utf8")
    return _build_extension("bytes", endian="little")


def _build_array_metadata(
    dtype: np.dtype[Any], shape: Sequence[int], chunk_shape: Sequence[int], codecs: list[JsonObject]
) -> JsonObject:
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": shape,
        "data_type": "string" if dtype.kind == "T" else dtype.name,
        "fill_value": np.zeros(1, dtype).item(),
        "chunk_grid": _build_extension("regular", chunk_shape=chunk_shape),
        **_build_key_encoding("."),
        "codecs": codecs,
        "attributes": {},
    }


def _build_table_metadata(
    dtype: np.dtype[Any], shape: Sequence[int], chunk_shape: Sequence[int]
) -> JsonObject:
    """Return the metadata of an array whose chunks `encode_table_chunk` encodes."""
    zstd_codec = _build_extension("zstd", level=1, checksum=False)
    codecs = [_build_bytes_codec(dtype), zstd_codec, _CRC_CODEC]
    return _build_array_metadata(dtype, shape, chunk_shape, codecs)


def _build_feature_metadata(layout: FeatureLayout, row_count: int) -> JsonObject:
    """Return the metadata of an array whose shards `FeatureWriter` writes."""
    spec, dtype = layout.spec, np.dtype(layout.dtype)
    blosc = _build_extension("blosc", **BLOSC_CONFIG, shuffle="bitshuffle", typesize=dtype.itemsize)
    sharding = _build_extension(
        "sharding_indexed",
        chunk_shape=(1, *layout.chunk_shape),
        codecs=[_build_bytes_codec(dtype), blosc, _CRC_CODEC],
        index_codecs=[_build_bytes_codec(np.dtype(np.uint64)), _CRC_CODEC],
        index_location="end",
    )
    shard_shape = 1, layout.shard_steps, *layout.shape[1:]
    return _build_array_metadata(dtype, (row_count, *layout.shape), shard_shape, [sharding]) | {
        "fill_value": "NaN" if np.isnan(layout.fill_value) else dtype.type(0).item(),
        "attributes": spec.array_attributes,
        "dimension_names": ["clip", *spec.dimension_names],
    }


def _encode_column(column: NDArray[Any]) -> Iterator[bytes]:
    padded = np.concatenate([column, np.zeros(-len(column) % _ROWS_PER_CHUNK, column.dtype)])
    return map(encode_table_chunk, padded.reshape(-1, _ROWS_PER_CHUNK))
