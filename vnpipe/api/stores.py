"""The public calls that create, read and verify stores. None of them needs PyTorch."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from vnpipe.api.arguments import PathLike, ensure_list, to_optional_path, to_output_path
from vnpipe.console import Console
from vnpipe.errors import InputError
from vnpipe.pipeline.extraction.options import DEFAULT_STORE_DIRECTORY, ExtractOptions
from vnpipe.stores.catalog.recipe_choices import Fit, FlowMethod, FrameCount

if TYPE_CHECKING:
    from vnpipe.pipeline.datasets.public_dataset import PublicDataset
    from vnpipe.pipeline.extraction.job import Extraction
    from vnpipe.pipeline.extractors.base import FeatureExtractor
    from vnpipe.pipeline.extractors.registry import ExtractorSummary
    from vnpipe.stores.integrity.verification import Verification
    from vnpipe.stores.locations import Location
    from vnpipe.stores.reader import Store


def extract(
    source: PathLike | None = None,
    *,
    dataset: str | None = None,
    out: PathLike | None = None,
    features: str | FeatureExtractor | Iterable[str | FeatureExtractor] | None = None,
    frames: FrameCount | None = None,
    snippet_frames: int | None = None,
    size: int | None = None,
    fit: Fit | None = None,
    fps: float | None = None,
    flow: FlowMethod | None = None,
    violent: str | Iterable[str] = (),
    window: float | None = None,
    source_fps: float | None = None,
    overwrite: bool = False,
    prune: bool = False,
    device: str | None = None,
    workers: int | None = None,
    cluster: bool = False,
    address: str | None = None,
    time_limit: float | None = None,
    space_check: bool = True,
    quiet: bool = False,
) -> Extraction:
    """Extract features from videos into a store. Call it again to resume, update or repair it.

    `frames`, `size`, `fit`, `fps` and `flow` are the store's recipe. For an existing store, an
    omitted value is read from the store, and a different value is an error.

    Args:
        source: A directory of videos, a manifest, or one video. With only `dataset`, it is
            `data/<dataset>`, or `$VNPIPE_DATA/<dataset>`.
        dataset: The name of the public dataset in `source`. By default it is detected.
        out: The store: a `.zarr`, `.zarr.zip` or `.h5` path, or an `s3://` URL. The default is
            `features/<dataset or source name>.zarr`.
        features: A list or a comma-separated string of names from `list_extractors`, hub encoders
            such as `timm/resnet18.a1_in1k`, model directories, or plug-ins as `pkg.module:name`. A
            list may also hold `FeatureExtractor` instances. The default is `flow`, `pseudo_flow`,
            `envelope` and `keyframes`. An existing store keeps its features.
        frames: The frame count that every clip is padded or trimmed to, or "all" to keep each
            clip's own length. The default is the mean.
        snippet_frames: The number of frames for each step of an encoder or a plug-in that is named
            in `features`. The default is the store's, or 16.
        size: The stored height and width, in pixels. The default is 224.
        fit: Which frames a longer clip keeps: `head` (the default), `center` or `spread`.
        fps: The maximum frame rate. Frames of faster videos are dropped; none is repeated.
        flow: The optical flow method: `farneback` (the default), `dis` or `tvl1`.
        violent: Directory names or manifest labels that mean violent. Other names then mean
            non-violent, unless the source also has known class names such as `normal`.
        window: Cut annotated long videos into labeled windows of this many seconds. Public
            datasets of long videos are always cut, by default into 2 s windows.
        source_fps: The frame rate of videos that have none. The default is the store's, or 25.
        overwrite: Whether different videos may replace stored clips that have the same ids.
        prune: Whether to remove the stored clips that `source` no longer lists, with their data.
        device: Where encoders run: `cuda`, `cuda:N`, `mps` or `cpu`. The default is the fastest.
        workers: The number of clips to process in parallel. The default is one for each core.
        cluster: Whether to run on an existing Ray cluster.
        address: The Ray cluster's `host:port`, which implies `cluster`. The default is
            `$RAY_ADDRESS`.
        time_limit: The timeout for one clip, in seconds. The default is two hours, and more for
            clips of over 10,000 frames with `frames="all"`.
        space_check: Whether to raise an error if the estimated size exceeds the free disk space.
        quiet: Whether to suppress messages and progress.

    Returns:
        The store's location and the job's counts. A clip that can't be read raises no error: it is
        listed in `failures`.

    Raises:
        InputError: An argument is invalid, no clip can be read, or the store has a different
            recipe or different videos.
        VnpipeError: The store is locked or can't be written, or there is too little free space.
    """
    from vnpipe.pipeline.extraction.command import run_extraction

    options = ExtractOptions(
        source=to_optional_path(source),
        dataset_name=dataset,
        store_location=locate_store(out) if out else None,
        features=None if features is None else parse_feature_requests(features),
        frames=frames,
        snippet_frames=snippet_frames,
        size=size,
        fit=fit,
        fps=fps,
        flow=flow,
        violent_names=tuple(ensure_list(violent)),
        window_seconds=window,
        source_fps=source_fps,
        overwrite=overwrite,
        prune=prune,
        device=device,
        workers=workers,
        cluster=cluster,
        address=address,
        timeout_seconds=time_limit,
        space_check=space_check,
    )
    return run_extraction(options, Console(quiet))


def parse_feature_requests(features: object) -> tuple[str | FeatureExtractor, ...]:
    from vnpipe.pipeline.extractors.base import FeatureExtractor

    items = features.split(",") if isinstance(features, str) else features
    requests: list[str | FeatureExtractor] = []
    for item in items if isinstance(items, Iterable) else [items]:
        if isinstance(item, type) and issubclass(item, FeatureExtractor):
            raise InputError(f"features takes an instance: pass {item.__name__}(), not the class.")
        if isinstance(item, FeatureExtractor):
            requests.append(item)
        elif name := str(item).strip():
            requests.append(name)
    return tuple(requests)


def list_extractors() -> list[ExtractorSummary]:
    """List the features that `extract` can compute by name. No plug-in is imported.

    Returns:
        The built-in extractors, then those of the entry-point group `vnpipe.extractors`.
    """
    from vnpipe.pipeline.extractors.registry import list_extractor_summaries

    return list_extractor_summaries()


def datasets() -> list[PublicDataset]:
    """List the public datasets whose layouts `extract` can read.

    Returns:
        Each dataset's name, title, download page, expected layout, credit and license.
    """
    from vnpipe.pipeline.datasets.public import PUBLIC_DATASETS

    return list(PUBLIC_DATASETS.values())


def open_store(path: PathLike) -> Store:
    """Open a store for reading.

    Args:
        path: The store's path or URL. An open `Store` is returned unchanged.

    Returns:
        The open store.

    Raises:
        InputError: `path` does not exist, or is not a store.
        DamagedStoreError: The store's catalog is corrupt.
    """
    from vnpipe.stores.reader import Store

    return path if isinstance(path, Store) else Store(locate_store(path))


def verify(
    store: PathLike, *, edits: Literal["keep", "discard"] | None = None, quiet: bool = False
) -> Verification:
    """Check every file of a store against its catalog, and mark corrupt features for repair.

    Args:
        store: The store's path or URL, or an open store.
        edits: What to do with labels, groups or splits that were edited with zarr or h5py: `keep`
            them or `discard` them. By default they are only listed in the result's `edits`.
        quiet: Whether to suppress messages and progress.

    Returns:
        The store's digest and its problems. A corrupt feature raises no error: `ok` is False, and
        the next `extract` recomputes it.

    Raises:
        InputError: `store` is not a store, or `edits` is invalid.
        DamagedStoreError: The store's catalog is corrupt.
    """
    from vnpipe.stores.integrity.edit_resolution import resolve_edits
    from vnpipe.stores.integrity.verification import verify_store
    from vnpipe.stores.transfer.staging_directory import open_format

    store_location, console = locate_store(store), Console(quiet)
    if edits is not None:
        resolve_edits(store_location, edits, console)
    return verify_store(open_format(store_location), console)


def preview(
    store: PathLike, *, out: PathLike | None = None, clips: str | Iterable[str] = ()
) -> Path:
    """Write an HTML page with a store's statistics and animations of some clips' features.

    Args:
        store: The store's path or URL, or an open store.
        out: The `.html` file to write. The default is `<store name>.html`.
        clips: The ids of the clips to show. By default a small sample is shown.

    Returns:
        The path of the page.

    Raises:
        InputError: `store` is not a store, `out` does not end in `.html`, or `clips` has an unknown
            id or too many ids.
    """
    from vnpipe.reports.preview import write_preview
    from vnpipe.stores.files import require_writable

    opened_store = open_store(store)
    page_path = to_output_path(out or f"{opened_store.name}.html", ".html")
    require_writable(page_path)
    write_preview(opened_store, ensure_list(clips), page_path)
    return page_path


def locate_store(store: PathLike) -> Location:
    """Return the location of a store argument: a path, a URL or an open store."""
    from vnpipe.stores.locations import parse_location

    if not isinstance(store, str | os.PathLike):
        raise InputError(
            f"A store must be a path, a URL or an open Store, got {type(store).__name__}."
        )
    return parse_location(os.fspath(store))


def open_stores(
    stores: PathLike | Iterable[PathLike] | None, *, allow_multiple_defaults: bool = False
) -> list[Store]:
    """Open each distinct store of `stores`, or if it is empty, the stores in `features/`.

    Several stores in `features/` are an error, unless `allow_multiple_defaults`.
    """
    paths = ensure_list(stores) or _find_default_stores(allow_multiple=allow_multiple_defaults)
    return list({os.path.realpath(store.path): store for store in map(open_store, paths)}.values())


def _find_default_stores(*, allow_multiple: bool) -> list[Path]:
    from vnpipe.stores.locations import STORE_SUFFIXES

    directory = DEFAULT_STORE_DIRECTORY
    paths = sorted(path for suffix in STORE_SUFFIXES for path in directory.glob(f"[!.]*{suffix}"))
    if not paths:
        raise InputError(f"{directory}/ has no store. Run `vnpipe extract`, or pass --store.")
    if len(paths) > 1 and not allow_multiple:
        raise InputError(
            f"{directory}/ has several stores: {', '.join(map(str, paths))}. Choose with --store."
        )
    return paths
