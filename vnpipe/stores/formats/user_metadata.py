"""The metadata that the user added to a Zarr store, which rewriting its tables must preserve."""

from dataclasses import dataclass, field, replace
from typing import TypeIs

from vnpipe.stores.backends.base import ReadableBackend, StorageBackend
from vnpipe.stores.backends.directory import has_symlink
from vnpipe.stores.backends.zip_archive import ZipBackend
from vnpipe.stores.catalog.card import CARD_KEY, is_card_edited
from vnpipe.stores.catalog.catalog import Catalog
from vnpipe.stores.catalog.columns import list_array_names, list_reserved_names
from vnpipe.stores.formats.tables import ROOT_KEY, JsonObject, filter_user_attributes
from vnpipe.stores.formats.zarr_format import ZarrFormat


@dataclass(frozen=True)
class UserMetadata:
    attributes: JsonObject = field(default_factory=dict)  # of the root
    nodes: JsonObject = field(default_factory=dict)  # each array's or group's metadata, by path
    is_card_edited: bool = False
    array_attributes: JsonObject = field(default_factory=dict)  # of vnpipe's arrays, by name

    def merge_metadata(self, other: UserMetadata) -> UserMetadata:
        """Return the union of both. `other` takes precedence."""
        return UserMetadata(
            self.attributes | other.attributes,
            self.nodes | other.nodes,
            self.is_card_edited or other.is_card_edited,
            self.array_attributes | other.array_attributes,
        )


def is_listable(backend: ReadableBackend) -> TypeIs[StorageBackend | ZipBackend]:
    return isinstance(backend, StorageBackend | ZipBackend)


def list_user_keys(store: ZarrFormat, catalog: Catalog) -> list[str]:
    """Return the keys that vnpipe does not write, apart from hidden ones such as `.git/`.

    An HTTP backend cannot list files, so there this returns only the consolidated metadata's nodes.
    """
    if is_listable(store.backend):
        keys = [file.key for file in store.backend.list_files(catalog.features)]
    else:
        match store.read_metadata(ROOT_KEY):
            case {"consolidated_metadata": {"metadata": dict(nodes)}}:
                keys = [f"{path}/{ROOT_KEY}" for path in nodes]
            case _:
                keys = []
    reserved = list_reserved_names(catalog) | {CARD_KEY}
    return sorted(
        key
        for key in keys
        if key.partition("/")[0] not in reserved
        and not key.startswith(".")
        and {"", ".."}.isdisjoint(key.split("/"))
    )


def read_nodes(store: ZarrFormat, keys: list[str]) -> JsonObject:
    """Return the metadata of the arrays and groups among `keys`, by path."""
    nodes = {
        key.removesuffix(f"/{ROOT_KEY}"): metadata
        for key in keys
        if key.endswith(f"/{ROOT_KEY}")
        and not has_symlink(store.backend, key)
        and "node_type" in (metadata := store.read_metadata(key))
    }
    return {
        path: node
        for path, node in nodes.items()
        if "/" not in path or path.rpartition("/")[0] in nodes
    }


def read_user_metadata(store: ZarrFormat, catalog: Catalog) -> UserMetadata:
    reserved = replace(catalog, clips=[]).build_attributes()
    readme = store.read_optional(CARD_KEY)
    return UserMetadata(
        {key: value for key, value in store.read_attributes().items() if key not in reserved},
        read_nodes(store, list_user_keys(store, catalog)),
        bool(readme and is_card_edited(readme, catalog)),
        _read_array_attributes(store, catalog),
    )


def _read_array_attributes(store: ZarrFormat, catalog: Catalog) -> JsonObject:
    return {
        name: attributes
        for name in list_array_names(catalog)
        if not has_symlink(store.backend, key := f"{name}/{ROOT_KEY}")
        and (attributes := filter_user_attributes(catalog, name, store.read_attributes(key)))
    }
