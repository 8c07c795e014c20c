"""Clips that share footage: the same range of a video file, or a copy of it."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy.cluster.hierarchy import DisjointSet

from vnpipe.models.data.examples import Example
from vnpipe.stores.catalog.catalog import DATASET_SEPARATOR
from vnpipe.trainers.data.aligned_copies import find_aligned_copies
from vnpipe.trainers.data.fingerprints import (
    SAME_IMAGE_BITS,
    SAME_SCENE_BITS,
    FrameHashes,
    add_keyframe_hashes,
    compute_sketch,
    drop_redundant_frames,
    find_matches,
    merge_copies,
    read_sampled_hashes,
)

_MAX_SIMILAR_GROUP_FRACTION = 0.1  # of all clips


def get_footage_hash(example: Example) -> str:
    """Return the video file's hash with the clip's time range, omitting any audio file's hash."""
    file_hashes, separator, time_range = example.record.source_hash.partition("#")
    return file_hashes.partition("+")[0] + separator + time_range


class VideoRange(NamedTuple):
    file_hash: str
    start_seconds: float
    end_seconds: float

    @classmethod
    def from_video_hash(cls, video_hash: str) -> Self:
        file_hash, _, times = video_hash.partition("#t=")
        start, _, end = times.partition(",")
        return cls(file_hash, float(start or 0), float(end or math.inf))


class VideoRangeIndex:
    """An interval index of `get_footage_hash` values. A lookup takes logarithmic time."""

    def __init__(self, video_hashes: Iterable[str]) -> None:
        self._starts, ends = defaultdict(list), defaultdict(list)
        for file_hash, start, end in sorted(map(VideoRange.from_video_hash, video_hashes)):
            self._starts[file_hash].append(start)
            ends[file_hash].append(end)
        self._latest_ends = {key: list(accumulate(values, max)) for key, values in ends.items()}

    def has_overlap(self, video_hash: str) -> bool:
        file_hash, start, end = VideoRange.from_video_hash(video_hash)
        earlier_count = bisect_left(self._starts.get(file_hash, ()), end)
        return earlier_count > 0 and start < self._latest_ends[file_hash][earlier_count - 1]


@dataclass(frozen=True)
class ClipSignatures:
    """Hashes that identify the footage of some clips.

    A run records only `video_hashes` and `sketches`, from which no frame can be reconstructed.
    A cropped copy is detected only if both it and its original have `sampled_hashes`.
    """

    video_hashes: Sequence[str]
    sketches: Sequence[FrameHashes]
    sampled_hashes: Sequence[FrameHashes] = ()

    @classmethod
    def from_examples(cls, examples: Sequence[Example]) -> Self:
        sampled_hashes = list(map(read_sampled_hashes, examples))
        sketches = [compute_sketch(drop_redundant_frames(hashes)) for hashes in sampled_hashes]
        return cls(list(map(get_footage_hash, examples)), sketches, sampled_hashes)

    def find_shared_clips(self, others: ClipSignatures) -> NDArray[np.bool_]:
        """Return, for each of `others`, whether it overlaps or is a copy of one of these clips."""
        ranges = VideoRangeIndex(self.video_hashes)
        is_shared = np.array(list(map(ranges.has_overlap, others.video_hashes)), bool)
        reference_count, sketches = len(self.sketches), [*self.sketches, *others.sketches]
        reference = len(sketches)  # an extra element, in the group of all shared footage
        groups = DisjointSet(range(reference + 1))
        for index in *range(reference_count), *(reference_count + np.flatnonzero(is_shared)):
            groups.merge(reference, int(index))
        if reference_count:
            cross_matches = (
                match
                for match in find_matches(sketches, SAME_IMAGE_BITS)
                if match.first_index < reference_count <= match.second_index
            )
            merge_copies(groups, sketches, cross_matches)
        # A run has no `sampled_hashes`, but those of `others` that are shared replace them.
        has_shared_clips = groups.subset_size(reference) > reference_count + 1
        if others.sampled_hashes and (self.sampled_hashes or has_shared_clips):
            offset = reference_count - len(self.sampled_hashes)
            for first, second in find_aligned_copies(
                [*self.sampled_hashes, *others.sampled_hashes]
            ):
                groups.merge(offset + first, offset + second)
        indices = range(reference_count, reference)
        return np.array([groups.connected(reference, index) for index in indices], bool)


def compute_group_ids(examples: Sequence[Example]) -> NDArray[np.intp]:
    """Return each clip's group id. The clips of one group must be in the same fold."""
    sampled_hashes = list(map(read_sampled_hashes, examples))
    fingerprints = list(map(drop_redundant_frames, sampled_hashes))
    matches = find_matches(
        list(map(add_keyframe_hashes, examples, fingerprints, strict=True)), SAME_SCENE_BITS
    )
    groups = DisjointSet(range(len(examples)))
    for pair in _find_same_source_pairs(examples):
        groups.merge(*pair)
    merge_copies(groups, list(map(compute_sketch, fingerprints)), matches)
    for pair in find_aligned_copies(sampled_hashes):
        groups.merge(*pair)

    # Limit the size of groups of similar clips: a fixed camera would merge a whole dataset.
    max_size = max(2, _MAX_SIMILAR_GROUP_FRACTION * len(examples))
    for distance_bits, first, second, _ in matches:
        sizes = groups.subset_size(first), groups.subset_size(second)
        is_single_frame_match = distance_bits <= SAME_IMAGE_BITS and min(sizes) == 1
        if sum(sizes) <= max_size or (is_single_frame_match and max(sizes) < 2 * max_size):
            groups.merge(first, second)
    return np.array([groups[index] for index in range(len(examples))], np.intp)


def _find_same_source_pairs(examples: Sequence[Example]) -> Iterator[tuple[int, int]]:
    """Yield pairs of indices that link the clips of one `group`, and overlapping ranges."""
    first_indices: dict[tuple[str, ...], int] = {}
    for index, example in enumerate(examples):
        record, origin = example.record, example.store.origin
        yield index, first_indices.setdefault((get_footage_hash(example),), index)
        if record.group:  # a public dataset's group names are consistent across stores
            datasets = origin.dataset.split(DATASET_SEPARATOR)  # a merged store has several
            for scope in datasets if origin.credit else [str(example.store.path)]:
                yield index, first_indices.setdefault((scope, record.group), index)

    ranges = [VideoRange.from_video_hash(get_footage_hash(example)) for example in examples]
    latest_indices: dict[str, int] = {}  # for each file, the visited range that ends last
    for index in sorted(range(len(ranges)), key=ranges.__getitem__):
        file_hash, start, end = ranges[index]
        latest_index = latest_indices.setdefault(file_hash, index)
        if start < ranges[latest_index].end_seconds:
            yield index, latest_index
        if end > ranges[latest_index].end_seconds:
            latest_indices[file_hash] = index
