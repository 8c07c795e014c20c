"""The backend for a store on S3 or an S3-compatible server. The standard AWS settings apply."""

import math
import os
import secrets
import tempfile
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

import botocore.session
import urllib3
from botocore import UNSIGNED, exceptions
from botocore.config import Config

from vnpipe.errors import VnpipeError
from vnpipe.stores.backends.base import LOCK_KEY, FileInfo, ProcessLocal, format_range_header

RENEWAL_SECONDS = 5.0  # the lock's holder rewrites it at this interval
_EXPIRY_INTERVAL_COUNT = 6  # a lock expires after this many intervals without a change
READ_TIMEOUT_SECONDS = 20.0
_MAX_ATTEMPTS = 6
_MAX_SPOOLED_BYTES = 64 << 20
_BODY_ERRORS = (
    exceptions.ResponseStreamingError,
    exceptions.IncompleteReadError,
    exceptions.ReadTimeoutError,
    exceptions.FlexibleChecksumError,
    urllib3.exceptions.SSLError,  # botocore does not wrap it once the body has started
)


class _PreconditionFailedError(VnpipeError):
    """A conditional write failed, because the object's ETag was not the expected one."""


def _create_client() -> Any:
    session = botocore.session.get_session()
    # With no credentials, botocore would query the instance metadata service. That is opt-in.
    if os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() != "false":
        session.get_component("credential_provider").remove("iam-role")
    attempts = session.get_config_variable("max_attempts") or _MAX_ATTEMPTS
    config = Config(
        defaults_mode="standard",  # "auto" also queries the metadata service
        retries={"mode": "standard", "total_max_attempts": attempts},
        read_timeout=READ_TIMEOUT_SECONDS,
        request_checksum_calculation="when_required",  # several servers reject checksum trailers
        max_pool_connections=32,
        signature_version=None if session.get_credentials() else UNSIGNED,
    )
    return session.create_client("s3", config=config)


_client = ProcessLocal(_create_client)


class S3Backend:
    def __init__(self, url: str) -> None:
        self._url = url.rstrip("/")
        self._bucket, _, self._prefix = f"{self._url}/".partition("://")[2].partition("/")
        self._has_lost_lock = False

    def __str__(self) -> str:
        return self._url

    def read(self, key: str, start: int = 0, stop: int | None = None) -> bytes:
        range_option = {"Range": format_range_header(start, stop)} if start or stop else {}
        with self._translate_errors():
            # botocore retries a request, but not a response body that stalls.
            for _ in range(_MAX_ATTEMPTS - 1):
                with suppress(*_BODY_ERRORS):
                    return self._get_object(key, range_option)
            return self._get_object(key, range_option)

    @contextmanager
    def open_atomic_writer(self, key: str, *, durable: bool = False) -> Iterator[IO[bytes]]:
        with tempfile.SpooledTemporaryFile(_MAX_SPOOLED_BYTES) as file:
            yield file
            self._require_lock()
            file.seek(0)
            self._call_client("put_object", key, Body=file)

    def list_files(self, skipped: Collection[str] = ()) -> Iterator[FileInfo]:
        with self._translate_errors():
            pages = _client().get_paginator("list_objects_v2")
            for page in pages.paginate(Bucket=self._bucket, Prefix=self._prefix):
                for item in page.get("Contents", []):
                    if not item["Key"].endswith("/"):  # web consoles' directory placeholder
                        modified_ns = round(item["LastModified"].timestamp() * 1e9)
                        yield FileInfo(
                            item["Key"].removeprefix(self._prefix), item["Size"], modified_ns
                        )

    def delete_file(self, key: str) -> None:
        self._require_lock()
        self._call_client("delete_object", key)

    def move_file(self, source_key: str, target_key: str) -> None:
        self._require_lock()
        source = {"Bucket": self._bucket, "Key": self._prefix + source_key}
        self._call_client("copy_object", target_key, CopySource=source)
        self.delete_file(source_key)

    def get_free_bytes(self) -> float:
        return math.inf

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        holder, released = secrets.token_hex(16), threading.Event()
        etag = self._wait_for_lease(holder)

        def renew_periodically(etag: str) -> None:
            while not released.wait(RENEWAL_SECONDS) and not self._has_lost_lock:
                with suppress(VnpipeError):  # in an outage, the job's own writes report it
                    etag = self._renew_lock(holder, etag)

        renewal_thread = threading.Thread(target=renew_periodically, args=[etag], daemon=True)
        renewal_thread.start()
        try:
            yield
        finally:
            released.set()
            renewal_thread.join()
            with suppress(VnpipeError):
                self.delete_file(LOCK_KEY)

    def _require_lock(self) -> None:
        if self._has_lost_lock:
            raise VnpipeError(f"Another process has taken over the lock of {self}. Stopping.")

    def _wait_for_lease(self, holder: str) -> str:
        """Write the lock for `holder`, and return its ETag.

        An existing lock has expired if it stops changing, so no clock synchronization is needed.
        """
        initial_state = self._read_lock_state()
        lock_deadline = time.monotonic() + _EXPIRY_INTERVAL_COUNT * RENEWAL_SECONDS
        state = initial_state
        while state and state == initial_state and time.monotonic() < lock_deadline:
            time.sleep(RENEWAL_SECONDS / 5)
            state = self._read_lock_state()
        if state in (initial_state, None):
            with suppress(_PreconditionFailedError):
                return self._write_lock(holder, state and state[0])
        raise VnpipeError(f"Another process is writing {self}. Wait for it to finish.")

    def _renew_lock(self, holder: str, etag: str) -> str:
        try:
            return self._write_lock(holder, etag)
        except _PreconditionFailedError, FileNotFoundError:
            # An earlier renewal may have succeeded although its response was lost.
            state = self._read_lock_state()
            self._has_lost_lock = state is None or state[1] != holder
            return state[0] if state else etag

    def _read_lock_state(self) -> tuple[str, str] | None:
        """Return the lock's ETag and holder, or None if there is no lock."""
        try:
            response = self._call_client("head_object", LOCK_KEY)
        except FileNotFoundError:
            return None
        metadata = {name.lower(): value for name, value in response["Metadata"].items()}
        return response["ETag"], metadata.get("holder", "")

    def _write_lock(self, holder: str, expected_etag: str | None) -> str:
        condition = {"IfMatch": expected_etag} if expected_etag else {"IfNoneMatch": "*"}
        body, metadata = secrets.token_hex(16), {"holder": holder}
        response = self._call_client(
            "put_object", LOCK_KEY, Body=body, Metadata=metadata, **condition
        )
        return str(response["ETag"])

    def _get_object(self, key: str, range_option: dict[str, str]) -> bytes:
        return bytes(self._call_client("get_object", key, **range_option)["Body"].read())

    def _call_client(self, method: str, key: str, **options: Any) -> Any:
        with self._translate_errors():
            return getattr(_client(), method)(
                Bucket=self._bucket, Key=self._prefix + key, **options
            )

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Convert botocore's errors. Their messages are dropped: they may contain a credential."""
        try:
            yield
        except exceptions.ClientError as error:
            code = error.response.get("Error", {}).get("Code")
            if code in ("NoSuchKey", "404", "InvalidRange"):
                raise FileNotFoundError(code) from None
            is_conflict = code in ("PreconditionFailed", "ConditionalRequestConflict")
            raise (_PreconditionFailedError if is_conflict else VnpipeError)(
                f"S3 returned {code} for {self}. Check the bucket's name and your AWS settings."
            ) from None
        except (exceptions.BotoCoreError, urllib3.exceptions.HTTPError) as error:
            raise VnpipeError(
                f"Can't reach {self} ({type(error).__name__}). Check the server and your AWS "
                "settings, and run the command again."
            ) from None
