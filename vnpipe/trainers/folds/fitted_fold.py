"""A fold's trained model, and its threshold and metrics."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from msgspec import UNSET

from vnpipe.errors import DamagedStoreError
from vnpipe.models.alarms.calibration import Calibration
from vnpipe.models.alarms.thresholds import choose_threshold, fit_calibration
from vnpipe.models.data.examples import Example, Labels, Scores
from vnpipe.models.data.windows import ClipScores, has_window_labels
from vnpipe.models.runs import (
    FoldResult,
    NonViolentScores,
    Prediction,
    Run,
    TrainingHistory,
    get_labels_and_scores,
)
from vnpipe.pipeline.media.video.margins import measure_margins
from vnpipe.trainers.data.splits import Fold, list_fold_examples
from vnpipe.trainers.data.training_footage import list_training_hashes
from vnpipe.trainers.evaluation import compute_window_metrics
from vnpipe.trainers.metrics import (
    DEFAULT_THRESHOLD,
    compute_accuracy,
    compute_log_loss,
    compute_metrics,
    find_best_threshold,
)
from vnpipe.trainers.operating_point import smooth_calibrated_scores, summarize_validation_scores


@dataclass(frozen=True, kw_only=True)
class FittedFold:
    score_validation_clips: Callable[[Sequence[Example]], ClipScores]
    score_test_clips: Callable[[Sequence[Example]], ClipScores]
    train_labels: Labels
    train_scores: Scores
    write_weights: Callable[[Path], None]
    history: TrainingHistory
    device: str
    parameter_count: int


def evaluate_fold(run: Run, fold_number: int, fold: Fold, model: FittedFold) -> FoldResult:
    """Select the threshold on the validation clips, and compute the metrics of the test clips."""

    def list_predictions(clips: Sequence[Example], result: ClipScores) -> list[Prediction]:
        return [
            Prediction(clip.name, fold_number, clip.record.label, score)
            for clip, score in zip(clips, result.scores.tolist(), strict=True)
        ]

    threshold, validation_predictions = DEFAULT_THRESHOLD, []
    calibration, non_violent_scores = Calibration(), NonViolentScores(0, [])
    if fold.validation:
        validation_scores = model.score_validation_clips(fold.validation)
        validation_predictions = list_predictions(fold.validation, validation_scores)
        calibration = fit_calibration(run, validation_predictions)
        non_violent_scores = summarize_validation_scores(
            run, fold.validation, validation_scores, calibration
        )
    # If every video contains violence, the best threshold for whole videos is 0.
    can_tune = not all(clip.record.label and has_window_labels(clip) for clip in fold.validation)
    if false_alarms_per_hour := run.config.false_alarms_per_hour:
        calibrated_threshold = choose_threshold(
            non_violent_scores, false_alarms_per_hour, max_score=calibration(1.0)
        )
        threshold = calibration.to_raw_score(calibrated_threshold)
    elif run.config.schedule.tunes_threshold and can_tune:
        threshold = find_best_threshold(*get_labels_and_scores(validation_predictions))
    test_scores, history = model.score_test_clips(fold.test), model.history
    test_scores = smooth_calibrated_scores(run, fold.test, test_scores, calibration)
    test_predictions = list_predictions(fold.test, test_scores)
    return FoldResult(
        metrics={
            "inference_seconds": test_scores.seconds_per_clip,
            **compute_metrics(*get_labels_and_scores(test_predictions), threshold),
            **compute_window_metrics(test_scores, threshold, list_fold_examples([fold])),
            "train_accuracy": compute_accuracy(model.train_labels, model.train_scores, threshold),
            "train_loss": compute_log_loss(model.train_labels, model.train_scores),
            "train_seconds": history.seconds,
            "data_wait_share": history.blocked_seconds / history.seconds,
        },
        threshold=threshold,
        device=model.device,
        parameter_count=model.parameter_count,
        frame_interval=median(example.record.frame_interval for example in fold.train),
        margins=_try_measure_margins(fold.train),
        history=history,
        training_video_hashes=list_training_hashes(run, fold.train + fold.validation),
        test_predictions=test_predictions,
        validation_predictions=validation_predictions,
        non_violent_scores=non_violent_scores if non_violent_scores.peaks else UNSET,
    )


def _try_measure_margins(examples: Sequence[Example]) -> tuple[float, float] | None:
    """Return the size of the clips' black bars, or None if it cannot be measured."""
    with suppress(DamagedStoreError):  # corrupt frames that the model itself does not read
        return measure_margins([(example.store, example.index) for example in examples])
    return None
