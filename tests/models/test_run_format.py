"""Every key that a run's files contain. Saved runs depend on them, so none may be renamed."""

import json
import os
import shutil
from pathlib import Path

import msgspec
import numpy as np
import pytest
import torch

from vnpipe import InputError
from vnpipe.models.fusion import FusionConfig
from vnpipe.models.probe import ProbeConfig
from vnpipe.models.runs import FoldResult, Prediction, Run, read_json, write_json
from vnpipe.models.violencenet import ViolenceNetConfig

ENCODER_JSON = {
    "encoder": "owner/model",
    "encoder_digest": "abc",
    "encoder_revision": "def",
    "encoder_size": 32,
    "use_processor_flags": True,
    "stored_features": None,
}
VIOLENCENET_JSON = {
    "preset": "tuned",
    "inputs": ["flow"],
    "size": 16,
    "steps": 4,
    "attention": True,
}
PROBE_JSON = ENCODER_JSON | {"width": 5, "inputs": ["flow"]}
FUSION_JSON = ENCODER_JSON | {
    "preset": "tuned",
    "inputs": ["keyframes", "envelope"],
    "combine": "concat",
    "mapping": True,
    "correspondence": False,
    "copies": 4,
    "visual_channels": 5,
    "audio_width": 6,
}
WEIGHT_AND_BIAS = "weight", "bias"
BATCH_NORM = "weight", "bias", "running_mean", "running_var", "num_batches_tracked"


def join_keys(prefixes, suffixes):
    return {f"{prefix}.{suffix}" for prefix in prefixes for suffix in suffixes}


def get_state_dict_keys(config_json, config_type):
    with torch.device("meta"):
        return set(msgspec.convert(config_json, config_type).build_network().state_dict())


@pytest.mark.parametrize(
    ("config_json", "config_type"),
    [(VIOLENCENET_JSON, ViolenceNetConfig), (PROBE_JSON, ProbeConfig), (FUSION_JSON, FusionConfig)],
)
def test_model_config_keys(config_json, config_type):
    assert msgspec.to_builtins(msgspec.convert(config_json, config_type)) == config_json


def test_run_json_keys(trained_run):
    config = read_json(trained_run.path / "run.json")
    assert set(config) == {
        *("format_version", "model", "description", "design", "schedule", "recipe", "stores"),
        *("sources", "clips", "features", "split", "split_details", "folds", "seed"),
    }
    assert set(config["schedule"]) == {
        *("epochs", "batch_size", "lr", "weight_decay", "decay", "balance", "patience"),
        "tunes_threshold",
    }
    assert set(config["design"]) == set(VIOLENCENET_JSON)
    assert set(config["recipe"]) == {"frames", "size", "fit", "fps", "flow"}
    assert set(config["sources"]["pans"]) == {"recipe", "digest"}
    assert set(config["split_details"]) == {
        *("held_out_share", "left_out_copies", "clips_without_fingerprint")
    }


def test_fold_and_metrics_keys(trained_run):
    fold = read_json(trained_run.path / "fold-1.json")
    assert set(fold) == {
        *("metrics", "threshold", "device", "parameters", "frame_interval", "margins", "history"),
        *("trained_on", "predictions", "validation"),
    }
    assert set(fold["history"]) == {"epochs", "best_epoch", "seconds", "waited_seconds"}
    assert set(fold["history"]["epochs"][0]) == {"train_loss", "train_accuracy"}
    assert set(fold["metrics"]) == {
        *("accuracy", "loss", "accuracy_violent", "accuracy_non_violent", "precision", "recall"),
        *("f1", "roc_auc", "average_precision", "train_accuracy", "train_loss", "train_seconds"),
        *("inference_seconds", "data_wait_share"),
    }
    assert set(trained_run.metrics) == set(fold["metrics"]) | {
        *("map", "spread", "folds", "split", "held_out_share", "left_out_copies"),
        *("clips_without_fingerprint", "clips", "stores", "categories", "parameters", "device"),
        "threshold",
    }


def test_prediction_columns(trained_run):
    prediction = trained_run.read_predictions()[0]
    row = [prediction.clip_id, prediction.fold, prediction.label, prediction.score]
    assert read_json(trained_run.path / "fold-1.json")["predictions"][0] == row
    lines = (trained_run.path / "predictions.csv").read_text().splitlines()
    assert lines[:2] == ["clip_id,fold,label,score", ",".join(map(str, row))]


@pytest.mark.parametrize(
    ("preset", "layer_counts", "final_norms"),
    [
        ("tuned", {2: 1, 6: 2, 10: 2, 14: 2}, ["backbone.15"]),
        ("paper", {2: 6, 6: 12, 10: 24, 14: 17}, []),
    ],
)
def test_violencenet_state_dict_keys(preset, layer_counts, final_norms):
    layers = [
        f"backbone.{block_index}.layers.{layer_index}"
        for block_index, layer_count in layer_counts.items()
        for layer_index in range(layer_count)
    ]
    weighted_modules = {
        *join_keys(["backbone"], [0, 3, 7, 11]),
        *join_keys(layers, [1, 4]),
        *join_keys(["attention"], ["query_key_value", "merge"]),
        *join_keys(["classifier"], [1, 3, 5, 7]),
    }
    assert get_state_dict_keys(VIOLENCENET_JSON | {"preset": preset}, ViolenceNetConfig) == {
        *join_keys(weighted_modules, WEIGHT_AND_BIAS),
        *join_keys([*join_keys(layers, [0, 3]), *final_norms], BATCH_NORM),
        *join_keys(["recurrent.lstm"], ["weight_ih_l0", "weight_hh_l0"]),
        *join_keys(["recurrent.lstm"], ["weight_ih_l0_reverse", "weight_hh_l0_reverse"]),
    }


def test_probe_state_dict_keys():
    expected = {"standardise.mean", "standardise.deviation", "linear.weight", "linear.bias"}
    assert get_state_dict_keys(PROBE_JSON, ProbeConfig) == expected


@pytest.mark.parametrize(
    ("preset", "standardizers"), [("tuned", ["visual.prepare.0", "audio.prepare.0"]), ("paper", [])]
)
def test_fusion_state_dict_keys(preset, standardizers):
    weighted_modules = [
        *("visual.from_input", "audio.project", "classifier.1", "classifier.3"),
        *("mapping.encode.0", "mapping.decode_audio", "mapping.decode_visual"),
    ]
    assert get_state_dict_keys(FUSION_JSON | {"preset": preset}, FusionConfig) == {
        *join_keys(weighted_modules, WEIGHT_AND_BIAS),
        *join_keys(standardizers, ["mean", "deviation"]),
        *join_keys(["audio.lstm"], ["weight_ih_l0", "weight_hh_l0", "bias_ih_l0", "bias_hh_l0"]),
        "visual.from_state.weight",
    }


def test_non_utf8_clip_ids_and_numpy_scalars_round_trip(trained_run):
    run = Run.open(Path(shutil.copytree(trained_run.path, "run")))
    prediction = Prediction(os.fsdecode(b"caf\xe9.mp4"), 1, 0, np.float64(0.25))
    fields = msgspec.structs.asdict(run.read_fold(1)) | {"test_predictions": [prediction]}
    write_json(run.get_fold_path(1), FoldResult(**fields))
    assert run.read_fold(1).test_predictions == [prediction]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"folds": "two"}, r"run.json is corrupt: .*\$.folds"),
        ({"format_version": 2, "folds": "two"}, "newer vnpipe"),
    ],
)
def test_an_invalid_run_json_is_rejected(trained_run, changes, message):
    Path("run.json").write_text(json.dumps(read_json(trained_run.path / "run.json") | changes))
    with pytest.raises(InputError, match=message):
        Run.open(Path())
