"""Users' own extractors: what they get, how they are named, and how their failures are isolated."""

import sys
from pathlib import Path

import numpy as np
import pytest
import zarr
from example_extractors import FrameIndices, Loudness
from inline_jobs import patch_executor, run_cli_in_process
from synthetic_videos import (
    extract_and_open,
    make_indexed_frames,
    make_tone,
    read_file_contents,
    run_cli_subprocess,
    write_video,
)

import vnpipe
from vnpipe import InputError

PLUGIN_NAME = "example_extractors:FrameIndices"


@pytest.fixture
def videos(source):
    """Two videos, which show the indices 0 to 39 and 100 to 109."""
    write_video(source / "a.mp4", make_indexed_frames(40))
    write_video(source / "b.mp4", make_indexed_frames(10, first_index=100))
    return source


@pytest.fixture
def inline(monkeypatch):
    patch_executor(monkeypatch)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [[8], [24], [36]]),
        ({"sampled_frames": 4}, [[0, 5, 10, 15], [16, 21, 26, 31], [32, 34, 37, 39]]),
        ({"sampled_frames": 2, "overlap": 8}, [[0, 15], [8, 23], [16, 31], [24, 39]]),
        ({"snippet_frames": 1}, [[index] for index in range(40)]),
    ],
)
def test_the_model_gets_the_sampled_frames_of_each_snippet(videos, inline, settings, expected):
    store = extract_and_open(videos, features=[FrameIndices(**settings)], frames="all")[1]
    assert store.read("indices", "a.mp4").tolist() == expected


def test_the_steps_of_a_padded_clip_are_zeros_without_a_time(videos, inline):
    store = extract_and_open(videos, features=[FrameIndices()], frames=20)[1]
    assert [store.read("indices", index).tolist() for index in range(2)] == [
        [[8], [18]],
        [[105], [0]],
    ]
    np.testing.assert_allclose(store.read_timestamps("indices", 0), [0, 0.64])
    np.testing.assert_allclose(store.read_timestamps("indices", 1), [0, np.nan])


def test_an_audio_model_gets_the_samples_of_each_snippet(source, inline):
    audio = np.concatenate([make_tone(0.4, amplitude) for amplitude in (0.1, 0.5, 0.3)])
    write_video(source / "a.mp4", make_indexed_frames(30), audio=audio)
    features = ["envelope", Loudness(snippet_frames=10)]
    store = extract_and_open(source, features=features)[1]
    np.testing.assert_allclose(store.read("loudness", 0) * 2**0.5, [0.1, 0.5, 0.3], atol=0.01)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise", "ValueError: bad frame"),
        ("exit", "SystemExit"),
        ("shape", "the shape (1, 1, 1), not (1, 1)"),
        ("nan", "NaN"),
        ("overflow", "float16 cannot hold"),
        ("crash", "crashed or hung"),
        ("hang", "crashed or hung"),
    ],
)
def test_a_fault_fails_that_clip_and_feature_alone(videos, monkeypatch, fault, message):
    if fault not in ("crash", "hang"):
        patch_executor(monkeypatch)
    features = ["rgb", FrameIndices(fault=fault, faulty_index=105), FrameIndices(name="other")]
    result, store = extract_and_open(videos, features=features, frames="all", time_limit=2)
    assert list(result.failures) == ["b.mp4"]
    assert result.failures["b.mp4"].startswith("indices: ")
    assert message in result.failures["b.mp4"]
    assert store.select_clips(["indices"]).clip_ids == ["a.mp4"]
    assert (store.read("other", 1).tolist(), len(store.read("rgb", 1))) == ([[105]], 10)
    with pytest.raises(InputError, match=r"b\.mp4 has no indices \("):
        store.read("indices", 1)
    assert vnpipe.copy(store, "copy.h5", quiet=True).digest == store.digest
    assert np.isnan(zarr.open_group(store.path, mode="r")["indices"][1]).all()


def test_a_crash_while_adding_a_feature_leaves_the_clip_copyable(videos):
    extract_and_open(videos, features="rgb")
    result, store = extract_and_open(
        videos, features=[FrameIndices(fault="crash", faulty_index=105)]
    )
    assert (result.extracted, list(result.failures)) == (1, ["b.mp4"])
    assert vnpipe.copy(store, "copy.zarr", quiet=True).intact == 2


def test_a_plugin_that_never_works_leaves_the_store_as_it_was(videos, inline):
    before = read_file_contents(path := extract_and_open(videos, features="rgb")[0].store)
    with pytest.raises(InputError, match="indices does not load: RuntimeError: no weights"):
        extract_and_open(videos, features=[FrameIndices(fault="load")])
    assert read_file_contents(path) == before

    write_video(videos / "b.mp4", make_indexed_frames(40))
    extract_and_open(videos)
    result, store = extract_and_open(videos, features=[FrameIndices(fault="nan", faulty_index=8)])
    assert (result.all_failed, store.features) == (True, ("rgb", "fingerprint"))
    assert (store.info()["done"], list(path.glob("indices*/*"))) == (2, [])


def test_a_store_never_imports_a_plugin_and_keeps_its_feature(videos, inline, monkeypatch, capsys):
    expected = extract_and_open(videos, features=f"rgb,{PLUGIN_NAME}")[1].read("indices", 0)
    write_video(videos / "b.mp4", make_indexed_frames(10, first_index=200))
    write_video(videos / "c.mp4", make_indexed_frames(10, first_index=50))
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "example_extractors", None)  # importing it would raise
        result, store = extract_and_open(videos, quiet=False)
    assert "Dropping indices of b.mp4" in capsys.readouterr().err
    assert (result.failures, store.info()["partial"]) == ({}, 2)
    assert store.select_clips(["indices"]).clip_ids == ["a.mp4"]
    np.testing.assert_array_equal(store.read("indices", 0), expected)
    assert vnpipe.copy(store, "copy.zarr.zip", quiet=True).intact == 3

    result, store = extract_and_open(videos, features=PLUGIN_NAME)
    assert result.extracted == 2
    assert [store.read("indices", index)[0, 0] for index in range(3)] == [8, 205, 55]


def test_a_stored_feature_is_not_mixed_with_other_settings(videos, inline):
    extract_and_open(videos, features=PLUGIN_NAME)
    with pytest.raises(InputError, match=r"timing\.frames is 16, not 8"):
        extract_and_open(videos, features=PLUGIN_NAME, snippet_frames=8)


@pytest.mark.parametrize("name", ["label", "flow", "rgb_digest", "catalog", "../a", "notes"])
def test_a_name_that_would_overwrite_an_array_is_rejected(videos, inline, name):
    path = extract_and_open(videos, features="rgb")[0].store
    zarr.create_array(path / "notes", data=np.arange(2))
    before = read_file_contents(path)
    with pytest.raises(InputError, match=r"can't be named|starts with a|would overwrite"):
        extract_and_open(videos, features=[FrameIndices(name=name)])
    assert read_file_contents(path) == before


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("colour", "colour is not a feature. Choose from flow"),
        ("missing_module:A", "No module named 'missing_module'"),
        ("os:getcwd", "neither a subclass nor an instance"),
        ("vnpipe:FeatureExtractor", "abstract"),
    ],
)
def test_an_invalid_name_is_rejected_before_any_work(videos, name, message):
    with pytest.raises(InputError, match=message):
        extract_and_open(videos, "a.zarr", features=name)
    assert not Path("a.zarr").exists()


def test_an_entry_point_is_listed_and_runs_by_its_name(videos, inline, monkeypatch):
    (metadata := Path("site/example-1.0.dist-info")).mkdir(parents=True)
    (metadata / "METADATA").write_text("Name: example\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(f"[vnpipe.extractors]\nnumbers = {PLUGIN_NAME}\n")
    monkeypatch.syspath_prepend("site")
    assert f"{PLUGIN_NAME}, from example" in run_cli_in_process("features")[1]
    names = [summary.name for summary in vnpipe.list_extractors()]
    assert {"flow", "siglip2", "numbers"} < set(names)
    assert extract_and_open(videos, features="numbers")[1].read("indices", 1)[0, 0] == 105


def test_a_class_without_a_module_runs_in_a_worker(videos):
    class Width(vnpipe.FeatureExtractor):  # as in a notebook
        def get_spec(self):
            return vnpipe.FeatureSpec("source_width", "int16", ())

        def load_model(self, device):
            return lambda frames: [frames.shape[3]] * len(frames)

    store = extract_and_open(videos, features=Width(), frames="all")[1]
    assert store.read("source_width", 1).tolist() == [64] * 10


def test_a_module_in_the_working_directory_runs_on_ray(videos):
    Path("mine.py").write_text(Path(sys.modules["example_extractors"].__file__).read_text())
    process = run_cli_subprocess(
        "extract", videos, "--features", "mine:FrameIndices", "--frames", "ALL", "--cluster"
    )
    assert (process.returncode, "on Ray" in process.stderr) == (0, True), process.stderr
    assert vnpipe.open_store("features/videos.zarr").read("indices", 1).tolist() == [[105]]
