"""The UCF-Crime dataset, which has temporal annotations for its test videos only."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from vnpipe.pipeline.datasets.clips import Clip, TemporalAnnotations
from vnpipe.pipeline.datasets.listing import SourceListing
from vnpipe.pipeline.datasets.public.long_videos.annotation_files import (
    get_video_key,
    parse_frame_ranges,
    read_cells_by_line,
)
from vnpipe.pipeline.datasets.public_dataset import PublicDataset
from vnpipe.stores.catalog.catalog import Origin

_VIOLENT_CLASSES = ("abuse", "assault", "explosion", "fighting", "robbery", "shooting")
# These anomalies are neither violent nor normal, so their videos are omitted.
_OTHER_CLASSES = (
    "arrest", "arson", "burglary", "roadaccidents", "shoplifting", "stealing", "vandalism",
)  # fmt: skip


def read_annotations(path: Path) -> dict[str, TemporalAnnotations]:
    """Return the annotations by video key.

    Each line has a name, a class and two ranges. Frames are 1-based, and the end is inclusive.
    """
    return {
        get_video_key(name): TemporalAnnotations.from_violent_frames(
            (
                (max(0, first_frame - 1), last_frame)
                for first_frame, last_frame in parse_frame_ranges(
                    cells[1:], f"{path}, line {line_number}"
                )
            ),
            f"{path.name}, line {line_number}",
        )
        for line_number, (name, *cells) in read_cells_by_line(path)
        if "x264" in name.casefold()
    }


def _annotate_clips(clips: list[Clip], listing: SourceListing) -> Iterator[Clip]:
    annotations_by_key: dict[str, TemporalAnnotations] = {}
    for path in listing.find_annotation_files(r"Temporal_Anomaly_Annotation.*\.txt"):
        annotations_by_key |= read_annotations(path)
    seen_keys = set()
    for clip in clips:
        key = get_video_key(clip.path.name)
        if key in seen_keys:  # the archive has some videos in two directories
            continue
        seen_keys.add(key)
        annotations = annotations_by_key.get(key) if key.startswith(_VIOLENT_CLASSES) else None
        yield replace(
            clip,
            temporal_annotations=TemporalAnnotations() if key.startswith("normal") else annotations,
            split="test" if key in annotations_by_key else "train",
        )


DATASET = PublicDataset(
    Origin("ucf-crime", credit="Sultani, Chen and Shah, CVPR 2018", licence="None stated"),
    title="UCF-Crime",
    url="https://www.crcv.ucf.edu/projects/real-world/",
    layout="<Class>/<Class>NNN_x264.mp4 and normal videos, with Temporal_Anomaly_Annotation*.txt",
    signature=r"[a-z_]+\d{3}_x264",
    evidence=rf"/({'|'.join(_VIOLENT_CLASSES + _OTHER_CLASSES)}|normal_videos_?)\d+_x264",
    describe=_annotate_clips,
    is_long=True,
)
