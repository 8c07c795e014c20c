"""The list files that research code reads: RTFM's lines of paths, and VadCLIP's CSV."""

import csv
import io
import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from vnpipe.stores.catalog.annotations import UNKNOWN
from vnpipe.stores.catalog.records import ClipRecord
from vnpipe.stores.transfer.npy.names import assign_file_names

_CLASS_NAMES = {0: "Normal", 1: "Violent", UNKNOWN: "Unlabelled"}


def render_list_files(files: Iterable[tuple[Path, ClipRecord]]) -> dict[str, bytes]:
    """Return the content of each list by file name. `files` has each clip's absolute path.

    RTFM divides a list at the first normal clip, and VadCLIP takes any class but "Normal" as
    anomalous. So violent clips come first, and unlabelled ones have lists of their own.
    """
    rows_by_name = defaultdict[str, list[tuple[Path, str]]](list)
    for path, clip in sorted(files, key=lambda file: -file[1].label):
        names = ["labelled", *[f"split-{clip.split}"] * bool(clip.split)]
        for name in ["unlabelled"] if clip.label == UNKNOWN else names:
            rows_by_name[name].append((path, _get_class_name(clip)))
    contents = {}
    for name, stem in assign_file_names(rows_by_name).items():
        rows, table = rows_by_name[name], io.StringIO()
        csv.writer(table, lineterminator="\n").writerows([("path", "label"), *rows])
        contents[f"{stem}.list"] = os.fsencode("".join(f"{path}\n" for path, _ in rows))
        contents[f"{stem}.csv"] = os.fsencode(table.getvalue())
    return contents


def _get_class_name(clip: ClipRecord) -> str:
    # A spreadsheet evaluates text that starts with a symbol.
    is_usable = clip.category[:1].isalpha() and clip.category not in _CLASS_NAMES.values()
    return clip.category if clip.label == 1 and is_usable else _CLASS_NAMES[clip.label]
