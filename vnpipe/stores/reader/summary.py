"""Summaries of a store: the result of `info`, and the clip table."""

from collections import Counter
from collections.abc import Collection
from typing import Any

from vnpipe.stores.catalog.catalog import Catalog
from vnpipe.stores.catalog.columns import build_columns
from vnpipe.stores.catalog.records import Status
from vnpipe.stores.integrity.corruption import FeatureKey


def summarize_catalog(catalog: Catalog, corrupt_features: Collection[FeatureKey]) -> dict[str, Any]:
    statuses = Counter(catalog.get_status(clip) for clip in catalog.clips if not clip.is_tombstone)
    audio_states = [clip.audio for clip in catalog.list_readable()]
    return {
        **catalog.build_attributes(),
        "clips": statuses.total(),
        **{status.name.lower(): statuses[status] for status in Status},
        "damaged": len({row for row, _ in corrupt_features}),
        "labels": catalog.count_labels(),
        "audio": {state: audio_states.count(state) for state in ("present", "silent", "absent")},
        "concealed_clips": sum(clip.concealed_frames > 0 for clip in catalog.list_readable()),
        "arrays": {
            name: {
                "shape": [len(catalog.clips), *catalog.get_array_layout(name).shape],
                "dtype": spec.dtype,
                "size_bytes": sum(clip.sizes.get(name, 0) for clip in catalog.clips),
                "clips": sum(name in clip.digests for clip in catalog.clips),
            }
            for name, spec in catalog.specs.items()
        },
        "failures": _list_reasons(catalog.list_failures()),
        "omitted": _list_reasons(catalog.omitted),
    }


def build_clip_table(catalog: Catalog) -> Any:
    """Return the per-clip arrays as a `pandas.DataFrame`, with `clip_id` first."""
    import pandas as pd

    columns = {
        name: values.tolist() if values.dtype.kind == "T" else values
        for name, values in build_columns(catalog).items()
    }
    return pd.DataFrame({"clip_id": columns.pop("clip_id"), **columns})


def _list_reasons(reasons: dict[str, str]) -> list[dict[str, str]]:
    return [{"clip_id": clip_id, "reason": reason} for clip_id, reason in reasons.items()]
