"""Assignment of clips to training, validation and test sets."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, compress

import numpy as np
from numpy.typing import NDArray

from vnpipe.console import format_count
from vnpipe.errors import InputError
from vnpipe.models.data.examples import Example, Labels, get_labels
from vnpipe.models.options import SplitMethod
from vnpipe.trainers.data.duplicates import ClipSignatures, compute_group_ids

type _Indices = NDArray[np.intp]
type _Mask = NDArray[np.bool_]

_HOLDOUT_FOLD_COUNT = 5  # --folds 1 tests on the first of 5 folds, or of fewer if groups are few
_VALIDATION_FOLD_COUNT = 10
_MAX_VALIDATION_FRACTION = 0.25
_MIN_CLIPS_FOR_VALIDATION = 50  # with fewer training clips, a 10% validation set is too noisy


@dataclass(frozen=True)
class Fold:
    train: list[Example]
    validation: list[Example]
    test: list[Example]
    dropped: list[Example]  # official training clips that are copies of test clips

    @property
    def subsets(self) -> tuple[list[Example], list[Example], list[Example]]:
        return self.train, self.validation, self.test


def list_fold_examples(folds: Iterable[Fold]) -> list[Example]:
    """Return the distinct examples that `folds` use, in order of first appearance."""
    subsets = (subset for fold in folds for subset in fold.subsets)
    return list(dict.fromkeys(chain.from_iterable(subsets)))


def choose_split_method(examples: Sequence[Example], fold_count: int) -> SplitMethod:
    """Return `official` if every clip has an official split that fits `fold_count`."""
    split_names = {example.record.split for example in examples}
    test_names = _list_official_test_splits(split_names)
    is_official = "" not in split_names and test_names and fold_count in (1, len(test_names))
    return "official" if is_official else "grouped"


def make_folds(
    examples: Sequence[Example],
    method: SplitMethod,
    fold_count: int,
    seed: int,
    classes: _Mask | None = None,
) -> list[Fold]:
    """Return `fold_count` folds, each with both classes in its training set.

    `classes` (clips, 2) has the classes of each clip's windows. The default is the clip's label.
    """
    labels, rng = get_labels(examples), np.random.default_rng(seed)
    classes = np.eye(2, dtype=bool)[labels] if classes is None else classes
    groups = np.arange(len(examples)) if method == "random" else compute_group_ids(examples)
    split_names = np.array([example.record.split for example in examples])
    if method == "official":
        is_usable, test_masks = split_names != "", _make_official_masks(split_names, fold_count)
    else:
        is_usable = np.ones(len(examples), bool)
        test_masks = _make_stratified_masks(labels, classes, groups, fold_count, rng)

    folds = []
    for is_test in test_masks:
        is_candidate, is_dropped = is_usable & ~is_test, np.zeros(len(examples), bool)
        if method == "official":
            test_signatures = ClipSignatures.from_examples(list(compress(examples, is_test)))
            signatures = ClipSignatures.from_examples(list(compress(examples, is_candidate)))
            is_dropped[is_candidate] = test_signatures.find_shared_clips(signatures)
            is_candidate &= ~is_dropped
        is_validation = is_candidate & (split_names == "val") & (method == "official")
        if not is_validation.any():
            is_validation[is_candidate] = _make_validation_mask(
                labels[is_candidate], classes[is_candidate], groups[is_candidate], rng
            )
        is_train = is_candidate & ~is_validation
        if not classes[is_train].any(axis=0).all() or not is_test.any():
            dropped_count = is_dropped.sum()
            reason = f", without {dropped_count:,} copies of test clips" if dropped_count else ""
            alternative = ", or use --split grouped" if method == "official" else ""
            raise InputError(
                f"The {method} split leaves a fold with too few clips of one class{reason}. "
                f"Add clips from other videos{alternative}."
            )
        masks = is_train, is_validation, is_test, is_dropped
        folds.append(Fold(*(list(compress(examples, mask)) for mask in masks)))
    return folds


def _make_official_masks(split_names: NDArray[np.str_], fold_count: int) -> list[_Mask]:
    """Return each fold's test mask, from the dataset's official split."""
    test_names = _list_official_test_splits(set(split_names.tolist()))
    if not test_names:
        raise InputError("These clips have no official split. Use --split grouped.")
    if fold_count not in (1, len(test_names)):
        raise InputError(
            f"The official split has {format_count(len(test_names), 'fold')}, not {fold_count}. "
            f"Use --folds {len(test_names)}, or --split grouped."
        )
    return [split_names == name for name in test_names[:fold_count]]


def _list_official_test_splits(split_names: set[str]) -> list[str]:
    """Return the test split of each official fold: all `foldN`, or else `test` or `val`."""
    fold_names = [name for name in split_names if name.startswith("fold")]
    fold_names.sort(key=lambda name: int(name.removeprefix("fold")))
    if len(fold_names) > 1:
        return fold_names
    return sorted(split_names & {"test", "val"})[:1] if "train" in split_names else []


def _make_stratified_masks(
    labels: Labels, classes: _Mask, groups: _Indices, fold_count: int, rng: np.random.Generator
) -> list[_Mask]:
    """Return each fold's test mask, stratified by `labels`. Groups are not split."""
    group_count = min(len(set(groups[has_class])) for has_class in classes.T)
    clip_count = int(classes.sum(axis=0).min())
    _require_enough_groups(group_count, clip_count, max(2, fold_count))
    partition_count = fold_count if fold_count > 1 else min(group_count, _HOLDOUT_FOLD_COUNT)
    fold_indices = _assign_stratified_folds(labels, groups, partition_count, rng)
    return [fold_indices == index for index in range(fold_count)]


def _require_enough_groups(group_count: int, clip_count: int, fold_count: int) -> None:
    """Raise `InputError` if a fold would lack a class. The counts are minima over the classes."""
    if group_count >= fold_count:
        return
    advice = ["Add clips of that class from other videos"]
    if group_count >= 2:
        advice.append(f"use --folds {group_count}")
    if clip_count >= fold_count:
        advice.append("use --split random, which lets related clips inflate the metrics")
    if clip_count == group_count:
        class_size = format_count(clip_count, "clip")
    else:
        class_size = f"{format_count(group_count, 'group')} of related clips"
    raise InputError(
        f"One class has only {class_size}, too few to split into {fold_count} subsets. "
        f"{', or '.join(advice)}."
    )


def _make_validation_mask(
    labels: Labels, classes: _Mask, groups: _Indices, rng: np.random.Generator
) -> _Mask:
    """Return a mask of about 10% of the clips, with both classes inside it and outside it.

    The mask is all false if there is no such subset.
    """
    if len(labels) >= _MIN_CLIPS_FOR_VALIDATION:
        fold_indices = _assign_stratified_folds(labels, groups, _VALIDATION_FOLD_COUNT, rng)
        size_errors = abs(np.bincount(fold_indices) - len(labels) / _VALIDATION_FOLD_COUNT)
        for fold_index in np.argsort(size_errors):
            mask: _Mask = fold_indices == fold_index
            has_both_classes = (classes[mask].any(axis=0) & classes[~mask].any(axis=0)).all()
            if has_both_classes and mask.mean() < _MAX_VALIDATION_FRACTION:
                return mask
    return np.zeros(len(labels), bool)


def _assign_stratified_folds(
    labels: Labels, groups: _Indices, fold_count: int, rng: np.random.Generator
) -> _Indices:
    """Return each clip's fold index, stratified by `labels`. Groups are not split.

    In order of decreasing size, each group goes to the fold that has the least of its classes.

    scikit-learn's `StratifiedGroupKFold` gives other folds for the same seed. A run stores only
    its seed and a digest of its folds, so with other folds, interrupted runs could not resume.
    """
    _, group_indices = np.unique(groups, return_inverse=True)
    class_counts = np.zeros((group_indices.max() + 1, 2))  # (groups, classes)
    np.add.at(class_counts, (group_indices, labels), 1)
    group_fractions = class_counts / class_counts.sum(0).clip(1)
    shuffled_groups = rng.permutation(len(class_counts))
    fold_fractions, group_folds = np.zeros((fold_count, 2)), np.zeros(len(class_counts), np.intp)
    for group in shuffled_groups[np.argsort(-class_counts[shuffled_groups].sum(1), kind="stable")]:
        costs = fold_fractions @ group_fractions[group] + 1e-9 * fold_fractions.sum(1)
        group_folds[group] = np.argmin(costs)
        fold_fractions[group_folds[group]] += group_fractions[group]
    fold_indices: _Indices = rng.permutation(fold_count)[group_folds[group_indices]]
    return fold_indices
