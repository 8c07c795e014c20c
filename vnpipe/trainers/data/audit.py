"""The dataset audit: duplicates, conflicting labels, split leakage and metadata shortcuts."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.tree import DecisionTreeClassifier

from vnpipe.models.data.examples import (
    Example,
    get_labels,
    get_store_names,
    list_examples,
    select_labeled_examples,
)
from vnpipe.stores.catalog.records import ClipRecord
from vnpipe.stores.reader import Store
from vnpipe.trainers.data.aligned_copies import find_aligned_copies
from vnpipe.trainers.data.duplicates import get_footage_hash
from vnpipe.trainers.data.fingerprints import (
    SAME_IMAGE_BITS,
    add_keyframe_hashes,
    count_missing_fingerprints,
    drop_redundant_frames,
    find_matches,
    read_sampled_hashes,
)

# Metadata from which a model could predict the label. The keys are those of `audit --json`.
_SHORTCUT_FEATURES: dict[str, Callable[[ClipRecord], tuple[float, ...]]] = {
    "size": lambda clip: (clip.width, clip.height),
    "frame_rate": lambda clip: (round(clip.frame_rate, 1),),
    "length": lambda clip: (clip.source_frames,),
    "sound": lambda clip: (clip.audio == "present", clip.audio == "absent"),
}
_SHORTCUT_FOLD_COUNT = 5


def audit_stores(stores: Sequence[Store]) -> dict[str, Any]:
    """Return the findings that `vnpipe.audit` documents."""
    examples = list_examples(stores)
    duplicates = _group_by_key(examples, get_footage_hash)
    sampled_hashes = list(map(read_sampled_hashes, examples))
    fingerprints = map(drop_redundant_frames, sampled_hashes)
    frame_hashes = list(map(add_keyframe_hashes, examples, fingerprints, strict=True))
    matches = find_matches(frame_hashes, SAME_IMAGE_BITS)
    pairs = [(match.first_index, match.second_index) for match in matches]
    near_duplicates = [
        [examples[first], examples[second]]
        for first, second in pairs + find_aligned_copies(sampled_hashes)
        if get_footage_hash(examples[first]) != get_footage_hash(examples[second])
    ]
    source_groups = _group_by_key(examples, _get_source_key)
    return {
        "clips": len(examples),
        "clips_without_fingerprint": count_missing_fingerprints(examples),
        "duplicates": _list_names(duplicates),
        "near_duplicates": _list_names(near_duplicates),
        "opposite_labels": _list_names(
            group
            for group in duplicates + near_duplicates
            if {0, 1} <= {example.record.label for example in group}
        ),
        "split_leaks": _list_names(
            group
            for group in duplicates + near_duplicates + source_groups
            if len({example.record.split for example in group} - {""}) > 1
        ),
        "shortcuts": dict(zip(get_store_names(stores), map(_score_shortcuts, stores), strict=True)),
    }


def _get_source_key(example: Example) -> str:
    """Return the clip's `group`, qualified by its store, or "" if it has none."""
    return example.record.group and f"{example.store.path}:{example.record.group}"


def _group_by_key(
    examples: Iterable[Example], get_key: Callable[[Example], str]
) -> list[list[Example]]:
    """Return the groups of two or more examples with the same non-empty key."""
    groups = defaultdict(list)
    for example in examples:
        groups[get_key(example)].append(example)
    return [group for key, group in groups.items() if key and len(group) > 1]


def _list_names(groups: Iterable[list[Example]]) -> list[list[str]]:
    """Return the clip names of each distinct group."""
    name_groups = (tuple(example.name for example in group) for group in groups)
    return list(map(list, dict.fromkeys(name_groups)))


def _score_shortcuts(store: Store) -> dict[str, float]:
    """Return the cross-validated balanced accuracy of a decision tree on each metadata field.

    Chance is 0.5. The result is empty if a class has fewer clips than there are folds.
    """
    examples = select_labeled_examples(list_examples([store]))
    labels = get_labels(examples)
    if np.bincount(labels, minlength=2).min() < _SHORTCUT_FOLD_COUNT:
        return {}
    tree = DecisionTreeClassifier(max_depth=3, class_weight="balanced", random_state=0)
    splitter = StratifiedKFold(_SHORTCUT_FOLD_COUNT, shuffle=True, random_state=0)
    accuracies = {}
    for name, get_values in _SHORTCUT_FEATURES.items():
        inputs = [get_values(example.record) for example in examples]
        scores = cross_val_score(tree, inputs, labels, cv=splitter, scoring="balanced_accuracy")
        accuracies[name] = float(scores.mean())
    return accuracies
