"""A subset of a store's clips and features, as the source of a copy."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any, Self

from numpy.typing import NDArray

from vnpipe.console import Console, format_count, format_names
from vnpipe.errors import DamagedStoreError, InputError, VnpipeError
from vnpipe.stores.backends.base import WritableBackend
from vnpipe.stores.catalog.card import list_sharing_warnings
from vnpipe.stores.catalog.catalog import Catalog
from vnpipe.stores.formats.base import StoreFormat
from vnpipe.stores.transfer.feature_sources import FeatureSource, StoredFeature


@dataclass(frozen=True)
class CopyOptions:
    """The filters of `vnpipe copy`. An empty tuple selects everything."""

    features: tuple[str, ...] = ()
    splits: tuple[str, ...] = ()
    labels: tuple[int, ...] = ()

    @property
    def has_filter(self) -> bool:
        return bool(self.features or self.splits or self.labels)


_NO_FILTERS = CopyOptions()
ABSENT_ROW = -1  # in `source_rows`, for a clip that comes from another store


@dataclass(frozen=True)
class StoreSelection:
    """Some rows and features of `source`, and the catalog of a store that contains only those."""

    source: StoreFormat
    source_rows: list[int]  # for each row of `catalog`
    catalog: Catalog
    # The features that are not in `source` as `catalog` describes them, by clip id and name.
    overrides: Mapping[tuple[str, str], FeatureSource] = field(default_factory=dict)
    other_sources: tuple[StoreFormat, ...] = ()  # the stores that `overrides` reads

    @classmethod
    def from_catalog(
        cls, source: StoreFormat, catalog: Catalog, options: CopyOptions = _NO_FILTERS
    ) -> Self:
        """Select the clips and features of `catalog` that match `options`."""
        if missing_features := set(options.features) - set(catalog.features):
            raise InputError(
                f"{source} has no {format_names(sorted(missing_features))}, only "
                f"{', '.join(catalog.features)}."
            )
        specs = {
            name: spec
            for name, spec in catalog.specs.items()
            if not options.features
            or name in options.features
            or (name == "timestamps" and catalog.recipe.frames == "all")
        }
        annotated_clips = [clip.apply_annotations() for clip in catalog.clips]
        rows = [
            row
            for row, clip in enumerate(annotated_clips)
            if (clip.split in options.splits or not options.splits)
            and (clip.label in options.labels or not options.labels)
        ]
        if not rows:
            splits = ", ".join(sorted({clip.split for clip in annotated_clips} - {""})) or "none"
            raise InputError(f"{source} has no clip of that split and label. Its splits: {splits}.")
        clips = [copy(catalog.clips[row]) for row in rows]
        for clip in clips:  # this also gives each copy its own dictionaries
            clip.invalidate_features(*catalog.specs.keys() - specs.keys())
        omitted = {} if options.has_filter else catalog.omitted
        catalog = replace(catalog, specs=specs, clips=clips, tables=None, omitted=omitted)
        return cls(source, rows, catalog)

    def select_finished(self) -> Self:
        """Omit the failed clips, which plain zarr and h5py would read as zeros."""
        catalog = self.catalog
        advice = ""
        if complete_features := catalog.list_complete_features():
            advice = f" Or copy what every clip has, with --features {','.join(complete_features)}."
        if pending := catalog.list_pending():
            raise VnpipeError(
                f"{self.source} has {format_count(len(pending), 'unfinished clip')}: "
                f"{format_names([clip.clip_id for clip in pending])}. Run its `extract` or `copy` "
                f"again first.{advice if all(clip.digests for clip in pending) else ''}"
            )
        rows = [row for row, clip in enumerate(catalog.clips) if catalog.is_finished(clip)]
        if not rows:
            raise InputError(f"{self.source} has no finished clip to copy.{advice}")
        clips = [catalog.clips[row] for row in rows]
        missing_reasons = {
            clip.clip_id: f"it has no {', '.join(catalog.features)}"
            for clip in catalog.clips
            if clip.feature_errors and not clip.digests
        }
        omitted = catalog.omitted | missing_reasons | catalog.list_failures()
        for clip in clips:
            clip.error = ""
            omitted.pop(clip.clip_id, None)
        return replace(
            self,
            source_rows=[self.source_rows[row] for row in rows],
            catalog=replace(catalog, clips=clips, omitted=omitted),
        )

    def align_rows(self, target_catalog: Catalog) -> Self:
        """Reorder the clips so that those of a previous copy keep their rows in the target."""
        remaining = {
            clip.clip_id: (row, clip)
            for row, clip in zip(self.source_rows, self.catalog.clips, strict=True)
        }
        aligned = []
        for clip in target_catalog.clips:
            if clip.clip_id in remaining:
                aligned.append(remaining.pop(clip.clip_id))
            elif clip.error and not clip.digests:  # release 0.2.0 copied failed rows too
                aligned.append((0, clip))
        rows, clips = zip(*aligned, *remaining.values(), strict=True)
        catalog = replace(self.catalog, clips=list(clips))
        return replace(self, source_rows=list(rows), catalog=catalog)

    def list_overridden_features(self) -> dict[int, list[str]]:
        """Return the features that are not copied from `source` as they are, by row."""
        return {
            row: names
            for row, clip in enumerate(self.catalog.clips)
            if (names := [name for name in clip.digests if (clip.clip_id, name) in self.overrides])
        }

    def get_source(self, row: int, feature: str) -> FeatureSource:
        clip = self.catalog.clips[row]
        if (clip.clip_id, feature) in self.overrides:
            return self.overrides[clip.clip_id, feature]
        layout = self.catalog.get_layout(feature, clip)
        return StoredFeature(self.source, layout, self.source_rows[row], clip.digests[feature])

    def iter_blocks(self, row: int, feature: str) -> Iterator[NDArray[Any]]:
        """Yield the steps of one clip's `feature` in blocks, then verify their digest."""
        layout = self.catalog.get_layout(feature, self.catalog.clips[row])
        return self.get_source(row, feature).iter_blocks(layout)

    def write_shards(self, target: WritableBackend, row: int, feature: str) -> int:
        """Write one clip's `feature`, and return its size in bytes."""
        layout = self.catalog.get_layout(feature, self.catalog.clips[row])
        return self.get_source(row, feature).write_shards(target, layout, row)

    def report_sharing_warnings(self, console: Console) -> None:
        messages = list_sharing_warnings(self.catalog)
        for message in messages:
            if message is messages[-1] and self.catalog.origin.forbids_sharing:
                console.report_warning(message)
            else:
                console.print_message(message)

    def copy_clip(
        self, write_feature: Callable[[int, str], int], row: int, features: Collection[str]
    ) -> dict[str, int]:
        """Call `write_feature(row, name)` for each feature, and return the sizes in bytes."""
        with self.report_corruption(row):
            return {name: write_feature(row, name) for name in features}

    @contextmanager
    def report_corruption(self, row: int) -> Iterator[None]:
        """Name the clip in the error, if the block reads a corrupt or missing feature."""
        try:
            yield
        except DamagedStoreError, FileNotFoundError:
            raise self.make_corruption_error([self.catalog.clips[row].clip_id]) from None

    def make_corruption_error(self, names: list[str]) -> DamagedStoreError:
        commands = (f"`vnpipe verify {store}`" for store in (self.source, *self.other_sources))
        return DamagedStoreError(
            f"{format_names(names)} failed verification during the copy. "
            f"Run {' and '.join(commands)}, repair any damage, and run this command again."
        )
