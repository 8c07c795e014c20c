"""A run's per-clip predictions, and their CSV and TREC files."""

import csv
import io
from collections.abc import Iterable, Sequence
from operator import attrgetter
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from urllib.parse import quote

import numpy as np

from vnpipe.models.data.examples import Labels, Scores
from vnpipe.stores.files import write_text_atomically

_CSV_HEADER = "clip_id", "fold", "label", "score"


class Prediction(NamedTuple):
    """One clip's score. It is serialized by position, so the order of the fields cannot change."""

    clip_id: str
    fold: int  # 1-based
    label: int
    score: float


def get_labels_and_scores(predictions: Sequence[Prediction]) -> tuple[Labels, Scores]:
    labels = np.array([prediction.label for prediction in predictions])
    return labels, np.array([prediction.score for prediction in predictions])


def escape_csv_path(path: str) -> str:
    """Prefix `path` with `./` if a spreadsheet would interpret it as a formula."""
    return f"./{path}" if path.lstrip().startswith(tuple("=+-@")) else path


def write_predictions(path: Path, predictions: Iterable[Prediction]) -> None:
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow(_CSV_HEADER)
    writer.writerows((escape_csv_path(clip_id), *values) for clip_id, *values in predictions)
    write_text_atomically(path, buffer.getvalue())


def write_ranking(path: Path, predictions: Sequence[Prediction]) -> None:
    """Write trec_eval's run format, with one query. Document ids are file stems, if unique."""
    ranking = sorted(predictions, key=attrgetter("score"), reverse=True)
    document_ids = [PurePosixPath(prediction.clip_id).stem for prediction in ranking]
    if len(set(document_ids)) < len(document_ids):
        document_ids = [prediction.clip_id for prediction in ranking]
    lines = (
        f"violence Q0 {quote(document_id)} {rank} {prediction.score!r} vnpipe\n"
        for rank, (document_id, prediction) in enumerate(zip(document_ids, ranking, strict=True), 1)
    )
    write_text_atomically(path, "".join(lines))
