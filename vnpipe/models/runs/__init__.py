"""The run format. A run is a directory of JSON, CSV and safetensors, so opening it runs no code."""

from vnpipe.models.runs.directory import (
    INITIAL_RUN_NAME,
    LOCK_NAME,
    SENTINEL_NAME,
    Run,
    choose_run_directory,
)
from vnpipe.models.runs.predictions import (
    Prediction,
    escape_csv_path,
    get_labels_and_scores,
    write_predictions,
    write_ranking,
)
from vnpipe.models.runs.records import (
    RUN_FORMAT_VERSION,
    FoldResult,
    NonViolentScores,
    RunConfig,
    SourceStore,
    TrainingHistory,
)
from vnpipe.stores.json_files import read_json, write_json

__all__ = [
    "INITIAL_RUN_NAME",
    "LOCK_NAME",
    "RUN_FORMAT_VERSION",
    "SENTINEL_NAME",
    "FoldResult",
    "NonViolentScores",
    "Prediction",
    "Run",
    "RunConfig",
    "SourceStore",
    "TrainingHistory",
    "choose_run_directory",
    "escape_csv_path",
    "get_labels_and_scores",
    "read_json",
    "write_json",
    "write_predictions",
    "write_ranking",
]
