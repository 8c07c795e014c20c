"""The fast searches of duplicate detection, compared with brute force."""

import numpy as np
import pytest

from vnpipe.trainers.data.fingerprints import _sort_stably
from vnpipe.trainers.data.nearest_neighbors import NearestNeighbors, iter_tiles


@pytest.mark.parametrize("count", [1, 2, 3, 1100])
def test_tiles_give_the_neighbors_of_the_whole_matrix(count):
    vectors = np.random.default_rng(0).integers(-9, 9, (count, 6)).astype(np.float32)  # with ties
    search, similarities = NearestNeighbors(count, 2), vectors @ vectors.T
    for rows, columns in iter_tiles(count):
        search.add_tile(rows, columns, similarities[rows, columns].copy())
    np.fill_diagonal(similarities, -np.inf)
    nearest = np.argsort(-similarities, kind="stable")[:, : min(2, count - 1)]
    expected = [sorted([item, other]) for item, others in enumerate(nearest) for other in others]
    assert search.list_pairs().tolist() == expected


@pytest.mark.parametrize("count", [0, 1, 256, 1000])
def test_keys_that_differ_only_in_their_low_bits_are_sorted_stably(count):
    high, low = np.random.default_rng(0).integers(0, 16, (2, count), np.uint64)
    keys = high << np.uint64(60) | low
    np.testing.assert_array_equal(_sort_stably(keys), np.argsort(keys, kind="stable"))
