"""Training hyperparameters: epoch count, learning-rate schedule and class balancing."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np
from msgspec import Struct, field
from numpy.typing import NDArray

from vnpipe.models.data.examples import Labels

_WARM_UP_FRACTION = 0.15
_MIN_CHECKPOINT_PROGRESS = 0.75
_PLATEAU_EPOCH_COUNT = 3


class Schedule(Struct, frozen=True):
    """The `schedule` object of run.json."""

    epochs: int
    batch_size: int
    lr: float
    weight_decay: float
    lr_decay: Literal["none", "one_cycle", "halving"] = field(name="decay")
    class_balance: Literal["none", "weights", "1:16", "oversample"] = field(name="balance")
    early_stopping_epochs: int = field(name="patience")  # without a lower validation loss
    tunes_threshold: bool = False  # on the validation clips; otherwise the threshold is 0.5

    def compute_learning_rate(self, progress: float, validation_losses: Sequence[float]) -> float:
        """Return the learning rate at `progress`, which goes from 0 to 1 during training.

        `one_cycle` is a linear warm-up, then a cosine decay. `halving` halves the rate at each
        plateau of `validation_losses`.
        """
        if self.lr_decay == "halving":
            return self.lr * 0.5 ** _count_plateaus(validation_losses)
        if self.lr_decay == "none":
            return self.lr
        if progress < _WARM_UP_FRACTION:
            return self.lr * progress / _WARM_UP_FRACTION
        decay_progress = (progress - _WARM_UP_FRACTION) / (1 - _WARM_UP_FRACTION)
        return self.lr * math.cos(math.pi / 2 * decay_progress) ** 2

    def is_checkpoint_candidate(self, epoch: int) -> bool:
        """Return whether `epoch` may be selected as the best epoch.

        The validation loss is too noisy to compare while `one_cycle`'s learning rate is high.
        """
        return self.lr_decay != "one_cycle" or epoch >= _MIN_CHECKPOINT_PROGRESS * self.epochs

    def compute_class_weights(self, labels: Labels) -> list[float]:
        """Return the loss weights of the non-violent and the violent class."""
        if self.class_balance == "weights":
            return [0.5 * len(labels) / count for count in np.bincount(labels).tolist()]
        return [1.0, 16.0 if self.class_balance == "1:16" else 1.0]

    def sample_epoch_indices(self, labels: Labels, rng: np.random.Generator) -> NDArray[np.intp]:
        """Return one epoch's clip indices. `oversample` repeats the minority class to parity."""
        if self.class_balance != "oversample":
            return np.arange(len(labels))
        class_indices = [rng.permutation(np.flatnonzero(labels == label)) for label in (0, 1)]
        max_count = max(map(len, class_indices))
        return np.concatenate([np.resize(indices, max_count) for indices in class_indices])


def _count_plateaus(losses: Sequence[float]) -> int:
    """Return how often `_PLATEAU_EPOCH_COUNT` consecutive epochs had no new minimum loss."""
    plateau_count, epochs_since_min, min_loss = 0, 0, math.inf
    for loss in losses:
        if loss < min_loss:
            min_loss, epochs_since_min = loss, 0
        else:
            epochs_since_min += 1
            plateau_count += epochs_since_min % _PLATEAU_EPOCH_COUNT == 0
    return plateau_count
