import pytest

from vnpipe.stores.catalog.annotations import Annotation
from vnpipe.stores.catalog.records import ClipRecord


def make_record(label, *ranges):
    annotations = tuple(Annotation("import", start, end, value) for start, end, value in ranges)
    return ClipRecord("a.mp4", label, frame_rate=25.0, end_seconds=10.0, annotations=annotations)


@pytest.mark.parametrize(
    ("label", "ranges", "span", "expected"),
    [
        (1, [], (0, 1), 1),
        (-1, [], (0, 1), -1),
        (1, [(2, 5, 1)], (0, 2), 0),
        (-1, [(2, 5, 1)], (3, 4), 1),
        (0, [(2, 5, 1)], (4, 6), 1),  # half is violent
        (0, [(2, 5, 1)], (4.2, 6.2), -1),
        (0, [(2, 2.2, 1)], (1, 3), 1),  # it contains the whole range
        (0, [(9.8, None, 1)], (8, 10), 1),
        (0, [(1.97, 4, 1)], (0, 2), 0),  # the last frame of the span starts at 1.96
        (0, [(0, 2.01, 1)], (2, 4), -1),
        (1, [(2, 5, 0)], (2, 4), 0),
        (1, [(2, 5, 0)], (6, 8), 1),
        (0, [(2, 5, -1)], (6, 8), 0),
        (0, [(2, 5, -1)], (4, 8), -1),
        (0, [(2, 5, 1), (0, 10, -1), (0, 10, 0)], (2, 4), 1),
        (0, [(2, 5, 1)], (11, 12), -1),
    ],
)
def test_span_label(label, ranges, span, expected):
    record = make_record(label, *ranges)
    assert record.get_span_label(*span) == expected
    assert record.apply_annotations().get_span_label(*span) == expected


@pytest.mark.parametrize(
    ("label", "ranges", "expected"),
    [
        (0, [(2, 2.2, 1)], 1),
        (1, [(0, 9, 0)], 1),
        (1, [(0, 10, 0)], 0),
        (-1, [(0, 9, 0)], -1),
        (1, [(12, 14, 1)], 0),  # the violence is after the stored frames
    ],
)
def test_ranges_set_the_label_of_their_clip(label, ranges, expected):
    assert make_record(label, *ranges).apply_annotations().label == expected
