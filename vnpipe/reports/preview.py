"""`vnpipe preview`: an HTML page with a store's statistics and animations of clips' features."""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vnpipe.console import Console, escape_line
from vnpipe.errors import InputError
from vnpipe.execution.threads import map_rows
from vnpipe.reports.html import write_page
from vnpipe.reports.images import (
    THUMBNAIL_SIZE,
    RgbImage,
    encode_jpeg,
    make_thumbnail,
    render_flow,
    render_timeline,
    scale_to_levels,
)
from vnpipe.reports.steps import read_sparse_steps
from vnpipe.reports.text import format_timestamp
from vnpipe.reports.text.stores import format_store_fields
from vnpipe.stores.catalog.features.timing import sample_even_indices
from vnpipe.stores.reader import Store
from vnpipe.stores.reader.derived import read_frame_times

_MAX_CLIPS = 100
_CLIPS_PER_LABEL = 4
_MAX_ANIMATION_STEPS = 48
_MAX_EXCERPT_FRAMES = 256
_MAX_PANELS = 8
_MAX_VALUES = 1 << 24  # in one read
_MIN_IMAGE_SIZE = 16
_BLANK_LEVEL = 229
_FIRST_FEATURES = ("keyframes", "rgb")
_HIDDEN_FEATURES = {"fingerprint", "timestamps"}
_LABEL_NAMES = {1: "violent", 0: "non-violent", -1: "unlabelled"}
_PSEUDO_FLOW_GAIN = 2


def write_preview(store: Store, clip_ids: Sequence[str], output_path: Path) -> None:
    """Write the page for `clip_ids`, or for a sample of each label if `clip_ids` is empty."""
    if len(clip_ids) > _MAX_CLIPS:
        raise InputError(f"A preview shows at most {_MAX_CLIPS} clips, got {len(clip_ids):,}.")
    if missing_ids := [clip_id for clip_id in clip_ids if clip_id not in store.clip_ids]:
        raise InputError(f"{store.path} has no clip named {escape_line(missing_ids[0])}.")
    indices = [store.clip_ids.index(clip_id) for clip_id in clip_ids] or _sample_clips(store)
    features = _list_panel_features(store, indices)
    info, render_clip = store.info(), partial(_render_animation, store, features)
    with map_rows(render_clip, indices if features else [], "", Console(quiet=True)) as results:
        clips = list(results)
    write_page(
        output_path,
        "preview.html",
        name=store.name,
        fields=format_store_fields(info) | _describe_sources(store),
        failures=info["failures"],
        panels=features,
        has_timelines=not all(_is_image(store.specs[name].step_shape) for name in features),
        clips=clips,
        card=store.card,
    )


def _sample_clips(store: Store) -> list[int]:
    """Return the indices of evenly spaced clips of each label."""
    sampled_indices = []
    for label in _LABEL_NAMES:
        indices = np.flatnonzero(store.labels == label)
        count = min(_CLIPS_PER_LABEL, len(indices))
        sampled_indices += indices[sample_even_indices(count, len(indices))].tolist()
    return sampled_indices


def _describe_sources(store: Store) -> dict[str, str]:
    """Return the range and median of the source videos' frame counts, rates and heights."""
    columns: dict[str, list[float]] = {
        "source frames": [record.source_frames for record in store.clips],
        "frame rate": [record.frame_rate for record in store.clips],
        "source height": [record.height for record in store.clips],
    }
    return {
        title: f"{min(values):.4g} to {max(values):.4g}, median {median(values):.4g}"
        for title, values in columns.items()
        if values
    }


def _list_panel_features(store: Store, indices: Sequence[int]) -> list[str]:
    """Return the features to show: those that at least one of the clips has."""
    stored_features = {name for index in indices for name in store.clips[index].digests}
    hidden_features = _HIDDEN_FEATURES | ({"rgb"} if "keyframes" in stored_features else set())
    names = dict.fromkeys([*_FIRST_FEATURES, *store.features])
    return [name for name in names if name in stored_features - hidden_features][:_MAX_PANELS]


def _choose_excerpt(store: Store, index: int) -> range:
    """Return the frames to play: all, or a part of a long clip from its first violent range."""
    record = store.clips[index]
    if store.recipe.frames != "all" or record.length <= _MAX_EXCERPT_FRAMES:
        return range(record.length)
    last_start = record.length - _MAX_EXCERPT_FRAMES
    start = last_start // 2
    if violent_starts := [item.bounds[0] for item in record.list_ranges() if item.label == 1]:
        start = int(np.searchsorted(read_frame_times(store, index), min(violent_starts)))
    return range(record.length)[min(start, last_start) :][:_MAX_EXCERPT_FRAMES]


def _render_animation(store: Store, features: Sequence[str], index: int) -> dict[str, Any]:
    """Return one clip's template variables, with a sprite sheet that CSS animates.

    The sprite sheet has a row for each step and a column for each feature.
    """
    record, excerpt = store.clips[index], _choose_excerpt(store, index)
    step_count = max(1, len(excerpt) - 1)
    frames = excerpt.start + sample_even_indices(min(_MAX_ANIMATION_STEPS, step_count), step_count)
    columns = [
        np.vstack(_render_panel(store, feature, index, frames))
        if feature in record.digests
        else np.full((len(frames) * THUMBNAIL_SIZE, THUMBNAIL_SIZE, 3), _BLANK_LEVEL, np.uint8)
        for feature in features
    ]
    seconds, excerpt_text = len(excerpt) * record.frame_interval, ""
    if len(excerpt) < record.length:
        start_seconds = read_frame_times(store, index)[excerpt.start]
        excerpt_text = f"{seconds:.0f} s from {format_timestamp(start_seconds)}"
    return {
        "clip_id": record.clip_id,
        "label": _LABEL_NAMES[record.label],
        "audio": record.audio,
        "excerpt": excerpt_text,
        "panels": [name if name in record.digests else f"no {name}" for name in features],
        "step_count": len(frames),
        "seconds": seconds,
        "sprite_sheet": encode_jpeg(np.hstack(columns)),
    }


def _render_panel(
    store: Store, feature: str, index: int, frames: NDArray[np.intp]
) -> list[RgbImage]:
    """Return an image of `feature` for each of `frames`."""
    first_frames = store.list_frame_bounds(feature, index)[:, 0]
    steps = np.searchsorted(first_frames, frames, side="right") - 1
    if not _is_image(shape := store.specs[feature].step_shape):
        columns = sample_even_indices(min(THUMBNAIL_SIZE, len(first_frames)), len(first_frames))
        # In groups, because only a few values of a large step are shown.
        groups = np.array_split(columns, math.ceil(len(columns) * math.prod(shape) / _MAX_VALUES))
        rows = sample_even_indices(min(THUMBNAIL_SIZE, math.prod(shape)), math.prod(shape))
        values = [
            read_sparse_steps(store, feature, index, group).reshape(len(group), -1)[:, rows]
            for group in groups
            if len(group)
        ]
        return render_timeline(np.concatenate(values), (steps + 0.5) / len(first_frames))
    images = read_sparse_steps(store, feature, index, steps)
    if feature == "flow":
        speeds = np.linalg.norm(images[..., ::4, ::4], axis=1)
        max_speed = max(1.0, float(np.percentile(speeds, 99)))
        images = np.array([render_flow(flow, max_speed) for flow in images])
    elif feature == "pseudo_flow":
        images = (128 + _PSEUDO_FLOW_GAIN * images).clip(0, 255)
    elif images.dtype != np.uint8:
        images = scale_to_levels(images)
    if images.ndim == 4 and images.shape[1] != 3:
        images = images.mean(axis=1)
    return [make_thumbnail(image) for image in images]


def _is_image(step_shape: tuple[int, ...]) -> bool:
    """Return whether a step is (H, W), or (C, H, W) with at most 3 channels."""
    has_planes = len(step_shape) == 2 or (len(step_shape) == 3 and step_shape[0] <= 3)
    return has_planes and min(step_shape[-2:]) >= _MIN_IMAGE_SIZE
