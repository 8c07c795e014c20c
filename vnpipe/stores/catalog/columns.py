"""The per-clip arrays, and the names that a store's arrays take."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from vnpipe.errors import InputError
from vnpipe.stores.catalog.catalog import Catalog
from vnpipe.stores.catalog.features.specs import FeatureSpec
from vnpipe.stores.catalog.features.standard import STANDARD_FEATURES, sort_feature_names
from vnpipe.stores.catalog.records import ClipRecord

# By dtype. Each is named by the serialized key of its `ClipRecord` field.
_COLUMN_TYPES = {
    "int8": ("label", "audio_label", "visual_label"),
    "int32": ("length", "source_frames", "width", "height", "concealed_frames", "skipped_packets"),
    "float64": ("frame_rate", "frame_interval"),
    # NumPy's StringDType
    "T": ("clip_id", "category", "group", "split", "audio", "source_hash", "error"),
}
_FIELD_NAME_BY_KEY = {field.encode_name: field.name for field in msgspec.structs.fields(ClipRecord)}
_CATALOG_NAMES = ("catalog", "catalog_annotations")  # the second is HDF5's


def build_columns(catalog: Catalog) -> dict[str, NDArray[Any]]:
    """Return the per-clip arrays by name, each of shape (clip count,)."""
    clips = [clip.apply_annotations() for clip in catalog.clips]
    columns = {
        key: np.array([getattr(clip, _FIELD_NAME_BY_KEY[key]) for clip in clips], dtype)
        for dtype, keys in _COLUMN_TYPES.items()
        for key in keys
    }
    if catalog.format_version == 1:
        del columns["category"]
    for name in catalog.features:
        columns[f"{name}_digest"] = np.array([clip.digests.get(name, "") for clip in clips], "T")
        if catalog.is_variable(name):
            step_counts = [clip.step_counts[name] if name in clip.digests else 0 for clip in clips]
            columns[f"{name}_steps"] = np.array(step_counts, "int32")
    return columns | {"status": np.array([catalog.get_status(clip) for clip in clips], "int8")}


def list_array_names(catalog: Catalog) -> list[str]:
    """Return the names of the features and per-clip arrays."""
    return [*catalog.features, *build_columns(replace(catalog, clips=[]))]


def list_reserved_names(catalog: Catalog) -> set[str]:
    """Return the top-level names that vnpipe writes for `catalog`. All others are the user's."""
    return {"zarr.json", *_CATALOG_NAMES, *list_array_names(catalog)}


def add_specs(catalog: Catalog, specs: Iterable[FeatureSpec]) -> None:
    """Add `specs` to `catalog`, replacing those of the same names. Raise if they conflict."""
    specs_by_name = catalog.specs | {spec.name: spec for spec in specs}
    specs_by_name = {name: specs_by_name[name] for name in sort_feature_names(specs_by_name)}
    if conflict := describe_spec_conflict(replace(catalog, specs=specs_by_name)):
        raise InputError(conflict)
    catalog.specs = specs_by_name


def describe_spec_conflict(catalog: Catalog) -> str:
    """Return why the arrays of `catalog` cannot exist together, or ""."""
    names = Counter([*_CATALOG_NAMES, "status", *STANDARD_FEATURES])
    names.update(key for keys in _COLUMN_TYPES.values() for key in keys)
    sizes: dict[str, tuple[object, str]] = {}  # with the feature that first used each dimension
    for name, spec in catalog.specs.items():
        is_standard = name in STANDARD_FEATURES and spec.provenance.extractor == name
        names.update([f"{name}_digest", f"{name}_steps", *([] if is_standard else [name])])
        if duplicates := [key for key, count in names.items() if count > 1]:
            return f"A feature can't be named {name}: a store has an array named {duplicates[0]}."
        # xarray opens no array of a store in which one dimension has two sizes.
        steps = name if spec.has_own_step_counts else spec.timing
        for dimension, size in zip(spec.dimension_names, [steps, *spec.step_shape], strict=True):
            expected_size, other_name = sizes.setdefault(dimension, (size, name))
            if size != expected_size:
                return f"{name} and {other_name} differ in their dimension {dimension}. Rename it."
    return ""
