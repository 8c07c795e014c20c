"""The XD-Violence dataset, which has temporal annotations for its test videos only."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from vnpipe.pipeline.datasets.class_directories import get_directory_split
from vnpipe.pipeline.datasets.clips import Clip, TemporalAnnotations
from vnpipe.pipeline.datasets.listing import SourceListing
from vnpipe.pipeline.datasets.public.long_videos.annotation_files import (
    CELL_PATTERN,
    get_video_key,
    parse_frame_ranges,
)
from vnpipe.pipeline.datasets.public_dataset import PublicDataset
from vnpipe.pipeline.datasets.text_tables import read_text
from vnpipe.stores.catalog.catalog import Origin

# Film titles may contain commas, so a line can't be split at separators.
_LINE = re.compile(r'[\s"]*(.+_label_[\w-]+(?:\.mp4)?)(.*)', re.IGNORECASE)


def read_annotations(path: Path) -> dict[str, TemporalAnnotations]:
    """Return the annotations by video key.

    Each line has a name and its ranges. Frames are 0-based, and the end is exclusive.
    """
    matches = map(_LINE.fullmatch, read_text(path).splitlines())
    return {
        get_video_key(match[1]): TemporalAnnotations.from_violent_frames(
            parse_frame_ranges(CELL_PATTERN.findall(match[2]), f"{path}, line {line_number}"),
            f"{path.name}, line {line_number}",
        )
        for line_number, match in enumerate(matches, start=1)
        if match
    }


def _annotate_clips(clips: list[Clip], listing: SourceListing) -> Iterator[Clip]:
    annotations_by_key: dict[str, TemporalAnnotations] = {}
    for path in listing.find_annotation_files(r"annotations\.txt"):
        annotations_by_key |= read_annotations(path)
    for clip in clips:
        key = get_video_key(clip.path.name)
        annotations = (
            TemporalAnnotations() if key.endswith("_label_a") else annotations_by_key.get(key)
        )
        split = "test" if key in annotations_by_key else get_directory_split(clip.clip_id)
        yield replace(
            clip, temporal_annotations=annotations, group=key.partition("__#")[0], split=split
        )


DATASET = PublicDataset(
    Origin("xd-violence", credit="Wu et al., ECCV 2020", licence="None stated"),
    title="XD-Violence",
    url="https://roc-ng.github.io/XD-Violence/",
    layout="<film or v=id>__#<part>_label_<classes>.mp4, with annotations.txt",
    signature=r"[^/]+__#[^/]+_label_[\w-]+",
    describe=_annotate_clips,
    is_long=True,
)
