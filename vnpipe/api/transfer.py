"""The public calls that copy and merge stores."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Literal

from vnpipe.api.arguments import PathLike, ensure_list, to_local_path
from vnpipe.api.stores import locate_store
from vnpipe.console import Console
from vnpipe.errors import InputError

if TYPE_CHECKING:
    from vnpipe.stores.integrity.verification import Verification
    from vnpipe.stores.transfer.npy.command import NpyExport


def copy(
    source: PathLike,
    target: PathLike,
    *,
    features: str | Iterable[str] | None = None,
    split: str | Iterable[str] = (),
    label: int | Iterable[int] = (),
    format: Literal["store", "npy"] = "store",
    quiet: bool = False,
) -> Verification | NpyExport:
    """Copy a store's finished clips to another store, and verify it. Call it again to resume.

    Args:
        source: The path or URL of the store to copy, or an open store.
        target: A `.zarr`, `.zarr.zip` or `.h5` path, or an `s3://` URL. Its suffix selects the
            format. With `format="npy"`, a directory.
        features: The features to copy, as a list or a comma-separated string. The default is all.
        split: Copy only the clips in these splits. The default is all.
        label: Copy only the clips with these labels: 1, 0, or -1 for unlabeled. The default is all.
        format: "npy" writes `<clip id without extension>.npy` for each clip, without padding, and
            list files. `features` may then name a derived `rgb`, and by default omits `fingerprint`
            and `timestamps`.
        quiet: Whether to suppress messages and progress. A license restriction, and user-added data
            that is not copied, are then reported as Python warnings.

    Returns:
        The verification of `target`. Clips that failed at extraction are not copied, and are listed
        in `omitted`. With `format="npy"`, an `NpyExport`.

    Raises:
        InputError: An argument is invalid, no clip matches, or `target` contains other data.
        DamagedStoreError: A feature of `source` is corrupt.
        VnpipeError: `source` is unfinished, or `target` can't be written.
    """
    from vnpipe.stores.catalog.features.standard import parse_feature_names
    from vnpipe.stores.transfer.copying import copy_clips
    from vnpipe.stores.transfer.selection import CopyOptions

    options = CopyOptions(
        features=() if features is None else parse_feature_names(features),
        splits=tuple(ensure_list(split)),
        labels=tuple(ensure_list(label)),
    )
    if format == "npy":
        from vnpipe.stores.transfer.npy.command import export_npy

        return export_npy(locate_store(source), to_local_path(target), options, Console(quiet))
    if format != "store":
        raise InputError(f"--format takes store or npy, not {format}.")
    return copy_clips(locate_store(source), locate_store(target), options, Console(quiet))


def merge_stores(
    stores: PathLike | Iterable[PathLike], *, out: PathLike, quiet: bool = False
) -> Verification:
    """Join stores: other clips, or other features and annotations of the same clips.

    If the frame counts differ, each clip keeps its own length, as with `frames="all"`. Call it
    again to complete an interrupted merge.

    Args:
        stores: The paths or URLs of the stores, or open stores.
        out: A `.zarr`, `.zarr.zip` or `.h5` path, or an `s3://` URL. It is a new store, or one of
            `stores`, which then changes in one step.
        quiet: Whether to suppress messages and progress. A license restriction, a group name that
            several stores use, and user-added data that is not copied, are then reported as Python
            warnings.

    Returns:
        The verification of `out`.

    Raises:
        InputError: The stores have different videos, frames, values or labels for one clip, or
            different specs or recipes for one feature. Or `out` contains other data. Nothing has
            been written.
        DamagedStoreError: A feature of one of `stores` is corrupt.
        VnpipeError: One of `stores` is unfinished, or `out` can't be written.
    """
    from vnpipe.stores.transfer.merging.command import run_merge

    if not (sources := list(map(locate_store, ensure_list(stores)))):
        raise InputError("stores names no store.")
    return run_merge(sources, locate_store(out), Console(quiet))
