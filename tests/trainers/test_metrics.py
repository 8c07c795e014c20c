"""Metrics, compared with scikit-learn and with values computed by hand."""

import numpy as np
import pytest
from sklearn.metrics import accuracy_score, log_loss
from sklearn.utils.class_weight import compute_sample_weight

from vnpipe.trainers.metrics import (
    compute_accuracy,
    compute_confusion_matrix,
    compute_log_loss,
    compute_metrics,
)

LABELS = np.array([0, 0, 0, 0, 1, 1, 1])
SCORES = np.array([0.1, 0.2, 0.6, 0.7, 0.3, 0.5, 0.9])


def test_per_epoch_metrics_equal_scikit_learn():
    assert compute_accuracy(LABELS, SCORES) == accuracy_score(LABELS, SCORES >= 0.5)
    assert compute_log_loss(LABELS, SCORES) == pytest.approx(log_loss(LABELS, SCORES))
    expected = log_loss(LABELS, SCORES, sample_weight=compute_sample_weight("balanced", LABELS))
    assert compute_log_loss(LABELS, SCORES, balanced=True) == pytest.approx(expected)


def test_metrics_follow_from_the_confusion_matrix():
    assert compute_confusion_matrix(LABELS, SCORES).tolist() == [[2, 2], [1, 2]]
    metrics = compute_metrics(LABELS, SCORES)
    expected = {"accuracy_non_violent": 2 / 4, "recall": 2 / 3, "precision": 2 / 4, "f1": 4 / 7}
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize(
    ("label", "expected_names"),
    [
        (0, {"accuracy_violent", "precision", "recall", "f1"}),
        (1, {"accuracy_non_violent", "precision"}),
    ],
)
def test_undefined_metrics_are_none(label, expected_names):
    metrics = compute_metrics(np.full(2, label), np.array([0.1, 0.2]))
    undefined_names = {name for name, value in metrics.items() if value is None}
    assert undefined_names == expected_names | {"roc_auc", "average_precision"}
