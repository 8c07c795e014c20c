"""The `StoreFormat` of a Zarr store, on any storage backend."""

import json
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import xxhash
from numpy.typing import NDArray

from vnpipe.errors import DamagedCatalogError, DamagedStoreError, NotAStoreError
from vnpipe.stores.backends.base import ReadableBackend
from vnpipe.stores.catalog.card import CARD_KEY
from vnpipe.stores.catalog.catalog import (
    ANNOTATIONS_KEY,
    BACKUP_ANNOTATIONS_KEY,
    BACKUP_CATALOG_KEY,
    CATALOG_KEY,
    Catalog,
)
from vnpipe.stores.catalog.features.layout import FeatureLayout
from vnpipe.stores.catalog.serialization import (
    decode_catalog,
    load_annotations,
    require_supported_version,
)
from vnpipe.stores.files import CRC_BYTES, strip_verified_crc
from vnpipe.stores.formats import shards
from vnpipe.stores.formats.journal import JournalOverlay, list_temporary_keys, read_journal
from vnpipe.stores.formats.tables import ROOT_KEY, JsonObject, is_metadata_equivalent, render_tables


class ZarrFormat:
    def __init__(self, backend: ReadableBackend) -> None:
        self.backend = backend
        self.shard_backend = JournalOverlay(backend, {})  # matches the catalog that was last read

    def __str__(self) -> str:
        return str(self.backend)

    def read_catalog(self, *, allow_backup: bool = False) -> Catalog:
        has_marker, decode = self.has_format_marker(), partial(decode_catalog, str(self))
        try:
            catalog = self._decode_file(decode, CATALOG_KEY, BACKUP_CATALOG_KEY, allow_backup)
        except DamagedCatalogError:
            keys = CATALOG_KEY, BACKUP_CATALOG_KEY
            if has_marker or any(self.read_optional(key) is not None for key in keys):
                raise
            raise NotAStoreError(f"{self} is not a vnpipe store.") from None
        if catalog.format_version > 1:
            load = partial(load_annotations, catalog)
            self._decode_file(load, ANNOTATIONS_KEY, BACKUP_ANNOTATIONS_KEY, allow_backup)
        replacements = read_journal(self.backend) if catalog.tables is None else []
        self.shard_backend = JournalOverlay(
            self.backend, list_temporary_keys(replacements, catalog)
        )
        return catalog

    def _decode_file[Result](
        self, decode: Callable[[bytes], Result], key: str, backup_key: str, allow_backup: bool
    ) -> Result:
        for candidate in [key, backup_key] if allow_backup else [key]:
            with suppress(DamagedStoreError):
                return decode(self.read_optional(candidate) or b"")
        advice = "Copy the store again." if allow_backup else f"Run `vnpipe verify {self}`."
        raise DamagedCatalogError(f"{self}: {key} is missing or damaged. {advice}", key)

    def has_format_marker(self) -> bool:
        """Return whether the root attributes mark a vnpipe store. Raise for a newer version."""
        attributes = self.read_attributes()
        require_supported_version(str(self), attributes)
        return attributes.get("format") == "vnpipe"

    def read_catalog_checksum(self) -> bytes:
        return self.read_optional(CATALOG_KEY, -CRC_BYTES) or b""

    def find_changed_tables(self, catalog: Catalog) -> list[str]:
        changed_keys = [
            key
            for key, digest in (catalog.tables or {}).items()
            if key != CARD_KEY
            and xxhash.xxh3_128_hexdigest(self.read_optional(key) or b"") != digest
        ]
        rendered = render_tables(catalog, catalog.build_attributes(), {}) if changed_keys else {}
        if catalog.tables and catalog.format_version > 1:
            try:  # this file may hold the digests, so it has none itself
                strip_verified_crc(self.read_optional(BACKUP_ANNOTATIONS_KEY) or b"")
            except DamagedStoreError:
                changed_keys.append(BACKUP_ANNOTATIONS_KEY)
        return [
            key
            for key in changed_keys
            if not (key.endswith(ROOT_KEY) and key in rendered)
            or not is_metadata_equivalent(self.read_optional(key) or b"", rendered[key])
        ]

    def read_column(self, name: str, row_count: int) -> list[Any] | None:
        from vnpipe.stores.formats.plain_zarr import read_column

        return read_column(self.backend, name, row_count)

    def read_chunks(
        self, layout: FeatureLayout, row: int, first_chunk: int, out: NDArray[Any]
    ) -> None:
        shards.read_chunks(self.shard_backend, layout, row, first_chunk, out)

    def read_optional(self, key: str, start: int = 0) -> bytes | None:
        """Return the bytes of `key` from `start` on, or None if it is missing or corrupt."""
        try:
            return self.backend.read(key, start)
        except FileNotFoundError, DamagedStoreError:
            return None

    def read_metadata(self, key: str) -> JsonObject:
        """Return the JSON object at `key`, or {} if there is none."""
        try:
            return dict(json.loads(self.read_optional(key) or b""))
        except ValueError, TypeError, RecursionError:
            return {}

    def read_attributes(self, key: str = ROOT_KEY) -> JsonObject:
        attributes = self.read_metadata(key).get("attributes")
        return attributes if isinstance(attributes, dict) else {}
