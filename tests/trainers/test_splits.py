"""Fold assignment and the dataset audit."""

import shutil
from collections import Counter

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from synthetic_videos import (
    extract_and_open,
    make_panning_frames,
    write_class_directories,
    write_video,
)

import vnpipe
from vnpipe import InputError
from vnpipe.models.data.examples import get_labels, list_examples
from vnpipe.trainers.data.duplicates import compute_group_ids
from vnpipe.trainers.data.splits import choose_split_method, make_folds


def get_names(examples):
    return {example.name for example in examples}


def make_examples(source, rows):
    """Return an example for each "group,split" row, with alternating labels."""
    for index in range(len(rows)):
        write_video(source / f"{index}.mp4", make_panning_frames(3, seed=index))
    lines = [f"{index}.mp4,{index % 2},{row}" for index, row in enumerate(rows)]
    (source / "clips.csv").write_text("\n".join(["path,label,group,split", *lines]))
    return list_examples([extract_and_open(source)[1]])


@given(st.integers(2, 6), st.integers(0, 99))
def test_folds_partition_the_clips_and_are_stratified(learnable_store, fold_count, seed):
    examples = list_examples([learnable_store])
    folds = make_folds(examples, "random", fold_count, seed)
    assert Counter(example for fold in folds for example in fold.test) == Counter(examples)
    for fold in folds:
        assert Counter(fold.train + fold.validation + fold.test) == Counter(examples)
        assert np.ptp(np.bincount(get_labels(fold.test))) <= 1


def test_seeded_folds_are_those_of_earlier_releases(learnable_store):
    """An interrupted run recomputes its folds from its seed when it resumes."""
    examples = list_examples([learnable_store])
    folds = make_folds(examples[:6] + examples[-6:], "random", 3, 0)
    assert [[example.index for example in fold.test] for fold in folds] == [
        [1, 5, 74, 75],
        [2, 3, 76, 79],
        [0, 4, 77, 78],
    ]


def test_a_group_is_never_split_between_train_and_test(source):
    examples = make_examples(source, [f"camera{index // 4}," for index in range(24)])
    assert choose_split_method(examples, 3) == "grouped"
    for fold in make_folds(examples, "grouped", 3, 0):
        train_groups = {example.record.group for example in fold.train}
        assert train_groups.isdisjoint(example.record.group for example in fold.test)
    with pytest.raises(InputError, match="only 6 group"):
        make_folds(examples, "grouped", 7, 0)


def test_an_official_split_is_the_default(source):
    examples = make_examples(source, [",train"] * 4 + [",val"] * 2 + [",test"] * 2)
    assert choose_split_method(examples, 1) == "official"
    (fold,) = make_folds(examples, "official", 1, 0)
    assert get_names(fold.validation) == {"4.mp4", "5.mp4"}
    assert get_names(fold.test) == {"6.mp4", "7.mp4"}


def test_copies_are_grouped_with_their_originals_and_listed_by_the_audit(source):
    write_class_directories(source, clips_per_class=20, frames=12)
    originals = [make_panning_frames(12, 3, seed=100 + index) for index in range(3)]
    write_video(source / "fight/recoded.avi", originals[0], "mpeg4")
    write_video(
        source / "fight/scaled.mp4", [cv2.resize(frame, (96, 80)) for frame in originals[1]]
    )
    write_video(source / "fight/trimmed.mp4", originals[2][5:])
    shutil.copy(source / "fight/3.mp4", source / "normal/same.mp4")
    store = extract_and_open(source, size=64)[1]

    group_ids = dict(zip(store.clip_ids, compute_group_ids(list_examples([store])), strict=True))
    copies = ["fight/recoded.avi", "fight/scaled.mp4", "fight/trimmed.mp4", "normal/same.mp4"]
    assert [group_ids[name] for name in copies] == [
        group_ids[f"fight/{index}.mp4"] for index in range(4)
    ]
    assert len(set(group_ids.values())) == 40

    findings = vnpipe.audit(store.path)
    assert findings["duplicates"] == findings["opposite_labels"] == [["fight/3.mp4", copies[3]]]
    assert sorted(findings["near_duplicates"]) == [
        [f"fight/{index}.mp4", copies[index]] for index in range(3)
    ]


def test_the_audit_finds_shortcuts_and_leaks(source):
    for index in range(12):
        write_video(
            source / f"train/fight/{index}.mp4", make_panning_frames(4, size=(48, 48), seed=index)
        )
        write_video(source / f"train/normal/{index}.mp4", make_panning_frames(4, seed=50 + index))
    (source / "test/normal").mkdir(parents=True)
    shutil.copy(source / "train/normal/0.mp4", source / "test/normal/0.mp4")
    findings = vnpipe.audit(extract_and_open(source)[0].store)
    assert findings["split_leaks"] == [["test/normal/0.mp4", "train/normal/0.mp4"]]
    assert findings["shortcuts"]["store"] == {
        "size": 1,
        "frame_rate": 0.5,
        "length": 0.5,
        "sound": 0.5,
    }
