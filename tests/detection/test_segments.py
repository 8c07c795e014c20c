import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vnpipe.detection.results import Span
from vnpipe.detection.sources.frames import Frame
from vnpipe.detection.windows.grid import WindowGrid
from vnpipe.models.alarms.calibration import Calibration
from vnpipe.models.alarms.segments import find_segments, smooth_scores


@given(frame_count=st.integers(1, 200), window_length=st.integers(2, 50))
def test_windows_and_smoothed_spans_cover_every_frame(frame_count, window_length):
    frames = (Frame(index, index + 1, None) for index in range(frame_count))
    spans = [
        Span(window[0].start, window[-1].end, 0.7)
        for window in WindowGrid(window_length).slide_windows(frames)
    ]
    assert {end - start for start, end, _ in spans} == {min(window_length, frame_count)}
    starts, ends, scores = zip(*smooth_scores(spans), strict=True)
    assert (starts[0], starts[1:], ends[-1]) == (0, ends[:-1], frame_count)
    assert scores == pytest.approx([0.7] * len(scores))


def test_a_segment_reaches_the_threshold_and_may_include_a_brief_low_score():
    scores = [0.1, 0.6, 0.9, 0.2, 0.7, 0.1, 0.1, 0.7, 0.7, 0.1]
    spans = [Span(index, index + 1, score) for index, score in enumerate(scores)]
    assert find_segments(spans, 0.8) == [(1, 5, 0.9)]
    assert find_segments(spans, 0.65) == [(1, 5, 0.9), (7, 9, 0.7)]


def test_calibration_corrects_overconfident_scores():
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 2, 4000)
    labels = (rng.random(4000) < 1 / (1 + np.exp(-logits))).astype(int)
    calibration = Calibration.fit_scores(labels, 1 / (1 + np.exp(-2 * logits - 1)))
    assert (calibration.slope, calibration.intercept) == pytest.approx((0.5, -0.5), abs=0.08)
