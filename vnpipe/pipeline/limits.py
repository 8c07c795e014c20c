"""Limits on source videos, and the extractor revision. `Recipe` limits the stored values."""

MAX_FRAME_PIXELS = 8192 * 4352  # 8K
MAX_SOURCE_FRAMES = 3_000_000  # over a day at 30 fps
MAX_MEAN_FRAMES = 1_000  # a dataset with a higher mean consists of long videos, not clips

# Incremented when a fix changes the stored features of some video: see `Timeline.min_revision`.
# Release 0.1.0 is revision 0, and 0.2.0 is revision 1.
EXTRACTOR_REVISION = 2
