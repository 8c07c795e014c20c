"""A run's raw per-clip scores, before any calibration or smoothing."""

from pathlib import Path

from vnpipe.execution.devices import Device
from vnpipe.models.data.examples import list_examples
from vnpipe.models.runs import Run
from vnpipe.models.scorer import WindowScorer


def compute_raw_scores(run_path, store):
    """Return the first fold's score for each clip of `store`, by clip id."""
    with WindowScorer(Run.open(Path(run_path)), Device.from_name("cpu")) as scorer:
        scores = scorer.score_examples(list_examples([store]))
    return dict(zip(store.clip_ids, scores.tolist(), strict=True))
