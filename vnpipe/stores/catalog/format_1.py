"""Reads a catalog of format 1, which releases up to 0.2.0 wrote, as one of the current format."""

import re
from collections.abc import Iterable

import msgspec

from vnpipe.stores.catalog.catalog import Catalog
from vnpipe.stores.catalog.features.standard import build_standard_specs

_RANGE_START = re.compile(r"#t=([^,]+)")


class _RecordRevision(msgspec.Struct):
    revision: int = 1  # of release 0.2.0


def upgrade_catalog(catalog: Catalog, features: Iterable[str], records_json: msgspec.Raw) -> None:
    """Fill in what format 1 did not record: the specs, and each clip's revision and time range."""
    specs = build_standard_specs(catalog.recipe)
    catalog.specs = {name: specs[name] for name in features}
    if "0.1.0" not in catalog.versions.get("vnpipe", "").split():  # revision 0, the default
        revisions = msgspec.json.decode(records_json, type=list[_RecordRevision])
        for clip, stored in zip(catalog.clips, revisions, strict=True):
            clip.revision = stored.revision
    for clip in catalog.clips:
        range_start = _RANGE_START.search(clip.source_hash)
        skipped_frames = (clip.source_frames - clip.length) // 2 * (catalog.recipe.fit == "center")
        clip.start_seconds = float(range_start[1] if range_start else 0)
        clip.start_seconds += skipped_frames * clip.frame_interval
        clip.end_seconds = clip.start_seconds + clip.length * clip.frame_interval
