"""The length and the positions of the windows in which a model reads `--frames all` clips."""

import math
from collections.abc import Collection, Sequence
from statistics import median

import numpy as np

from vnpipe.stores.catalog.annotations import UNKNOWN
from vnpipe.stores.catalog.features.standard import PERIOD_FRAMES
from vnpipe.stores.catalog.features.timing import Samples, Segments, Snippets
from vnpipe.stores.reader import Store

_MAX_WINDOW_SECONDS = 2.0
_MIN_WINDOW_FRAMES = 16  # unless most clips are shorter
_MAX_PADDED_FRACTION = 0.02  # of the clips


def choose_window_frames(stores: Sequence[Store], features: Collection[str] = ()) -> int:
    """Return the frame count of the clips of a model that reads `features` of `stores`.

    That is the count of the first store that has one. Otherwise it is about 2 seconds, or less if
    more clips would need padding, from which a model could learn their length.
    """
    if fixed_stores := [store for store in stores if store.recipe.frames != "all"]:
        return fixed_stores[0].recipe.fixed_frames
    clips = [clip for store in stores for clip in store.clips]
    clips = [clip for clip in clips if clip.label != UNKNOWN] or clips
    lengths = [clip.length for clip in clips]
    frame_count = round(_MAX_WINDOW_SECONDS / median(clip.frame_interval for clip in clips))
    frame_count = max(frame_count, _MIN_WINDOW_FRAMES)
    for name in sorted(stores[0].specs.keys() & features):
        match stores[0].specs[name].timing:
            case Snippets(frames=frames, overlap=overlap) if (stride := frames - overlap) > 1:
                frame_count = max(1, round((frame_count - overlap) / stride)) * stride + overlap
            case Segments(period_frames=period) as timing if not isinstance(timing, Samples):
                # A shorter window would stretch a long clip's audio images.
                frame_count = max(frame_count, min(period, PERIOD_FRAMES))
    unpadded_count = int(np.quantile(lengths, _MAX_PADDED_FRACTION, method="lower"))
    min_count = min(_MIN_WINDOW_FRAMES, int(median(lengths)))
    return max(2, min(frame_count, max(unpadded_count, min_count)))


def list_window_starts(length: int, frame_count: int, stride: int | None = None) -> list[int]:
    """Return the first frames of windows that cover `length` frames. The last ends with them.

    By default they overlap by half, as in `predict`.
    """
    last_start = max(0, length - frame_count)
    return [*range(0, last_start, stride or math.ceil(frame_count / 2)), last_start]
