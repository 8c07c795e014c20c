"""A run's operating point: its threshold, on the scale of the scores that `predict` gives."""

import math
from collections.abc import Iterable, Sequence

from vnpipe.errors import InputError
from vnpipe.models.actions import is_action_run
from vnpipe.models.alarms.calibration import Calibration
from vnpipe.models.alarms.segments import Span, list_segment_peaks, smooth_scores
from vnpipe.models.options import count_threshold_decimals
from vnpipe.models.runs import NonViolentScores, Prediction, Run, get_labels_and_scores

NON_VIOLENT_ADVICE = "Name videos without violence with --non-violent PATH"

_DURATION_TOLERANCE = 0.05  # so that a recording of 59 minutes counts as an hour


def fit_calibration(run: Run, validation_predictions: Sequence[Prediction]) -> Calibration:
    """Return a fold's calibration. That of `builtin` and of its probes is the identity."""
    if is_action_run(run):
        return Calibration()
    return Calibration.fit_scores(*get_labels_and_scores(validation_predictions))


def read_run_threshold(run: Run, false_alarms_per_hour: float | None = None) -> float:
    """Return the first fold's threshold, or the one for a rate on its validation footage."""
    fold = run.read_fold(1)
    if false_alarms_per_hour is None:
        # The rounding removes the floating-point error of the calibration and of its inverse.
        return round(fit_calibration(run, fold.validation_predictions)(fold.threshold), 14)
    if not fold.non_violent_scores or not fold.non_violent_scores.peaks:
        raise InputError(
            "--false-alarms-per-hour needs non-violent footage, and the run records none. "
            f"{NON_VIOLENT_ADVICE}."
        )
    require_duration(
        fold.non_violent_scores.seconds,
        false_alarms_per_hour,
        "the run's validation clips have",
        NON_VIOLENT_ADVICE,
    )
    return choose_threshold(fold.non_violent_scores, false_alarms_per_hour)


def summarize_non_violent_scores(videos: Iterable[Iterable[Span]]) -> NonViolentScores:
    """Return the duration and the peaks of non-violent `videos`, each a list of its windows."""
    seconds, peaks = 0.0, []
    for windows in videos:
        spans = list(smooth_scores(windows))
        seconds += sum(span.end - span.start for span in spans)
        peaks += list_segment_peaks(spans)
    return NonViolentScores(seconds, sorted(peaks, reverse=True))


def require_duration(
    seconds: float, false_alarms_per_hour: float, subject: str, advice: str
) -> None:
    """Raise `InputError` unless one false alarm is expected in `seconds` of footage.

    `subject` names the footage in the message, with its verb.
    """
    required_seconds = 3600 / false_alarms_per_hour
    if seconds >= (1 - _DURATION_TOLERANCE) * required_seconds:
        return
    message = (
        f"--false-alarms-per-hour {false_alarms_per_hour:g} needs "
        f"{format_duration(required_seconds)} of non-violent footage, and {subject} "
        f"{format_duration(seconds) if seconds else 'none'}. {advice}"
    )
    if seconds:
        message += f", or use a rate of at least {_round_rate(3600 / seconds):g}"
    raise InputError(f"{message}.")


def choose_threshold(
    scores: NonViolentScores, false_alarms_per_hour: float, max_score: float = 1
) -> float:
    """Return a threshold for footage whose duration has passed `require_duration`.

    If the rate allows N alarms in the footage, the threshold is just above its N-th highest peak.
    New footage of that duration is then expected to exceed it N times.
    """
    allowed_count = max(1, math.floor(false_alarms_per_hour * scores.seconds / 3600))
    peak = sorted(scores.peaks, reverse=True)[:allowed_count][-1]
    # A threshold with few digits can be passed to `--threshold` exactly as it is printed.
    decimals = count_threshold_decimals(peak)
    threshold = round(round(peak, decimals) + math.pow(10, -decimals), decimals)
    if threshold >= max_score:
        raise InputError(
            f"No threshold gives --false-alarms-per-hour {false_alarms_per_hour:g}, because the "
            "non-violent footage reaches the maximum score. Check that it has no violence."
        )
    return threshold


def format_duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.3g} s"
    return f"{seconds / 60:.3g} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"


def _round_rate(rate: float) -> float:
    """Round `rate` up to two significant digits."""
    unit: float = 10 ** (math.floor(math.log10(rate)) - 1)
    return math.ceil(rate / unit) * unit
