"""A store as a PyTorch dataset, for users' own models."""

import math
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import Dataset

from vnpipe.console import format_count
from vnpipe.errors import InputError
from vnpipe.models.data.clip_window import ClipWindow
from vnpipe.stores.catalog.features.standard import parse_feature_names
from vnpipe.stores.catalog.features.timing import Snippets
from vnpipe.stores.catalog.recipe import MAX_FRAMES
from vnpipe.stores.reader import Store

Item = dict[str, Any]


class StoreDataset(Dataset[Any]):
    """A map-style dataset of a store's clips, as `vnpipe.torch_dataset` returns it.

    An item is a clip or a window of one: a dictionary with a tensor for each feature, and `label`,
    `length` and `clip_id`. Windows and `--frames all` clips also have `<feature>_timestamps`.

    Attributes:
        store: The store, restricted to the clips that have all `features`.
        features: The names of the features in each item.
        indices: Each item's clip index in `store`.
        transform: The function that is applied to each item, or None.
    """

    def __init__(
        self,
        store: Store,
        features: str | Iterable[str],
        split: str | None,
        transform: Callable[[Item], Any] | None,
        window_frames: int | None = None,
        stride_frames: int | None = None,
    ) -> None:
        self.features, self.transform = parse_feature_names(features), transform
        self.store = store.select_clips(self.features)
        names = ", ".join(self.features)
        if not self.store:
            raise InputError(f"{store.path} has no clip with {names}. Run its `extract` again.")
        if omitted_count := len(store) - len(self.store):
            clips = format_count(omitted_count, "clip")
            warnings.warn(f"Leaving out {clips} of {store.path} without {names}.", stacklevel=3)
        self.indices = [
            index for index, clip in enumerate(self.store.clips) if split in (None, clip.split)
        ]
        if split is not None and not self.indices:
            raise InputError(f"{store.path} has no clip in a split named {split}.")
        self._window_frames, self._starts = window_frames, np.zeros(0, np.intp)
        if window_frames is not None:
            self._split_into_windows(window_frames, stride_frames)
        elif stride_frames is not None:
            raise InputError("stride_frames requires window_frames.")

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, item_index: int) -> Any:
        clip_index = self.indices[item_index]
        if self._window_frames is None:
            clip, arrays = self.store.clips[clip_index], self._read_clip(clip_index)
        else:
            start = int(self._starts[item_index])
            window = ClipWindow(self.store, clip_index, start, self._window_frames)
            clip, arrays = window.clips[0], self._read_window(window)
        item: Item = {name: torch.from_numpy(values) for name, values in arrays.items()}
        item |= {"label": clip.label, "length": clip.length, "clip_id": clip.clip_id}
        return item if self.transform is None else self.transform(item)

    def _read_clip(self, index: int) -> dict[str, NDArray[Any]]:
        arrays = {name: self.store.read(name, index) for name in self.features}
        if self.store.recipe.frames == "all":
            for name in self.features:
                arrays.setdefault(f"{name}_timestamps", self.store.read_timestamps(name, index))
        return arrays

    def _read_window(self, window: ClipWindow) -> dict[str, NDArray[Any]]:
        times = {f"{name}_timestamps": window.read_timestamps(name) for name in self.features}
        return times | {name: window.read(name, 0) for name in self.features}

    def _split_into_windows(self, window_frames: int, stride_frames: int | None) -> None:
        """Replace each clip with windows, which start where a step of every feature starts."""
        timings = [spec.timing for name, spec in self.store.specs.items() if name in self.features]
        alignment = math.lcm(
            *(timing.frames - timing.overlap for timing in timings if isinstance(timing, Snippets))
        )
        _require_frame_count("window_frames", window_frames, 2)
        if stride_frames is None:
            stride_frames = max(1, window_frames // alignment) * alignment
        _require_frame_count("stride_frames", stride_frames, 1)
        if stride_frames % alignment:
            raise InputError(
                f"stride_frames must be a multiple of {alignment} to align the steps of "
                f"{', '.join(self.features)}, got {stride_frames}."
            )
        lengths = np.array([self.store.clips[index].length for index in self.indices])
        # The last window is the first that reaches the clip's end. It has at least two frames.
        last_starts = np.minimum(lengths - window_frames + stride_frames - 1, lengths - 2)
        counts = 1 + last_starts.clip(min=0) // stride_frames
        self.indices = np.repeat(self.indices, counts).tolist()
        self._starts = np.concatenate([stride_frames * np.arange(count) for count in counts])


def _require_frame_count(name: str, value: int, minimum: int) -> None:
    if not isinstance(value, int) or not minimum <= value <= MAX_FRAMES:
        raise InputError(
            f"{name} takes an integer from {minimum} to {MAX_FRAMES:,}, not {value!r}."
        )
