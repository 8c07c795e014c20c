"""The MediaEval 2015 dataset: film excerpts, with labels and splits in annotation files."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

from vnpipe.errors import InputError
from vnpipe.pipeline.datasets.clips import Clip
from vnpipe.pipeline.datasets.listing import SourceListing
from vnpipe.pipeline.datasets.names import normalize_name
from vnpipe.pipeline.datasets.public_dataset import PublicDataset
from vnpipe.pipeline.datasets.text_tables import parse_table, read_text
from vnpipe.stores.catalog.annotations import UNKNOWN
from vnpipe.stores.catalog.catalog import Origin

_CLIP_NAME = r"(?:ACCEDE|MEDIAEVAL)\d{5}"


def _is_header(cells: list[str]) -> bool:
    return {"name", "violence"} <= set(map(normalize_name, cells))


def _read_labels(listing: SourceListing) -> dict[str, int]:
    """Return the labels by clip name."""
    paths = listing.find_annotation_files(r"(ACCEDE|MEDIAEVAL)violence\.txt")
    if not paths:
        raise InputError(
            f"{listing.root} has MediaEval's clips, but not annotations/ACCEDEviolence.txt or "
            "MEDIAEVALviolence.txt. Unpack the annotations next to them."
        )
    labels = {}
    for path in paths:
        table = parse_table(path, read_text(path), _is_header)
        if table is None:
            raise InputError(f"{path} lacks its header: id, name, violence.")
        for location, row in table.rows:
            cells = dict(zip(map(normalize_name, table.headings), row, strict=True))
            name_match = re.match(_CLIP_NAME, cells["name"].upper())
            if name_match is None or cells["violence"] not in ("0", "1"):
                raise InputError(f"{path}, {location}: expected a clip name, then 0 or 1.")
            labels[name_match[0]] = int(cells["violence"])
    return labels


def _read_splits(listing: SourceListing) -> dict[str, str]:
    """Return the official splits by clip name."""
    # Not ACCEDEsets.txt, which is the split of another task.
    return {
        name: split
        for subset, split in [("devset", "train"), ("testset", "test")]
        for path in listing.find_annotation_files(rf"shots-{subset}-nl\.txt")
        for line in read_text(path).upper().splitlines()
        for name in re.findall(_CLIP_NAME, line)[-1:]
    }


def _read_film_titles(listing: SourceListing) -> dict[str, str]:
    """Return the source films by clip name."""
    films = {}
    for path in listing.find_annotation_files(r"(ACCEDE|MEDIAEVAL)description\.xml"):
        try:
            entries = ElementTree.parse(path).iterfind(".//name/..")
        except ElementTree.ParseError as error:
            raise InputError(f"{path} is not valid XML: {error}.") from None
        for entry in entries:
            name = Path(entry.findtext("name", "").strip()).stem.upper()
            films[name] = entry.findtext("movie", "").strip()
    return films


def _annotate_clips(clips: list[Clip], listing: SourceListing) -> Iterator[Clip]:
    labels, splits = _read_labels(listing), _read_splits(listing)
    films = _read_film_titles(listing)
    for clip in clips:
        name = clip.path.stem.upper()
        label, split, film = labels.get(name, UNKNOWN), splits.get(name, ""), films.get(name, "")
        yield replace(clip, label=label, split=split, group=film)


DATASET = PublicDataset(
    Origin(
        "mediaeval2015",
        credit="Sjöberg et al., MediaEval 2015; LIRIS-ACCEDE: Baveye et al., IEEE TAC 2015",
        licence="The LIRIS-ACCEDE agreement, and each film's Creative Commons licence",
    ),
    title="MediaEval 2015 Affective Impact of Movies",
    url="https://liris-accede.ec-lyon.fr/",
    layout="data/{ACCEDE,MEDIAEVAL}<5 digits>.mp4, annotations/*violence.txt, shots-*set-nl.txt",
    signature=_CLIP_NAME,
    describe=_annotate_clips,
)
