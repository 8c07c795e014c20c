"""Estimates that `extract` prints before it starts: the store size and the trimmed fraction."""

from collections.abc import Iterable

from vnpipe.console import Console, format_count, format_size
from vnpipe.pipeline.extraction.tasks import ClipTask
from vnpipe.stores.backends.base import StorageBackend, require_free_space
from vnpipe.stores.catalog.catalog import Catalog
from vnpipe.stores.catalog.features.layout import FeatureLayout
from vnpipe.stores.catalog.features.timing import Snippets
from vnpipe.stores.catalog.recipe import Recipe

_SIZE_HINT = "--size, --frames, --fps and --features reduce the size."
_SIZE_HINT_THRESHOLD_BYTES = 10**9
# Compressed size over raw size, on real videos. Other features hardly compress.
_COMPRESSION_RATIOS = {
    "flow": 0.2,
    "pseudo_flow": 0.21,
    "envelope": 0.02,
    "keyframes": 0.7,
    "spectrogram": 0.7,
    "rgb": 0.7,
}


def check_store_size(
    backend: StorageBackend,
    tasks: list[ClipTask],
    catalog: Catalog,
    console: Console,
    *,
    space_factor: float,
) -> None:
    """Print the estimated size of `tasks`. Raise unless `space_factor` times that size is free."""
    size_bytes = _estimate_bytes(tasks, catalog)
    override_hint = "Videos with little motion need less space: --no-space-check skips this check."
    require_free_space(backend, size_bytes * space_factor, f"{_SIZE_HINT}\n{override_hint}")
    hint = f" {_SIZE_HINT}" if size_bytes > _SIZE_HINT_THRESHOLD_BYTES else ""
    console.print_message(f"This will add about {format_size(size_bytes)} to {backend}.{hint}")


def report_trimming(tasks: list[ClipTask], recipe: Recipe, console: Console) -> None:
    """Print the fraction of frames that trimming to `recipe.frames` drops, if any."""
    if recipe.frames == "all":
        return
    frame_counts = [len(task.timeline) for task in tasks]
    dropped_counts = [count - recipe.frames for count in frame_counts if count > recipe.frames]
    if dropped_counts and recipe.fit != "spread":
        fraction = sum(dropped_counts) / sum(frame_counts)
        percentage = f"{fraction:.0%}" if fraction >= 0.01 else "under 1%"
        console.print_message(
            f"Trimming {format_count(len(dropped_counts), 'clip')} to {recipe.frames} frames drops "
            f"{percentage} of the frames to extract. "
            "To cover whole clips, create a new store with --frames all or --fit spread."
        )


def _estimate_bytes(tasks: Iterable[ClipTask], catalog: Catalog) -> int:
    total_bytes = 0.0
    for task in tasks:
        for name in task.features:
            spec, frame_count = catalog.specs[name], len(task.timeline)
            step_count = FeatureLayout.from_recipe(spec, catalog.recipe, frame_count).step_count
            if isinstance(spec.timing, Snippets):  # padding compresses to nothing
                step_count = min(step_count, spec.timing.count_steps(frame_count))
            total_bytes += step_count * spec.step_bytes * _COMPRESSION_RATIOS.get(name, 1)
    return round(total_bytes)
