"""Training and evaluating runs through the public API."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
from sklearn import metrics as sklearn_metrics
from synthetic_videos import (
    extract_and_open,
    make_panning_frames,
    read_file_contents,
    write_class_directories,
    write_video,
)

import vnpipe
from vnpipe import InputError
from vnpipe.console import Console
from vnpipe.models.options import TrainOptions
from vnpipe.models.runs import SourceStore
from vnpipe.reports.text.runs import format_training_result
from vnpipe.trainers import loop
from vnpipe.trainers.training import RunSpec, train_runs

FAST_OPTIONS = {"size": 16, "epochs": 3, "quiet": True}


def read_prediction_rows(run):
    with (run.path / "predictions.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def test_training_converges_and_its_metrics_equal_scikit_learn(trained_run):
    rows, metrics = read_prediction_rows(trained_run), trained_run.metrics
    assert list(rows[0]) == ["clip_id", "fold", "label", "score"]
    assert len({row["clip_id"] for row in rows}) == 80
    assert metrics["accuracy"] > 0.9
    assert metrics["accuracy"] == np.mean([fold["accuracy"] for fold in metrics["folds"]])
    for fold_number, fold in enumerate(metrics["folds"], start=1):
        fold_rows = [row for row in rows if row["fold"] == str(fold_number)]
        labels, scores = np.array([(row["label"], row["score"]) for row in fold_rows], float).T
        for name in "accuracy", "precision", "recall", "f1":
            assert fold[name] == pytest.approx(
                getattr(sklearn_metrics, f"{name}_score")(labels, scores >= 0.5)
            )
        assert fold["loss"] == pytest.approx(sklearn_metrics.log_loss(labels, scores))


def test_a_moved_run_evaluates_only_clips_that_it_was_not_trained_on(trained_run, learnable_store):
    metrics = vnpipe.evaluate(shutil.copytree(trained_run.path, "moved"), learnable_store.path)
    assert (metrics["clips"], metrics["left_out_trained_on"]) == (40, 40)
    assert metrics["loss"] == pytest.approx(trained_run.metrics["folds"][0]["loss"], abs=0.01)


def test_evaluation_excludes_a_range_of_a_training_video(trained_run, learnable_store, source):
    # The first fold was trained on the second fold's test clips.
    clip_ids = [fold.test_predictions[0].clip_id for fold in trained_run.read_folds()]
    rows = [f"{learnable_store.path.parent}/videos/{name},1,0.04" for name in clip_ids]
    (source / "parts.csv").write_text("\n".join(["path,label,start", *rows]))
    metrics = vnpipe.evaluate(trained_run.path, extract_and_open(source)[0].store)
    assert (metrics["clips"], metrics["left_out_trained_on"]) == (1, 1)


def test_evaluation_accepts_another_length_but_not_another_flow_method(trained_run, source):
    for index in range(4):
        write_video(
            source / ["normal", "fight"][index % 2] / f"{index}.mp4",
            make_panning_frames(20, 4 ** (index % 2), seed=900 + index),
        )
    assert vnpipe.evaluate(trained_run.path, extract_and_open(source)[0].store)["roc_auc"] == 1
    with pytest.raises(InputError, match="--flow farneback"):
        vnpipe.evaluate(trained_run.path, extract_and_open(source, "dis.zarr", flow="dis")[0].store)


def test_a_resumed_run_equals_an_uninterrupted_run(learnable_store, monkeypatch):
    expected_run = vnpipe.train("violencenet", learnable_store.path, out="a", **FAST_OPTIONS)
    epochs, train_epoch = [], loop.Trainer._train_epoch

    def train_or_interrupt_epoch(trainer, examples, epoch):
        epochs.append(epoch)
        if epochs == [1, 2, 3]:
            raise KeyboardInterrupt
        return train_epoch(trainer, examples, epoch)

    monkeypatch.setattr(loop, "_CHECKPOINT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(loop.Trainer, "_train_epoch", train_or_interrupt_epoch)
    with pytest.raises(KeyboardInterrupt):
        vnpipe.train("violencenet", learnable_store.path, out="b", **FAST_OPTIONS)
    resumed_run = vnpipe.train("violencenet", learnable_store.path, out="b", **FAST_OPTIONS)
    assert epochs == [1, 2, 3, 3]
    assert read_prediction_rows(resumed_run) == read_prediction_rows(expected_run)


def test_another_run_is_never_overwritten(trained_run, learnable_store):
    expected_contents = read_file_contents(trained_run.path)
    with pytest.raises(InputError, match="differs from this run in its epochs"):
        vnpipe.train("violencenet", learnable_store.path, out=trained_run.path, folds=2, epochs=1)
    assert read_file_contents(trained_run.path) == expected_contents


def test_changed_features_or_modality_labels_make_a_new_run(clips):
    store = extract_and_open(clips)[1]

    def get_run_name():
        options = TrainOptions("violencenet", size=16, epochs=1)
        return train_runs([RunSpec([store], None, options)], Console(quiet=True))[0].path.name

    assert get_run_name() == "violencenet-store"
    store.clips[0].digests["envelope"] = "changed, but the model does not read it"
    assert get_run_name() == "violencenet-store"
    store.clips[0].audio_label = 0
    assert get_run_name() == "violencenet-store-2"

    # The same recipe and videos give other values after a change to the extractor.
    store.clips[0].digests["flow"] = store.clips[1].digests["flow"]
    options = TrainOptions("violencenet", size=16, epochs=1)
    with pytest.raises(InputError, match="differs from this run in its features"):
        train_runs([RunSpec([store], Path("runs/violencenet-store-2"), options)], Console())


def test_only_clips_that_lack_a_feature_that_the_model_reads_are_left_out(source, capsys):
    store_path = extract_and_open(
        write_class_directories(source, clips_per_class=3), features="flow"
    )[0].store
    (source / "fight/0.mp4").unlink()
    extract_and_open(source, features="pseudo_flow")
    for feature, expected_count in ("flow", 6), ("pseudo_flow", 5):
        run = vnpipe.train("violencenet", store_path, inputs=feature, size=16, epochs=1)
        assert len(run.read_fold(1).training_video_hashes) + run.metrics["clips"] == expected_count
        assert ("Leaving out 1 clip" in capsys.readouterr().err) == (expected_count == 5)


def test_a_model_that_reads_no_flow_accepts_any_flow_method(clips):
    run = vnpipe.train(
        "violencenet", extract_and_open(clips)[0].store, inputs="pseudo_flow", **FAST_OPTIONS
    )
    metrics = vnpipe.evaluate(run, extract_and_open(clips, "dis.zarr", flow="dis")[0].store)
    assert metrics["loss"] == pytest.approx(run.metrics["loss"], abs=1e-4)
    assert "held out 50% of the clips" in format_training_result(run)


def test_several_stores_train_together(learnable_store, source):
    other_path = extract_and_open(write_class_directories(source, clips_per_class=3))[0].store
    run = vnpipe.train(
        "violencenet", [learnable_store.path, other_path], folds=2, **{**FAST_OPTIONS, "epochs": 1}
    )
    assert run.path.name == "violencenet-pans+store"
    assert {row["clip_id"].split(":")[0] for row in read_prediction_rows(run)} == {"pans", "store"}
    for store in learnable_store, vnpipe.open_store(other_path):
        assert run.config.sources[store.name] == SourceStore(store.recipe, store.digest)
        rows = [
            row for row in read_prediction_rows(run) if row["clip_id"].startswith(f"{store.name}:")
        ]
        labels, scores = np.array([(row["label"], row["score"]) for row in rows], float).T
        metrics = run.metrics["stores"][store.name]
        assert metrics["clips"] == len(store)
        assert metrics["roc_auc"] == pytest.approx(sklearn_metrics.roc_auc_score(labels, scores))
    assert "\npans   80 " in format_training_result(run)


def test_a_store_without_labels_is_rejected(source):
    write_video(source / "a.mp4", make_panning_frames(3))
    with pytest.raises(InputError, match="--violent"):
        vnpipe.train("violencenet", extract_and_open(source)[0].store)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": 64}, "frames of 32 pixels"),
        ({"inputs": "depth"}, "--input"),
        ({"epochs": 0}, "--epochs must"),
        ({"device": "cuda:99"}, "no device"),
        ({"combine": "add"}, "does not accept --combine"),
        ({"split": "official"}, "no official split"),
    ],
)
def test_an_invalid_option_is_named_in_the_error(learnable_store, options, message):
    with pytest.raises(InputError, match=message):
        vnpipe.train("violencenet", learnable_store.path, **options)
