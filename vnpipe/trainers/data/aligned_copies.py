"""Detection of cropped and nearly static copies, by correlating two clips frame by frame.

Frame hashes of such copies cannot be matched one to one: a crop changes too many bits, and the
frames of a nearly static clip differ by less than the re-encoding noise. Summing over all frames
recovers the signal, but requires both clips to start within one frame of each other.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from itertools import batched, groupby

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter1d
from threadpoolctl import threadpool_limits  # type: ignore[import-untyped]

from vnpipe.stores.catalog.features.standard import FINGERPRINT_FRAMES
from vnpipe.trainers.data.fingerprints import FrameHashes, count_differing_bits
from vnpipe.trainers.data.nearest_neighbors import NearestNeighbors, iter_tiles

type _Floats = NDArray[np.float32]

_FREQUENCY_COUNT = 16  # per axis; a hash has the signs of DCT frequencies 1 to 16
_COARSE_BYTES = np.s_[:16:2]  # of a hash: frequencies 1 to 8 on both axes
_CROP_STEP_FRACTION = 1 / 30  # of a side
_MAX_CROP_STEPS = 6  # summed over two opposite edges, so that 80% of the side remains

_MIN_FRAME_COUNT = 8
_NEIGHBOR_COUNT = 2  # per clip and descriptor
_SEGMENT_COUNT = 4
_BATCH_SIZE = 32
_DESCRIPTOR_LAGS = (1, 3, 6, 10, 16, 24)  # in frames
_DETRENDING_SIGMA_FRAMES = 4

_FRAME_OFFSETS = (0, 1, -1)  # transcoding often repeats or drops the first frame
_MAX_MOTION_LAG_FRAMES = 10
_MIN_COARSE_CORRELATION = 0.4
# Pairs of a minimum image correlation and the minimum ratio of the motion correlation to it.
# Crops have an image correlation of about 0.6, because hashes hold no magnitudes. Two takes of one
# real action reach 0.49, with a ratio of 0.39.
_CORRELATION_THRESHOLDS = ((0.53, 0.25), (0.43, 0.6))
_MIN_MOTION_Z_SCORE = 9


def find_aligned_copies(clips: Sequence[FrameHashes]) -> list[tuple[int, int]]:
    """Return the sorted index pairs of `clips` that are copies, possibly cropped and mirrored.

    `clips` are results of `read_sampled_hashes`. Each is compared with its nearest neighbors only.
    """
    indices = [index for index, clip in enumerate(clips) if len(clip) >= _MIN_FRAME_COUNT]
    if not indices:
        return []
    clips = [clips[index] for index in indices]
    pairs = _find_candidate_pairs(clips)
    with threadpool_limits(1, "blas"):  # threads slow down products of matrices this small
        pairs = pairs[_correlate_coarse_images(clips, pairs) >= _MIN_COARSE_CORRELATION]
        return [
            (indices[first], indices[second])
            for first, second in pairs.tolist()
            if _is_copy(clips[first], clips[second])
        ]


def _find_candidate_pairs(clips: Sequence[FrameHashes]) -> NDArray[np.intp]:
    """Return the sorted pairs of nearest neighbors by motion, by image and by mirrored image."""
    motions = _describe_clips(_compute_motion_descriptors, clips)
    motions = motions.compress(motions.any(axis=0), axis=1)  # short clips leave columns empty
    images = _describe_clips(_compute_image_descriptors, clips)
    # Mirroring negates the odd horizontal frequencies, so both image searches share two products.
    odd, even = (np.ascontiguousarray(images[:, first::2]) for first in (0, 1))
    searches = [NearestNeighbors(len(clips), _NEIGHBOR_COUNT) for _ in range(3)]
    for rows, columns in iter_tiles(len(clips)):
        motion_tile, odd_tile, even_tile = (
            descriptors[rows] @ descriptors[columns].T for descriptors in (motions, odd, even)
        )
        tiles = motion_tile, even_tile + odd_tile, even_tile - odd_tile
        for search, tile in zip(searches, tiles, strict=True):
            search.add_tile(rows, columns, tile)
    return np.unique(np.concatenate([search.list_pairs() for search in searches]), axis=0)


def _describe_clips(
    compute_descriptors: Callable[[FrameHashes], _Floats], clips: Sequence[FrameHashes]
) -> _Floats:
    """Return a descriptor for each clip. Clips of one length are stacked, in batches."""
    order = sorted(range(len(clips)), key=lambda index: len(clips[index]))
    descriptors = [
        compute_descriptors(np.stack(batch))
        for _, group in groupby((clips[index] for index in order), key=len)
        for batch in batched(group, _BATCH_SIZE, strict=False)
    ]
    return np.concatenate(descriptors)[np.argsort(order)]


def _compute_image_descriptors(clips: FrameHashes) -> _Floats:
    """Return the mean low-frequency signs of each time segment, which a small crop preserves."""
    segments = np.array_split(_unpack_signs(clips[..., _COARSE_BYTES]), _SEGMENT_COUNT, axis=1)
    means = np.stack([segment.mean(axis=1) for segment in segments], axis=1)
    return _normalize_array(means.reshape(len(clips), -1), axis=1)


def _mirror_coefficients(coefficients: _Floats) -> _Floats:
    """Negate the odd frequencies of the last axis, whose first element is frequency 1."""
    mirrored = coefficients.copy()
    mirrored[..., ::2] *= -1
    return mirrored


def _compute_motion_descriptors(clips: FrameHashes) -> _Floats:
    """Return unit vectors of the detrended time series of hash distance at each lag.

    It depends on when the image changes, not where, so cropping and mirroring barely affect it.
    """
    words = clips.view(np.uint64)
    descriptors = np.zeros((len(clips), len(_DESCRIPTOR_LAGS), FINGERPRINT_FRAMES), np.float32)
    for row, lag in enumerate(_DESCRIPTOR_LAGS):
        series = np.sqrt(count_differing_bits(words[:, lag:], words[:, :-lag]))
        detrended = series @ _build_detrending_matrix(series.shape[1]).T
        descriptors[:, row, : series.shape[1]] = _normalize_array(detrended, axis=1)
    return _normalize_array(descriptors.reshape(len(clips), -1), axis=1)


@cache
def _build_detrending_matrix(length: int) -> _Floats:
    """Return the matrix that subtracts a Gaussian moving average from a series of `length`."""
    identity = np.eye(length, dtype=np.float32)
    trend = gaussian_filter1d(identity, _DETRENDING_SIGMA_FRAMES, axis=0)
    return np.asarray(identity - trend, np.float32)


def _normalize_array(values: _Floats, axis: int | None = None) -> _Floats:
    """Scale `values` to unit norm. The epsilon keeps rounding errors and zeros near zero."""
    return np.asarray(
        values / (np.linalg.norm(values, axis=axis, keepdims=True) + 1e-3), np.float32
    )


def _correlate_coarse_images(clips: Sequence[FrameHashes], pairs: NDArray[np.intp]) -> _Floats:
    """Return each pair's highest correlation over all crops, from the low frequencies alone."""
    lengths = np.array(list(map(len, clips)))
    hashes = np.zeros((len(clips), lengths.max(), _FREQUENCY_COUNT // 2), np.uint8)
    for row, clip in zip(hashes, clips, strict=True):
        row[: len(clip)] = clip[:, _COARSE_BYTES]
    correlations, overlaps = np.empty(len(pairs), np.float32), lengths[pairs].min(axis=1)
    for overlap in np.unique(overlaps):
        for batch in map(
            list, batched(np.flatnonzero(overlaps == overlap), _BATCH_SIZE, strict=False)
        ):
            sources, targets = _unpack_signs(hashes[pairs[batch].T, :overlap])
            correlations[batch] = _correlate_crops(sources, targets).max(axis=(1, 2))
    return correlations


def _is_copy(first: FrameHashes, second: FrameHashes) -> bool:
    """Return whether some crop of one clip has both the images and the motion of the other."""
    clips = _unpack_signs(first), _unpack_signs(second)
    vertical, horizontal = _build_crop_matrices(_FREQUENCY_COUNT)
    for offset in _FRAME_OFFSETS:
        source, target = _align_frames(*clips, offset=offset)
        correlations = _correlate_crops(source, target)
        row, column = np.unravel_index(correlations.argmax(), correlations.shape)
        image_correlation = float(correlations[row, column])
        cropped = vertical[row] @ source @ horizontal[column].T
        if any(
            image_correlation >= min_image_correlation
            and _has_correlated_motion(cropped, target, min_ratio * image_correlation)
            for min_image_correlation, min_ratio in _CORRELATION_THRESHOLDS
        ):
            return True
    return False


def _unpack_signs(hashes: FrameHashes) -> _Floats:
    """Return the DCT signs as -1 or 1, (..., vertical frequency, horizontal frequency)."""
    size = math.isqrt(8 * hashes.shape[-1])
    bits = np.unpackbits(hashes).view(np.int8).reshape(*hashes.shape[:-1], size, size)
    return (2 * bits - 1).astype(np.float32)


def _align_frames(first: _Floats, second: _Floats, offset: int) -> tuple[_Floats, _Floats]:
    """Return the overlap in which `first[index + offset]` corresponds to `second[index]`."""
    first, second = first[max(offset, 0) :], second[max(-offset, 0) :]
    return first[: len(second)], second[: len(first)]


def _correlate_crops(source: _Floats, target: _Floats) -> _Floats:
    """Return the correlation with `target` of each crop of `source`: (..., vertical, horizontal).

    The correlation is bilinear in the two crop matrices, so the frames are summed only once.
    """
    *batch_shape, frame_count, size, _ = source.shape
    vertical, horizontal = (
        matrices.reshape(-1, size**2) for matrices in _build_crop_matrices(size)
    )
    source, target = (signs.reshape(-1, frame_count, size**2) for signs in (source, target))
    products = (target.mT @ source).reshape(-1, size, size, size, size).swapaxes(2, 3)
    products = products.reshape(*batch_shape, size**2, size**2)
    return np.asarray(vertical @ products @ (horizontal.T / (frame_count * size**2)), np.float32)


@cache
def _build_crop_matrices(frequency_count: int) -> tuple[_Floats, _Floats]:
    """Return the vertical and the horizontal matrices that apply each crop to DCT signs.

    The transposes are included, since either clip can be the cropped one. The horizontal
    matrices also include each mirrored crop.
    """
    frequencies = np.arange(1, frequency_count + 1)[:, None]
    positions = (np.arange(64) + 0.5) / 64
    basis = np.cos(np.pi * frequencies * positions)
    magnitude_ratios = np.sqrt(frequencies / frequencies.T)  # magnitudes fall with frequency
    crops = []
    for start_steps in range(_MAX_CROP_STEPS + 1):
        for end_steps in range(_MAX_CROP_STEPS + 1 - start_steps):
            width = 1 - (start_steps + end_steps) * _CROP_STEP_FRACTION
            crop_positions = start_steps * _CROP_STEP_FRACTION + width * positions
            matrix = basis @ np.cos(np.pi * frequencies * crop_positions).T * magnitude_ratios
            crops.append(_normalize_array(matrix) * frequency_count**0.5)
    vertical = np.array([*crops, *(crop.T for crop in crops)], np.float32)
    return vertical, np.concatenate([vertical, _mirror_coefficients(vertical)])


def _has_correlated_motion(first: _Floats, second: _Floats, min_correlation: float) -> bool:
    """Return whether the same coefficients change in the same frames, beyond chance.

    Differencing removes the background that clips of a fixed camera share. The z-score rejects
    a high correlation that rests on only a few changes.
    """
    lag = min(_MAX_MOTION_LAG_FRAMES, len(first) // 3)
    first_changes, second_changes = (
        _normalize_array(signs[lag:] - signs[:-lag]) for signs in (first, second)
    )
    products = first_changes * second_changes
    standard_error = float(np.linalg.norm(products))
    return bool(products.sum() > max(min_correlation, _MIN_MOTION_Z_SCORE * standard_error))
