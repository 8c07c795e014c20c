"""The AIRTLab dataset: staged events, each filmed by two cameras."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from vnpipe.pipeline.datasets.clips import Clip
from vnpipe.pipeline.datasets.listing import SourceListing
from vnpipe.pipeline.datasets.public_dataset import PublicDataset, assign_directory_labels
from vnpipe.stores.catalog.catalog import Origin


def _annotate_clips(clips: list[Clip], _listing: SourceListing) -> Iterator[Clip]:
    for clip in assign_directory_labels(clips):  # both cameras filmed each event
        event = f"{clip.path.parent.parent.name.lower()}/{Path(clip.clip_id).stem}"
        yield replace(clip, group=event)


DATASET = PublicDataset(
    Origin(
        "airtlab",
        credit="Bianculli et al., Data in Brief 2020",
        licence="See the authors' terms",
    ),
    title="AIRTLab",
    url="https://github.com/airtlab/A-Dataset-for-Automatic-Violence-Detection-in-Videos",
    layout="{violent,non-violent}/{cam1,cam2}/<N>.mp4",
    signature=r"(non-)?violent/cam[12]/\d+",
    file_name=r"\d+",
    evidence=r"/(airtlab|violence-detection-dataset|a-dataset-for-automatic-violence)[^/]*/",
    describe=_annotate_clips,
)
