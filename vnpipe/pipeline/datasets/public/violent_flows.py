"""The Violent Flows dataset, which has five official folds."""

import re
from collections.abc import Iterator
from dataclasses import replace

from vnpipe.pipeline.datasets.clips import Clip
from vnpipe.pipeline.datasets.listing import SourceListing
from vnpipe.pipeline.datasets.public_dataset import (
    YOUTUBE_ID,
    PublicDataset,
    assign_directory_labels,
)
from vnpipe.stores.catalog.catalog import Origin

_CLIP_NAME = re.compile(r".+?__(?P<title>.+?)(?:__.+?__(?P<video>[\w-]{11})|__.*)?")


def _annotate_clips(clips: list[Clip], _listing: SourceListing) -> Iterator[Clip]:
    matches = {clip.path: _CLIP_NAME.fullmatch(clip.path.stem) for clip in clips}
    # A truncated file name has no video id, so the id is looked up by title.
    video_ids_by_title = {
        match["title"]: match["video"] for match in matches.values() if match and match["video"]
    }
    for clip in assign_directory_labels(clips):
        match, fold = matches[clip.path], clip.path.parent.parent.name
        yield replace(
            clip,
            group=(match["video"] or video_ids_by_title.get(match["title"], match["title"]))
            if match
            else "",
            split=f"fold{fold}" if fold in list("12345") else "",
        )


DATASET = PublicDataset(
    Origin(
        "violent-flows",
        credit="Hassner, Itcher and Kliper-Gross, CVPR Workshops 2012",
        licence="See the authors' terms",
    ),
    title="Violent Flows",
    url="https://www.openu.ac.il/home/hassner/data/violentflows/",
    layout="{1..5}/{Violence,NonViolence}/<query>__<title>__<uploader>__<video id>.avi",
    signature=r"(non)?violence/[^/]+__[^/]+__[^/]+__[^/]+",
    file_name=r"[^/]+__[^/]+__[^/]+__[^/]+",
    evidence=rf"/[1-5]/(non)?violence/|__{YOUTUBE_ID}\.\w+$",
    describe=_annotate_clips,
)
