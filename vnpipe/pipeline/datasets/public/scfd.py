"""The Surveillance Camera Fight dataset, whose `videos.txt` lists each clip's source video."""

import re
from collections.abc import Iterator
from dataclasses import replace

from vnpipe.pipeline.datasets.clips import Clip
from vnpipe.pipeline.datasets.listing import SourceListing
from vnpipe.pipeline.datasets.public_dataset import PublicDataset, assign_directory_labels
from vnpipe.pipeline.datasets.text_tables import read_text
from vnpipe.stores.catalog.catalog import Origin


def _parse_groups(text: str) -> dict[str, str]:
    """Return each clip's source video by clip name.

    A clip is listed after the URL of its video, or in a range such as `fi1 - fi9: title`.
    """
    groups, url = {}, ""
    for line in map(str.strip, text.splitlines()):
        if line.lower().startswith("http"):
            url = line
        elif range_match := re.match(r"(?i)((?:no)?fi)(\d+)\s*-\s*(?:no)?fi(\d+)\s*:\s*(.+)", line):
            for clip_number in range(int(range_match[2]), min(int(range_match[3]), 999) + 1):
                groups[f"{range_match[1].lower()}{clip_number:03}"] = range_match[4]
        elif name_match := re.match(r"(?:no)?fi\d+", line.lower()):
            groups[name_match[0]] = url
    return groups


def _annotate_clips(clips: list[Clip], listing: SourceListing) -> Iterator[Clip]:
    groups = _parse_groups("\n".join(map(read_text, listing.find_annotation_files(r"videos\.txt"))))
    for clip in assign_directory_labels(clips):
        yield replace(clip, group=groups.get(clip.path.stem.lower(), ""))


DATASET = PublicDataset(
    Origin("scfd", credit="Aktı, Tataroğlu and Ekenel, IPTA 2019", licence="MIT"),  # noqa: RUF001
    title="Surveillance Camera Fight",
    url="https://github.com/seymanurakti/fight-detection-surv-dataset",
    layout="fight/fiNNN.mp4 and noFight/nofiNNN.mp4; videos.txt gives their sources",
    signature=r"fight/fi\d{3}|nofight/nofi\d{3}",
    file_name=r"(no)?fi\d{3}",
    describe=_annotate_clips,
)
