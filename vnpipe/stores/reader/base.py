"""The read interface that a store shares with a clip in memory."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vnpipe.stores.catalog.catalog import Origin
from vnpipe.stores.catalog.features.specs import FeatureSpec
from vnpipe.stores.catalog.features.timing import FrameBounds
from vnpipe.stores.catalog.recipe import Recipe
from vnpipe.stores.catalog.records import ClipRecord
from vnpipe.stores.locations import Location

_read_features = ContextVar[set[str] | None]("read_features", default=None)


@contextmanager
def track_read_features() -> Iterator[set[str]]:
    """Collect the names of the features that this thread reads from any store."""
    with _read_features.set(names := set[str]()):
        yield names


class FeatureReader(ABC):
    """Read access to the features of some clips."""

    path: Location
    recipe: Recipe
    specs: dict[str, FeatureSpec]
    origin: Origin
    clips: list[ClipRecord]

    @property
    def features(self) -> tuple[str, ...]:
        """The names of the stored features."""
        return tuple(self.specs)

    @cached_property
    def complete_features(self) -> tuple[str, ...]:
        """The features that every clip has."""
        return self.features

    def read(self, feature: str, index: int | str, steps: slice = slice(None)) -> NDArray[Any]:
        """Read one clip's feature, or a range of its steps.

        Args:
            feature: The name of a feature, such as "flow". If `rgb` is not stored, it is rebuilt
                exactly from `keyframes` and `pseudo_flow`.
            index: The clip's id, or its index in `clip_ids`.
            steps: The range of the first axis to read. Only the chunks that contain it are read.

        Returns:
            An array with the feature's shape for one clip, such as (T-1, 2, H, W) for `flow`. With
            `--frames all` it has no padding. Flow is float32, in pixels. Other features have their
            stored dtype.

        Raises:
            InputError: No clip has that id, the clip does not have `feature`, or `index` or
                `steps` has the wrong type.
            IndexError: `index` is out of range.
            DamagedStoreError: The data is corrupt, or was replaced after the store was opened.
        """
        values = self.read_stored(feature, index, steps)
        if (read_features := _read_features.get()) is not None:
            read_features.add(feature)
        scale = self.specs[feature].scale if feature in self.specs else None
        return values if scale is None else values * np.float32(scale)

    def list_frame_bounds(self, feature: str, index: int) -> FrameBounds:
        """Return the range of the clip's frames that each step covers, without the padding."""
        return self.specs[feature].timing.list_bounds(
            self.clips[index].length, self.count_steps(feature, index), self.recipe.fixed_frames
        )

    @abstractmethod
    def read_stored(
        self, feature: str, index: int | str, steps: slice = slice(None)
    ) -> NDArray[Any]:
        """Like `read`, but return the stored values without applying the spec's `scale`."""

    @abstractmethod
    def count_steps(self, feature: str, index: int | str) -> int:
        """Return the length of the array that `read` returns, without reading it."""
