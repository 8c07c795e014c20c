"""The schemas of a run's JSON files. `name=` gives a serialized key, which can never change."""

from typing import Annotated, Any

from msgspec import UNSET, Meta, Struct, UnsetType, field

from vnpipe.models.runs.predictions import Prediction
from vnpipe.models.schedule import Schedule
from vnpipe.stores.catalog.recipe import Recipe

RUN_FORMAT_VERSION = 1
DEFAULT_ENCODER_SIZE = 224  # in pixels, for a run that specifies none


class SourceStore(Struct, frozen=True):
    """A store that a run was trained on."""

    recipe: Recipe
    digest: str


class RunConfig(Struct, frozen=True, kw_only=True):
    """run.json. Releases up to 0.2.0 wrote no `sources`, `features` or `split_details`."""

    format_version: int = RUN_FORMAT_VERSION
    model_name: str = field(name="model")
    description: str
    model_config: dict[str, Any] = field(name="design")  # its schema depends on `model_name`
    schedule: Schedule
    recipe: Recipe  # of the first store, with the window length in place of `--frames all`
    store_names: list[str] = field(name="stores")
    sources: dict[str, SourceStore] = {}  # by store name
    clips_digest: str = field(name="clips")  # of each split's clip ids, videos and labels
    features_digest: str = field(name="features", default="")  # of the values that the model reads
    split: str
    split_details: dict[str, int | float] = {}  # copied to metrics.json
    fold_count: int = field(name="folds")
    seed: int
    false_alarms_per_hour: float | UnsetType = UNSET  # which chose each fold's threshold


class TrainingHistory(Struct):
    """The progress of one fold, saved in its checkpoint and in its fold-N.json."""

    epochs: list[dict[str, float]] = []  # each epoch's metrics
    best_epoch: int = 0  # the 1-based epoch whose weights are kept
    seconds: float = 0.0
    blocked_seconds: float = field(name="waited_seconds", default=0.0)  # on the data loader


class NonViolentScores(Struct, frozen=True):
    """Non-violent footage that a model was not fitted on, from which a threshold is chosen."""

    seconds: float
    # From `list_segment_peaks`, on the scale of `predict`'s scores.
    peaks: list[Annotated[float, Meta(ge=0, le=1)]]


class FoldResult(Struct, frozen=True, kw_only=True):
    """fold-N.json. Releases up to 0.2.0 wrote no `margins` or `non_violent`."""

    metrics: dict[str, float | None]
    threshold: float  # on the scale of the raw scores
    device: str
    parameter_count: int = field(name="parameters")
    frame_interval: float  # the training clips' median, in seconds
    # The training clips' black bars, as fractions of the width and height. None if unmeasurable.
    margins: tuple[float, float] | UnsetType | None = UNSET
    history: TrainingHistory
    training_video_hashes: list[str] = field(name="trained_on")
    test_predictions: list[Prediction] = field(name="predictions")
    validation_predictions: list[Prediction] = field(name="validation")
    non_violent_scores: NonViolentScores | UnsetType = field(name="non_violent", default=UNSET)
