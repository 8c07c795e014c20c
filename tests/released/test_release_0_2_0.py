"""Output of release 0.2.0, which every later release must open. Never regenerate the archive.

It holds synthetic videos, their store in each format, a probe run, a probe run interrupted after
epoch 3 of 6, a fusion experiment, and the values that 0.2.0 computed from them. To keep it small,
the reports are omitted and the experiment's weights are quantized to their signs.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from scores import compute_raw_scores

import vnpipe
from vnpipe.execution.devices import Device

OPTIONS = {"encoder": "encoder", "device": "cpu"}


@pytest.fixture
def expected(monkeypatch):
    float32_cpu = Device(torch.device("cpu"), torch.float32)
    monkeypatch.setattr(Device, "from_name", lambda _: float32_cpu)
    shutil.unpack_archive(Path(__file__).with_name("release-0.2.0.tar.xz"), filter="data")
    return json.loads(Path("expected.json").read_text())


def get_modification_times(directory):
    return {path: path.stat().st_mtime_ns for path in Path(directory).rglob("*.safetensors")}


@pytest.mark.parametrize("name", ["store.zarr", "store.zarr.zip", "store.h5"])
def test_a_store_opens_with_every_value(expected, name):
    result = vnpipe.verify(name, quiet=True)
    assert (result.ok, result.intact, result.digest) == (True, 8, expected["digest"])
    store = vnpipe.open_store(name)
    assert (store.clip_ids, store.labels.tolist()) == (expected["clip_ids"], expected["labels"])
    assert expected["sums"] == {
        feature: [store.read_stored(feature, index).sum() for index in range(len(store))]
        for feature in store.features
    }


@pytest.mark.parametrize("run_path", ["probe", "experiment/concat"])
def test_a_run_gives_the_same_scores(expected, run_path):
    scores = compute_raw_scores(run_path, vnpipe.open_store("store.zarr"))
    assert list(scores.values()) == pytest.approx(expected["scores"][run_path], abs=2e-4)
    assert vnpipe.evaluate(run_path, "store.h5", quiet=True)["left_out_trained_on"] == 6


def test_an_interrupted_run_resumes(expected, capsys):
    vnpipe.train("probe", "store.zarr", out="interrupted", epochs=6, lr=0.02, **OPTIONS)
    assert "Resuming after epoch 3" in capsys.readouterr().err
    scores = compute_raw_scores("interrupted", vnpipe.open_store("store.zarr"))
    assert list(scores.values()) == pytest.approx(expected["resumed_scores"], abs=2e-3)


def test_an_experiment_is_recognized_and_not_retrained(expected, blank_curves):
    modification_times = get_modification_times("experiment")
    result = vnpipe.experiment("fusion", "store.zarr", out="experiment", epochs=2, **OPTIONS)
    precisions = {cell.setting["model"]: cell.metrics["map"] for cell in result.cells}
    assert precisions == expected["cells"]
    assert get_modification_times("experiment") == modification_times
