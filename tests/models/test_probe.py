import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import vnpipe
from vnpipe import InputError
from vnpipe.models.encoders.encoder import Encoder


def test_the_probe_learns_caches_encodings_and_copies_its_encoder(
    learnable_store, small_image_encoder, monkeypatch
):
    encoder_directory = shutil.copytree(small_image_encoder, "local_encoder")
    options = {"encoder": encoder_directory, "quiet": True}
    first_run = vnpipe.train("probe", learnable_store.path, **options)
    assert first_run.metrics["accuracy"] > 0.9

    monkeypatch.setattr(Encoder, "_load_network", None)  # a cache miss now raises
    second_run = vnpipe.train("probe", learnable_store.path, seed=1, epochs=2, **options)
    assert second_run.path.name == "probe-pans-2"
    shutil.rmtree(encoder_directory)
    metrics = vnpipe.evaluate(first_run.path, learnable_store.path)
    assert metrics["accuracy"] == first_run.metrics["accuracy"]


def test_an_unsafe_incomplete_or_missing_encoder_is_rejected(learnable_store, tiny_encoder):
    torch.save({}, "weights.pt")
    weights_path = shutil.copytree(tiny_encoder, "incomplete") + "/model.safetensors"
    save_file(dict(list(load_file(tiny_encoder / "model.safetensors").items())[3:]), weights_path)
    for name, message in (
        ("weights.pt", "not a state dict"),
        ("incomplete", "lacks weights"),
        ("no/such", "hub"),
    ):
        with pytest.raises(InputError, match=message):
            vnpipe.train("probe", learnable_store.path, encoder=name)
