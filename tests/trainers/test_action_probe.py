"""`train probe --init-from`, on synthetic videos and with stand-in encoders."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from fake_action_models import draw_shaking_patch, use_color_encoders
from inline_jobs import patch_executor, run_cli_in_process
from sklearn.linear_model import LogisticRegression
from synthetic_videos import write_video

import vnpipe
from vnpipe.models.actions import BUILTIN_DIRECTORY
from vnpipe.models.actions import head as columns
from vnpipe.models.actions.fitting import Bag, PriorScales, adapt_head, fit_head
from vnpipe.models.actions.head import ActionHead
from vnpipe.models.actions.stored_clips import list_window_labels
from vnpipe.models.data.examples import list_examples
from vnpipe.pipeline.extractors.actions import layout

BUILTIN_HEAD = ActionHead.from_file(BUILTIN_DIRECTORY / "fold-1.safetensors")
NEUTRAL_HEAD = replace(BUILTIN_HEAD, weights=np.zeros_like(BUILTIN_HEAD.weights))


def extract_videos(source, out):
    with pytest.MonkeyPatch.context() as patch:
        use_color_encoders(patch)
        patch_executor(patch)
        options = {"features": "action_embeddings", "frames": "all", "size": 32, "quiet": True}
        return vnpipe.extract(source, out=out, **options).store


@pytest.fixture
def few_clips_suffice(monkeypatch):
    monkeypatch.setattr("vnpipe.models.actions.fitting._RELIABLE_BAG_COUNT", 1)


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    """Two stores of 12 clips. Blue is violent, which is the opposite of the built-in head."""
    root = tmp_path_factory.mktemp("actions")
    for seed in range(24):
        name, color = [("normal", "red"), ("fight", "blue")][seed % 2]
        frames = draw_shaking_patch(6, color, seed=seed)
        write_video(root / str(seed // 12) / name / f"{seed}.mp4", frames, rate=10)
    return [extract_videos(root / name, root / f"{name}.zarr") for name in "01"]


def create_descriptors(rng, count, offset=0.0):
    descriptors = np.zeros((count, len(BUILTIN_HEAD.weights)), np.float32)
    descriptors[:, :8] = rng.normal(0, 0.2, (count, 8))
    descriptors[:, 0] += offset
    descriptors[:, columns.BIAS] = 1
    return descriptors


def test_single_window_bags_give_scikit_learns_logistic_regression():
    rng = np.random.default_rng(0)
    labels = np.arange(90) % 3 == 0
    descriptors = np.concatenate([create_descriptors(rng, 1, 0.3 * label) for label in labels])
    bags = [Bag(row[None], int(label), 1) for row, label in zip(descriptors, labels, strict=True)]
    head = fit_head(NEUTRAL_HEAD, bags, PriorScales(embedding=3, bias=100))
    expected = LogisticRegression(alpha=1 / 3**2, class_weight="balanced", tol=1e-8)
    expected.fit(descriptors[:, :8], labels)
    logits = expected.decision_function(descriptors[:, :8])
    assert descriptors @ head.weights == pytest.approx(logits, abs=0.02)


def test_labels_on_whole_videos_locate_the_few_violent_windows():
    rng, prior = np.random.default_rng(0), replace(NEUTRAL_HEAD, weights=NEUTRAL_HEAD.weights * 1)
    prior.weights[:2] = 2  # the second weight is noise
    bags = []
    for label in [0, 1] * 20:
        windows = [create_descriptors(rng, 97), create_descriptors(rng, 3, 1.5 * label)]
        bags.append(Bag.from_windows(prior, np.concatenate(windows), label, is_weak=label == 1))
    weights = fit_head(prior, bags, PriorScales()).weights
    assert np.mean(create_descriptors(rng, 500, 1.5) @ weights > 0) > 0.98
    assert np.mean(create_descriptors(rng, 500) @ weights > 0) < 0.02


def test_adapting_starts_at_the_priors_threshold_and_moves_further_with_more_labels():
    rng = np.random.default_rng(0)

    def adapt_weights(count):
        bags = [Bag(create_descriptors(rng, 1, label), label, 1) for label in [0, 1] * count]
        return adapt_head(NEUTRAL_HEAD, 0.8, bags).weights

    few, many = adapt_weights(1), adapt_weights(50)
    assert few[columns.BIAS] == pytest.approx(-np.log(0.8 / 0.2), abs=0.1)
    assert 0 < few[0] < 0.2 < 5 < many[0]


def test_a_static_step_never_scores_high():
    steps = np.zeros((1, layout.STEP_SIZE), np.float16)
    bags = [Bag(BUILTIN_HEAD.compute_descriptors(steps), label, 1) for label in [1, 1, 1, 0]]
    assert fit_head(BUILTIN_HEAD, bags, PriorScales()).compute_scores(steps) < 0.01


def test_the_probe_corrects_the_built_in_head_and_excludes_all_footage_that_it_saw(
    stores, few_clips_suffice
):
    first, second = stores
    assert vnpipe.evaluate("builtin", second, quiet=True)["roc_auc"] == 0
    arguments = "train", "probe", "--init-from", "builtin", "--store", first, "--out", "run"
    assert run_cli_in_process(*arguments)[0] == 0
    assert vnpipe.evaluate("run", second, quiet=True)["accuracy"] == 1
    assert "already holds" in run_cli_in_process(*arguments)[1]

    run = vnpipe.train("probe", stores, init_from="run", folds=2, quiet=True)
    seen_count = vnpipe.evaluate("run", first, quiet=True)["left_out_trained_on"]
    assert run.metrics["clips"] == 24 - seen_count
    next_run = vnpipe.train("probe", second, init_from="run", quiet=True)
    assert vnpipe.evaluate(next_run, first, quiet=True)["left_out_trained_on"] == seen_count


def test_time_ranges_label_the_windows_of_long_videos(source):
    rows = ["path,label,start,end"]
    for seed in range(4):
        blue, red = (draw_shaking_patch(8, color, seed=seed)[2::5] for color in ("blue", "red"))
        frames = blue * 4 + red * 4  # each patch reverses in every frame
        write_video(source / f"{seed}.mp4", frames, rate=2)
        rows.append(f"{seed}.mp4,1,4,8")
    store = extract_videos(source, "long.zarr")
    Path("ranges.csv").write_text("\n".join(rows))
    vnpipe.import_annotations(store, "ranges.csv", quiet=True)
    clips = list_examples([vnpipe.open_store(store)])
    assert [list_window_labels(clip).tolist() for clip in clips] == [[0, 0, 1, 1]] * 4
    metrics = vnpipe.train("probe", store, init_from="builtin", quiet=True).metrics
    assert metrics["window_roc_auc"] == 1


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("violencenet", {}, "--init-from is for `train probe`"),
        ("probe", {"epochs": 3}, "takes no --epochs"),
        ("probe", {"encoder": "xclip"}, "does not accept --encoder"),
        ("probe", {"init_from": "./builtin"}, "is not a run directory"),
    ],
)
def test_unsupported_options_are_errors(stores, model, options, message):
    with pytest.raises(vnpipe.InputError, match=message):
        vnpipe.train(model, stores[0], **{"init_from": "builtin", **options})


def test_a_truncated_head_is_an_error():
    Path("head").write_bytes((BUILTIN_DIRECTORY / "fold-1.safetensors").read_bytes()[:-9])
    with pytest.raises(vnpipe.InputError, match="is corrupt"):
        ActionHead.from_file(Path("head"))
