"""The RWF-2000 dataset, whose file names identify each clip's source video."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from vnpipe.pipeline.datasets.clips import Clip
from vnpipe.pipeline.datasets.listing import SourceListing
from vnpipe.pipeline.datasets.names import parse_split_name
from vnpipe.pipeline.datasets.public_dataset import (
    YOUTUBE_ID,
    PublicDataset,
    assign_directory_labels,
)
from vnpipe.stores.catalog.catalog import Origin


def _annotate_clips(clips: list[Clip], _listing: SourceListing) -> Iterator[Clip]:
    for clip in assign_directory_labels(clips):
        yield replace(
            clip,
            group=re.sub(r"_\d+$", "", Path(clip.clip_id).stem),
            split=parse_split_name(clip.path.parent.parent.name) or "",
        )


DATASET = PublicDataset(
    Origin(
        "rwf-2000",
        credit="Cheng, Cai and Li, ICPR 2020",
        licence="The authors' agreement, which forbids passing the data on",
        forbids_sharing=True,
    ),
    title="RWF-2000",
    url="https://github.com/mchengny/RWF2000-Video-Database-for-Violence-Detection",
    layout="{train,val}/{Fight,NonFight}/<source>_<k>.avi",
    signature=r"(train|val)/(non)?fight/[^/]+_\d+",
    file_name=r"[^/]+_\d+",
    evidence=rf"/rwf.?2000[^/]*/|/{YOUTUBE_ID}_\d+\.\w+$",
    describe=_annotate_clips,
)
