"""The built-in detector's accuracy on each dataset that is left out, and that of its probes.

python -m benchmarks.detection.unseen_datasets DATA SCRATCH

DATA has a directory for each of `TRAINING_SETS` and `TEST_SETS`. Their embeddings are cached in
SCRATCH, and take about an hour of one core. The prompts are those of the built-in run.
"""

import re
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score

import vnpipe
from benchmarks.support.timing import VNPIPE, measure_command
from scripts import build_builtin
from vnpipe.console import Console
from vnpipe.models.actions import BUILTIN_DIRECTORY
from vnpipe.models.actions.fitting import adapt_head
from vnpipe.models.actions.head import ActionHead
from vnpipe.models.actions.stored_clips import ActionScorer, list_bags
from vnpipe.models.data.examples import get_labels, list_examples
from vnpipe.models.runs import Run
from vnpipe.trainers.data.splits import make_folds

TRAINING_SETS = ["hockey", "scfd", "vioperu", "ut-interaction"]
TEST_SETS = ["everyday", "rlvs"]
ALTERNATIVES = {
    "No motion": {"reversal": 0},
    "All motion statistics": {"motion": 0.3},
    "No weights on the embeddings": {"embedding": 0},
    "Larger weights on the embeddings": {"embedding": 5},
}
FEW_CLIP_COUNT, DRAW_COUNT = 5, 10


def format_percentages(values):
    return " | ".join("-" if value is None else f"{100 * value:.1f}" for value in values)


def report_evaluation(run, store):
    metrics = vnpipe.evaluate(run, store.path, quiet=True)
    false_alarm_rate = 1 - metrics["accuracy_non_violent"]
    values = format_percentages([metrics["roc_auc"], metrics["recall"], false_alarm_rate])
    print(f"{store.name} | {metrics['clips']} | {metrics['threshold']} | {values}", flush=True)


def report_alternatives(prior, stores):
    for title, changes in ALTERNATIVES.items():
        scales = build_builtin.SCALES._replace(**changes)
        score_groups = build_builtin.score_left_out_stores(prior, stores, scales)
        areas = map(roc_auc_score, (store.labels for store in stores), score_groups, strict=True)
        print(f"{title} | {format_percentages(areas)}")


def measure_head(head, clips, threshold):
    scores, labels = (
        ActionScorer(head).score_clips(clips, Console(quiet=True)).scores,
        get_labels(clips),
    )
    is_correct = (scores >= threshold) == labels
    return roc_auc_score(labels, scores), np.mean([is_correct[labels == n].mean() for n in (0, 1)])


def fit_probe(run, clips):
    head = ActionHead.from_file(run.get_weights_path(1))
    bags = [bag for clip in clips for bag in list_bags(head, clip)]
    return adapt_head(head, run.read_fold(1).threshold, bags)


def report_few_clips(run, store):
    """Compare the run with probes on a few clips of each class, on the same held-out groups."""
    head, rng = ActionHead.from_file(run.get_weights_path(1)), np.random.default_rng(0)
    results = []
    for fold in make_folds(list_examples([store]), "grouped", 3, 0):
        initial, labels = (
            measure_head(head, fold.test, run.read_fold(1).threshold),
            get_labels(fold.train),
        )
        for _ in range(DRAW_COUNT):
            indices = [
                rng.choice(np.flatnonzero(labels == n), FEW_CLIP_COUNT, False) for n in (0, 1)
            ]
            probe = fit_probe(run, [fold.train[index] for index in np.concatenate(indices)])
            results.append([*initial, *measure_head(probe, fold.test, 0.5)])
    print(f"{store.name} | {format_percentages(np.mean(results, axis=0))}")


def report_probes(runs, stores, scratch):
    shutil.rmtree(directory := scratch / "probe", ignore_errors=True)
    options = ["--init-from", runs["scfd"].path, "--store", stores["scfd"].path, "--folds", "5"]
    measurement = measure_command(*VNPIPE, "train", "probe", *options, "--out", directory)
    accuracy = Run.open(directory).metrics["accuracy"]
    print(f"scfd, five grouped folds: {accuracy:.1%} in {measurement}")
    clips = list_examples([stores["hockey"]])
    test = [clip for clip in clips if int(re.search(r"\d+", clip.name)[0]) > 200]
    probe = fit_probe(runs["hockey"], [clip for clip in clips if clip not in test])
    print(f"Hockey 201-300 from 1-200: {measure_head(probe, test, 0.5)[1]:.1%}")


def main(data, scratch):
    stores = {}
    for name in TRAINING_SETS + TEST_SETS:
        path = scratch / f"{name}.zarr"
        vnpipe.extract(
            data / name, out=path, frames="all", features="action_embeddings", quiet=True
        )
        stores[name] = vnpipe.open_store(path)
    builtin_head = ActionHead.from_file(BUILTIN_DIRECTORY / "fold-1.safetensors")
    prior, runs = replace(builtin_head, weights=build_builtin.create_prior_weights()), {}
    print("Dataset | Clips | Threshold | ROC AUC | Recall | False alarms")
    for name in TRAINING_SETS:
        others = [stores[other] for other in TRAINING_SETS if other != name]
        runs[name] = build_builtin.write_run(prior, others, scratch / f"without-{name}")
        report_evaluation(runs[name], stores[name])
    for name in TEST_SETS:
        report_evaluation("builtin", stores[name])
    print(f"\nROC AUC of another head | {' | '.join(TRAINING_SETS)}")
    report_alternatives(prior, [stores[name] for name in TRAINING_SETS])
    print("\nDataset | ROC AUC and balanced accuracy: built-in | with five clips a class")
    for name in TRAINING_SETS:
        report_few_clips(runs[name], stores[name])
    report_probes(runs, stores, scratch)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
