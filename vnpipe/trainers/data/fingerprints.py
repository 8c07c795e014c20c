"""Detection of similar and copied clips from their perceptual frame hashes."""

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.cluster.hierarchy import DisjointSet

from vnpipe.errors import DamagedStoreError
from vnpipe.models.data.examples import Example
from vnpipe.pipeline.extractors.frame_features import hash_frame
from vnpipe.stores.catalog.features.standard import FINGERPRINT_BYTES, FINGERPRINT_FRAMES
from vnpipe.stores.catalog.features.timing import sample_even_indices

FrameHashes = NDArray[np.uint8]  # (frames, bytes), in frame order: a fingerprint or its sketch

# Hamming distances between two frames' fingerprints. Unrelated frames are about 128 bits apart.
SAME_IMAGE_BITS = 24
SAME_SCENE_BITS = 56
SKETCH_BYTES = FINGERPRINT_BYTES // 2

_KEYFRAME_BATCH_SIZE = 64
_SORT_COUNT = 48
_MIRROR_SORT_COUNT = 16
_MIRROR_MASK = np.uint64(0xAAAA_AAAA_AAAA_AAAA)  # odd horizontal frequencies, negated by mirroring
_NEIGHBOR_COUNT = 3
_MAX_REJECTED_CANDIDATES = 8  # per clip; a fixed camera makes every other clip a candidate
_ALIGNED_FRAME_COUNT_LIMITS = (3, 6)  # a copy aligns half of the shorter clip, within these limits
_MIN_ORDERED_FRACTION = 0.8
_MAX_DISTANCE_RATIO = 0.3  # re-encoded real clips reach 0.28
_MAX_FULLY_ALIGNED_DISTANCE_RATIO = 0.5  # more noise is allowed if every frame aligns
_REENCODING_BITS = 12  # the change that strong re-encoding makes to a typical frame
_MAX_STATIC_COPIES = 2


class ClipMatch(NamedTuple):
    distance_bits: int  # between the two clips' closest frames
    first_index: int
    second_index: int  # greater than first_index
    vote_count: int  # how often their frames were neighbors in a sort


def read_sampled_hashes(example: Example) -> FrameHashes:
    """Return one hash per sampled, non-blank frame, or no rows if there is no `fingerprint`."""
    if "fingerprint" not in example.record.digests:
        return np.empty((0, FINGERPRINT_BYTES), np.uint8)
    frame_indices = sample_even_indices(FINGERPRINT_FRAMES, example.record.length)
    _, first_rows = np.unique(frame_indices, return_index=True)  # a short clip repeats frames
    return _drop_blank_frames(example.store.read("fingerprint", example.index)[first_rows])


def add_keyframe_hashes(example: Example, fingerprint: FrameHashes) -> FrameHashes:
    """Append the hashes of a long clip's keyframes, if it has more of those than sampled frames.

    A short excerpt of the clip then contains a hashed frame. The result is not in frame order.
    """
    store, index = example.store, example.index
    if not len(fingerprint) or "keyframes" not in example.record.digests:
        return fingerprint
    if (count := store.count_steps("keyframes", index)) <= FINGERPRINT_FRAMES:
        return fingerprint
    hashes = list(fingerprint)
    with suppress(DamagedStoreError):  # a model that reads the keyframes reports that
        for start in range(0, count, _KEYFRAME_BATCH_SIZE):
            steps = slice(start, start + _KEYFRAME_BATCH_SIZE)
            hashes += map(hash_frame, store.read("keyframes", index, steps))
    return _drop_blank_frames(np.array(hashes))


def count_missing_fingerprints(examples: Iterable[Example]) -> int:
    return sum("fingerprint" not in example.record.digests for example in examples)


def _drop_blank_frames(fingerprint: FrameHashes) -> FrameHashes:
    return np.asarray(fingerprint[fingerprint.any(axis=1)])


def drop_redundant_frames(fingerprint: FrameHashes) -> FrameHashes:
    """Drop blank frames, which hash to zero, and consecutive repeats."""
    fingerprint = _drop_blank_frames(fingerprint)
    return np.asarray(fingerprint[np.diff(fingerprint, axis=0, prepend=0).any(axis=1)])


def compute_sketch(fingerprint: FrameHashes) -> FrameHashes:
    """XOR the two halves of each frame's hash.

    An inverse DCT turns a fingerprint's signs into a coarse frame. A sketch determines none of
    those signs, but keeps small Hamming distances, so a run can record it. Mirroring a frame
    flips the same bits in both halves, and so leaves its sketch unchanged.
    """
    return fingerprint[:, :SKETCH_BYTES] ^ fingerprint[:, SKETCH_BYTES:]


def find_matches(clips: Sequence[FrameHashes], max_distance_bits: int) -> list[ClipMatch]:
    """Return the pairs of clips with frames at most `max_distance_bits` apart, closest first.

    Comparing all frames would be quadratic. Instead they are sorted many times, by different
    bytes of their hashes, and only neighbors are compared: similar hashes are often adjacent.

    Mirrored frames match too, but only within `SAME_IMAGE_BITS`, since many scenes are symmetric.
    Additional sorts first mirror every fingerprint in which one bit of `_MIRROR_MASK` is set,
    which gives a frame and its mirror image the same orientation.
    """
    if not clips:
        return []
    byte_count = clips[0].shape[1]
    unique_hashes = [np.unique(hashes.view(f"V{byte_count}")) for hashes in clips]
    clip_indices = np.repeat(np.arange(len(clips)), [len(hashes) for hashes in unique_hashes])
    hashes = np.concatenate(unique_hashes).view(np.uint8).reshape(-1, byte_count)

    # Each row has the fields of a ClipMatch.
    rng, rows = np.random.default_rng(0), [np.empty((0, len(ClipMatch._fields)), np.intp)]
    mirror_sort_count = _MIRROR_SORT_COUNT if byte_count == FINGERPRINT_BYTES else 0
    for sort_index in range(_SORT_COUNT + mirror_sort_count):
        key_columns, oriented_hashes, is_mirrored = rng.permutation(byte_count)[:8], hashes, None
        if sort_index >= _SORT_COUNT:
            is_mirrored = hashes[:, key_columns[0]] >> 7
            masks = is_mirrored[:, None] * _MIRROR_MASK
            oriented_hashes = (hashes.view(np.uint64) ^ masks).view(np.uint8)
        order = _sort_stably(oriented_hashes.take(key_columns[::-1], axis=1).view("<u8").ravel())
        words, indices = oriented_hashes.view(np.uint64).take(order, axis=0), clip_indices[order]
        for gap in range(1, _NEIGHBOR_COUNT + 1):
            distances = count_differing_bits(words[gap:], words[:-gap])
            hits = np.flatnonzero(
                (distances <= max_distance_bits) & (indices[gap:] != indices[:-gap])
            )
            if is_mirrored is not None:  # the other sorts count pairs of equal orientation
                is_opposite = is_mirrored[order[hits]] != is_mirrored[order[hits + gap]]
                hits = hits[is_opposite & (distances[hits] <= SAME_IMAGE_BITS)]
            pairs = np.sort([indices[hits], indices[hits + gap]], axis=0)
            rows.append(np.column_stack([distances[hits], *pairs, np.ones_like(hits)]))
        rows = [_reduce_by_pair(np.concatenate(rows), len(clips))]
    return [ClipMatch(*row) for row in rows[0].tolist()]


def _sort_stably(keys: NDArray[np.uint64]) -> NDArray[np.intp]:
    """Return a stable argsort of `keys`, through `sort`, which is several times as fast.

    Each key's index replaces its low bits. Keys with the same high bits are then sorted again.
    """
    index_mask = np.uint64((1 << len(keys).bit_length()) - 1)
    packed = np.sort(keys & ~index_mask | np.arange(len(keys), dtype=np.uint64))
    order, is_tied = (packed & index_mask).astype(np.intp), np.zeros(len(keys), bool)
    is_tied[1:] = packed[1:] ^ packed[:-1] <= index_mask
    is_tied[:-1] |= is_tied[1:]
    tied_indices = order[is_tied]
    order[is_tied] = tied_indices[np.argsort(keys[tied_indices], kind="stable")]
    return order


def _reduce_by_pair(rows: NDArray[np.intp], clip_count: int) -> NDArray[np.intp]:
    """Return each clip pair's row with the smallest distance, with the pair's summed votes."""
    rows = rows[np.argsort(rows[:, 0], kind="stable")]
    pair_keys = rows[:, 1] * clip_count + rows[:, 2]
    _, first_rows, inverse = np.unique(pair_keys, return_index=True, return_inverse=True)
    rows[first_rows, 3] = np.bincount(inverse, rows[:, 3])
    return np.asarray(rows[np.sort(first_rows)], np.intp)


def merge_copies(
    groups: DisjointSet, sketches: Sequence[FrameHashes], matches: Iterable[ClipMatch]
) -> None:
    """Merge the clips that are copies: those with equal sketches, and the confirmed `matches`."""
    first_indices: dict[bytes, int] = {}
    for index, sketch in enumerate(sketches):
        if len(sketch):
            groups.merge(index, first_indices.setdefault(sketch.tobytes(), index))

    candidates = [match for match in matches if match.distance_bits <= SAME_IMAGE_BITS]
    close_matches = (match for match in candidates if match.distance_bits <= _REENCODING_BITS)
    match_counts = Counter(
        index for match in close_matches for index in (match.first_index, match.second_index)
    )
    rejected_counts: Counter[int] = Counter()
    for _, first, second, _ in sorted(candidates, key=lambda match: -match.vote_count):
        rejected_count = min(rejected_counts[first], rejected_counts[second])
        if rejected_count >= _MAX_REJECTED_CANDIDATES or groups.connected(first, second):
            continue
        distances = compute_distances(sketches[first], sketches[second])
        # Without motion to compare, an image that many clips share indicates a fixed camera.
        is_rare = max(match_counts[first], match_counts[second]) <= _MAX_STATIC_COPIES
        if _has_same_motion(distances) or (is_rare and distances.mean() <= _REENCODING_BITS):
            groups.merge(first, second)
        else:
            rejected_counts.update([first, second])


def compute_distances(first: FrameHashes, second: FrameHashes) -> NDArray[np.int16]:
    """Return the Hamming distance of every pair of frames, as (len(first), len(second))."""
    return count_differing_bits(first.view(np.uint64)[:, None], second.view(np.uint64))


def count_differing_bits(
    first: NDArray[np.uint64], second: NDArray[np.uint64]
) -> NDArray[np.int16]:
    """Return the Hamming distances between hashes whose words are along the last axis."""
    word_counts = np.moveaxis(np.bitwise_count(first ^ second), -1, 0)
    distances: NDArray[np.int16] = word_counts[0].astype(np.int16)
    for counts in word_counts[1:]:  # several times as fast as `sum` over a short last axis
        distances += counts
    return distances


def _has_same_motion(distances: NDArray[np.int16]) -> bool:
    """Return whether two clips show the same sequence of frames where they overlap in time.

    Frames that are each other's nearest are aligned, and locate the overlap. In a copy, they come
    in the same order, and every frame of the overlap is far closer to its nearest frame than to
    the others. Clips that only share a background are about equally close to all frames.
    """
    nearest = distances.argmin(axis=1)
    is_mutual = distances.argmin(axis=0)[nearest] == np.arange(len(distances))
    rows = np.flatnonzero(is_mutual & (distances.min(axis=1) <= SAME_IMAGE_BITS))
    if len(rows) < np.clip(min(distances.shape) / 2, *_ALIGNED_FRAME_COUNT_LIMITS):
        return False
    columns = nearest[rows]
    earlier, later = np.triu_indices(len(rows), 1)
    if (columns[earlier] < columns[later]).mean() < _MIN_ORDERED_FRACTION:
        return False

    # The overlap extends from the aligned frames until one of the clips starts or ends.
    starts, stops = np.array([rows[0], columns.min()]), np.array([rows[-1], columns.max()]) + 1
    starts, stops = starts - starts.min(), stops + (distances.shape - stops).min()
    overlap = distances[starts[0] : stops[0], starts[1] : stops[1]]
    nearest_distance = min(overlap.min(axis=axis).mean() for axis in (0, 1))
    aligned_fraction = len(rows) / min(overlap.shape)
    max_ratio = max(_MAX_DISTANCE_RATIO, aligned_fraction * _MAX_FULLY_ALIGNED_DISTANCE_RATIO)
    return bool(nearest_distance <= max_ratio * overlap.mean())
