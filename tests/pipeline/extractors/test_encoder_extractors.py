"""Pretrained encoders as extractors, against Transformers and timm, with tiny random weights."""

import json
import pickle
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import huggingface_hub
import msgspec
import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file
from synthetic_videos import extract_and_open, make_panning_frames, write_video

from vnpipe import InputError, VnpipeError
from vnpipe.execution.devices import Device
from vnpipe.pipeline.extraction.features import FeatureSelection
from vnpipe.pipeline.extraction.options import ExtractOptions
from vnpipe.pipeline.extractors import encoders, registry
from vnpipe.pipeline.extractors.encoders import inference
from vnpipe.pipeline.extractors.encoders.base import EncoderSource, locate_files
from vnpipe.pipeline.extractors.encoders.files import find_encoder
from vnpipe.pipeline.extractors.encoders.inference import BatchRunner
from vnpipe.pipeline.extractors.encoders.tower_extractors import (
    SiglipExtractor,
    WhisperExtractor,
    XclipExtractor,
)
from vnpipe.stores.catalog.catalog import Catalog, Origin
from vnpipe.stores.catalog.features.specs import FeatureSpec, Provenance
from vnpipe.stores.catalog.features.timing import Snippets
from vnpipe.stores.catalog.recipe import Recipe

WIDTH, COMMIT = 32, "a" * 40
TRANSFORMER = {
    "hidden_size": WIDTH,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 48,
}
VISION, TEXT = {**TRANSFORMER, "image_size": 32, "patch_size": 16}, {**TRANSFORMER, "vocab_size": 8}
TOWERS = {"siglip": SiglipExtractor, "xclip": XclipExtractor, "whisper": WhisperExtractor}
requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="CUDA is not available")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=requires_cuda)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def _clear_located_files():
    yield
    locate_files.cache_clear()


def build_model_and_processor(model_type):
    if model_type == "siglip":
        config = transformers.SiglipConfig(text_config=TEXT, vision_config=VISION)
        processor = transformers.SiglipImageProcessor(size={"height": 32, "width": 32}, resample=2)
    elif model_type == "xclip":
        temporal_sizes = {f"mit_{name}": value for name, value in TRANSFORMER.items()}
        config = transformers.XCLIPConfig(
            text_config=TEXT, vision_config=VISION | temporal_sizes, projection_dim=WIDTH
        )
        processor = transformers.VideoMAEImageProcessor(
            size=32, crop_size=32, image_mean=[0.4, 0.5, 0.6]
        )
    else:
        sizes = {
            f"{part}_{name}": 2
            for part in ("encoder", "decoder")
            for name in ("layers", "attention_heads", "ffn_dim")
        }
        config = transformers.WhisperConfig(d_model=WIDTH, max_source_positions=50, **sizes)
        processor = transformers.WhisperFeatureExtractor(chunk_length=1)
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(config).eval()
    for parameter in model.parameters():  # the initial biases are zero, which would hide mistakes
        parameter.data += 0.05 * torch.randn_like(parameter)
    return model, processor


def make_frames(count, shape=(70, 101)):
    frames = np.random.default_rng(0).integers(0, 256, (count, *shape, 3), np.uint8)
    frames.flags.writeable = False
    return frames


def make_tones(sample_rate, seconds=0.64):
    """Return three steps, the second of which is silent. They fade, so that they have no click."""
    time = np.arange(round(seconds * sample_rate)) / sample_rate
    frequencies = np.array([[440], [0], [5000]])
    return (np.sin(2 * np.pi * frequencies * time) * np.sin(np.pi * time / seconds) ** 2).astype(
        np.float32
    )


def prepare_batch(extractor, frames):
    prepared = np.stack([extractor.prepare_frame(frame) for frame in frames])
    return prepared.reshape(-1, extractor.sampled_frames, *prepared.shape[1:])


@pytest.fixture(scope="module", params=TOWERS)
def tower_case(request, tmp_path_factory):
    """An extractor, a batch for it, and Transformers' embeddings of that batch."""
    model, processor = build_model_and_processor(request.param)
    directory = tmp_path_factory.mktemp(request.param)
    model.save_pretrained(directory)
    processor.save_pretrained(directory)
    source = EncoderSource.from_files(find_encoder(str(directory)))
    extractor = TOWERS[request.param](name="tiny", source=source, embedding_size=WIDTH)
    with torch.no_grad():
        if request.param == "whisper":
            inputs = processor(list(make_tones(16_000)), sampling_rate=16_000, return_tensors="pt")
            return extractor, make_tones(48_000), model.encoder(**inputs).last_hidden_state.mean(1)
        frames = make_frames(16)[[0, 0, 1, 2, 2, 2, 3, 7, *range(7, 15)]]  # short snippets repeat
        pixels = processor(list(frames.copy()), return_tensors="pt").pixel_values
        if request.param == "xclip":
            output = model.get_video_features(pixels.view(2, 8, 3, 32, 32))
        else:
            output = model.get_image_features(pixels)
    return extractor, prepare_batch(extractor, frames), output.pooler_output


@pytest.fixture
def hub(monkeypatch):
    """A hub that serves the directory COMMIT for every name. Returns the list of requests."""
    requests = []

    def download_snapshot(name, revision, **_):
        requests.append((name, revision))
        return Path(COMMIT).absolute()

    monkeypatch.setenv("VNPIPE_CACHE", "cache")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", "hub")
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download_snapshot)
    return requests


def test_a_tower_equals_transformers(tower_case, device):
    extractor, batch, expected = tower_case
    np.testing.assert_allclose(extractor.load_model(device)(batch), expected, atol=1e-3)


@pytest.mark.parametrize("precision", [torch.bfloat16, torch.float16])
def test_half_precision_is_close_and_is_used_only_where_allowed(tower_case, device, precision):
    extractor, batch, expected = tower_case
    half_device = replace(Device.from_name(device), precision=precision)
    exact, actual = (
        BatchRunner(variant.load_network(half_device), half_device, 32)(batch)
        for variant in (extractor, replace(extractor, allows_half_precision=True))
    )
    np.testing.assert_allclose(exact, expected, atol=1e-3)
    assert not np.array_equal(actual, exact)
    assert torch.cosine_similarity(torch.tensor(actual), expected).min() > 0.999


def test_values_do_not_depend_on_the_thread_count(tower_case, monkeypatch):
    extractor, batch, _ = tower_case
    expected = extractor.load_model("cpu")(batch)
    monkeypatch.setattr(inference, "get_worker_thread_count", lambda: 3)
    np.testing.assert_array_equal(extractor.load_model("cpu")(batch), expected)


def test_audio_beyond_whispers_window_is_not_dropped():
    build_model_and_processor("whisper")[0].save_pretrained("whisper")
    encode_batch = encoders.find_extractor("./whisper", 16).load_model("cpu")
    first, second = make_tones(48_000, 1)[:1], make_tones(48_000, 0.5)[2:]
    expected = (2 * encode_batch(first) + encode_batch(second)) / 3
    np.testing.assert_allclose(encode_batch(np.hstack([first, second])), expected, atol=1e-3)


def test_extract_gives_the_same_store_with_more_threads_and_encodes_no_audio_as_silence(
    source, device
):
    model, processor = build_model_and_processor("whisper")
    model.save_pretrained("whisper")
    frames = make_panning_frames(40, 1)
    write_video(source / "mute.mp4", frames)
    write_video(
        source / "tones.mp4", frames, audio=make_tones(48_000, 2)[0], audio_sample_rate=48_000
    )
    options = {"features": ["./whisper"], "device": device}
    first, second = (
        extract_and_open(source, f"{workers}.zarr", workers=workers, **options)[1]
        for workers in (1, 4)
    )
    assert first.digest == second.digest
    with torch.no_grad():
        inputs = processor(np.zeros(100), sampling_rate=16_000, return_tensors="pt")
        expected = model.encoder(**inputs).last_hidden_state.mean(1).repeat(3, 1)
    np.testing.assert_allclose(first.read("local_whisper", "mute.mp4"), expected, atol=2e-3)
    assert not np.allclose(first.read("local_whisper", "tones.mp4"), expected, atol=2e-3)


def test_the_batch_is_halved_until_it_fits_in_memory(device):
    def encode_steps(steps):
        sizes.append(len(steps))
        if len(steps) > max_size:
            raise torch.OutOfMemoryError
        return 2 * steps

    sizes, max_size, batch = [], 3, np.arange(10, dtype=np.float32)[:, None]
    runner = BatchRunner(encode_steps, Device.from_name(device), 32)
    np.testing.assert_array_equal(runner(batch), 2 * batch)
    assert sizes == [10, 5, 2, 2, 2, 2, 2]
    max_size = 0
    with pytest.raises(VnpipeError, match="too little free memory"):
        runner(batch)


def test_a_timm_encoder_equals_timm_with_its_own_transform(device):
    reference = timm.create_model("test_resnet", num_classes=0).eval()
    Path("My net").mkdir()
    save_file(reference.state_dict(), "My net/model.safetensors")
    config = {
        "architecture": "test_resnet",
        "num_classes": 0,
        "pretrained_cfg": reference.pretrained_cfg,
    }
    Path("My net/config.json").write_text(json.dumps(config))
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(reference))
    frames = make_frames(3)
    with torch.no_grad():
        expected = reference(torch.stack([transform(Image.fromarray(frame)) for frame in frames]))
    extractor = pickle.loads(pickle.dumps(encoders.find_extractor("My net", 4)))
    assert extractor.get_spec() == FeatureSpec(
        "local_my_net", "float16", (expected.shape[1],), Snippets(4)
    )
    actual = extractor.load_model(device)(prepare_batch(extractor, frames))
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_any_video_encoder_gets_its_number_of_frames(device):
    model = transformers.VideoMAEModel(transformers.VideoMAEConfig(**VISION, num_frames=4)).eval()
    processor = transformers.VideoMAEImageProcessor(size=32, crop_size=32)
    model.save_pretrained("video")
    processor.save_pretrained("video")
    extractor, frames = encoders.find_extractor("video", 16), make_frames(4)
    with torch.no_grad():
        expected = model(
            **processor(list(frames.copy()), return_tensors="pt")
        ).last_hidden_state.mean(1)
    actual = extractor.load_model(device)(prepare_batch(extractor, frames))
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_a_classifier_without_a_pooler_gives_the_mean_of_its_tokens():
    model = transformers.ViTForImageClassification(transformers.ViTConfig(**VISION)).eval()
    model.save_pretrained("vit")
    extractor = encoders.find_extractor("vit", 16)
    batch = prepare_batch(extractor, make_frames(2))
    with torch.no_grad():
        expected = model.vit(torch.tensor(batch[:, 0])).last_hidden_state.mean(1)
    np.testing.assert_allclose(extractor.load_model("cpu")(batch), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("xclip", "xclip"),
        ("timm/resnet18.a1_in1k", "timm_resnet18_a1_in1k"),
        (f"Owner/Model@{COMMIT}", "owner_model_aaaaaaaa"),
        ("3d/net", "encoder_3d_net"),
    ],
)
def test_feature_names(name, expected):
    assert encoders.get_feature_name(name) == expected


def test_long_and_non_ascii_names_are_valid_and_distinct():
    names = [f"owner/{'m' * 95}1", f"owner/{'m' * 95}2", "./模型", "./模块"]
    for name in names[2:]:
        Path(name).mkdir()
    assert (
        len({FeatureSpec(encoders.get_feature_name(name), "float16", (1,)).name for name in names})
        == 4
    )


@pytest.mark.parametrize("name", ["owner/model", "owner/model@v2", "siglip2"])
def test_a_stored_feature_is_restored_at_its_revision(hub, tiny_encoder, name):
    shutil.copytree(tiny_encoder, COMMIT)
    extractor = encoders.find_extractor(name, 8)
    spec = msgspec.structs.replace(extractor.get_spec(), provenance=extractor.get_provenance())
    model = spec.provenance.config["model"]
    Path(model).mkdir(parents=True)  # a store must not be able to select a local directory
    locate_files.cache_clear()
    hub.clear()
    assert encoders.restore_extractor(spec) == extractor
    assert hub == [(model, spec.provenance.revision)]


def test_a_request_for_a_stored_feature_keeps_its_revision(hub, tiny_encoder):
    shutil.copytree(tiny_encoder, COMMIT)
    catalog = Catalog(Recipe(), {}, Origin("videos"))

    def is_latest_revision_requested(snippet_frames):
        hub.clear()
        options = ExtractOptions(features=("owner/model",), snippet_frames=snippet_frames)
        FeatureSelection(options).add_features(catalog)
        return any(revision != COMMIT for _, revision in hub)

    assert list(map(is_latest_revision_requested, [8, 8, None, 4])) == [True, False, False, True]
    assert catalog.specs["owner_model"].timing == Snippets(4)


def test_a_commit_is_downloaded_only_if_the_cache_lacks_one_of_its_files(hub, tiny_encoder):
    shutil.copytree(tiny_encoder, COMMIT)
    snapshot = shutil.copytree(tiny_encoder, Path("hub/models--owner--model/snapshots", COMMIT))
    assert find_encoder(f"owner/model@{COMMIT}").weights_path.parent == Path(COMMIT).absolute()
    (snapshot / "preprocessor_config.json").write_text("{}")
    assert find_encoder(f"owner/model@{COMMIT}").weights_path.parent.samefile(snapshot)
    assert len(hub) == 1


def test_a_local_encoder_is_recorded_by_digest_and_must_not_change(tiny_encoder):
    shutil.copytree(tiny_encoder, "mine")
    extractor = encoders.find_extractor("mine", 16)
    provenance = extractor.get_provenance()
    assert provenance == Provenance("encoder", {"model": ""}, find_encoder("mine").digest)
    assert not registry.is_restorable(FeatureSpec("a", "float16", (1,), provenance=provenance))
    Path("mine/config.json").write_text("{}")
    locate_files.cache_clear()  # as in a new worker
    with pytest.raises(VnpipeError, match="changed: expected digest"):
        extractor.load_model("cpu")


@pytest.mark.parametrize(
    ("model", "revision"), [("../model", COMMIT), ("/a/b", COMMIT), ("a/b", "../main"), (3, COMMIT)]
)
def test_a_store_can_name_only_a_hub_commit(hub, model, revision):
    provenance = Provenance("encoder", {"model": model}, revision)
    with pytest.raises(InputError, match="record of a is invalid"):
        encoders.restore_extractor(FeatureSpec("a", "float16", (1,), provenance=provenance))
    assert not hub


@pytest.mark.parametrize(
    "settings",
    [
        {"attn_implementation": "owner/kernel"},
        {"architecture": "local-dir:other"},
        {"model_args": {"checkpoint_path": "other.pth"}},
    ],
)
def test_a_config_that_loads_other_files_or_code_is_rejected(tiny_encoder, settings):
    path = shutil.copytree(tiny_encoder, Path("mine")) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    with pytest.raises(InputError, match="can load other files or code"):
        encoders.find_extractor("mine", 16)


def test_a_text_model_and_pickled_weights_are_rejected(hub):
    transformers.BertModel(transformers.BertConfig(**TEXT)).save_pretrained(COMMIT)
    with pytest.raises(InputError, match="BertModel, not an image or video encoder"):
        encoders.find_extractor("owner/model", 16)
    Path(COMMIT, "model.safetensors").rename(Path(COMMIT, "pytorch_model.bin"))
    with pytest.raises(InputError, match="Other weight formats can run code"):
        encoders.find_extractor("owner/model", 16)


@pytest.mark.parametrize(
    ("error_name", "expected"),
    [
        ("GatedRepoError", "is gated"),
        ("RepositoryNotFoundError", "is not on the Hugging Face hub"),
        ("LocalEntryNotFoundError", "is not cached"),
    ],
)
def test_a_failed_download_names_its_cause(monkeypatch, error_name, expected):
    def download_snapshot(*_, **__):
        error_type = getattr(huggingface_hub.errors, error_name)
        raise error_type.__new__(error_type)  # its constructor needs an HTTP response

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download_snapshot)
    with pytest.raises(InputError, match=f"owner/model {expected}"):
        encoders.find_extractor("owner/model", 16)


def test_a_missing_extra_is_one_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(InputError, match="needs transformers, from vnpipe's `train` extra"):
        encoders.find_extractor("siglip2", 16)


def test_the_driver_does_not_import_torch_for_a_validated_encoder(tiny_encoder):
    encoders.find_extractor(str(tiny_encoder), 16)
    code = (
        "import sys; from vnpipe.pipeline.extractors import encoders, registry; "
        "print(encoders.find_extractor(sys.argv[1], 16).embedding_size, 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code, tiny_encoder]) == b"16 False\n"
