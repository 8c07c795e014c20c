"""Reading the few steps of a clip that a page shows."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from vnpipe.stores.catalog.features.layout import FeatureLayout
from vnpipe.stores.reader import Store


def read_sparse_steps(
    store: Store, feature: str, index: int, steps: NDArray[np.intp]
) -> NDArray[Any]:
    """Return the sorted `steps` of a stored feature. Each chunk is read at most once."""
    spec = store.specs[feature]
    is_variable = store.recipe.frames == "all" or spec.has_own_step_counts
    layout = FeatureLayout(spec, store.count_steps(feature, index), is_variable)
    groups = np.split(steps, np.flatnonzero(np.diff(steps // layout.chunk_steps)) + 1)
    return np.concatenate(
        [
            store.read(feature, index, slice(group[0], group[-1] + 1))[group - group[0]]
            for group in groups
        ]
    )
