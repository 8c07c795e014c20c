"""The CPU time of the two searches for copies that `train` runs, on synthetic fingerprints.

python -m benchmarks.training.duplicate_search CLIP_COUNT...
"""

import sys
import time
from functools import partial

import numpy as np

from vnpipe.trainers.data.aligned_copies import find_aligned_copies
from vnpipe.trainers.data.fingerprints import SAME_SCENE_BITS, find_matches

FRAME_COUNT = 41
SEARCHES = {
    "similar frames": partial(find_matches, max_distance_bits=SAME_SCENE_BITS),
    "cropped copies": find_aligned_copies,
}


def generate_fingerprint(rng: np.random.Generator) -> np.ndarray:
    """Return hashes in which 2-15% of the bits change from one frame to the next."""
    probabilities = np.append(0.5, rng.uniform(0.02, 0.15, FRAME_COUNT - 1))
    changes = rng.random((FRAME_COUNT, 256)) < probabilities[:, None]
    return np.packbits(np.logical_xor.accumulate(changes), axis=1)


for clip_count in map(int, sys.argv[1:]):
    rng = np.random.default_rng(0)
    clips = [generate_fingerprint(rng) for _ in range(clip_count)]
    for name, search in SEARCHES.items():
        start_seconds = time.process_time()
        search(clips)
        print(f"{clip_count:,} clips, {name}: {time.process_time() - start_seconds:.1f} s")
