"""One clip's features in memory, with the same reading interface as a store."""

from collections.abc import Iterable
from typing import Any, override

import numpy as np
from numpy.typing import NDArray

from vnpipe.errors import ClipError
from vnpipe.pipeline.extractors.clip_extractor import ClipExtractor
from vnpipe.stores.catalog.catalog import Origin
from vnpipe.stores.catalog.features.layout import FeatureLayout
from vnpipe.stores.catalog.features.specs import FeatureSpec
from vnpipe.stores.catalog.recipe import Recipe
from vnpipe.stores.catalog.records import ClipRecord
from vnpipe.stores.reader.base import FeatureReader


class ArrayWriter:
    """A `StepWriter` that fills `values`, an array with the feature's stored shape and dtype."""

    def __init__(self, spec: FeatureSpec, recipe: Recipe) -> None:
        layout = FeatureLayout.from_recipe(spec, recipe)
        self.values = np.zeros(layout.shape, layout.dtype)
        self._steps = (self.values[index, ...] for index in range(layout.step_count))

    def allocate_step(self) -> NDArray[Any]:
        step: NDArray[Any] = next(self._steps)
        return step


class InMemoryClip(FeatureReader):
    """A reader with one clip, at index 0. Fill its features through `writers`."""

    def __init__(self, recipe: Recipe, specs: Iterable[FeatureSpec], record: ClipRecord) -> None:
        self.path, self.origin = "", Origin("video")
        self.recipe, self.specs = recipe, {spec.name: spec for spec in specs}
        self.clips = [record]
        self.writers = {name: ArrayWriter(spec, recipe) for name, spec in self.specs.items()}

    @override
    def read_stored(
        self, feature: str, index: int | str, steps: slice = slice(None)
    ) -> NDArray[Any]:
        return self.writers[feature].values[steps]

    @override
    def count_steps(self, feature: str, index: int | str) -> int:
        return len(self.writers[feature].values)


def finish_clip(extractor: ClipExtractor) -> None:
    """Write the remaining steps. Raise `ClipError` if a feature has failed."""
    if errors := extractor.finish_clip():
        raise ClipError("; ".join(f"{name} failed: {error}" for name, error in errors.items()))
