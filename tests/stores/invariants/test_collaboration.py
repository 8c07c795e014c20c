"""Random work of an owner and a collaborator, with kills and damage, against a model of the store.

Each synthetic frame encodes its index, so every feature identifies the video that it came from.
VNPIPE_TEST_EXAMPLES sets the number of sequences for each store form.
"""

import os
import shutil
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

import pytest
from example_extractors import FrameIndices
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
from inline_jobs import kill_after_writes, patch_executor
from synthetic_videos import decode_frame_indices, make_indexed_frames, write_video

import vnpipe

FRAME_COUNTS = [3, 9, 20, 5, 12, 7, 17, 4]  # of each video; video n starts at index n * SPACING
SPACING = 30
NAMES = [f"{directory}/{n}.mp4" for directory in ("fight", "normal") for n in range(2)]

kill_points = st.none() | st.integers(0, 12) | st.integers(0, 140)


@dataclass(frozen=True)
class StoredClip:
    video: int
    features: frozenset  # of the optional ones: `indices` from a plug-in, `copied` from Python
    label: int
    category: str = ""


def read_clips(location):
    """Return every readable clip by id, having checked that all its features show one video."""
    store, clips = vnpipe.open_store(location), {}
    for clip in store.clips:
        indices = decode_frame_indices(store.read("rgb", clip.clip_id))
        video = indices[0] // SPACING
        assert indices == [video * SPACING + n for n in range(FRAME_COUNTS[video])]
        features = frozenset(clip.digests) & {"indices", "copied"}
        for name in features:
            assert store.read(name, clip.clip_id).ravel().tolist() == indices
            assert store.read_timestamps(name, clip.clip_id)[-1] == pytest.approx(
                (len(indices) - 1) / 25
            )
        clips[clip.clip_id] = StoredClip(video, features, clip.label, clip.category)
    return clips


def add_copied_feature(location):
    store = vnpipe.open_store(location)
    store.add_feature(
        "copied",
        lambda index: decode_frame_indices(store.read("rgb", index)),
        timing="rgb",
        quiet=True,
    )


def import_row(location, clip_id, label, category):
    Path("row.csv").write_text(f"path,label,category\n{clip_id},{label},{category}\n")
    vnpipe.import_annotations(location, "row.csv", quiet=True)


class CollaborationMachine(RuleBasedStateMachine):
    def __init__(self, location, video_contents):
        super().__init__()
        self.location, self.video_contents, self.counter = location, video_contents, count(1)
        self.root = Path("videos")
        self.videos = {}  # the source: each file's index in `video_contents`
        self.model = {}  # what the store must contain: a `StoredClip` by clip id

    @initialize(has_plugin=st.booleans())
    def create_store(self, has_plugin):
        for video, name in enumerate(NAMES[1:]):
            self.write_video(name, video)
        self.extract_source(has_plugin, False, None)

    def write_video(self, name, video):
        (path := self.root / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(self.video_contents[video])
        os.utime(path, (next(self.counter),) * 2)
        self.videos[name] = video

    @rule(data=st.data(), has_plugin=st.booleans(), prune=st.booleans(), kill_point=kill_points)
    def change_source(self, data, has_plugin, prune, kill_point):
        """Add, replace or delete a video other than the last, and extract."""
        name = data.draw(st.sampled_from(NAMES[:-1]))
        used = {*self.videos.values(), *(clip.video for clip in self.model.values())}
        video = data.draw(st.none() | st.sampled_from(sorted(set(range(len(FRAME_COUNTS))) - used)))
        if video is not None:
            self.write_video(name, video)
        elif self.videos.pop(name, None) is not None:
            (self.root / name).unlink()
        self.extract_source(has_plugin, prune, kill_point)

    @rule(has_plugin=st.booleans(), prune=st.booleans(), kill_point=kill_points)
    def extract_source(self, has_plugin, prune, kill_point):
        features = ["rgb", *[FrameIndices(snippet_frames=1)] * has_plugin]
        expected = {} if prune else dict(self.model)
        for name, video in self.videos.items():
            clip = self.model.get(name, StoredClip(video, frozenset(), int("fight" in name)))
            kept = clip.features if clip.video == video else frozenset()
            added = {"indices"} if has_plugin else set()
            expected[name] = replace(clip, video=video, features=kept | added)
        options = {"features": features, "frames": "all", "size": 16, "prune": prune}
        self.run_command(
            lambda: vnpipe.extract(self.root, out=self.location, quiet=True, **options),
            expected,
            kill_point,
            is_atomic=False,
        )

    @rule(kill_point=kill_points)
    def add_feature(self, kill_point):
        expected = self.list_with_copied_feature()
        self.run_command(lambda: add_copied_feature(self.location), expected, kill_point)

    @rule(data=st.data(), label=st.sampled_from([0, 1]), kill_point=kill_points)
    def import_annotation(self, data, label, kill_point):
        name, category = data.draw(st.sampled_from(sorted(self.model))), f"c{next(self.counter)}"
        expected = self.model | {name: replace(self.model[name], label=label, category=category)}
        self.run_command(
            lambda: import_row(self.location, name, label, category), expected, kill_point
        )

    @rule(
        data=st.data(),
        suffix=st.sampled_from([".zarr", ".zarr.zip", ".h5"]),
        kill_point=kill_points,
    )
    def merge_collaborators_work(self, data, suffix, kill_point):
        if vnpipe.open_store(self.location).info()["failed"]:  # a deleted video lacks a feature
            return
        vnpipe.copy(self.location, shared := f"shared-{next(self.counter)}{suffix}", quiet=True)
        assert read_clips(shared) == self.model
        add_copied_feature(shared)
        expected, name = (
            self.list_with_copied_feature(),
            data.draw(st.sampled_from(sorted(self.model))),
        )
        label, category = 1 - expected[name].label, f"c{next(self.counter)}"
        import_row(shared, name, label, category)
        expected[name] = replace(expected[name], label=label, category=category)
        self.run_command(
            lambda: vnpipe.merge_stores([self.location, shared], out=self.location, quiet=True),
            expected,
            kill_point,
        )

    @precondition(lambda self: Path(self.location).is_dir())
    @rule(data=st.data())
    def damage_and_repair(self, data):
        store, root = vnpipe.open_store(self.location), Path(self.location)
        table_patterns = ["catalog/annotations*", "catalog/c", "*_steps/c.0", "category/c.0"]
        paths = [path for pattern in table_patterns for path in root.glob(pattern)]
        if self.videos.keys() == self.model.keys() and "indices" in store.complete_features:
            paths += [*root.glob("indices/c.*"), *root.glob("timestamps/c.*")]
        content = bytearray((path := data.draw(st.sampled_from(sorted(paths)))).read_bytes())
        content[data.draw(st.integers(0, len(content) - 1))] ^= 1
        path.write_bytes(content)
        if not (result := vnpipe.verify(root, quiet=True)).damaged_tables:
            assert len(result.damaged) == 1
            self.extract_source(True, False, None)
        assert vnpipe.verify(root, quiet=True).ok

    @invariant()
    def check_store(self):
        if self.model:
            assert read_clips(self.location) == self.model

    def list_with_copied_feature(self):
        return {
            name: replace(clip, features=clip.features | {"copied"})
            for name, clip in self.model.items()
        }

    def run_command(self, command, expected, kill_point, *, is_atomic=True):
        """Check the store after `command` is killed, and again after it is run to its end."""
        with nullcontext() if kill_point is None else kill_after_writes(kill_point):
            command()
        actual = read_clips(self.location)
        if is_atomic:
            assert actual in (self.model, expected)
        for name in self.model.keys() | expected.keys() | actual.keys():
            assert actual.get(name) in (self.model.get(name), expected.get(name))
        if kill_point is not None:
            command()
        self.model = expected
        assert vnpipe.verify(self.location, quiet=True).ok

    def teardown(self):
        for path in Path().iterdir():
            shutil.rmtree(path) if path.is_dir() else path.unlink()


@pytest.mark.timeout(3000)
def test_no_feature_or_annotation_is_lost_or_mixed(monkeypatch, store_location):
    if "://" in store_location and "VNPIPE_TEST_EXAMPLES" not in os.environ:
        pytest.skip("S3 takes minutes, so it runs only with VNPIPE_TEST_EXAMPLES")
    locations = (store_location.replace("a.", f"{index}.") for index in count())
    patch_executor(monkeypatch)
    video_contents = [
        write_video("a.mp4", make_indexed_frames(length, first_index=video * SPACING)).read_bytes()
        for video, length in enumerate(FRAME_COUNTS)
    ]
    run_state_machine_as_test(
        lambda: CollaborationMachine(next(locations), video_contents),
        settings=settings(
            max_examples=int(os.environ.get("VNPIPE_TEST_EXAMPLES", 3)),
            stateful_step_count=10,
            derandomize=True,
            phases=[Phase.generate],  # shrinking would take minutes
        ),
    )
