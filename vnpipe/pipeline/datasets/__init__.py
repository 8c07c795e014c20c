"""Dataset discovery: converts a source (directory, manifest or video) to a list of clips."""

import os
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from vnpipe.console import Console, escape_line, format_count, format_names
from vnpipe.errors import InputError
from vnpipe.pipeline.datasets.class_directories import (
    read_class_directories,
    remove_duplicate_directories,
)
from vnpipe.pipeline.datasets.clips import Dataset
from vnpipe.pipeline.datasets.listing import (
    ARCHIVE_SUFFIXES,
    SourceListing,
    is_video,
    make_absolute,
)
from vnpipe.pipeline.datasets.manifests import has_path_column, read_manifest
from vnpipe.pipeline.datasets.manifests.table import MANIFEST_SUFFIXES, require_manifest_file
from vnpipe.pipeline.datasets.public import PUBLIC_DATASETS
from vnpipe.pipeline.datasets.public_dataset import PublicDataset
from vnpipe.pipeline.datasets.recognition import detect_public_dataset, read_public_dataset
from vnpipe.pipeline.datasets.temporal_annotations import group_by_video
from vnpipe.stores.catalog.annotations import UNKNOWN


def discover_dataset(
    source: Path | None,
    dataset_name: str | None,
    violent_names: Collection[str],
    console: Console,
    *,
    whole_videos: bool,
    labeled_only: bool = False,
) -> Dataset:
    """Return the dataset that a command's arguments specify, and print a summary of it.

    Args:
        source: A directory, a manifest or a video. None means the directory of `dataset_name`.
        dataset_name: The name of a public dataset, or None to detect it.
        violent_names: Directory names or manifest labels that mean label 1 (`--violent`).
        console: Receives the summary and the dataset's notes.
        whole_videos: Whether to return one clip for each video, with its temporal annotations.
        labeled_only: Whether to omit the whole videos in which a range has an unknown label.
    """
    public_dataset = get_public_dataset(dataset_name) if dataset_name else None
    if source is None:
        if public_dataset is None:
            raise InputError("Pass a directory of videos, a CSV manifest, or --dataset.")
        source = Path(os.environ.get("VNPIPE_DATA") or "data", public_dataset.origin.dataset)
        source = source.expanduser()
    dataset = find_clips(source, public_dataset, violent_names)
    if whole_videos or dataset.has_long_videos:
        dataset = group_by_video(dataset, labeled_only=labeled_only)
    _report_dataset(dataset, source, console)
    source_name = source.resolve().name if source.is_dir() else source.stem
    return replace(dataset, name=dataset.origin.dataset if dataset.is_public else source_name)


def get_public_dataset(dataset_name: str) -> PublicDataset:
    """Return the public dataset named `dataset_name`, ignoring case."""
    if dataset_name.lower() not in PUBLIC_DATASETS:
        raise InputError(
            f"{dataset_name} is not a dataset. Choose from {', '.join(PUBLIC_DATASETS)}."
        )
    return PUBLIC_DATASETS[dataset_name.lower()]


def find_clips(
    source: Path, public_dataset: PublicDataset | None, violent_names: Collection[str]
) -> Dataset:
    """Return the clips of `source`, with their labels, groups and splits.

    Args:
        source: A directory, a manifest or a video file.
        public_dataset: The layout to read a directory as, or None to detect it.
        violent_names: Directory names or manifest labels that mean label 1 (`--violent`).
    """
    if not source.exists():
        hint = (
            f" Put {public_dataset.title} there ({public_dataset.url}), or pass its directory."
            if public_dataset
            else ""
        )
        raise InputError(f"{source} does not exist.{hint}")
    source = make_absolute(source)
    if source.is_file() and _is_manifest(source):
        return read_manifest(source, violent_names)

    listing, notes = SourceListing.from_source(source), list[str]()
    if public_dataset is None and not violent_names:
        if dataset := _read_top_level_manifest(listing):
            return dataset
        public_dataset, notes = detect_public_dataset(listing)
    if not listing.videos:
        raise InputError(f"{source} has no videos. It has {listing.describe_contents()}.")
    if public_dataset is not None and not violent_names:
        dataset = read_public_dataset(public_dataset, listing)
    else:
        dataset = read_class_directories(listing.videos, violent_names)
        manifest_paths = [
            path for path in listing.other_files if path.suffix.lower() in MANIFEST_SUFFIXES
        ]
        if manifest_paths and "label" not in dataset.annotation_fields:
            name = escape_line(str(manifest_paths[0].relative_to(listing.root)))
            notes.append(f"If {name} contains the labels, pass that file instead of the directory.")
    notes += listing.describe_skipped(unknown_types_only=public_dataset is not None)
    dataset = replace(dataset, notes=dataset.notes + notes, root=listing.root)
    return remove_duplicate_directories(dataset)


def _report_dataset(dataset: Dataset, source: Path, console: Console) -> None:
    clip_count = format_count(len(dataset.clips), "video" if dataset.has_long_videos else "clip")
    console.print_message(f"Found {clip_count} in {source} ({dataset.origin.dataset}).")
    for note in dataset.notes:
        console.print_message(note)
    unlabeled_count = sum(
        clip.label == UNKNOWN for clip in dataset.clips if clip.annotation_location
    )
    if unlabeled_count and not dataset.has_long_videos:
        console.print_message(
            f"{source.name} has no `label` for {format_count(unlabeled_count, 'clip')}."
        )


def _is_manifest(source: Path) -> bool:
    """Return True for a manifest and False for a video. Raise `InputError` for any other file."""
    suffix = source.suffix.lower()
    require_manifest_file(source)
    if suffix in ARCHIVE_SUFFIXES:
        raise InputError(f"{source} is an archive. Unpack it, and pass the directory.")
    if suffix not in MANIFEST_SUFFIXES and not is_video(str(source)):
        raise InputError(
            f"{source} is neither a video nor a manifest that vnpipe reads. Convert annotations "
            "to a .csv file with the columns path,label,start,end."
        )
    return suffix in MANIFEST_SUFFIXES


def _read_top_level_manifest(listing: SourceListing) -> Dataset | None:
    """Read the CSV or TSV manifest directly under `listing.root`. Return None if there is none."""
    manifest_paths = [
        path
        for path in listing.other_files
        if path.parent == listing.root
        and path.suffix.lower() in (".csv", ".tsv")
        and has_path_column(path)
    ]
    if not manifest_paths:
        return None
    if len(manifest_paths) > 1:
        names = format_names([path.name for path in manifest_paths], 10)
        raise InputError(f"{listing.root} has several manifests: {names}. Pass one of them.")
    dataset = read_manifest(manifest_paths[0])
    notes = [f"Reading the manifest {escape_line(manifest_paths[0].name)}.", *dataset.notes]
    listed_paths = {clip.path for clip in dataset.clips}
    if omitted_ids := [clip.clip_id for clip in listing.videos if clip.path not in listed_paths]:
        notes.append(
            f"It omits {format_count(len(omitted_ids), 'video')}: {format_names(omitted_ids)}."
        )
    return replace(dataset, notes=notes)
