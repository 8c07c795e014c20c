"""Plots as SVG `data:` URIs, so that a report is a single file."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.metrics import precision_recall_curve, roc_curve

from vnpipe.models.data.examples import Labels, Scores
from vnpipe.models.runs import TrainingHistory
from vnpipe.reports.figures import Axes, Figure
from vnpipe.reports.html import encode_data_uri

_COLORS = {"train": "#2563eb", "validation": "#ea580c"}


def plot_learning_curves(histories: Sequence[TrainingHistory], metric_name: str) -> str:
    """Plot each fold's training and validation curves, with a marker on its best epoch."""
    axes = _create_axes(xlabel="epoch", ylabel=metric_name)
    axes.locator_params(axis="x", integer=True)
    for fold_index, history in enumerate(histories):
        for subset, color in _COLORS.items():
            key = f"{subset}_{metric_name}"
            if values := [metrics[key] for metrics in history.epochs if key in metrics]:
                axes.plot(
                    range(1, len(values) + 1),
                    values,
                    "o-",
                    color=color,
                    alpha=0.7,
                    label=None if fold_index else subset,
                    markevery=[history.best_epoch - 1],
                )
    axes.legend(frameon=False)
    return _encode_svg(axes)


def plot_roc_curve(labels: Labels, scores: Scores) -> str:
    axes = _create_axes(xlabel="false positive rate", ylabel="recall")
    axes.plot([0, 1], [0, 1], ":", color="gray")
    axes.plot(*roc_curve(labels, scores)[:2], color=_COLORS["train"])
    return _encode_svg(axes)


def plot_precision_recall_curve(labels: Labels, scores: Scores) -> str:
    axes = _create_axes(xlabel="recall", ylabel="precision", ylim=(0, 1.05))
    precision, recall, _ = precision_recall_curve(labels, scores)
    axes.axhline(labels.mean(), linestyle=":", color="gray")
    axes.step(recall, precision, where="post", color=_COLORS["train"])
    return _encode_svg(axes)


def plot_embeddings(points: NDArray[np.float32], labels: Labels) -> str:
    """Plot `points`, of shape (clips, 2), with a marker for each class."""
    axes = _create_axes(xticks=[], yticks=[])
    for label, class_name, marker in (0, "non-violent", "o"), (1, "violent", "^"):
        x, y = points[labels == label].T
        axes.scatter(x, y, s=18, marker=marker, alpha=0.8, label=class_name)
    axes.legend(frameon=False)
    return _encode_svg(axes)


def _create_axes(**properties: Any) -> Axes:
    axes = Figure((4.6, 3.1), layout="constrained").subplots()
    axes.set(**properties)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    return axes


def _encode_svg(axes: Axes) -> str:
    buffer = io.BytesIO()
    assert isinstance(axes.figure, Figure)
    axes.figure.savefig(buffer, format="svg", metadata={"Date": None})
    return encode_data_uri("svg+xml", buffer.getvalue())
