"""The Farnebäck kernel against OpenCV, and the stored motion features."""

from itertools import pairwise

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from synthetic_videos import extract_and_open, make_panning_frames, make_texture, write_video

from vnpipe.pipeline.extractors.flow import create_flow_estimator
from vnpipe.pipeline.extractors.flow.farneback import Farneback


def compute_opencv_flow(first, second):
    flow = cv2.calcOpticalFlowFarneback(first, second, None, 0.5, 3, 15, 3, 5, 1.2, 0)
    return flow.transpose(2, 0, 1)


def measure_endpoint_error(frames):
    estimator = Farneback(*frames[0].shape)
    estimator.set_first_frame(frames[0])
    errors = [
        estimator.compute_flow(second) - compute_opencv_flow(first, second)
        for first, second in pairwise(frames)
    ]
    return np.linalg.norm(errors, axis=1).mean()


def make_rotating_frames(height, width, seed):
    texture = make_texture(height, width, seed)[..., 0]
    center = width / 3, height / 2
    matrices = [cv2.getRotationMatrix2D(center, 2 * index, 1 + index / 50) for index in range(3)]
    return [cv2.warpAffine(texture, matrix, (width, height)) for matrix in matrices]


@given(st.integers(16, 300), st.integers(16, 300), st.integers(0, 99))
def test_kernel_matches_opencv_at_any_size(height, width, seed):
    assert measure_endpoint_error(make_rotating_frames(height, width, seed)) < 0.001


def test_kernel_matches_opencv_across_a_cut_and_under_black_bars():
    frames = [make_texture(224, 224, seed)[..., 0].copy() for seed in (1, 2)]
    frames.append(np.zeros((224, 224), np.uint8))
    for frame in frames:
        frame[:40] = frame[-60:] = 0
    assert measure_endpoint_error(frames) < 0.001


@pytest.mark.parametrize("method", ["farneback", "dis", "tvl1"])
def test_reused_estimator_matches_a_new_one(method):
    first, second, _ = make_rotating_frames(40, 40, 0)
    new_estimator, reused_estimator = (create_flow_estimator(method, 40) for _ in range(2))
    reused_estimator.set_first_frame(second)
    for frame in make_rotating_frames(40, 40, 1):
        reused_estimator.compute_flow(frame)
    new_estimator.set_first_frame(first)
    reused_estimator.set_first_frame(first)
    np.testing.assert_array_equal(
        new_estimator.compute_flow(second), reused_estimator.compute_flow(second)
    )


@pytest.mark.parametrize("pair", ["RubberWhale", "Venus"])
def test_kernel_matches_opencv_on_middlebury(real_data, pair):
    paths = sorted((real_data / "middlebury" / pair).glob("*.png"))
    frames = [cv2.imread(str(path), cv2.IMREAD_GRAYSCALE) for path in paths]
    assert measure_endpoint_error(frames) < 0.001


def test_stored_motion_features_match_the_stored_frames(source):
    write_video(source / "clip.mp4", make_panning_frames(12, 2, 1, (90, 120)))
    _, store = extract_and_open(source, size=75, features="flow,pseudo_flow,keyframes,rgb")
    rgb = store.read("rgb", 0)
    gray_frames = [
        cv2.cvtColor(frame.transpose(1, 2, 0).copy(), cv2.COLOR_RGB2GRAY) for frame in rgb
    ]
    expected = [compute_opencv_flow(*pair) for pair in pairwise(gray_frames)]

    assert store.read("flow", 0).dtype == np.float32
    np.testing.assert_allclose(store.read("flow", 0), expected, atol=1 / 64 + 0.001)
    np.testing.assert_array_equal(store.read("pseudo_flow", 0), rgb[:-1].astype(int) - rgb[1:])
    np.testing.assert_array_equal(store.read("keyframes", 0), rgb[[0, 2, 3, 5, 6, 8, 9, 11]])


@pytest.mark.parametrize("method", ["farneback", "dis", "tvl1"])
def test_vertical_pan_has_the_expected_sign_and_magnitude(source, method):
    write_video(source / "down.mp4", make_panning_frames(4, 0, 2))
    flow = extract_and_open(source, size=64, flow=method)[1].read("flow", 0)
    assert np.median(flow[:, 1]) == pytest.approx(2, abs=0.1)
    assert np.median(abs(flow[:, 0])) < 0.1
