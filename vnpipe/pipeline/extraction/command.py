"""The stages of `extract`: discover the clips, cut long videos into windows, update the store."""

from contextlib import suppress
from dataclasses import replace

from vnpipe.console import Console
from vnpipe.errors import VnpipeError
from vnpipe.pipeline.datasets import discover_dataset
from vnpipe.pipeline.extraction.features import FeatureSelection
from vnpipe.pipeline.extraction.job import Extraction, ExtractionJob
from vnpipe.pipeline.extraction.options import DEFAULT_STORE_DIRECTORY, ExtractOptions
from vnpipe.pipeline.extraction.windowing import cut_into_windows
from vnpipe.stores.catalog.catalog import Catalog
from vnpipe.stores.locations import Location, create_format, parse_location


def run_extraction(options: ExtractOptions, console: Console) -> Extraction:
    """Create or update the store that `options` describes."""
    dataset = discover_dataset(
        options.source,
        options.dataset_name,
        options.violent_names,
        console,
        whole_videos=options.window_seconds is not None,
    )
    store_location = options.store_location or parse_location(
        str(DEFAULT_STORE_DIRECTORY / f"{dataset.name}.zarr")
    )
    features = FeatureSelection(options)
    if dataset.has_long_videos:
        catalog = _read_catalog(store_location) or Catalog(options.to_recipe(), {}, dataset.origin)
        features.add_features(catalog)  # raises for a missing model, before any video is read
        options = replace(options, source_fps=options.source_fps or catalog.source_fps or None)
        dataset = cut_into_windows(dataset, options, console)
    return ExtractionJob(dataset, store_location, features, options, console).run()


def _read_catalog(store_location: Location) -> Catalog | None:
    """Return the store's catalog, or None if it is missing or unreadable."""
    with suppress(VnpipeError):
        return create_format(store_location).read_catalog(allow_backup=True)
    return None
