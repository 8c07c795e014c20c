import numpy as np
import pytest
from scenes import make_scene
from synthetic_videos import extract_and_open, make_tone, write_video

from vnpipe.detection.sources.files import read_sequences
from vnpipe.detection.sources.frames import Frame
from vnpipe.detection.windows import WindowExtractor
from vnpipe.execution.threads import ThreadPool
from vnpipe.pipeline.media.timing.scan import scan_timeline
from vnpipe.pipeline.media.video.scaling import FrameScaler
from vnpipe.stores.catalog.features.standard import STANDARD_FEATURES
from vnpipe.stores.catalog.recipe import Recipe


def make_frames(count, size=64):
    images = make_scene()[40 : 40 + count]
    return [
        Frame(index, index + 1, image[:size, :size].transpose(2, 0, 1).copy())
        for index, image in enumerate(images)
    ]


def stack_flow(frames):
    return np.array([frame.flow for frame in list(frames)[1:]])


def test_a_window_has_the_same_features_as_a_stored_clip(source):
    video = write_video(source / "fight/a.mp4", make_scene(25, 0.4), audio=make_tone(0.4))
    _, store = extract_and_open(source, features=list(STANDARD_FEATURES), frames=12)
    scaler = FrameScaler(store.recipe.size)
    (sequence,) = read_sequences(video, scan_timeline(video), scaler, set())
    extractor = WindowExtractor(store.recipe, STANDARD_FEATURES)
    clip = extractor.build_clip(list(extractor.attach_flow(sequence.frames)), sequence.audio, {})
    for feature in STANDARD_FEATURES:
        np.testing.assert_allclose(clip.read(feature, 0), store.read(feature, 0), err_msg=feature)
    assert (clip.clips[0].length, clip.clips[0].audio) == (10, "present")


@pytest.mark.parametrize("frame_count", [1, 2, 25, 26, 60])
def test_parallel_flow_equals_serial_flow(frame_count):
    frames, extractor = make_frames(frame_count), WindowExtractor(Recipe(size=64), ["flow"])
    with ThreadPool(3) as pool:
        parallel_frames = list(extractor.attach_flow_parallel(frames, pool))
    assert [frame.start for frame in parallel_frames] == list(range(frame_count))
    expected = stack_flow(extractor.attach_flow(frames))
    np.testing.assert_array_equal(stack_flow(parallel_frames), expected)


@pytest.mark.parametrize("method", ["farneback", "dis", "tvl1"])
def test_flow_does_not_depend_on_the_extractors_previous_clip(method):
    """At this size, OpenCV's DIS changes its own parameters during its first call."""
    frames, extractor = make_frames(3, 40), WindowExtractor(Recipe(size=40, flow=method), ["flow"])
    expected = stack_flow(extractor.attach_flow(frames))
    np.testing.assert_array_equal(stack_flow(extractor.attach_flow(frames)), expected)
