"""Verifying that the nodes of a cluster share one storage location."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from socket import gethostname

from vnpipe.errors import VnpipeError
from vnpipe.stores.backends.base import StorageBackend


@dataclass(frozen=True)
class StorageSentinel:
    """A random token written at `key`. A node's local directory with the same path lacks it."""

    backend: StorageBackend
    key: str
    token: bytes

    @property
    def job_id(self) -> str:
        return self.token.hex()

    def is_visible(self) -> bool:
        try:
            return self.backend.read(self.key) == self.token
        except FileNotFoundError:
            return False

    def require_visible(self) -> None:
        """Raise `VnpipeError` if not visible. Each task calls this, since nodes may join late."""
        if not self.is_visible():
            raise VnpipeError(
                f"{gethostname()} does not see {self.backend}, which every node must share."
            )


@contextmanager
def write_sentinel(backend: StorageBackend, key: str) -> Iterator[StorageSentinel]:
    """Write a new token at `key`, and delete it when the block exits."""
    sentinel = StorageSentinel(backend, key, secrets.token_bytes(16))
    with backend.open_atomic_writer(key) as file:
        file.write(sentinel.token)
    try:
        yield sentinel
    finally:
        with suppress(VnpipeError):
            backend.delete_file(key)
