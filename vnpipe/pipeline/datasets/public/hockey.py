"""The Hockey Fights dataset, whose labels are file name prefixes."""

import re
from collections.abc import Iterator
from dataclasses import replace

from vnpipe.pipeline.datasets.clips import Clip
from vnpipe.pipeline.datasets.listing import SourceListing
from vnpipe.pipeline.datasets.public_dataset import PublicDataset
from vnpipe.stores.catalog.catalog import Origin


def _annotate_clips(clips: list[Clip], _listing: SourceListing) -> Iterator[Clip]:
    for clip in clips:
        if match := re.match(r"(fi|no)\d", clip.path.name.lower()):
            yield replace(clip, label=int(match[1] == "fi"))


DATASET = PublicDataset(
    Origin(
        "hockey",
        credit="Bermejo Nievas, Déniz Suárez, Bueno García and Sukthankar, CAIP 2011",
        licence="None stated",
    ),
    title="Hockey Fights",
    url="https://academictorrents.com/details/38d9ed996a5a75a039b84cf8a137be794e7cee89",
    layout="fi<N>_xvid.avi and no<N>_xvid.avi in one directory",
    signature=r"(fi|no)\d+[^/]*_xvid",
    describe=_annotate_clips,
)
