"""Converts a function's results to arrays, and infers the feature's spec from them."""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vnpipe.errors import FeatureError
from vnpipe.stores.catalog.catalog import Catalog
from vnpipe.stores.catalog.features.layout import FeatureLayout
from vnpipe.stores.catalog.features.specs import FeatureSpec
from vnpipe.stores.catalog.features.standard import build_standard_specs
from vnpipe.stores.catalog.features.timing import Snippets
from vnpipe.stores.catalog.records import MAX_STEP_COUNT, ClipRecord
from vnpipe.stores.transfer.added_features.results import Result

_MIN_IMAGE_SIZE = 8  # pixels


def convert_result(value: object) -> NDArray[Any]:
    """Return `value` as a contiguous array of steps. Raise `FeatureError` if it is invalid."""
    try:
        values = np.asarray(_convert_tensors(value))
    except (TypeError, ValueError) as error:
        raise FeatureError(f"the function returned no array: {error}") from None
    dtype = values.dtype.name if values.dtype.itemsize <= 8 else "float64"
    spec = FeatureSpec("result", dtype if values.dtype.kind in "biuf" else "float64", ())
    if problem := "None" if value is None else spec.describe_invalid_values(values):
        raise FeatureError(f"the function returned {problem}")
    values = np.ascontiguousarray(values, spec.dtype)
    if not values.size or len(values) > MAX_STEP_COUNT:
        raise FeatureError(
            f"the function returned the shape {values.shape}, not 1 to {MAX_STEP_COUNT:,} steps"
        )
    return values


def _convert_tensors(value: Any) -> Any:
    """Return `value` with NumPy arrays in place of PyTorch tensors, without importing PyTorch."""
    if hasattr(value, "detach"):
        is_narrow_float = value.is_floating_point() and value.element_size() < 4
        has_numpy_type = not is_narrow_float or str(value.dtype) == "torch.float16"
        return (value if has_numpy_type else value.float()).numpy(force=True)
    if isinstance(value, list | tuple) and value and not isinstance(value[0], int | float):
        return list(map(_convert_tensors, value))
    return value


def find_common_step_shape(results: Collection[Result]) -> tuple[int, ...]:
    return Counter(result.shape[1:] for result in results).most_common(1)[0][0]


def is_image_shaped(shape: tuple[int, ...]) -> bool:
    """Return whether a clip's values of `shape` may be images, or an image with its channels."""
    return len(shape) > 2 and sum(size >= _MIN_IMAGE_SIZE for size in shape[-3:]) >= 2


def list_timing_sources(catalog: Catalog) -> dict[str, FeatureSpec]:
    """Return the features whose timing a new one can adopt. `rgb` has a step for each frame."""
    return {"rgb": build_standard_specs(catalog.recipe)["rgb"]} | catalog.specs


def count_source_steps(catalog: Catalog, source: FeatureSpec, clip: ClipRecord) -> int | None:
    """Return the step count of `source` in `clip`, or None if only its values would give it."""
    if source.name in clip.digests:
        return catalog.get_layout(source.name, clip).step_count
    if source.has_own_step_counts:
        return None
    return FeatureLayout.from_recipe(source, catalog.recipe, clip.length).step_count


def list_step_counts(catalog: Catalog, source: FeatureSpec, clip: ClipRecord) -> set[int]:
    """Return the step counts that the timing of `source` allows: with and without padding."""
    counts = {count_source_steps(catalog, source, clip) or 0}
    if isinstance(source.timing, Snippets):
        counts.add(source.timing.count_steps(clip.length))
    return counts - {0}


def infer_timing_source(
    catalog: Catalog, clips: list[ClipRecord], results: Mapping[int, Result]
) -> FeatureSpec | None:
    """Return a stored feature whose timing the step counts show unambiguously, or None."""
    candidates = [
        source
        for source in list_timing_sources(catalog).values()
        if all(
            count_source_steps(catalog, source, clips[index]) == result.shape[0]
            for index, result in results.items()
        )
    ]
    read_features = {name for result in results.values() for name in result.read_features}
    if read_candidates := [source for source in candidates if source.name in read_features]:
        candidates = read_candidates
    elif len({result.shape for result in results.values()}) == 1:
        # One length is weak evidence: it may be the size of a vector.
        is_vector = len(next(iter(results.values())).shape) == 1
        candidates = (
            [] if is_vector else [item for item in candidates if item.name != "fingerprint"]
        )
    return candidates[0] if len({source.timing for source in candidates}) == 1 else None
