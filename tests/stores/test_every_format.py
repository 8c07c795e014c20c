"""One suite, run over Zarr, zip, HDF5 and S3."""

import pickle
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
from inline_jobs import patch_executor
from synthetic_videos import extract_and_open, make_panning_frames, read_file_contents, write_video
from torch.utils.data import ConcatDataset, DataLoader, DistributedSampler

import vnpipe
from vnpipe import InputError


def read_all_features(store):
    return {
        (clip_id, name): store.read(name, index).tobytes()
        for index, clip_id in enumerate(store.clip_ids)
        for name in store.features
    }


def test_extract_creates_and_updates_a_store(clips, store_location):
    (clips / "fight/bad.mp4").write_text("bad")
    assert list(extract_and_open(clips, store_location, features="flow")[0].failures) == [
        "fight/bad.mp4"
    ]
    write_video(clips / "fight/bad.mp4", make_panning_frames(10, seed=7))
    write_video(clips / "normal/0.mp4", make_panning_frames(10, seed=8))
    result, store = extract_and_open(clips, store_location, features="keyframes")
    reference = extract_and_open(clips, "expected.zarr", features="flow,keyframes")[1]
    assert (result.extracted, read_all_features(store), store.digest) == (
        5,
        read_all_features(reference),
        reference.digest,
    )
    assert extract_and_open(clips, store_location)[0].extracted == 0
    assert vnpipe.verify(store_location, quiet=True).ok
    assert not list(Path().glob(".*staging"))
    with pytest.raises(InputError, match="can't take --size"):
        extract_and_open(clips, store_location, size=48)


def test_a_copy_reads_any_range_across_chunks_and_shards(source, store_location):
    write_video(source / "long.mp4", make_panning_frames(300))
    reference = extract_and_open(source, features="pseudo_flow", size=48)[1]
    vnpipe.copy(reference.path, store_location, quiet=True)
    all_steps, store = (
        reference.read("pseudo_flow", 0),
        pickle.loads(pickle.dumps(vnpipe.open_store(store_location))),
    )
    for steps in np.s_[:], np.s_[3:4], np.s_[7:17], np.s_[250:260], np.s_[256:], np.s_[-1:]:
        np.testing.assert_array_equal(store.read("pseudo_flow", 0, steps), all_steps[steps])


def test_a_subset_keeps_its_order_and_a_different_store_is_never_replaced(clips, store_location):
    reference = extract_and_open(clips)[1]
    verification = vnpipe.copy(reference.path, store_location, features="flow", label=0, quiet=True)
    store = vnpipe.open_store(store_location)
    assert (store.clip_ids, store.features) == (reference.clip_ids[2:], ("flow",))
    assert read_all_features(store).items() < read_all_features(reference).items()
    assert verification.digest == store.digest != reference.digest
    assert vnpipe.copy(reference.path, store_location, features="flow", label=0, quiet=True).ok
    with pytest.raises(InputError, match="contains a different store"):
        vnpipe.copy(reference.path, store_location, label=1, quiet=True)
    assert vnpipe.open_store(store_location).digest == verification.digest


@pytest.mark.filterwarnings("ignore:This DataLoader", "ignore:.*fork")
def test_forked_loader_workers_read_a_store_that_the_parent_opened(clips, store_location):
    vnpipe.copy(extract_and_open(clips)[0].store, store_location, quiet=True)
    dataset = vnpipe.torch_dataset(store_location, "flow")
    expected, actual = {item["clip_id"]: item["flow"] for item in dataset}, {}
    options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 120}
    for rank in range(2):
        for batch in DataLoader(dataset, sampler=DistributedSampler(dataset, 2, rank), **options):
            assert actual.setdefault(batch["clip_id"][0], batch["flow"]) is batch["flow"]
    torch.testing.assert_close({name: flow[0] for name, flow in actual.items()}, expected)


def test_a_spawned_loader_worker_reads_every_format_that_the_parent_opened(clips, s3):
    locations = [extract_and_open(clips)[0].store, "a.zarr.zip", "a.h5", f"{s3.url}/a.zarr"]
    for location in locations[1:]:
        vnpipe.copy(locations[0], location, quiet=True)
    dataset = ConcatDataset([vnpipe.torch_dataset(location, "flow") for location in locations])
    expected = [item["flow"] for item in dataset]
    loader = DataLoader(dataset, num_workers=1, multiprocessing_context="spawn", timeout=120)
    assert len(expected) == 16
    torch.testing.assert_close([batch["flow"][0] for batch in loader], expected)


def test_a_round_trip_keeps_the_values_the_digest_and_the_predictions(clips, s3, blank_curves):
    locations = [
        extract_and_open(clips)[0].store,
        "b.h5",
        "c.zarr.zip",
        f"{s3.url}/d.zarr",
        "e.zarr",
    ]
    for source, target in pairwise(locations):
        vnpipe.copy(source, target, quiet=True)
    first, *copies = map(vnpipe.open_store, locations)
    for store in copies:
        assert (read_all_features(store), store.digest) == (read_all_features(first), first.digest)
    runs = [
        vnpipe.train("violencenet", name, epochs=1, size=16, quiet=True) for name in locations[:4]
    ]
    assert len({(run.path / "predictions.csv").read_text() for run in runs}) == 1
    assert not any(s3.secret.encode() in data for data in read_file_contents(Path()).values())


def test_prune_removes_unlisted_clips_with_their_bytes(clips, store_location, monkeypatch):
    patch_executor(monkeypatch)
    size_bytes = extract_and_open(clips, store_location, size=96)[0].size_bytes
    (clips / "fight/0.mp4").unlink()
    (clips / "fight/1.mp4").rename(clips / "normal/moved.mp4")
    result, store = extract_and_open(clips, store_location, size=96, prune=True)
    assert (result.pruned, result.extracted, store.info()["clips"]) == (1, 0, 3)
    assert store.digest == extract_and_open(clips, "expected.zarr", size=96)[1].digest
    assert result.size_bytes < 0.85 * size_bytes
    assert not [*Path().glob("a.zarr/*/c.0.0*"), *Path().glob(".*staging")]
    assert vnpipe.verify(store_location, quiet=True).ok


def test_prune_removes_nothing_if_no_listed_clip_can_be_read(clips, monkeypatch):
    patch_executor(monkeypatch)
    expected = extract_and_open(clips)[1].clip_ids
    for path in list(clips.rglob("*.mp4")):
        path.unlink()
    (clips / "fight/0.mp4").write_text("corrupt")
    assert extract_and_open(clips, prune=True)[1].clip_ids == expected
