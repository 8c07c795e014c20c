"""The `report.html` of a run and of an experiment."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np

from vnpipe.models.data.examples import Example, list_examples
from vnpipe.models.runs import Run, get_labels_and_scores
from vnpipe.reports import plots
from vnpipe.reports.html import write_page
from vnpipe.reports.images import render_filmstrip
from vnpipe.reports.steps import read_sparse_steps
from vnpipe.reports.text.runs import (
    build_category_table,
    build_experiment_table,
    build_store_table,
    describe_split,
    format_metrics,
)
from vnpipe.stores.catalog.features.standard import KEYFRAME_COUNT
from vnpipe.stores.catalog.features.timing import sample_even_indices
from vnpipe.stores.reader import Store
from vnpipe.trainers.experiments.tables import Experiment
from vnpipe.trainers.metrics import compute_confusion_matrix

_MAX_MISCLASSIFIED_CLIPS = 8
_SPLIT_DESCRIPTIONS = {
    "grouped": "Clips from one source share a fold, and so do detected copies.",
    "random": "Related clips may be in both the training and the test set, which inflates metrics.",
    "official": "This is the dataset's official split.",
}


def write_run_report(run: Run, stores: Sequence[Store], *, with_frames: bool) -> None:
    """Write the run's report. `with_frames` embeds frames of the worst misclassified clips."""
    context = _build_run_context(run, stores, with_frames)
    write_page(run.path / "report.html", "run.html", run=context)


def write_experiment_report(experiment: Experiment, *, with_frames: bool) -> None:
    """Write the experiment's report: its result table, then a section for each run."""
    write_page(
        experiment.path / "report.html",
        "experiment.html",
        experiment=experiment,
        table=build_experiment_table(experiment),
        embedding_plots={
            title: plots.plot_embeddings(points, labels)
            for title, (points, labels) in experiment.table.embeddings.items()
        },
        runs=[
            _build_run_context(Run.open(experiment.path / run_name), stores, with_frames)
            for run_name, stores in experiment.stores_by_run.items()
        ],
    )


def _build_run_context(run: Run, stores: Sequence[Store], with_frames: bool) -> dict[str, Any]:
    """Return the `run` variable of the template run_summary.html."""
    predictions, metrics = run.read_predictions(), run.metrics
    labels, scores = get_labels_and_scores(predictions)
    thresholds = np.array(run.read_thresholds())
    histories = [fold.history for fold in run.read_folds()]
    figures = {
        name.title(): plots.plot_learning_curves(histories, name)
        for name in ("loss", "accuracy")
        if histories[0].epochs
    }
    if len(set(labels)) == 2:
        figures["ROC"] = plots.plot_roc_curve(labels, scores)
        figures["Precision and recall"] = plots.plot_precision_recall_curve(labels, scores)

    examples = {example.name: example for example in list_examples(stores)}
    misclassified = sorted(
        compress(predictions, (scores >= thresholds) != labels),
        key=lambda prediction: -abs(prediction.score - prediction.label),
    )
    return {
        "name": run.path.name,
        "config": run.config,
        "metrics": metrics,
        "metric_table": format_metrics(metrics),
        "split_note": " ".join([_SPLIT_DESCRIPTIONS[run.config.split], *describe_split(metrics)]),
        "store_table": build_store_table(metrics),
        "category_table": build_category_table(metrics),
        "confusion_matrix": compute_confusion_matrix(labels, scores, thresholds).tolist(),
        "figures": figures,
        "misclassified": [
            (prediction, _render_keyframes(examples[prediction.clip_id]) if with_frames else None)
            for prediction in misclassified[:_MAX_MISCLASSIFIED_CLIPS]
        ],
        "origins": list(dict.fromkeys(store.origin for store in stores if store.origin.credit)),
    }


def _render_keyframes(example: Example) -> str | None:
    """Return evenly spaced frames of the clip as a `data:` URI, or None if it has no frames."""
    store, index = example.store, example.index
    if not (features := {"keyframes", "rgb"} & example.record.digests.keys()):
        return None
    assert isinstance(store, Store)
    steps = sample_even_indices(KEYFRAME_COUNT, len(store.list_frame_bounds(min(features), index)))
    return render_filmstrip(read_sparse_steps(store, min(features), index, steps))
