"""Random edits of a source, extractions, interruptions and copies, against a model of the store.

Each synthetic frame encodes its index, so a feature identifies the video that it came from.
VNPIPE_TEST_EXAMPLES sets the number of sequences.
"""

import os
import shutil
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import pytest
import zarr
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from inline_jobs import interrupt_after_clips, kill_after_writes, patch_executor
from synthetic_videos import decode_frame_indices, make_indexed_frames, write_video

import vnpipe

FRAME_COUNT, VIDEO_COUNT, CORRUPT = 8, 12, None
DIRECTORY_LABELS = {"fight": 1, "normal": 0, "unsure": -1}
FIRST_FRAME_BY_RANGE = {"": 0, "#t=0,0.16": 0, "#t=0.08,0.24": 2, "#t=0.16,0.32": 4}

video_names = st.sampled_from([f"{name}/{n}.mp4" for name in DIRECTORY_LABELS for n in range(2)])
annotations = st.tuples(st.sampled_from([1, 0, -1]), st.sampled_from(["train", "test", ""]))
feature_options = st.sampled_from(["rgb", "rgb", "keyframes"])
interruptions = st.one_of(
    st.tuples(st.just(interrupt_after_clips), st.sampled_from([0, 0, 1, 3])),
    st.tuples(
        st.just(kill_after_writes), st.sampled_from([0, 1, 2, 10, 30, *range(44, 64, 2), 70])
    ),
)


@dataclass(frozen=True)
class StoredClip:
    first_frame: int
    features: frozenset
    annotation: tuple  # label and split


def read_clips(path):
    """Return every readable clip by id, having read each of its features."""
    store, clips = vnpipe.open_store(path), {}
    for index, clip in enumerate(store.clips):
        features = frozenset(clip.digests) - {"fingerprint"}
        (first_frame,) = {decode_frame_indices(store.read(name, index))[0] for name in features}
        clips[clip.clip_id] = StoredClip(first_frame, features, (clip.label, clip.split))
    assert len(clips) == len(store)
    return clips


def split_clip_id(clip_id):
    name, separator, time_range = clip_id.partition("#")
    return name, separator + time_range


class StoreMachine(RuleBasedStateMachine):
    def __init__(self, root, video_contents):
        super().__init__()
        self.root, self.video_contents, self.counter = root, video_contents, count(1)
        self.store = root.with_name("stores") / "a.zarr"
        self.videos = {}  # each file's index in `video_contents`, or CORRUPT
        self.rows = {}  # the manifest: an annotation by clip id
        self.model = {}  # what the store must contain: a `StoredClip` by clip id

    @initialize(has_manifest=st.booleans(), interruption=st.none() | interruptions)
    def create_source(self, has_manifest, interruption):
        self.has_manifest = has_manifest
        for index, name in enumerate(["fight/0.mp4", "fight/1.mp4", "normal/0.mp4"]):
            self.write_video(name, index)
            self.rows[name] = int(index < 2), "train"
        self.rows["fight/0.mp4#t=0.08,0.24"] = 1, "test"
        self.extract_source("rgb", True, interruption)

    @rule(name=video_names, index=st.integers(0, VIDEO_COUNT - 1) | st.just(CORRUPT))
    def write_video(self, name, index):
        (path := self.root / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"corrupt" if index is CORRUPT else self.video_contents[index])
        os.utime(path, (next(self.counter),) * 2)
        self.videos[name] = index

    @precondition(lambda self: len(self.videos) > 1)
    @rule(data=st.data(), action=st.sampled_from(["touch", "copy", "move", "delete"]))
    def update_video(self, data, action):
        name = data.draw(st.sampled_from(sorted(self.videos)))
        target = data.draw(video_names) if action in ("copy", "move") else name
        index = self.videos[name]
        if action in ("move", "delete"):
            (self.root / name).unlink()
            del self.videos[name]
        if action != "delete":
            self.write_video(target, index)

    @precondition(lambda self: self.has_manifest)
    @rule(
        name=video_names,
        time_range=st.sampled_from(sorted(FIRST_FRAME_BY_RANGE)),
        annotation=annotations,
    )
    def write_row(self, name, time_range, annotation):
        self.rows[name + time_range] = annotation

    @precondition(lambda self: self.has_manifest and len(self.rows) > 1)
    @rule(data=st.data())
    def delete_row(self, data):
        del self.rows[data.draw(st.sampled_from(sorted(self.rows)))]

    @rule(data=st.data(), index=st.integers(0, VIDEO_COUNT - 1), interruption=interruptions)
    def stop_replacement(self, data, index, interruption):
        self.write_video(data.draw(st.sampled_from(sorted(self.videos))), index)
        self.extract_source("rgb", True, interruption)

    @rule(feature=feature_options, has_split=st.booleans())
    def run_extraction(self, feature, has_split):
        self.extract_source(feature, has_split, None)

    @rule(feature=feature_options, has_split=st.booleans(), interruption=st.none() | interruptions)
    def extract_source(self, feature, has_split, interruption):
        listed, source, result = self.list_clips(), self.write_source(has_split), None
        options = {"out": self.store, "features": feature, "size": 16, "frames": 4, "quiet": True}
        try:
            with interruption[0](interruption[1]) if interruption else nullcontext():
                result = vnpipe.extract(source, **options)
        except vnpipe.InputError:
            return  # `check_store` then shows that nothing has changed
        if not (self.store / "catalog/c").exists():
            return
        actual = read_clips(self.store)
        self.check_no_loss(actual)
        if result or (interruption[0] is interrupt_after_clips):
            self.check_annotations(actual, listed, has_split and self.has_manifest)
        if result:
            self.check_completion(actual, listed, feature, result)
        self.model = actual

    @precondition(lambda self: self.model)
    @rule(suffix=st.sampled_from([".zarr", ".zarr.zip", ".h5"]))
    def copy_store(self, suffix):
        store, target = (
            vnpipe.open_store(self.store),
            self.store.with_name(f"{next(self.counter)}{suffix}"),
        )
        features = set(store.features) - {"fingerprint"}
        expected = {key: clip for key, clip in self.model.items() if clip.features == features}
        if store.info()["pending"] or not expected:
            with pytest.raises(vnpipe.VnpipeError, match="finished clip"):
                vnpipe.copy(store, target, quiet=True)
            return
        result = vnpipe.copy(store, target, quiet=True)
        assert read_clips(target) == expected
        assert vnpipe.open_store(target).info()["clips"] == len(expected)
        assert self.model.keys() - expected.keys() <= result.omitted.keys()

    @precondition(lambda self: self.model)
    @rule(data=st.data())
    def verify_during_transfer(self, data):
        shards = sorted(self.store.glob("*/c.*.*"))
        paths = data.draw(st.sets(st.sampled_from(shards), min_size=1))
        contents = {path: path.read_bytes() for path in paths}
        for path in paths:
            path.unlink()
        vnpipe.verify(self.store, quiet=True)
        for path, content in contents.items():
            path.write_bytes(content)

    @invariant()
    def check_store(self):
        if self.model:
            assert read_clips(self.store) == self.model

    def list_clips(self):
        if self.has_manifest:
            return dict(self.rows)
        return {name: (DIRECTORY_LABELS[name.partition("/")[0]], "") for name in self.videos}

    def write_source(self, has_split):
        if not self.has_manifest:
            return self.root
        lines = ["path,start,end,label" + ",split" * has_split]
        for clip_id, (label, split) in self.rows.items():
            name, time_range = split_clip_id(clip_id)
            lines.append(f"{name},{time_range[3:] or ','},{label}" + f",{split}" * has_split)
        (self.root / "list.csv").write_text("\n".join(lines))
        return self.root / "list.csv"

    def get_first_frame(self, clip_id):
        """Return the index of the clip's first frame in the source now, or None if unreadable."""
        name, time_range = split_clip_id(clip_id)
        index = self.videos.get(name, CORRUPT)
        return None if index is CORRUPT else index * FRAME_COUNT + FIRST_FRAME_BY_RANGE[time_range]

    def check_no_loss(self, actual):
        """A clip keeps its features, possibly under a new id, unless a new video replaced it."""
        for clip_id, previous in self.model.items():
            names = [clip_id] if clip_id in actual else actual.keys() - self.model.keys()
            assert any(
                actual[name].features >= previous.features
                and actual[name].first_frame in (previous.first_frame, self.get_first_frame(name))
                for name in names
            ), clip_id

    def check_annotations(self, actual, listed, has_split):
        current = {key: self.get_first_frame(key) for key in listed}
        listed_videos = {frame // FRAME_COUNT for frame in current.values() if frame is not None}
        for clip_id, clip in actual.items():
            (name, time_range), previous = split_clip_id(clip_id), self.model.get(clip_id)
            duplicates = [
                annotation
                for key, annotation in listed.items()
                if (current[key], split_clip_id(key)[1]) == (clip.first_frame, time_range)
            ]
            if clip_id in listed:
                allowed = [listed[clip_id]]
            elif name not in self.videos and duplicates:
                allowed = duplicates
            elif name in listed and current[name] is None:  # its ranges can't be known
                allowed = [previous.annotation, (-1, "")]
            elif name in self.videos or clip.first_frame // FRAME_COUNT in listed_videos:
                allowed = [(-1, "")]
            else:
                allowed = [previous.annotation]
            if not has_split and previous:
                allowed = [(label, previous.annotation[1]) for label, _ in allowed]
            field_count = 2 if has_split or previous else 1
            assert clip.annotation[:field_count] in [values[:field_count] for values in allowed], (
                clip_id
            )

    def check_completion(self, actual, listed, feature, result):
        for clip_id in listed:
            if (first_frame := self.get_first_frame(clip_id)) is not None:
                assert actual[clip_id].first_frame == first_frame
                assert feature in actual[clip_id].features
                assert clip_id not in result.failures
            elif clip_id not in actual:
                assert clip_id in result.failures
        assert vnpipe.verify(self.store, quiet=True).ok
        root = zarr.open_group(self.store, mode="r")
        labels = dict(zip(root["clip_id"][:].tolist(), root["label"][:].tolist(), strict=True))
        assert all(labels[key] == clip.annotation[0] for key, clip in actual.items())
        assert not [*self.store.rglob("*.partial"), *self.store.glob("catalog/job.*")]

    def teardown(self):
        for directory in self.root, self.store.parent:
            shutil.rmtree(directory, ignore_errors=True)


def test_labels_follow_the_source_and_no_feature_is_lost(monkeypatch):
    patch_executor(monkeypatch)
    video_contents = [
        write_video(
            "a.mp4", make_indexed_frames(FRAME_COUNT, first_index=index * FRAME_COUNT)
        ).read_bytes()
        for index in range(VIDEO_COUNT)
    ]
    run_state_machine_as_test(
        lambda: StoreMachine(Path("videos").absolute(), video_contents),
        settings=settings(
            max_examples=int(os.environ.get("VNPIPE_TEST_EXAMPLES", 6)),
            stateful_step_count=25,
            derandomize=True,
            phases=[Phase.generate],  # shrinking would take minutes
        ),
    )
