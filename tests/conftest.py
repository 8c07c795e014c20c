import os
import shutil
from pathlib import Path
from urllib.request import getproxies

import pytest
from forked_workers import fork_worker
from hypothesis import settings
from synthetic_videos import (
    extract_and_open,
    make_panning_frames,
    write_class_directories,
    write_video,
)

import vnpipe
from vnpipe.execution.child_processes import _WorkerProcess

settings.register_profile("quick", derandomize=True, max_examples=30, deadline=None, database=None)
settings.load_profile("quick")

# The suite runs in several processes, and needs no network.
os.environ.update(OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1", AWS_EC2_METADATA_DISABLED="true")
os.environ.pop("RAY_ADDRESS", None)
os.environ["no_proxy"] = f"127.0.0.1,localhost,{getproxies().get('no', '')}"


@pytest.fixture(scope="session", autouse=True)
def _temporary_cache_directory(tmp_path_factory):
    os.environ["VNPIPE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def _forked_workers():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_WorkerProcess, "_spawn_process", fork_worker)
        yield


@pytest.fixture(autouse=True)
def _temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def source(tmp_path):
    (tmp_path / "videos").mkdir()
    return tmp_path / "videos"


@pytest.fixture
def clips(source):
    """Two short clips of each class."""
    return write_class_directories(source)


@pytest.fixture
def blank_curves(monkeypatch):
    """Build each report's line plots, but skip their rendering, which dominates a short run."""
    from vnpipe.reports import plots

    encode_svg = plots._encode_svg
    blank = "data:image/svg+xml,<svg xmlns='http://www.w3.org/2000/svg' width='1' height='1'/>"
    monkeypatch.setattr(
        plots, "_encode_svg", lambda axes: blank if axes.lines else encode_svg(axes)
    )


@pytest.fixture(scope="session")
def real_data():
    if "VNPIPE_TEST_DATA" not in os.environ:
        pytest.skip("VNPIPE_TEST_DATA is not set")
    return Path(os.environ["VNPIPE_TEST_DATA"])


@pytest.fixture(scope="session")
def learnable_store(tmp_path_factory):
    """80 synthetic clips of unrelated images that pan: quickly if violent, slowly if not."""
    root = tmp_path_factory.mktemp("learnable")
    for n in range(80):
        speed = (-1) ** (n // 2) * (4 if n % 2 else 1)
        directory = root / "videos" / ("fight" if n % 2 else "normal")
        write_video(directory / f"{n}.mp4", make_panning_frames(7, speed, seed=n))
    return extract_and_open(root / "videos", root / "pans.zarr")[1]


@pytest.fixture(scope="session")
def trained_run(learnable_store, tmp_path_factory):
    out = tmp_path_factory.mktemp("runs") / "run"
    return vnpipe.train(
        "violencenet", learnable_store.path, out=out, epochs=12, folds=2, quiet=True
    )


@pytest.fixture(scope="session")
def tiny_encoder(tmp_path_factory):
    """A hub-style model directory with a small ResNet of seeded random weights."""
    import torch
    from transformers import ResNetConfig, ResNetModel

    torch.manual_seed(0)
    directory = tmp_path_factory.mktemp("encoder")
    config = ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 8, 16, 16], depths=[1] * 4, layer_type="basic"
    )
    ResNetModel(config).save_pretrained(directory)
    return directory


@pytest.fixture(scope="session")
def browser():
    from playwright.sync_api import sync_playwright

    executable = shutil.which("chromium") or shutil.which("chromium-browser")
    if executable is None and "CI" not in os.environ:
        pytest.skip("Chromium is not on PATH")
    flags = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=flags)


@pytest.fixture
def visit(browser):
    """A function that opens a page, and checks that it is self-contained and its images load."""
    page, requests = browser.new_page(), []
    page.on("request", lambda request: requests.append(request.url))

    def open_page(path):
        page.goto(Path(path).absolute().as_uri())
        assert [url for url in requests if not url.startswith("data:")] == [page.url]
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        assert page.locator("script").count() == 0
        return page

    yield open_page
    page.close()
