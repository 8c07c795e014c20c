"""The UBI-Fights dataset, which has one per-frame label file for each video."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from vnpipe.errors import InputError
from vnpipe.pipeline.datasets.clips import Clip, TemporalAnnotations
from vnpipe.pipeline.datasets.listing import SourceListing
from vnpipe.pipeline.datasets.public.long_videos.annotation_files import (
    get_video_key,
    read_cells_by_line,
)
from vnpipe.pipeline.datasets.public_dataset import PublicDataset
from vnpipe.stores.catalog.catalog import Origin


def _read_annotations(path: Path) -> TemporalAnnotations:
    """Read a file that has one line, 0 or 1, for each frame."""
    frame_labels = ""
    for line_number, cells in read_cells_by_line(path):
        if cells not in (["0"], ["1"]):
            raise InputError(f"{path}, line {line_number}: expected a 0 or a 1.")
        frame_labels += cells[0]
    return TemporalAnnotations.from_violent_frames(
        (match.span() for match in re.finditer("1+", frame_labels)), path.name
    )


def _annotate_clips(clips: list[Clip], listing: SourceListing) -> Iterator[Clip]:
    csv_paths = {path.stem.casefold(): path for path in listing.find_annotation_files(r".*\.csv")}
    test_rows = read_cells_by_line(csv_paths["test_videos"]) if "test_videos" in csv_paths else ()
    test_keys = {get_video_key(cells[0]) for _, cells in test_rows}
    for clip in clips:
        key = get_video_key(clip.path.name)
        split = "test" if key in test_keys else "train" if test_keys else ""
        annotations = _read_annotations(csv_paths[key]) if key in csv_paths else None
        yield replace(clip, temporal_annotations=annotations, split=split)


DATASET = PublicDataset(
    Origin("ubi-fights", credit="Degardin and Proença, IJCB 2020", licence="None stated"),
    title="UBI-Fights",
    url="https://socia-lab.di.ubi.pt/EventDetection/",
    layout="UBI_FIGHTS/videos/{fight,normal}/, annotation/<name>.csv and test_videos.csv",
    signature=r"(ubi.?fights/videos/(fight|normal)/[^/]+|[fn]_\d+(_\d){4})",
    describe=_annotate_clips,
    is_long=True,
)
