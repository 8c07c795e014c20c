"""The redo journal, which makes the replacement of a stored feature atomic.

1. A worker writes the new shards under temporary keys.
2. The writer lists them in the journal.
3. The writer commits the catalog, with the new digest.
4. The writer moves the shards to their final keys, and deletes the journal.

An entry is committed if the catalog has its digest. If a job is killed during step 4, readers use
the temporary keys of the committed entries, and the next writer moves the remaining shards.
"""

from collections.abc import Iterable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from typing import IO, Annotated

import msgspec

from vnpipe.errors import DamagedStoreError
from vnpipe.stores.backends.base import (
    JOB_PREFIX,
    ReadableBackend,
    StorageBackend,
    WritableBackend,
)
from vnpipe.stores.catalog.catalog import Catalog

JOURNAL_KEY = f"{JOB_PREFIX}journal"


class Replacement(msgspec.Struct, frozen=True):
    """A journal entry: the feature of one row that a job has written under temporary keys."""

    job_id: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{1,64}\Z")]  # part of a file name
    row: Annotated[int, msgspec.Meta(ge=0)]
    feature: str
    digest: str
    layout_signature: str = ""  # set if the same values may be stored in another layout

    def is_committed(self, catalog: Catalog) -> bool:
        if self.row >= len(catalog.clips):
            return False
        clip = catalog.clips[self.row]
        return clip.digests.get(self.feature) == self.digest and self.layout_signature in (
            "",
            catalog.get_layout(self.feature, clip).signature,
        )


@dataclass(frozen=True)
class ReplacementBackend:
    """Writes files under temporary keys, so that the files they replace stay until a commit."""

    backend: WritableBackend
    job_id: str

    def open_atomic_writer(
        self, key: str, *, durable: bool = False
    ) -> AbstractContextManager[IO[bytes]]:
        return self.backend.open_atomic_writer(
            _format_temporary_key(self.job_id, key), durable=durable
        )


@dataclass(frozen=True)
class JournalOverlay:
    """Reads a committed shard from its temporary key, until it has been moved."""

    backend: ReadableBackend
    temporary_keys: dict[str, str]  # by final key

    def read(self, key: str, start: int = 0, stop: int | None = None) -> bytes:
        if key in self.temporary_keys:
            with suppress(FileNotFoundError):
                return self.backend.read(self.temporary_keys[key], start, stop)
        return self.backend.read(key, start, stop)


def write_journal(backend: WritableBackend, replacements: list[Replacement]) -> None:
    with backend.open_atomic_writer(JOURNAL_KEY, durable=True) as file:
        file.write(msgspec.json.encode(replacements))


def read_journal(backend: ReadableBackend) -> list[Replacement]:
    """Return the entries, or none if the journal is missing or corrupt."""
    try:
        return msgspec.json.decode(backend.read(JOURNAL_KEY), type=list[Replacement])
    except FileNotFoundError, DamagedStoreError, ValueError, RecursionError:
        return []


def list_temporary_keys(replacements: Iterable[Replacement], catalog: Catalog) -> dict[str, str]:
    """Return the temporary key of each shard that `catalog` has committed, by final key."""
    return {
        key: _format_temporary_key(replacement.job_id, key)
        for replacement in replacements
        if replacement.is_committed(catalog)
        for key in catalog.list_shard_keys(replacement.row, replacement.feature)
    }


def apply_journal(
    backend: StorageBackend, replacements: Iterable[Replacement], catalog: Catalog
) -> None:
    """Move the committed shards to their final keys, and delete the journal. It is idempotent."""
    for key, temporary_key in list_temporary_keys(replacements, catalog).items():
        with suppress(FileNotFoundError):  # already moved
            backend.move_file(temporary_key, key)
    backend.delete_file(JOURNAL_KEY)


def _format_temporary_key(job_id: str, key: str) -> str:
    """The job id keeps a reader of one job's journal from reading a later job's shards."""
    return f"{JOB_PREFIX}{job_id}.{key.replace('/', '.')}"
