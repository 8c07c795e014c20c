import numpy as np

from vnpipe.models.schedule import Schedule

SCHEDULE = Schedule(
    epochs=9,
    batch_size=4,
    lr=1,
    weight_decay=0,
    lr_decay="halving",
    class_balance="oversample",
    early_stopping_epochs=9,
)


def test_oversampling_balances_the_classes():
    labels = np.array([0] * 7 + [1] * 2)
    indices = SCHEDULE.sample_epoch_indices(labels, np.random.default_rng(0))
    assert np.bincount(labels[indices]).tolist() == [7, 7]


def test_a_plateau_halves_the_learning_rate():
    losses = [3, 2, 2, 2, 2, 1]
    rates = [SCHEDULE.compute_learning_rate(0, losses[:count]) for count in range(7)]
    assert rates == [1, 1, 1, 1, 1, 0.5, 0.5]
