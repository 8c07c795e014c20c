"""Detects a public dataset in a directory, and reads it with the user's directory overrides."""

import os
from dataclasses import replace
from pathlib import Path

from vnpipe.console import format_count, format_names
from vnpipe.errors import InputError
from vnpipe.pipeline.datasets.class_directories import get_directory_label, get_directory_split
from vnpipe.pipeline.datasets.clips import Clip, Dataset, TemporalAnnotations
from vnpipe.pipeline.datasets.listing import SourceListing
from vnpipe.pipeline.datasets.public import PUBLIC_DATASETS
from vnpipe.pipeline.datasets.public_dataset import PublicDataset
from vnpipe.stores.catalog.annotations import UNKNOWN

_MIN_MATCH_FRACTION = 0.6  # of the videos must match a dataset's signature
_NON_VIOLENT = TemporalAnnotations()  # a long video with no violent range


def detect_public_dataset(listing: SourceListing) -> tuple[PublicDataset | None, list[str]]:
    """Return the dataset in `listing`, if any, and a note on each layout that it only resembles."""
    candidates, notes = {}, []
    for name, public_dataset in PUBLIC_DATASETS.items():
        matches = public_dataset.match_signature(listing.videos)
        is_majority = bool(matches) and len(matches) >= _MIN_MATCH_FRACTION * len(listing.videos)
        if public_dataset.has_evidence(matches):
            candidates[name] = matches, is_majority
        elif is_majority:
            notes.append(
                f"The layout resembles {public_dataset.title}. If it is that, pass --dataset."
            )
    if len(candidates) > 1:
        raise InputError(
            f"{listing.root} contains several datasets: {', '.join(candidates)}. "
            "Choose one with --dataset, or pass the violent directories with --violent."
        )
    for name, (matches, is_majority) in candidates.items():
        members = set(_find_members(PUBLIC_DATASETS[name], matches, listing))
        # Reading it as the public dataset would omit any labeled clips that the user added.
        other_ids = (clip.clip_id for clip in listing.videos if clip not in members)
        if is_majority and not any(get_directory_label(clip_id) in (0, 1) for clip_id in other_ids):
            return PUBLIC_DATASETS[name], []
    return None, notes


def read_public_dataset(public_dataset: PublicDataset, listing: SourceListing) -> Dataset:
    """Return the clips of `public_dataset` in `listing`. Raise `InputError` if there are none."""
    title, is_long = public_dataset.title, public_dataset.is_long
    matches = public_dataset.match_signature(listing.videos)
    if not matches:
        raise InputError(
            f"{listing.root} does not have the layout of {public_dataset.origin.dataset}: "
            f"expected {public_dataset.layout}.\nIt has {listing.describe_contents()}."
        )
    members = _find_members(public_dataset, matches, listing)
    annotated_clips = {clip.clip_id: clip for clip in public_dataset.describe(members, listing)}
    dataset_prefix = _find_dataset_prefix(list(annotated_clips.values()))
    standard_directories = {clip.path.parent for clip in matches}
    clips, overridden_ids = [], []
    for member in members:
        relative_id = member.clip_id.removeprefix(dataset_prefix)
        clip = annotated_clips.get(member.clip_id)
        if clip is None and (is_long or get_directory_label(relative_id) is None):
            continue
        is_moved = member.path.parent not in standard_directories
        original = replace(clip, label=UNKNOWN) if clip and is_moved else clip or member
        clips.append(_apply_directory_overrides(original, relative_id, is_long=is_long))
        if clips[-1] != original or is_moved:
            overridden_ids.append(member.clip_id)

    clip_ids, notes = {clip.clip_id for clip in clips}, []
    if overridden_ids:
        notes.append(
            f"Your directories override {title}'s label or split for "
            f"{format_count(len(overridden_ids), 'clip')}: {format_names(overridden_ids)}."
        )
    if omitted_ids := [clip.clip_id for clip in listing.videos if clip.clip_id not in clip_ids]:
        notes.append(
            f"Skipping {format_count(len(omitted_ids), 'video')} outside {title}: "
            f"{format_names(omitted_ids)}."
        )
    unlabeled_ids = [clip.clip_id for clip in clips if clip.label == UNKNOWN]
    if unlabeled_ids and not is_long:
        notes.append(f"No label is known for {format_names(unlabeled_ids)}.")
    fields = {"label", "split"} | ({"group"} if any(clip.group for clip in clips) else set())
    return Dataset(public_dataset.origin, clips, notes, is_long, frozenset(fields))


def _find_members(
    public_dataset: PublicDataset, signature_matches: list[Clip], listing: SourceListing
) -> list[Clip]:
    """Return all videos in the directories of `signature_matches`, and files moved out of them."""
    directories = {clip.path.parent for clip in signature_matches}
    dataset_root = Path(os.path.commonpath([directory.parent for directory in directories]))
    return [
        clip
        for clip in listing.videos
        if clip.path.parent in directories
        or (public_dataset.has_file_name(clip) and clip.path.is_relative_to(dataset_root))
    ]


def _find_dataset_prefix(clips: list[Clip]) -> str:
    """Return the common id prefix if it is a violent class name that contains both classes.

    Such a directory, as in `fights/`, names the whole dataset and must not override labels.
    """
    prefix = os.path.commonpath([clip.clip_id.rpartition("/")[0] for clip in clips] or [""]) + "/"
    has_non_violent = any(
        clip.label == 0 or clip.temporal_annotations == _NON_VIOLENT for clip in clips
    )
    return prefix if has_non_violent and get_directory_label(prefix) == 1 else ""


def _apply_directory_overrides(clip: Clip, relative_id: str, *, is_long: bool) -> Clip:
    """Return `clip` with the label and the split that the directories in `relative_id` specify."""
    split, label = get_directory_split(relative_id), get_directory_label(relative_id)
    if split and split != clip.split:
        clip = replace(clip, split=split)
    if label is None:
        return clip
    if not is_long:
        return clip if label == clip.label else replace(clip, label=label)
    if label == 0:
        return replace(clip, temporal_annotations=_NON_VIOLENT)
    if label == 1 and clip.temporal_annotations != _NON_VIOLENT:
        return clip
    return replace(clip, temporal_annotations=None)  # a directory name gives no time ranges
