"""Classification metrics. A score at or above the threshold predicts the violent class."""

from collections.abc import Mapping, Sequence
from statistics import fmean, stdev
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.metrics import (
    average_precision_score,
    confusion_matrix,
    precision_recall_fscore_support,
    roc_auc_score,
)

from vnpipe.models.data.examples import Labels, Scores

Metrics = dict[
    str, float | None
]  # None where a metric is undefined, such as recall without positives

DEFAULT_THRESHOLD = 0.5

_CLASSES = [0, 1]  # non-violent, violent
_MIN_PROBABILITY = 1e-15


# The training loop calls these two after every epoch, so they use NumPy directly: scikit-learn's
# input validation takes about 2 ms, which is significant in a linear probe's epoch.
def compute_accuracy(
    labels: Labels, scores: Scores, threshold: float | Scores = DEFAULT_THRESHOLD
) -> float:
    return float(np.mean((scores >= threshold) == labels))


def compute_log_loss(labels: Labels, scores: Scores, *, balanced: bool = False) -> float:
    """Return the mean cross-entropy. With `balanced`, both classes have equal total weight."""
    losses = -np.log(np.where(labels == 1, scores, 1 - scores).clip(_MIN_PROBABILITY))
    return float(np.average(losses, weights=1 / np.bincount(labels)[labels] if balanced else None))


def compute_confusion_matrix(
    labels: Labels, scores: Scores, threshold: float | Scores = DEFAULT_THRESHOLD
) -> NDArray[np.int64]:
    """Return counts of shape (2, 2): rows are true classes, and columns are predicted classes."""
    return np.asarray(confusion_matrix(labels, scores >= threshold, labels=_CLASSES))


def find_best_threshold(labels: Labels, scores: Scores) -> float:
    """Return the threshold nearest 0.5 whose F1 is within one misclassification of the maximum.

    A smaller difference in F1 is sampling noise.
    """
    unique_scores = np.unique(scores)
    thresholds = np.array([DEFAULT_THRESHOLD, *(unique_scores[:-1] + unique_scores[1:]) / 2])
    positive_scores = np.sort(scores[labels == 1])
    positive_count = len(positive_scores)
    predicted_counts = len(scores) - np.searchsorted(np.sort(scores), thresholds)
    true_positive_counts = positive_count - np.searchsorted(positive_scores, thresholds)
    f1 = 2 * true_positive_counts / (predicted_counts + positive_count).clip(1)
    candidates = thresholds[f1 >= f1.max() - 1 / max(1, 2 * positive_count - 1) - 1e-9]
    return float(candidates[np.argmin(abs(candidates - DEFAULT_THRESHOLD))])


def compute_metrics(
    labels: Labels, scores: Scores, threshold: float | Scores = DEFAULT_THRESHOLD
) -> Metrics:
    """Return the metrics by their JSON keys. `threshold` is a scalar, or one value per clip."""
    precisions, recalls, f1_scores, class_counts = precision_recall_fscore_support(
        labels, scores >= threshold, labels=_CLASSES, average=None, zero_division=np.nan
    )
    has_both_classes = class_counts.all()
    values = {
        "accuracy": compute_accuracy(labels, scores, threshold),
        "loss": compute_log_loss(labels, scores),
        "accuracy_violent": recalls[1],
        "accuracy_non_violent": recalls[0],
        "precision": precisions[1],
        "recall": recalls[1],
        "f1": f1_scores[1],
        "roc_auc": roc_auc_score(labels, scores) if has_both_classes else np.nan,
        "average_precision": average_precision_score(labels, scores)
        if has_both_classes
        else np.nan,
    }
    return {name: None if np.isnan(value) else float(value) for name, value in values.items()}


def compute_metrics_by_store(
    store_names: Sequence[str], labels: Labels, scores: Scores, thresholds: Scores
) -> dict[str, Metrics]:
    """Return each store's metrics and clip count. Every argument has one item for each clip."""
    masks = {name: np.array(store_names) == name for name in dict.fromkeys(store_names)}
    return {
        name: compute_metrics(labels[mask], scores[mask], thresholds[mask])
        | {"clips": int(mask.sum())}
        for name, mask in masks.items()
    }


def compute_recall_by_category(
    categories: Sequence[str] | NDArray[Any],
    labels: Labels,
    is_flagged: NDArray[np.bool_],
    count_key: str = "clips",
) -> dict[str, Metrics]:
    """Return each category's count and recall. Every argument has one item for each clip or frame.

    Recall is over the category's violent items, and the false positive rate over its others.
    """
    names, indices = np.unique(np.asarray(categories, "T"), return_inverse=True)
    counts = np.zeros((len(names), 2, 2), np.int64)  # by category, label and prediction
    np.add.at(counts, (indices, labels, is_flagged.astype(np.intp)), 1)
    return {
        name: {
            count_key: sum(negatives) + sum(positives),
            "recall": positives[1] / sum(positives) if any(positives) else None,
            "false_positive_rate": negatives[1] / sum(negatives) if any(negatives) else None,
        }
        for name, (negatives, positives) in zip(names.tolist(), counts.tolist(), strict=True)
        if name
    }


def aggregate_fold_metrics(folds: Sequence[Mapping[str, float | None]]) -> tuple[Metrics, Metrics]:
    """Return each metric's mean and sample standard deviation, over the folds that define it."""
    samples = {
        name: [value for fold in folds if (value := fold[name]) is not None] for name in folds[0]
    }
    return (
        {name: fmean(values) if values else None for name, values in samples.items()},
        {name: stdev(values) if len(values) > 1 else None for name, values in samples.items()},
    )
