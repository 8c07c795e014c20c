"""Evaluating a trained run on the labeled clips of any store."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from vnpipe.console import Console, escape_line, format_count
from vnpipe.errors import InputError
from vnpipe.execution.devices import Device
from vnpipe.models.actions import ActionConfig, is_action_run
from vnpipe.models.actions.head import ActionHead
from vnpipe.models.actions.stored_clips import ActionScorer
from vnpipe.models.alarms.thresholds import fit_calibration, read_run_threshold
from vnpipe.models.base import ModelInputs
from vnpipe.models.data.examples import Example, get_labels, list_examples, select_labeled_examples
from vnpipe.models.data.windows import ClipScores, has_window_labels
from vnpipe.models.runs import Run
from vnpipe.models.scorer import WindowScorer
from vnpipe.models.violencenet.preprocessing import get_required_features
from vnpipe.stores.catalog.annotations import UNKNOWN
from vnpipe.stores.catalog.features.standard import PERIOD_FRAMES
from vnpipe.stores.catalog.recipe import Recipe
from vnpipe.stores.reader import Store
from vnpipe.trainers.data.fingerprints import count_missing_fingerprints
from vnpipe.trainers.data.training_footage import TrainingFootage
from vnpipe.trainers.metrics import (
    Metrics,
    compute_metrics,
    compute_metrics_by_store,
    compute_recall_by_category,
)
from vnpipe.trainers.operating_point import smooth_calibrated_scores

type _ClipScorer = Callable[[Sequence[Example], Console], ClipScores]


def evaluate_run(
    run: Run,
    stores: Sequence[Store],
    device: Device,
    console: Console,
    threshold: float | None = None,
    non_violent_videos: Sequence[Path] = (),
) -> dict[str, Any]:
    """Return the first fold's metrics on the labeled clips that it was not trained on.

    `threshold` is on the scale of `predict`'s scores. The clips of `non_violent_videos`, which
    chose it, are excluded.
    """
    with _open_scorer(run, device) as (config, score_clips):
        stores = [select_usable_clips(config, run.recipe, store, console) for store in stores]
        examples, excluded_counts = _select_unseen_examples(run, stores, non_violent_videos)
        console.print_message(f"Scoring {len(examples):,} clips with {config}.")
        result = score_clips(examples, console)
    threshold = read_run_threshold(run) if threshold is None else threshold
    calibration = fit_calibration(run, run.read_fold(1).validation_predictions)
    scores = smooth_calibrated_scores(run, examples, result, calibration).scores
    labels = get_labels(examples)
    thresholds = np.full(len(examples), calibration.to_raw_threshold(threshold))
    store_names = [example.store_name for example in examples]
    return {
        "inference_seconds": result.seconds_per_clip,
        **compute_metrics(labels, scores, thresholds),
        **compute_window_metrics(result, thresholds[0], examples),
        "threshold": threshold,
        "clips": len(examples),
        **excluded_counts,
        "stores": compute_metrics_by_store(store_names, labels, scores, thresholds),
        "categories": compute_recall_by_category(
            [example.record.category for example in examples], labels, scores >= thresholds
        ),
    }


@contextmanager
def _open_scorer(run: Run, device: Device) -> Iterator[tuple[ModelInputs, _ClipScorer]]:
    if is_action_run(run):
        head = ActionHead.from_file(run.get_weights_path(1))
        yield ActionConfig.from_run(run), ActionScorer(head).score_clips
    else:
        with WindowScorer(run, device) as scorer:
            yield scorer.config, scorer.score_clips


def _select_unseen_examples(
    run: Run, stores: Sequence[Store], non_violent_videos: Sequence[Path]
) -> tuple[list[Example], dict[str, int]]:
    """Return the clips to evaluate, and the counts of excluded and unchecked clips by JSON key."""
    all_examples, footage = list_examples(stores), TrainingFootage(run)
    labeled_examples = select_labeled_examples(all_examples)
    examples = list(compress(labeled_examples, ~footage.find_seen_clips(labeled_examples)))
    if not examples:
        reason = (
            "trained on all of its labeled clips" if labeled_examples else "needs labeled clips"
        )
        raise InputError(f"Nothing in {stores[0].path} can be evaluated: the model {reason}.")
    untrained_count = len(examples)
    if non_violent_videos:
        footage.add_videos(non_violent_videos)
        examples = list(compress(examples, ~footage.find_seen_clips(examples)))
    if not examples:
        raise InputError(
            f"Nothing in {stores[0].path} can be evaluated: the clips of --non-violent are "
            "excluded, because they chose the threshold."
        )
    return examples, {
        "left_out_trained_on": len(labeled_examples) - untrained_count,
        "left_out_chose_threshold": untrained_count - len(examples),
        "left_out_unlabelled": len(all_examples) - len(labeled_examples),
        "clips_unchecked_for_copies": (
            count_missing_fingerprints(examples) if footage.has_sketches else len(examples)
        ),
    }


def compute_window_metrics(
    result: ClipScores, threshold: float, clips: Sequence[Example]
) -> Metrics:
    """Return the metrics of the labeled windows, or none unless `clips` have labeled ranges."""
    if not any(map(has_window_labels, clips)):
        return {}
    labels = result.window_labels
    is_labeled = labels != UNKNOWN
    metrics = compute_metrics(labels[is_labeled], result.window_scores[is_labeled], threshold)
    return {f"window_{key}": metrics[key] for key in ("accuracy", "roc_auc", "average_precision")}


def select_usable_clips(
    config: ModelInputs, training_recipe: Recipe, store: Store, console: Console
) -> Store:
    """Return the clips of `store` that a model trained on `training_recipe` can read.

    The frame count, size and frame rate may differ, because the models adapt to them.
    """
    config.validate_store(store)
    if "flow" in config.inputs and store.recipe.flow != training_recipe.flow:
        raise InputError(
            f"{store.path} has {store.recipe.flow} flow, but the model expects "
            f"{training_recipe.flow}. Extract it with --flow {training_recipe.flow}."
        )
    features = get_required_features(tuple(config.inputs), store)
    if "keyframes" in features and _has_long_clips(store, training_recipe.fixed_frames):
        features |= get_required_features(("rgb",), store)
        if not features <= set(store.features):
            raise InputError(
                f"{store.path} has too few keyframes for windows of {training_recipe.frames} "
                "frames. `vnpipe extract --features pseudo_flow` adds the frames between them."
            )
    usable_clips = store.select_clips(features | ({"fingerprint"} & set(store.complete_features)))
    if skipped_count := len(store) - len(usable_clips):
        console.print_message(
            f"Leaving out {format_count(skipped_count, 'clip')} of {escape_line(store.name)} with "
            "missing or corrupt features. `vnpipe extract` computes them."
        )
    return usable_clips


def _has_long_clips(store: Store, frame_count: int) -> bool:
    """Return whether a window would have under half of the keyframes that it needs."""
    return store.recipe.frames == "all" and any(
        min(clip.length, PERIOD_FRAMES) > 2 * frame_count for clip in store.clips
    )
