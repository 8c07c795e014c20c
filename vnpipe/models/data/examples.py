"""The clips of one or more stores, as one list of examples."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from vnpipe.errors import InputError
from vnpipe.models.data.clip_window import ClipWindow
from vnpipe.models.data.window_layout import choose_window_frames
from vnpipe.stores.catalog.annotations import UNKNOWN
from vnpipe.stores.catalog.records import ClipRecord
from vnpipe.stores.reader import Store
from vnpipe.stores.reader.base import FeatureReader

type Labels = NDArray[np.int64]  # per clip: 0 is non-violent, 1 is violent
type Scores = NDArray[np.float64]  # per clip: the probability that it is violent


@dataclass(frozen=True)
class Example:
    """A reference to the clip at `index` in `store`."""

    store: FeatureReader
    index: int
    name: str  # the clip id, prefixed with `store_name` if there are several stores
    store_name: str = ""

    @property
    def record(self) -> ClipRecord:
        return self.store.clips[self.index]


def get_store_names(stores: Sequence[Store]) -> list[str]:
    """Return each store's name, with its position appended if the name is not unique."""
    names = [store.name for store in stores]
    return [
        f"{name}-{position}" if names.count(name) > 1 else name
        for position, name in enumerate(names, start=1)
    ]


def list_examples(stores: Sequence[Store]) -> list[Example]:
    return [
        Example(store, index, f"{name}:{clip_id}" if len(stores) > 1 else clip_id, name)
        for store, name in zip(stores, get_store_names(stores), strict=True)
        for index, clip_id in enumerate(store.clip_ids)
    ]


def require_features(store: Store, features: Iterable[str]) -> None:
    """Raise `InputError` unless `store` has all of `features`."""
    if missing_features := ",".join(sorted(set(features) - set(store.features))):
        raise InputError(
            f"The model needs {missing_features}, which {store.path} lacks. "
            f"Add that with `vnpipe extract --features {missing_features}`."
        )


def get_first_example(store: Store, features: Collection[str]) -> Example:
    """Return the first clip that has all `features`, or with `--frames all` its first window."""
    if not len(selected_clips := store.select_clips(features)):
        raise InputError(
            f"No clip of {store.path} has {' and '.join(sorted(features))}. "
            "Run its `vnpipe extract` command again."
        )
    if store.recipe.frames != "all":
        return Example(selected_clips, 0, "")
    return Example(ClipWindow(selected_clips, 0, 0, choose_window_frames([store], features)), 0, "")


def select_labeled_examples(examples: Iterable[Example]) -> list[Example]:
    return [example for example in examples if example.record.label != UNKNOWN]


def get_labels(examples: Iterable[Example]) -> Labels:
    return np.array([example.record.label for example in examples], np.int64)
