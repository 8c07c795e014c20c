"""Exact nearest neighbors under a symmetric similarity, computed in cache-sized tiles."""

from collections.abc import Iterator
from itertools import combinations_with_replacement

import numpy as np
from numpy.typing import NDArray

type _Floats = NDArray[np.float32]

_TILE_SIZE = 512


def iter_tiles(count: int) -> Iterator[tuple[slice, slice]]:
    """Yield the rows and columns of the tiles that cover the upper triangle of a square matrix."""
    slices = [slice(start, start + _TILE_SIZE) for start in range(0, count, _TILE_SIZE)]
    return combinations_with_replacement(slices, 2)


class NearestNeighbors:
    """The `neighbor_count` most similar other items of each item, among the tiles added so far."""

    def __init__(self, item_count: int, neighbor_count: int) -> None:
        # Each row is in order of decreasing similarity.
        self._similarities = np.full((item_count, neighbor_count), -np.inf, np.float32)
        self._indices = np.full((item_count, neighbor_count), -1)

    def add_tile(self, rows: slice, columns: slice, similarities: _Floats) -> None:
        """Add a tile that `iter_tiles` gave, and its transpose. `similarities` may be modified."""
        if rows == columns:
            np.fill_diagonal(similarities, -np.inf)
        else:
            self._update_rows(columns, rows.start, similarities.T)
        self._update_rows(rows, columns.start, similarities)

    def list_pairs(self) -> NDArray[np.intp]:
        """Return each item with each of its neighbors as (pairs, 2), with the lower index first."""
        items, ranks = np.nonzero(self._similarities > -np.inf)
        return np.sort(np.column_stack([items, self._indices[items, ranks]]), axis=1)

    def _update_rows(self, rows: slice, first_column: int, similarities: _Floats) -> None:
        best_similarities, best_indices = self._similarities[rows], self._indices[rows]
        # After the first few tiles, most rows have no better neighbor.
        changed = np.flatnonzero(similarities.max(axis=1) > best_similarities[:, -1])
        candidates = np.hstack([best_similarities[changed], similarities[changed]])
        previous_indices, offsets = best_indices[changed], np.arange(len(changed))
        neighbor_count = best_indices.shape[1]
        for rank in range(neighbor_count):  # faster than a partition
            winners = candidates.argmax(axis=1)
            best_similarities[changed, rank] = candidates[offsets, winners]
            best_indices[changed, rank] = np.where(
                winners < neighbor_count,
                previous_indices[offsets, winners % neighbor_count],
                first_column + winners - neighbor_count,
            )
            candidates[offsets, winners] = -np.inf
