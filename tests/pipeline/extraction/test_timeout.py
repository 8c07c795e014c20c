"""The timeout of one clip."""

import pytest

from vnpipe.pipeline.extraction.options import ExtractOptions


@pytest.mark.parametrize(("time_limit", "expected"), [(None, [7200, 21_600]), (7200, [7200, 7200])])
def test_only_the_default_timeout_grows_with_the_clip(time_limit, expected):
    options = ExtractOptions(timeout_seconds=time_limit)
    assert [options.get_timeout_seconds(frame_count) for frame_count in (50, 30_000)] == expected
