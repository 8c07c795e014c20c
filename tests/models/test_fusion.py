import csv
import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sklearn.metrics import average_precision_score
from synthetic_videos import extract_and_open, make_panning_frames, make_tone, write_video
from torchvision.models import AlexNet_Weights, alexnet

import vnpipe
from vnpipe import InputError
from vnpipe.execution.devices import Device
from vnpipe.models.alarms.calibration import Calibration
from vnpipe.models.encoders.encoder import Encoder
from vnpipe.models.fusion import ARCHITECTURES
from vnpipe.models.fusion.network import (
    CrossModalMapping,
    FusionArchitecture,
    FusionEmbeddings,
    FusionNetwork,
    compute_mapping_losses,
)
from vnpipe.models.runs import get_labels_and_scores
from vnpipe.pipeline.extractors.encoders.files import find_encoder
from vnpipe.stores.catalog.records import ClipRecord
from vnpipe.trainers.metrics import find_best_threshold

TINY_ARCHITECTURE = FusionArchitecture(
    input_grid_size=1,
    kernel_size=1,
    filter_count=2,
    output_grid_size=1,
    lstm_size=3,
    latent_size=2,
    is_regularized=False,
)


def build_network(architecture=TINY_ARCHITECTURE, channels=(5, 6), adds_embeddings=False):
    return FusionNetwork(
        architecture,
        *channels,
        adds_embeddings=adds_embeddings,
        has_mapping=True,
        uses_correspondence=True,
    )


def make_batch(clip_count, has_audio=True):
    generator = torch.Generator().manual_seed(0)
    return {
        "visual": torch.randn(clip_count, 4, 1, 1, 5, generator=generator),
        "audio": torch.randn(clip_count, 4, 6, generator=generator),
        "has_audio": torch.full([clip_count], has_audio),
        "modalities_correspond": torch.ones(clip_count, dtype=torch.bool),
    }


@pytest.fixture(scope="module")
def audiovisual_store(tmp_path_factory):
    """A dataset in MediaEval's layout. A clip is violent only if it is both fast and loud."""
    root = tmp_path_factory.mktemp("mediaeval")
    label_lines, split_lines = ["id\tname\tviolence"], {"dev": [], "test": []}
    for index in range(96):
        is_fast, is_loud, name = index % 2, index // 2 % 2, f"ACCEDE{index:05}"
        audio = make_tone(0.2, 0.7 if is_loud else 0.05, frequency_hz=500 + index)
        frames = make_panning_frames(5, 4 * is_fast, seed=index)
        write_video(root / f"data/{name}.mp4", frames, audio=audio)
        label_lines.append(f"{index}\t{name}.mp4\t{is_fast * is_loud}")
        split_lines["dev" if index < 72 else "test"].append(f"{index}\t{name}")
    (root / "annotations").mkdir()
    (root / "annotations/ACCEDEviolence.txt").write_text("\n".join(label_lines))
    for split, lines in split_lines.items():
        (root / f"shots-{split}set-nl.txt").write_text("\n".join(lines))
    return extract_and_open(root, root / "store.zarr", features="pseudo_flow,keyframes,envelope")[1]


def test_equations_1_to_3_match_hand_computed_values():
    mapping = CrossModalMapping(TINY_ARCHITECTURE)
    weights = {
        "encode.0": [[1, -1], [2, 0]],
        "decode_audio": [[1, 1], [0, -1]],
        "decode_visual": [[3, 0], [1, 2]],
    }
    state_dict = {f"{name}.weight": torch.tensor(rows) for name, rows in weights.items()}
    mapping.load_state_dict(state_dict | {f"{name}.bias": torch.zeros(2) for name in weights})
    embeddings = mapping(torch.tensor([[1.0, 3]]), torch.tensor([[2.0, 1]]), torch.tensor([True]))
    # The visual latent vector is relu(-2, 2) = (0, 2), and the audio one is (1, 4).
    assert build_network().fuse_embeddings(embeddings).tolist() == [[1, 3, 3, 9, 2, 1, 2, -2]]
    assert build_network(adds_embeddings=True).fuse_embeddings(embeddings).tolist() == [[8, 11]]


def test_equation_4_matches_hand_computed_values():
    rows = [[1, 3], [1.2, 2.8], [2, 1], [2.5, 1.1]]  # mean errors of 0.2 and 0.3
    accurate = FusionEmbeddings(
        *(torch.tensor([row] * 2, requires_grad=True, dtype=torch.float32) for row in rows)
    )
    inaccurate = accurate._replace(mapped_audio=accurate.audio + 2)
    corresponds = torch.tensor([True, False])
    assert compute_mapping_losses(accurate, corresponds).tolist() == pytest.approx([0.5, 1 - 0.5])
    assert compute_mapping_losses(inaccurate, corresponds).tolist() == pytest.approx([2.2, 0])
    compute_mapping_losses(accurate, corresponds)[0].backward()
    assert accurate.visual.grad is None


def test_equation_5_adds_the_cross_entropy():
    network, batch = build_network(), make_batch(1)
    logits, loss = network.compute_losses(batch, torch.tensor([1]), torch.tensor([16.0]))
    visual, mapped_visual, audio, mapped_audio = (
        embedding.detach().numpy() for embedding in network.compute_embeddings(batch)
    )
    non_violent, violent = np.exp(logits[0].tolist())
    distance = abs(audio - mapped_audio).mean() + abs(visual - mapped_visual).mean()
    assert loss.item() == pytest.approx(distance - 16 * math.log(violent / (non_violent + violent)))


def test_the_convlstm_on_a_1x1_map_equals_pytorchs_lstm():
    branch, lstm = build_network().visual, torch.nn.LSTM(5, 2, batch_first=True)
    weights = branch.from_input.weight[..., 0, 0], branch.from_state.weight[..., 0, 0]
    parameters = [*weights, branch.from_input.bias, torch.zeros(8)]
    lstm.load_state_dict(dict(zip(lstm.state_dict(), parameters, strict=True)))
    maps = make_batch(3)["visual"]
    torch.testing.assert_close(branch(maps), lstm(maps.flatten(2))[0][:, -1])


def test_the_paper_preset_has_the_papers_layers():
    with torch.device("meta"):
        parameters = build_network(ARCHITECTURES["paper"], (256, 4096)).named_parameters()
    assert {name: tuple(values.shape) for name, values in parameters if "weight" in name} == {
        "visual.from_input.weight": (4 * 256, 256, 3, 3),
        "visual.from_state.weight": (4 * 256, 256, 3, 3),
        "audio.lstm.weight_ih_l0": (4 * 128, 4096),
        "audio.lstm.weight_hh_l0": (4 * 128, 128),
        "audio.project.weight": (4096, 128),
        "mapping.encode.0.weight": (2048, 4096),
        "mapping.decode_audio.weight": (4096, 2048),
        "mapping.decode_visual.weight": (4096, 2048),
        "classifier.1.weight": (4096, 4 * 4096),
        "classifier.3.weight": (2, 4096),
    }


def test_a_clip_without_audio_is_scored_from_its_visual_inputs():
    network, batch = build_network(), make_batch(2, has_audio=False)
    torch.testing.assert_close(network(batch), network(batch | {"audio": batch["audio"] * 9}))
    labels = torch.tensor([0, 1])
    logits, losses = network.compute_losses(batch, labels, torch.ones(2))
    torch.testing.assert_close(losses, network.compute_classification_losses(logits, labels))


@pytest.mark.parametrize("is_regularized", [False, True])
def test_audio_is_unused_if_one_class_of_a_folds_training_clips_has_none(is_regularized):
    architecture = replace(TINY_ARCHITECTURE, is_regularized=is_regularized)
    network = build_network(architecture)
    records = [ClipRecord("", label=0), ClipRecord("", label=1, audio="present")]
    examples = [SimpleNamespace(record=record) for record in records]
    clip = {name: values.numpy() for name, values in make_batch(1).items()}
    network.fit_normalization(examples, lambda _: clip)
    optimizer, batch = torch.optim.AdamW(network.parameters(), 0.1), make_batch(2)
    network.compute_losses(batch, torch.tensor([0, 1]), torch.ones(2))[1].sum().backward()
    optimizer.step()

    restored_network = build_network(architecture).eval()
    restored_network.load_state_dict(network.state_dict())
    assert torch.equal(restored_network(batch), restored_network(make_batch(2, has_audio=False)))


def test_a_store_with_audio_in_one_class_trains_on_visual_inputs(source, tiny_encoder, capsys):
    for seed in range(4):
        frames = make_panning_frames(4, seed=seed)
        write_video(source / f"fight/{seed}.mp4", frames, audio=make_tone(0.2))
        write_video(source / f"normal/{seed}.mp4", make_panning_frames(4, seed=10 + seed))
    store, options = extract_and_open(source)[0].store, {"encoder": str(tiny_encoder), "epochs": 1}
    assert vnpipe.train("fusion", store, **options).config.model_config["audio_width"] == 0
    assert "No non-violent clip of store has audio" in capsys.readouterr().err
    with pytest.raises(InputError, match="both classes"):
        vnpipe.experiment("fusion", store, **options)


def test_the_threshold_changes_only_for_a_gain_of_more_than_one_error():
    labels, scores = np.array([0] * 6 + [1] * 4), np.linspace(0.02, 0.38, 10)
    # Of the thresholds within one error of the best F1, this is the nearest to 0.5.
    assert 0.26 < find_best_threshold(labels, scores) < 0.3
    assert find_best_threshold(labels, scores + 0.26) == 0.5


def test_mediaeval_map_matches_scikit_learn_end_to_end(audiovisual_store, small_image_encoder):
    run = vnpipe.train("fusion", audiovisual_store.path, encoder=small_image_encoder, quiet=True)
    with (run.path / "predictions.csv").open() as file:
        rows = [(row["label"], row["score"]) for row in csv.DictReader(file)]
    labels, scores = np.array(rows, float).T
    assert (run.metrics["split"], len(labels)) == ("official", 24)
    assert run.metrics["map"] == average_precision_score(labels, scores) > 0.9
    ranking = [line.split() for line in (run.path / "predictions.trec").read_text().splitlines()]
    assert ranking[0][2:5] == [f"ACCEDE{72 + scores.argmax():05}", "1", str(scores.max())]
    (detection,) = vnpipe.predict(run.path, audiovisual_store.path.parent / "data/ACCEDE00075.mp4")
    validation_predictions = run.read_fold(1).validation_predictions
    calibration = Calibration.fit_scores(*get_labels_and_scores(validation_predictions))
    assert detection.windows[0].score == pytest.approx(calibration(scores[3]), abs=5e-3)


def test_the_experiment_compares_every_variant_on_the_requested_device(
    audiovisual_store, small_image_encoder, visit, monkeypatch
):
    device_names, get_device = set(), Device.from_name
    monkeypatch.setattr(
        Device, "from_name", lambda name: device_names.add(name) or get_device(name)
    )
    options = {"encoder": str(small_image_encoder), "device": "cpu", "epochs": 8, "quiet": True}
    result = vnpipe.experiment("fusion", audiovisual_store.path, **options)
    assert device_names == {"cpu"}
    assert "image/jpeg" not in (result.path / "report.html").read_text()
    precisions = {cell.setting["model"]: cell.metrics["map"] for cell in result.cells}
    assert len(precisions) == 9
    assert precisions["concatenation"] > max(precisions["audio only"], precisions["visual only"])
    assert precisions["late fusion: average"] > 0.9
    assert "--features spectrogram" in result.table.note
    assert visit(result.path / "report.html").locator(".scatters img").count() == 2


def test_a_store_without_audio_is_reported_and_trains_with_augmentation(
    clips, tiny_encoder, capsys
):
    store, options = extract_and_open(clips)[0].store, {"encoder": str(tiny_encoder), "epochs": 1}
    run = vnpipe.train("fusion", store, balance="augment", **options)
    assert "has audio, so the model uses only its visual inputs" in capsys.readouterr().err
    assert run.config.schedule.class_balance == "oversample"
    with pytest.raises(InputError, match="audio-only model cannot be trained"):
        vnpipe.train("fusion", store, inputs="envelope", **options)


def test_alexnet_loads_from_a_file_and_never_has_random_weights(clips, monkeypatch):
    def raise_network_error(*_, **__):
        raise OSError

    monkeypatch.setattr(AlexNet_Weights, "get_state_dict", raise_network_error)
    with pytest.raises(InputError, match=r"alexnet.*\.pth elsewhere.*--encoder"):
        vnpipe.train("fusion", extract_and_open(clips)[0].store, preset="paper")

    torch.save((reference := alexnet().eval()).state_dict(), "local.pth")
    encoder = Encoder(find_encoder("local.pth"), Device(torch.device("cpu"), torch.float32))
    images = np.random.default_rng(0).integers(0, 256, (1, 3, 227, 227), np.uint8)
    transform = AlexNet_Weights.DEFAULT.transforms(crop_size=227, resize_size=227)
    with torch.no_grad():
        maps = reference.features(transform(torch.tensor(images)))
        expected = reference.classifier[:6](maps.flatten(1))  # fc7
    np.testing.assert_allclose(encoder.encode_images(images, None), expected, atol=1e-3)
    assert encoder.encode_images(images, 6).shape == (1, 6, 6, 256)
