"""The probe and the fusion model on stored embeddings: training, evaluation and prediction."""

import json
import shutil
import sys
from dataclasses import dataclass

import numpy as np
import pytest
from inline_jobs import patch_executor, run_cli_in_process
from safetensors.numpy import load_file
from scores import compute_raw_scores
from standard_input import replace_stdin
from synthetic_videos import extract_and_open, make_panning_frames, make_tone, write_video

import vnpipe
from vnpipe import InputError
from vnpipe.models import fusion, probe
from vnpipe.models.options import TrainOptions
from vnpipe.pipeline.extractors.encoders.networks import PretrainedNetwork

MOTION = f"{__name__}:Motion"
PLUGINS = f"{MOTION},example_extractors:Loudness"
FRAME_COUNT, SNIPPET_FRAMES = 12, 4


@dataclass(frozen=True, kw_only=True)
class Motion(vnpipe.FeatureExtractor):
    """The mean difference between a snippet's first and last frames, and its mean value."""

    sampled_frames = 2

    def get_spec(self):
        return vnpipe.FeatureSpec("motion", "float32", (2,), vnpipe.Snippets(self.snippet_frames))

    def load_model(self, device):
        def describe_steps(frames):
            differences = np.abs(np.diff(frames.astype(float), axis=1))
            return np.stack([values.mean((1, 2, 3, 4)) for values in (differences, frames)], 1)

        return describe_steps


def extract_inline(videos, out, features, **options):
    options = {"frames": FRAME_COUNT, "snippet_frames": SNIPPET_FRAMES} | options
    with pytest.MonkeyPatch.context() as patch:
        patch_executor(patch)
        return extract_and_open(videos, out, features=features, **options)[1]


def plan_inputs(model, *stores, **options):
    plan = model.plan_training(TrainOptions.from_keywords("", **options), stores, True)
    return list(plan.config.inputs)


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    """Fights pan and are loud. Clips 0 and 1 are short, and clips 2 and 3 have no audio."""
    root = tmp_path_factory.mktemp("embeddings") / "videos"
    for index in range(20):
        frames = make_panning_frames(6 if index < 2 else FRAME_COUNT, 3 * (index % 2), seed=index)
        audio = None if index in (2, 3) else make_tone(len(frames) / 25, 0.1 + 0.5 * (index % 2))
        write_video(root / ["normal", "fight"][index % 2] / f"{index}.mp4", frames, audio=audio)
    return root


@pytest.fixture(scope="module")
def plugin_store(videos):
    return extract_inline(videos, videos.parent / "plugins.zarr", PLUGINS)


@pytest.fixture(scope="module")
def encoder_store(videos, tiny_encoder):
    features = ["flow", "pseudo_flow", "keyframes", str(tiny_encoder), MOTION]
    return extract_inline(videos, videos.parent / "encoder.zarr", features, snippet_frames=6)


@pytest.fixture(scope="module")
def motion_run(plugin_store):
    return vnpipe.train("probe", plugin_store, out=plugin_store.path.parent / "run", quiet=True)


def test_the_probe_learns_from_a_plugins_steps_without_their_padding(plugin_store, motion_run):
    assert motion_run.config.description == "a probe on stored features (motion)"
    assert motion_run.metrics["loss"] < 0.3
    weights = load_file(motion_run.get_weights_path(1))
    steps = plugin_store.read("motion", "normal/0.mp4")
    assert steps[1].any()
    assert not steps[2].any()
    descriptor = (steps[:2].mean(0) - weights["standardise.mean"]) / weights[
        "standardise.deviation"
    ]
    logits = weights["linear.weight"] @ descriptor + weights["linear.bias"]
    score = compute_raw_scores(motion_run.path, plugin_store)["normal/0.mp4"]
    assert score == pytest.approx(1 / (1 + np.exp(logits[0] - logits[1])), abs=1e-6)


@pytest.mark.parametrize(("model", "inputs"), [("probe", "motion,loudness"), ("fusion", None)])
def test_a_video_gets_its_stored_clips_score_with_or_without_audio(
    videos, plugin_store, model, inputs
):
    run = vnpipe.train(model, plugin_store, inputs=inputs, epochs=5, quiet=True)
    assert run.config.model_config["inputs"] == ["loudness", "motion"]
    expected = compute_raw_scores(run.path, plugin_store)
    paths = [videos / clip_id for clip_id in expected]
    scores = [detection.score for detection in vnpipe.predict(run, paths, features=PLUGINS)]
    assert scores == pytest.approx(list(expected.values()), abs=1e-3)
    assert np.ptp(scores) > 0.002


def test_a_clip_without_audio_is_masked_in_the_probe(plugin_store):
    run = vnpipe.train("probe", plugin_store, inputs="loudness", quiet=True)
    bias = load_file(run.get_weights_path(1))["linear.bias"]
    scores = compute_raw_scores(run.path, plugin_store)
    assert scores["fight/3.mp4"] == pytest.approx(1 / (1 + np.exp(bias[0] - bias[1])))


@pytest.mark.parametrize("model", ["probe", "fusion"])
def test_both_models_train_on_whole_videos(videos, model):
    store = extract_inline(videos, "all.zarr", PLUGINS, frames="all")
    run = vnpipe.train(model, store, quiet=True)
    assert run.metrics["roc_auc"] == 1
    assert vnpipe.evaluate(run, store)["loss"] == pytest.approx(run.metrics["loss"], abs=1e-5)


@pytest.mark.parametrize("model", ["probe", "fusion"])
def test_a_stored_encoder_is_loaded_only_to_score_videos(
    videos, encoder_store, tiny_encoder, model, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr(PretrainedNetwork, "__init__", None)
        run = vnpipe.train(model, encoder_store, encoder=tiny_encoder, epochs=5, quiet=True)
        expected = compute_raw_scores(run.path, encoder_store)["fight/5.mp4"]
    with pytest.raises(InputError, match="Name its directory with --features"):
        vnpipe.predict(run, videos / "fight/5.mp4")
    (detection,) = vnpipe.predict(run, videos / "fight/5.mp4", features=str(tiny_encoder))
    assert detection.score == pytest.approx(expected, abs=1e-3)


def test_options_select_the_inputs(encoder_store, plugin_store, tiny_encoder):
    feature = f"local_{tiny_encoder.name}"
    assert plan_inputs(probe, encoder_store, encoder=feature) == ["flow", feature]
    assert plan_inputs(probe, encoder_store, inputs="motion") == ["motion"]
    mixed_inputs = {"inputs": "keyframes,motion", "encoder": tiny_encoder}
    for model in probe, fusion:
        assert plan_inputs(model, encoder_store, **mixed_inputs) == ["keyframes", "motion"]
    for options, message in (
        ({"inputs": "typo"}, "takes flow, keyframes, motion, loudness; not typo"),
        ({"encoder": "xclip"}, "extract --features xclip"),
        ({"inputs": "motion", "encoder": "owner/model"}, "owner/model is not stored"),
    ):
        with pytest.raises(InputError, match=message):
            plan_inputs(probe, plugin_store, **options)


def test_clips_without_the_feature_are_left_out(videos, capsys):
    source = shutil.copytree(videos, "videos")
    extract_inline(source, "store.zarr", f"{MOTION},flow")
    write_video("videos/fight/new.mp4", make_panning_frames(FRAME_COUNT, seed=99))
    run = vnpipe.train("probe", extract_inline(source, "store.zarr", "flow"), epochs=1, folds=2)
    assert "Leaving out 1 clip of store" in capsys.readouterr().err
    assert run.metrics["clips"] == 20


def test_another_feature_of_the_same_name_is_rejected(
    videos, plugin_store, encoder_store, motion_run
):
    difference = r"timing\.frames is 6, not 4"
    with pytest.raises(InputError, match=difference):
        vnpipe.train("probe", [plugin_store, encoder_store], inputs="motion")
    with pytest.raises(InputError, match=difference):
        vnpipe.evaluate(motion_run, encoder_store)
    with pytest.raises(InputError, match=difference):
        vnpipe.predict(motion_run, videos, features=Motion(snippet_frames=6))
    with pytest.raises(InputError, match="does not need it"):
        vnpipe.predict(motion_run, videos, features=PLUGINS)


def test_a_run_never_imports_its_plugin(videos, motion_run, tmp_path, monkeypatch):
    (tmp_path / "recorded_plugin.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    config_path = shutil.copytree(motion_run.path, tmp_path / "run") / "run.json"
    config_path.write_text(config_path.read_text().replace(MOTION, "recorded_plugin:Motion"))
    with pytest.raises(InputError, match=r"plug-in recorded_plugin:Motion.*--features"):
        vnpipe.predict("run", videos)
    assert "recorded_plugin" not in sys.modules


def test_an_added_array_trains_a_run_that_cannot_score_videos(videos, plugin_store):
    store = vnpipe.open_store(shutil.copytree(plugin_store.path, "added.zarr"))
    store.add_feature("answer", lambda index: np.full((1 + index % 3, 2), store.labels[index]))
    run = vnpipe.train("probe", store, inputs="answer", quiet=True)
    assert vnpipe.evaluate(run, store)["accuracy"] == 1
    with pytest.raises(InputError, match=r"cannot score videos.*`add_feature`"):
        vnpipe.predict(run, videos)


def test_an_encoders_embeddings_are_the_default_and_other_vectors_are_not(
    encoder_store, tiny_encoder, monkeypatch
):
    feature = f"local_{tiny_encoder.name}"
    vnpipe.copy(encoder_store, "some.zarr", features=["flow", "motion", feature], quiet=True)
    assert plan_inputs(probe, vnpipe.open_store("some.zarr")) == ["flow", feature]
    assert plan_inputs(fusion, vnpipe.open_store("some.zarr")) == [feature]
    monkeypatch.setattr(probe, "DEFAULT_ENCODER", str(tiny_encoder))
    assert plan_inputs(probe, encoder_store) == ["flow", feature]
    monkeypatch.setattr(fusion, "DEFAULT_ENCODER", str(tiny_encoder))
    assert plan_inputs(fusion, encoder_store) == ["pseudo_flow", feature]
    vnpipe.copy(encoder_store, "other.zarr", features="flow,keyframes,motion", quiet=True)
    plan = probe.plan_training(TrainOptions("probe"), [vnpipe.open_store("other.zarr")], True)
    assert plan.config.inputs == ("flow", "keyframes")
    assert "Not reading the stored motion" in plan.notes[0]


def test_the_command_line_names_the_plugin(videos, motion_run):
    arguments = "predict", motion_run.path, videos / "fight/5.mp4", "--json", "--features", MOTION
    status, output = run_cli_in_process(*arguments)
    assert status == 0
    assert json.loads(output)[0]["score"] > 0.5


def test_a_stream_gives_the_segments_of_the_same_file(motion_run):
    frames = make_panning_frames(30, 0) + make_panning_frames(30, 3) + make_panning_frames(30, 0)
    path, options = write_video("scene.ts", frames), {"features": MOTION}
    (segment,) = vnpipe.predict(motion_run, path, **options)[0].segments
    with path.open("rb") as file, replace_stdin(file.fileno()):
        *_, event = vnpipe.watch(motion_run, "-", **options)
    assert segment[:2] == pytest.approx((1.2, 2.4), abs=0.25)
    assert (event["start"], event["end"], event["score"]) == pytest.approx(tuple(segment))
