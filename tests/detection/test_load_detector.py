import io
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import pytest
from fake_action_models import ColorEncoder, draw_shaking_patch, use_color_encoders
from synthetic_videos import make_panning_frames, write_video

import vnpipe
from vnpipe import InputError
from vnpipe.execution.devices import Device


@pytest.fixture
def detector(monkeypatch):
    use_color_encoders(monkeypatch)
    with vnpipe.load_detector("builtin") as detector:
        yield detector


@pytest.fixture
def temporary_directory(tmp_path, monkeypatch):
    (directory := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(directory))
    return directory


def assert_threads_match_predict(detector, run, videos):
    with ThreadPoolExecutor(4) as pool:
        detections = list(pool.map(detector.score_video, videos * 2))
    assert detections == [detector.score_video(video) for video in videos] * 2
    assert detections[:1] == vnpipe.predict(run, videos[0])
    assert len({detection.score for detection in detections}) == len(videos)


def test_four_threads_share_one_copy_of_the_encoders(monkeypatch):
    use_color_encoders(monkeypatch)
    loaded, load_model = [], ColorEncoder.load_model
    monkeypatch.setattr(
        ColorEncoder, "load_model", lambda *args: loaded.append(args) or load_model(*args)
    )
    videos = [
        write_video(f"{n}.mp4", draw_shaking_patch(count, color, seed=n), rate=4)
        for n, (count, color) in enumerate([(8, "red"), (8, "blue"), (56, "red")])
    ]
    with vnpipe.load_detector("builtin") as detector:
        assert_threads_match_predict(detector, "builtin", videos)
    assert len(loaded) == 2 + 2  # `predict` loads its own


def test_four_threads_share_a_network_whose_device_is_active_only_in_calls(
    trained_run, monkeypatch
):
    active_devices = []

    @contextmanager
    def activate_device(device):
        active_devices.append(device)
        yield
        active_devices.pop()

    monkeypatch.setattr(Device, "activate", activate_device)
    videos = [write_video(f"{n}.mp4", make_panning_frames(7 * n, n, seed=n)) for n in (1, 2, 4)]
    with vnpipe.load_detector(trained_run) as detector:
        assert_threads_match_predict(detector, trained_run, videos)
        assert detector.score_video(videos[0]).regions == active_devices == []


def test_bytes_and_file_objects_score_like_a_path(detector, temporary_directory):
    video = write_video("a.mp4", draw_shaking_patch(8), rate=4)
    data, expected = video.read_bytes(), replace(detector.score_video(video), video="<stream>")
    unseekable_file = SimpleNamespace(read=io.BytesIO(data).read)
    with video.open("rb") as file:
        for source in data, memoryview(data), file, unseekable_file:
            assert detector.score_video(source) == expected
        assert not file.closed
    assert list(temporary_directory.iterdir()) == []


def test_invalid_sources_leave_no_temporary_file(detector, temporary_directory):
    def read_bytes(size):
        if size:
            raise ConnectionResetError

    assert "not a video" in detector.score_video(b"text" * 100).error
    assert detector.score_video(b"").error == "the file is empty"
    assert detector.score_video("missing.mp4").error == "the file does not exist"
    with pytest.raises(ConnectionResetError):
        detector.score_video(SimpleNamespace(read=read_bytes))
    for source in io.StringIO("text"), None:
        with pytest.raises(InputError, match="a path, bytes or a binary file"):
            detector.score_video(source)
    assert list(temporary_directory.iterdir()) == []
    detector.close()
    with pytest.raises(InputError, match="closed"):
        detector.score_video(b"")
