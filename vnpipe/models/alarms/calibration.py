"""Platt scaling of a model's raw scores."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from vnpipe.models.data.examples import Labels, Scores

_SCORE_EPSILON = 1e-6  # keeps logits finite


@dataclass(frozen=True)
class Calibration:
    """Maps a raw score to the probability of violence, given equal class priors.

    The default is the identity.
    """

    slope: float = 1.0
    intercept: float = 0.0

    @classmethod
    def fit_scores(cls, labels: Labels, scores: Scores) -> Self:
        """Fit to validation clips. Return the identity unless `labels` has both classes.

        The fit is regularized toward the identity, because there may be few clips.
        """
        if len(set(labels.tolist())) < 2:
            return cls()
        from scipy.optimize import minimize

        class_sizes, logits = np.bincount(labels)[labels], convert_to_logits(scores)
        weights = len(labels) / 2 / class_sizes
        targets = (class_sizes + 1) / (class_sizes + 2)  # Platt's smoothing, for the true class
        signs = 2 * labels - 1

        def compute_loss(parameters: NDArray[np.float64]) -> float:
            slope, intercept = parameters
            margins = signs * (slope * logits + intercept)
            losses = np.logaddexp(0, -margins) + (1 - targets) * margins
            return float(weights @ losses + (slope - 1) ** 2 + intercept**2)

        return cls(*minimize(compute_loss, [1.0, 0.0], bounds=[(0.1, 10), (-10, 10)]).x.tolist())

    def __call__(self, score: float) -> float:
        return _to_score(self.slope * float(convert_to_logits(np.array(score))) + self.intercept)

    def to_raw_score(self, score: float) -> float:
        """Return the raw score that is calibrated to `score`."""
        with np.errstate(divide="ignore"):
            return _to_score((np.log(score) - np.log1p(-score) - self.intercept) / self.slope)

    def to_raw_threshold(self, threshold: float) -> float:
        """Return the lowest raw score that reaches `threshold`, or infinity if none does."""
        if threshold > self(1.0):
            return math.inf
        return 0.0 if threshold <= self(0.0) else self.to_raw_score(threshold)


def _to_score(logit: float) -> float:
    return float(convert_to_scores(np.array(logit)))


def convert_to_scores(logits: NDArray[np.float64]) -> Scores:
    return np.asarray(np.exp(-np.logaddexp(0, -logits)))


def convert_to_logits(scores: Scores) -> Scores:
    scores = scores.clip(_SCORE_EPSILON, 1 - _SCORE_EPSILON)
    return np.asarray(np.log(scores) - np.log1p(-scores))
