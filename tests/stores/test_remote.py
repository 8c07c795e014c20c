"""Stores on S3 and on an HTTP server."""

import shutil
import time
from base64 import b64encode

import numpy as np
import pytest
import servers
from synthetic_videos import extract_and_open, run_cli_subprocess, write_class_directories

import vnpipe
from vnpipe import DamagedStoreError, InputError, VnpipeError
from vnpipe.stores.backends import s3 as s3_backend  # `s3` is a fixture
from vnpipe.stores.backends.base import LOCK_KEY
from vnpipe.stores.backends.directory import DirectoryBackend
from vnpipe.stores.backends.http import HttpBackend
from vnpipe.stores.backends.s3 import S3Backend


def test_an_outage_stops_the_job_and_a_rerun_completes_it(source, s3):
    reference = extract_and_open(write_class_directories(source, clips_per_class=8), size=96)[0]
    for name, job in [
        ("a", lambda url: extract_and_open(source, url, size=96)),
        ("b", lambda url: vnpipe.copy(reference.store, url, quiet=True)),
    ]:
        s3.remaining_bytes, url = reference.size_bytes // 2, f"{s3.url}/{name}.zarr"
        with pytest.raises(VnpipeError, match="Can't reach") as raised:
            job(url)
        assert not isinstance(raised.value, DamagedStoreError)
        s3.remaining_bytes = float("inf")
        assert not vnpipe.verify(url, quiet=True).damaged
        job(url)
        assert vnpipe.verify(url, quiet=True).digest == vnpipe.open_store(reference.store).digest


def test_a_listing_is_read_to_its_last_page(clips, s3):
    extract_and_open(clips, url := f"{s3.url}/a.zarr")
    backend = S3Backend(url)
    backend.delete_file("pseudo_flow/c.3.0.0.0.0")
    expected = list(backend.list_files())
    s3_backend._client().meta.events.register(  # S3's default is 1,000 keys in a page
        "provide-client-params.s3.ListObjectsV2", lambda params, **_: params.update(MaxKeys=10)
    )
    assert len(expected) > 40
    assert list(backend.list_files()) == expected
    assert extract_and_open(clips, url)[0].extracted == 1


def test_a_renewed_lock_blocks_and_an_expired_lock_is_taken_over(clips, s3):
    url = f"{s3.url}/a.zarr"
    with S3Backend(url).acquire_lock(), pytest.raises(VnpipeError, match="Another process"):
        extract_and_open(clips, url)
    with S3Backend(url).open_atomic_writer(LOCK_KEY) as file:
        file.write(b"left by a process that was killed")
    assert extract_and_open(clips, url)[0].clips == 4


def test_a_writer_whose_lock_was_taken_stops(s3):
    backend = S3Backend(url := f"{s3.url}/a.zarr")
    with backend.acquire_lock():
        with S3Backend(url).open_atomic_writer(LOCK_KEY) as file:
            file.write(b"another writer")
        time.sleep(5 * s3_backend.RENEWAL_SECONDS)
        with pytest.raises(VnpipeError, match="taken over"), backend.open_atomic_writer("a"):
            pass


def test_without_credentials_the_metadata_service_is_not_queried(s3, monkeypatch, tmp_path):
    with servers.run_server(servers.create_http_server(tmp_path)) as metadata_server:
        monkeypatch.setenv(
            "AWS_EC2_METADATA_SERVICE_ENDPOINT", f"http://127.0.0.1:{metadata_server.server_port}"
        )
        for name in "ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "EC2_METADATA_DISABLED":
            monkeypatch.delenv(f"AWS_{name}")
        assert run_cli_subprocess("info", f"{s3.url}/a.zarr").returncode in (1, 2)
    assert metadata_server.requests == []


def test_https_retries_503_responses_and_uses_the_store_cache(clips, tmp_path, monkeypatch):
    reference = extract_and_open(clips)[1]
    monkeypatch.setenv("SSL_CERT_FILE", "authority.pem")
    monkeypatch.setenv("VNPIPE_STORE_CACHE", "cache")
    with servers.start_https_server(tmp_path, "authority.pem") as server:
        url = f"https://127.0.0.1:{server.server_port}/store.zarr"
        assert vnpipe.copy(url, "b.h5", quiet=True).digest == reference.digest
        with pytest.raises(InputError, match="can only be read"):
            vnpipe.copy(reference.path, url)
        store = vnpipe.open_store(url)
        store.read("flow", 1)
        next(tmp_path.glob("cache/*/flow/c*")).write_bytes(b"corrupt")
        store.read("flow", 1)
        expected = reference.read("flow", 1)
        shutil.rmtree(reference.path / "flow")
        np.testing.assert_array_equal(store.read("flow", 1), expected)
        with pytest.raises(DamagedStoreError, match="missing"):
            store.read("flow", 2)


@pytest.mark.parametrize(
    "url", ["s3://me:hunter2@bucket/a.zarr", "https://127.0.0.1/a.zarr?key=hunter2"]
)
def test_a_secret_in_a_url_is_rejected_and_not_printed(url):
    process = run_cli_subprocess("info", url)
    assert (process.returncode, "hunter2" in process.stderr) == (2, False)


def test_s3_retries_a_stalled_body_and_sends_no_checksum_trailer(s3, monkeypatch):
    with servers.start_https_server(None, "authority.pem", servers.StallingS3Handler) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"https://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("AWS_CA_BUNDLE", "authority.pem")
        monkeypatch.setattr(s3_backend, "READ_TIMEOUT_SECONDS", 1)
        monkeypatch.setattr(
            s3_backend, "_client", s3_backend.ProcessLocal(s3_backend._create_client)
        )
        assert S3Backend(s3.url).read("a") == b"complete"
        with S3Backend(s3.url).open_atomic_writer("a") as file:
            file.write(b"data")
    upload = server.requests[-1]
    assert (upload["Content-Length"], upload["X-Amz-Trailer"]) == ("4", None)


def test_a_file_is_moved_on_disk_and_on_s3(s3, tmp_path):
    for backend in DirectoryBackend(tmp_path), S3Backend(f"{s3.url}/a.zarr"):
        with backend.open_atomic_writer("catalog/job.0") as file:
            file.write(b"new")
        backend.move_file("catalog/job.0", "flow/c.0")
        assert backend.read("flow/c.0") == b"new"
        with pytest.raises(FileNotFoundError):
            backend.move_file("catalog/job.0", "flow/c.0")


@pytest.mark.parametrize("no_proxy", ["", "127.0.0.1"])
def test_https_goes_through_the_proxy_unless_its_host_is_exempt(tmp_path, monkeypatch, no_proxy):
    (tmp_path / "redirected").mkdir()  # the server redirects to the name with a slash
    (tmp_path / "redirected/index.html").write_text("content")
    with (
        servers.start_https_server(tmp_path, "authority.pem") as server,
        servers.start_proxy(server.server_port) as proxy,
    ):
        monkeypatch.setenv("SSL_CERT_FILE", "authority.pem")
        monkeypatch.setenv("https_proxy", f"me:p%40ss@127.0.0.1:{proxy.server_port}")
        monkeypatch.setenv("no_proxy", no_proxy)
        host = f"127.0.0.1:{server.server_port}"
        assert HttpBackend(f"https://{host}").read("redirected") == b"content"
    expected = set() if no_proxy else {(host, f"Basic {b64encode(b'me:p@ss').decode()}")}
    assert set(proxy.requests) == expected


def test_an_unusable_proxy_is_reported_without_its_password(monkeypatch):
    monkeypatch.setenv("https_proxy", "socks5://me:hunter2@127.0.0.1:1")
    monkeypatch.setenv("no_proxy", "")
    with pytest.raises(InputError, match=r"^Set https_proxy to an http:// or https:// URL\.$"):
        vnpipe.open_store("https://127.0.0.1:1/a.zarr")
