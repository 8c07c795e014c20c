"""The description of a public dataset: its origin, and how to detect and label its files."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from vnpipe.pipeline.datasets.clips import Clip
from vnpipe.pipeline.datasets.listing import SourceListing
from vnpipe.pipeline.datasets.names import parse_class_name
from vnpipe.stores.catalog.annotations import UNKNOWN
from vnpipe.stores.catalog.catalog import Origin

# 11 base64url characters in mixed case. The last one encodes only 4 bits.
YOUTUBE_ID = r"(?-i:(?=[^/]*[A-Z][^/]*[A-Z])[\w-]{10}[AEIMQUYcgkosw048])"
_MIN_EVIDENCE_FRACTION = 0.1  # of the clips that match `signature` must also match `evidence`


def assign_directory_labels(
    clips: Iterable[Clip], _listing: SourceListing | None = None
) -> Iterator[Clip]:
    """Label each clip by its innermost class directory, which may be the source or its ancestor."""
    for clip in clips:
        labels = map(parse_class_name, reversed(clip.path.parts[:-1]))
        yield replace(clip, label=next((label for label in labels if label is not None), UNKNOWN))


@dataclass(frozen=True)
class PublicDataset:
    """A public dataset whose layout `extract` can read.

    Attributes:
        origin: Its name for `--dataset` (`origin.dataset`), its `credit` and its `licence`.
        title: Its published name.
        url: Its download page.
        layout: A description of the expected files.
        signature: A regex for the end of its videos' absolute paths, without the extension. Other
            videos in a directory with a match also belong to it, since some names are irregular.
        describe: A function that gives the clips their labels, groups and splits.
        is_long: Whether it consists of long videos with temporal annotations.
        file_name: If `signature` includes directories, a regex for the file name alone. It
            identifies a file that was moved.
        evidence: If unrelated files may match `signature`, a regex that only this dataset's paths
            match.
    """

    origin: Origin
    title: str
    url: str
    layout: str
    signature: str
    describe: Callable[[list[Clip], SourceListing], Iterable[Clip]] = assign_directory_labels
    is_long: bool = False
    file_name: str = ""
    evidence: str = ""

    def match_signature(self, videos: list[Clip]) -> list[Clip]:
        """Return the videos whose paths match `signature`."""
        pattern = re.compile(rf"/(?:{self.signature})\.\w+$", re.IGNORECASE)
        return [clip for clip in videos if pattern.search(str(clip.path))]

    def has_file_name(self, clip: Clip) -> bool:
        """Return whether the clip's file name matches `file_name`."""
        return re.fullmatch(self.file_name, clip.path.stem, re.IGNORECASE) is not None

    def has_evidence(self, signature_matches: list[Clip]) -> bool:
        """Return whether enough of `signature_matches` also match `evidence`."""
        pattern = re.compile(self.evidence, re.IGNORECASE)
        match_count = sum(pattern.search(str(clip.path)) is not None for clip in signature_matches)
        return match_count > _MIN_EVIDENCE_FRACTION * len(signature_matches)
