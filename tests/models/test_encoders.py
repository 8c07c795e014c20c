import json
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
import timm
import torch
import transformers
from safetensors.torch import load_file, save_file
from synthetic_videos import extract_and_open, write_class_directories

import vnpipe
from vnpipe import InputError
from vnpipe.execution.devices import Device
from vnpipe.models.encoders.encoder import Encoder
from vnpipe.models.runs import read_json, write_json
from vnpipe.pipeline.extractors.encoders.files import find_encoder
from vnpipe.pipeline.extractors.encoders.preprocessing import get_image_size, get_normalization

CPU = Device(torch.device("cpu"), torch.float32)
TINY_TRANSFORMER = {
    "hidden_size": 12,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 8,
}
TINY_VISION = {**TINY_TRANSFORMER, "image_size": 32, "patch_size": 16}


def make_images(count, size):
    return np.random.default_rng(0).integers(0, 256, (count, 3, size, size), np.uint8)


def load_encoder(model, device=CPU):
    model.eval().save_pretrained("encoder")
    return Encoder(find_encoder("encoder"), device)


@pytest.fixture(scope="module")
def small_store(tmp_path_factory):
    videos = write_class_directories(tmp_path_factory.mktemp("small") / "videos", frames=4)
    return extract_and_open(videos)[0].store


def test_a_channels_last_timm_model_is_run_at_its_configured_input_size():
    arguments = {"img_size": 64, "embed_dim": 8, "depths": [1, 1], "num_heads": [1, 1]}
    name = "swin_tiny_patch4_window7_224"
    reference = timm.create_model(name, num_classes=0, window_size=4, **arguments).eval()
    Path("swin").mkdir()
    save_file(reference.state_dict(), "swin/model.safetensors")
    config = {
        "architecture": name,
        "num_classes": 0,
        "model_args": arguments | {"window_size": 4},
        "pretrained_cfg": {"input_size": [3, 64, 64], "mean": [0.5] * 3, "std": [0.5] * 3},
    }
    Path("swin/config.json").write_text(json.dumps(config))
    images = make_images(2, 64)
    with torch.no_grad():
        expected = reference.forward_features(torch.tensor(images) / 127.5 - 1)
    assert expected.shape == (2, 8, 8, 16)
    np.testing.assert_allclose(
        Encoder(find_encoder("swin"), CPU).encode_images(images, 8), expected, atol=3e-3
    )


def test_the_processors_size_and_normalization_are_used():
    model = transformers.SiglipVisionModel(transformers.SiglipVisionConfig(**TINY_VISION))
    processor = transformers.SiglipImageProcessor(size={"height": 32, "width": 32})
    processor.save_pretrained("encoder")
    encoder, images = load_encoder(model), make_images(3, 32)
    with torch.no_grad():
        expected = model(**processor(list(images), return_tensors="pt")).pooler_output.mean(0)
    np.testing.assert_allclose(encoder.encode_clip(images), expected, atol=1e-4)
    assert encoder.encode_images(make_images(1, 50), 2).shape == (1, 2, 2, 12)


@pytest.mark.parametrize(
    ("processor_name", "flags"),
    [
        ("Siglip", {"do_normalize": False}),
        ("Siglip", {"do_rescale": False}),
        ("MobileViT", {"do_center_crop": False}),
        ("EfficientNet", {"rescale_offset": True, "rescale_factor": 1 / 127.5}),
    ],
)
def test_the_processors_flags_are_used_unless_the_run_predates_them(processor_name, flags):
    model = transformers.SiglipVisionModel(transformers.SiglipVisionConfig(**TINY_VISION))
    processor_type = getattr(transformers, f"{processor_name}ImageProcessor")
    processor = processor_type(size={"height": 32, "width": 32}, **flags)
    processor.save_pretrained("encoder")
    encoder, images = load_encoder(model), make_images(3, 32)
    with torch.no_grad():
        pixels = processor(list(images), return_tensors="pt").pixel_values.float()
        expected = model(pixel_values=pixels).pooler_output.mean(0)
    np.testing.assert_allclose(encoder.encode_clip(images), expected, atol=1e-4)
    old_encoder = Encoder(find_encoder("encoder"), CPU, use_processor_flags=False)
    assert not np.allclose(old_encoder.encode_clip(images), expected, atol=1e-3)


def write_processor_config(encoder_directory, settings):
    directory = Path(shutil.copytree(encoder_directory, "encoder"))
    write_json(directory / "preprocessor_config.json", settings)
    return find_encoder("encoder")


def test_the_processors_defaults_apply_and_are_cached(tiny_encoder, monkeypatch):
    files = write_processor_config(
        tiny_encoder, {"image_processor_type": "MobileViTImageProcessor"}
    )
    assert get_normalization(files, use_flags=True) == ([0, 0, 0], [1, 1, 1], True)
    monkeypatch.setattr(transformers.AutoImageProcessor, "from_pretrained", None)
    assert get_image_size(files) == 256


def test_a_custom_processors_settings_are_read_and_its_code_is_not_run(tiny_encoder):
    settings = {
        "image_processor_type": "CustomProcessor",
        "auto_map": {"AutoImageProcessor": "custom.CustomProcessor"},
        "size": 48,
    }
    files = write_processor_config(tiny_encoder, settings)
    Path("encoder/custom.py").write_text("open('marker', 'w').close()")
    assert get_image_size(files) == 48
    assert not Path("marker").exists()


@pytest.mark.parametrize("model_type", ["xclip", "videomae"])
def test_frames_are_resampled_to_a_video_encoders_frame_count(model_type):
    if model_type == "xclip":
        frame_fusion_sizes = {f"mit_{name}": value for name, value in TINY_TRANSFORMER.items()}
        config = transformers.XCLIPConfig(
            text_config={**TINY_TRANSFORMER, "vocab_size": 8},
            vision_config={**TINY_VISION, **frame_fusion_sizes, "num_frames": 16},
            projection_dim=12,
            prompt_num_attention_heads=2,
        )
    else:
        config = transformers.VideoMAEConfig(**TINY_VISION, num_frames=16)
    encoder = load_encoder(transformers.AutoModel.from_config(config))
    frames = make_images(8, 32)
    np.testing.assert_allclose(
        encoder.encode_clip(frames), encoder.encode_clip(frames.repeat(2, 0))
    )
    assert encoder.encode_clip(frames).shape == (12,)
    with pytest.raises(InputError, match="needs an image encoder"):
        encoder.encode_images(frames, 1)


def test_an_audio_model_is_rejected_and_logging_is_restored():
    sizes = {
        f"{part}_{name}": 1
        for part in ("encoder", "decoder")
        for name in ("layers", "attention_heads", "ffn_dim")
    }
    encoder = load_encoder(
        transformers.WhisperModel(transformers.WhisperConfig(d_model=4, **sizes))
    )
    verbosity = transformers.logging.get_verbosity()
    with pytest.raises(InputError, match="WhisperModel, not an image or video encoder"):
        encoder.encode_clip(make_images(1, 32))
    assert transformers.logging.get_verbosity() == verbosity != transformers.logging.ERROR


def test_encodings_do_not_depend_on_the_training_precision(tiny_encoder):
    files, images = find_encoder(str(tiny_encoder)), make_images(2, 32)
    bfloat16_cpu = Device(torch.device("cpu"), torch.bfloat16)
    with bfloat16_cpu.autocast():
        actual = Encoder(files, bfloat16_cpu).encode_clip(images)
    np.testing.assert_array_equal(actual, Encoder(files, CPU).encode_clip(images))


def test_inference_seconds_includes_the_encoder_even_when_cached(
    small_store, tiny_encoder, monkeypatch
):
    monkeypatch.setenv("VNPIPE_CACHE", "cache")
    encode_clip = Encoder.encode_clip
    monkeypatch.setattr(
        Encoder, "encode_clip", lambda *args: time.sleep(0.05) or encode_clip(*args)
    )
    run = vnpipe.train("probe", small_store, encoder=tiny_encoder, epochs=1, quiet=True)
    assert run.metrics["inference_seconds"] > 0.1
    random_state = torch.get_rng_state()
    assert vnpipe.evaluate(run, small_store, quiet=True)["inference_seconds"] > 0.1
    assert torch.equal(torch.get_rng_state(), random_state)


def test_a_run_keeps_its_revision_when_the_hubs_main_changes(
    small_store, tiny_encoder, monkeypatch
):
    old_revision, new_revision = "a" * 40, "b" * 40
    commit_hashes = [old_revision]  # newest first
    for revision in old_revision, new_revision:
        shutil.copytree(tiny_encoder, revision)
    weights = load_file(tiny_encoder / "model.safetensors")
    save_file(
        {name: 2 * value for name, value in weights.items()}, f"{new_revision}/model.safetensors"
    )
    for name, replacement in {
        "snapshot_download": lambda _, revision, **__: revision or commit_hashes[0],
        "list_repo_commits": lambda _: [
            SimpleNamespace(commit_id=commit) for commit in commit_hashes
        ],
    }.items():
        monkeypatch.setattr(huggingface_hub, name, replacement)

    options = {"encoder": "owner/model", "epochs": 3, "out": "run", "quiet": True}
    run = vnpipe.train("probe", small_store, **options)
    assert run.config.model_config["encoder_revision"] == old_revision
    commit_hashes.insert(0, new_revision)
    assert vnpipe.train("probe", small_store, **options).config == run.config
    assert vnpipe.evaluate(run, small_store)["loss"] == pytest.approx(run.metrics["loss"])

    run_json = read_json(run.path / "run.json")
    del run_json["design"]["encoder_revision"]  # release 0.2.0 did not record it
    write_json(run.path / "run.json", run_json)
    assert vnpipe.evaluate(run, small_store)["loss"] == pytest.approx(run.metrics["loss"])
    commit_hashes.pop()
    with pytest.raises(InputError, match="is not the encoder"):
        vnpipe.evaluate(run, small_store)


def test_the_hubs_timeout_is_limited_to_what_poll_accepts(tiny_encoder, monkeypatch):
    def download_snapshot(*_, **__):
        timeouts.append(huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT)
        return tiny_encoder

    timeouts = []
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download_snapshot)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 10**9)
    find_encoder("owner/model")
    assert 1000 * timeouts[0] < 2**31
    assert huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT == 10**9
