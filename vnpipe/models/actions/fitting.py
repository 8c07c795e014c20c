"""Fitting a head by multiple-instance logistic regression, with another head as the prior."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import expit, log_expit

from vnpipe.models.actions import head as columns
from vnpipe.models.actions.head import ActionHead, Floats
from vnpipe.models.alarms.calibration import convert_to_logits

_RELIABLE_BAG_COUNT = 50
_SELECTION_ROUNDS = 3
_CANDIDATES_PER_INSTANCE = 4  # bounds the memory of a long video


class PriorScales(NamedTuple):
    """The standard deviations of the weights around those of the prior head."""

    embedding: float = 10.0
    prompt_score: float = 0.15
    reversal: float = 0.3
    motion: float = 0.3
    bias: float = 2.0


@dataclass(frozen=True)
class Bag:
    """Windows of one clip, of which the `instance_count` with the highest scores have `label`."""

    descriptors: Floats  # (windows, weights)
    label: int
    instance_count: int
    dataset: str = ""  # each dataset's two classes have equal total weight

    @classmethod
    def from_windows(
        cls, prior: ActionHead, descriptors: Floats, label: int, *, is_weak: bool
    ) -> Self:
        """`is_weak` means that only some of the windows, at unknown times, may have `label`.

        The count grows as a square root, so that a long video does not outweigh all others.
        """
        instance_count = math.ceil(math.sqrt(len(descriptors)) / (4 if is_weak else 1))
        candidate_count = _CANDIDATES_PER_INSTANCE * instance_count
        return cls(_select_highest(descriptors, prior, candidate_count), label, instance_count)


def adapt_head(prior: ActionHead, threshold: float, bags: Sequence[Bag]) -> ActionHead:
    """Fit a head whose threshold is 0.5, starting from `prior` at its own `threshold`."""
    weights = prior.weights.copy()
    weights[columns.BIAS] -= convert_to_logits(np.array(threshold))
    # A few clips usually differ in their scene as well as their label, so they count for less.
    factor = min(1, len(bags) / _RELIABLE_BAG_COUNT)
    scales = PriorScales(*(factor * scale for scale in PriorScales()))
    return fit_head(replace(prior, weights=weights), bags, scales)


def fit_head(prior: ActionHead, bags: Sequence[Bag], scales: PriorScales) -> ActionHead:
    """Return the most probable head, given `bags`. With small `scales`, it stays near `prior`."""
    counts = [bag.instance_count for bag in bags]
    labels = np.repeat([bag.label for bag in bags], counts)
    strata = [(bag.dataset, bag.label) for bag in bags for _ in range(bag.instance_count)]
    sizes = Counter(strata)
    weights = np.array([len(strata) / len(sizes) / sizes[stratum] for stratum in strata])
    head, instances = prior, np.empty(0, np.float32)
    for _ in range(_SELECTION_ROUNDS):
        selected = [_select_highest(bag.descriptors, head, bag.instance_count) for bag in bags]
        if np.array_equal(instances, instances := np.concatenate(selected)):
            break
        change = _fit_weight_change(instances, prior.weights, labels, weights, scales)
        head = replace(prior, weights=prior.weights + change)
    return head


def _select_highest(descriptors: Floats, head: ActionHead, count: int) -> Floats:
    """Return the `count` rows with the highest scores, in their original order."""
    order = np.argsort(-(descriptors @ head.weights), kind="stable")
    return np.asarray(descriptors[np.sort(order[:count])])


def _fit_weight_change(
    descriptors: Floats,
    prior_weights: Floats,
    labels: NDArray[np.int64],
    instance_weights: NDArray[np.float64],
    scales: PriorScales,
) -> Floats:
    deviations: Floats = np.zeros(len(prior_weights), np.float32)
    deviations[columns.EMBEDDINGS] = scales.embedding
    deviations[columns.PROMPT_SCORES] = scales.prompt_score
    deviations[columns.REVERSAL] = scales.reversal
    deviations[columns.MOTION] = scales.motion
    deviations[columns.BIAS] = scales.bias
    # Centering leaves what all instances share, such as their camera's look, to the bias.
    is_moving = descriptors[:, [columns.BIAS]]
    mean = descriptors.sum(axis=0) / max(1.0, float(is_moving.sum()))
    mean[columns.BIAS] = 0
    inputs = (descriptors - is_moving * mean) * deviations
    prior_logits, signs = descriptors @ prior_weights, 2 * labels - 1

    def compute_loss(values: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
        margins = signs * (prior_logits + inputs @ values.astype(np.float32))
        slopes = (-signs * instance_weights * expit(-margins)).astype(np.float32)
        loss = values @ values / 2 - instance_weights @ log_expit(margins)
        return float(loss), values + slopes @ inputs

    solution = minimize(compute_loss, np.zeros(len(deviations)), jac=True, method="L-BFGS-B").x
    change: Floats = (solution * deviations).astype(np.float32)
    change[columns.BIAS] -= change @ mean
    return change
