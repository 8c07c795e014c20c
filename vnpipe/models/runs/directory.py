"""Opening a run directory, and choosing the directory in which a run starts or resumes."""

import json
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, Self

from vnpipe.errors import InputError
from vnpipe.models.runs.predictions import Prediction
from vnpipe.models.runs.records import (
    DEFAULT_ENCODER_SIZE,
    RUN_FORMAT_VERSION,
    FoldResult,
    RunConfig,
)
from vnpipe.stores.catalog.recipe import Recipe
from vnpipe.stores.files import PARTIAL_SUFFIX
from vnpipe.stores.json_files import JsonObject, encode_json, read_json, read_struct

LOCK_NAME, SENTINEL_NAME = ".lock", ".witness"
INITIAL_RUN_NAME = "initial"

# These keys do not identify a run, so they may differ when it is resumed.
_DESCRIPTIVE_KEYS = {"description", "sources", "encoder_revision", "split_details"}


@dataclass(frozen=True)
class Run:
    """A trained model's directory. It is accepted wherever the path of a run is.

    Attributes:
        path: The run directory.
        config: The contents of run.json: the model, the schedule and the training data.
    """

    path: Path
    config: RunConfig

    @classmethod
    def open(cls, run: Path | Run) -> Self:
        """Read the run.json of `run`. Raise `InputError` if it is absent, corrupt or too new."""
        path = run.path if isinstance(run, Run) else run
        if not (config_path := path / "run.json").is_file():
            raise InputError(f"{path} is not a run directory. `vnpipe train` creates one.")
        match read_json(config_path):
            case {"format_version": int(version)} if version > RUN_FORMAT_VERSION:
                raise InputError(f"{path} was made by a newer vnpipe. Upgrade vnpipe.")
        return cls(path, read_struct(config_path, RunConfig))

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def is_finished(self) -> bool:
        return (self.path / "metrics.json").exists()

    @property
    def metrics(self) -> dict[str, Any]:
        """The contents of metrics.json: each metric's mean over the folds, and details."""
        return read_json(self.path / "metrics.json")

    @property
    def recipe(self) -> Recipe:
        return self.config.recipe

    @property
    def initial_run(self) -> Run | None:
        """The copy of the first fold of the run that this one started from, if there is one."""
        path = self.path / INITIAL_RUN_NAME
        return Run.open(path) if path.is_dir() else None

    @property
    def sketches_path(self) -> Path:
        """The file of sketches of the first fold's training clips."""
        return self.path / "training-sketches.safetensors"

    def get_weights_path(self, fold_number: int) -> Path:
        return self.path / f"fold-{fold_number}.safetensors"

    def get_fold_path(self, fold_number: int) -> Path:
        """Return the path of a fold's result. It is written last, so it marks completion."""
        return self.path / f"fold-{fold_number}.json"

    def read_fold(self, fold_number: int) -> FoldResult:
        """Return the result of the fold with the 1-based `fold_number`."""
        return read_struct(self.get_fold_path(fold_number), FoldResult)

    def read_folds(self) -> list[FoldResult]:
        return [self.read_fold(number) for number in range(1, self.config.fold_count + 1)]

    def read_predictions(self) -> list[Prediction]:
        """Return the test predictions of every fold."""
        return [prediction for fold in self.read_folds() for prediction in fold.test_predictions]

    def read_thresholds(self) -> list[float]:
        """Return the decision threshold for each item of `read_predictions()`."""
        return [fold.threshold for fold in self.read_folds() for _ in fold.test_predictions]


def choose_run_directory(
    output_directory: Path | None,
    default_directory: Path,
    config: JsonObject,
    file_name: str = "run.json",
) -> Path:
    """Return a directory that is empty or whose `file_name` matches `config`.

    That is `output_directory` if it is given, and otherwise `default_directory` with a numeric
    suffix if necessary. A directory that holds anything else is never returned.
    """

    def list_differences(directory: Path) -> list[str]:
        if (directory / file_name).is_file():
            return _find_differing_keys(read_json(directory / file_name), config)
        is_empty = directory.is_dir() and all(
            path.name == LOCK_NAME or path.suffix == PARTIAL_SUFFIX for path in directory.iterdir()
        )
        return [] if is_empty or not directory.exists() else ["contents"]

    if output_directory is None:
        candidates = (
            default_directory if suffix == 1 else Path(f"{default_directory}-{suffix}")
            for suffix in count(1)
        )
        return next(directory for directory in candidates if not list_differences(directory))
    if differences := list_differences(output_directory):
        raise InputError(
            f"{output_directory} exists, and differs from this run in its "
            f"{', '.join(differences)}. Choose another --out, or delete it."
        )
    return output_directory


def _find_differing_keys(recorded: JsonObject, requested: JsonObject) -> list[str]:
    """Return the serialized keys that make `requested` a different run from `recorded`."""
    requested_values = {"false_alarms_per_hour": None} | _flatten_config(requested)
    # Releases up to 0.2.0 recorded none of these.
    defaults = {
        "encoder_size": DEFAULT_ENCODER_SIZE,
        "use_processor_flags": False,
        "features": requested_values.get("features"),
    }
    recorded_values = defaults | _flatten_config(recorded)
    return [
        key
        for key, value in requested_values.items()
        if recorded_values.get(key) != value and key not in _DESCRIPTIVE_KEYS
    ]


def _flatten_config(config: JsonObject) -> dict[str, Any]:
    values: dict[str, Any] = json.loads(encode_json(config))
    for section in "design", "schedule", "choices":
        values |= values.pop(section, {})
    return values
