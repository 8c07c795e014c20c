import os
import secrets

import pytest
import servers

from vnpipe.stores.backends import s3 as s3_backend  # `s3` is a fixture

SECRET = "secret-access-key-that-must-not-leak"


@pytest.fixture(scope="session")
def s3_port():
    with servers.run_s3_server() as port:
        yield port


@pytest.fixture
def s3(s3_port, monkeypatch):
    """A relay to an S3 server, with the `url` of a new bucket."""
    with servers.start_relay(s3_port) as relay:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        settings = {
            "ENDPOINT_URL": f"http://127.0.0.1:{relay.server_address[1]}",
            "ACCESS_KEY_ID": "tester",
            "SECRET_ACCESS_KEY": SECRET,
            "DEFAULT_REGION": "us-east-1",
            "EC2_METADATA_DISABLED": "true",
            "MAX_ATTEMPTS": "2",
            "CONFIG_FILE": os.devnull,
            "SHARED_CREDENTIALS_FILE": os.devnull,
        }
        for name, value in settings.items():
            monkeypatch.setenv(f"AWS_{name}", value)
        monkeypatch.setattr(s3_backend, "RENEWAL_SECONDS", 0.3)
        monkeypatch.setattr(
            s3_backend, "_client", s3_backend.ProcessLocal(s3_backend._create_client)
        )
        s3_backend._client().create_bucket(Bucket=(name := secrets.token_hex(8)))
        relay.url, relay.secret = f"s3://{name}", SECRET
        yield relay


@pytest.fixture(params=["a.zarr", "a.zarr.zip", "a.h5", "s3"])
def store_location(request):
    """The path or URL of a new store, in each writable format."""
    if request.param == "s3":
        return request.getfixturevalue("s3").url + "/a.zarr"
    return request.param
