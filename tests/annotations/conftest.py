import pytest
from inline_jobs import patch_executor


@pytest.fixture(autouse=True)
def _inline_executor(monkeypatch):
    patch_executor(monkeypatch)
