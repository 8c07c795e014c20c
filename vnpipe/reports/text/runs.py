"""The text output of `audit`, `train`, `evaluate` and `experiment`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from vnpipe.console import escape_line, format_count, format_names
from vnpipe.reports.text import (
    format_count_list,
    format_fields,
    format_percent,
    format_table,
    format_threshold,
)

if TYPE_CHECKING:
    from vnpipe.models.runs import Run
    from vnpipe.trainers.experiments.tables import Experiment


class _MetricFormat(NamedTuple):
    label: str
    scale: int = 1
    decimals: int = 3
    unit: str = ""


_MAX_LISTED_FINDINGS = 5
_MIN_RELIABLE_CLIP_COUNT = 20  # below this, one clip changes the accuracy by over 5 points
_SHORTCUT_WARNING_ACCURACY = 0.7
_PERCENT = 100, 1, "%"
_METRIC_FORMATS = {
    "accuracy": _MetricFormat("accuracy", *_PERCENT),
    "accuracy_violent": _MetricFormat("on violent clips", *_PERCENT),
    "accuracy_non_violent": _MetricFormat("on non-violent clips", *_PERCENT),
    "accuracy_with_sound": _MetricFormat("on clips with audio", *_PERCENT),
    "precision": _MetricFormat("precision", *_PERCENT),
    "recall": _MetricFormat("recall", *_PERCENT),
    "f1": _MetricFormat("F1"),
    "roc_auc": _MetricFormat("ROC AUC"),
    "average_precision": _MetricFormat("average precision"),
    "map": _MetricFormat("MAP"),
    "loss": _MetricFormat("loss"),
    "window_accuracy": _MetricFormat("accuracy on windows", *_PERCENT),
    "window_roc_auc": _MetricFormat("ROC AUC on windows"),
    "window_average_precision": _MetricFormat("average precision on windows"),
    "false_alarms_per_hour": _MetricFormat("false alarms per non-violent hour", decimals=1),
    "false_alarm_share": _MetricFormat("time in false alarm", *_PERCENT),
    "calm_hours": _MetricFormat("non-violent footage", unit=" h"),
    "footage_hours": _MetricFormat("all footage", unit=" h"),
    "train_accuracy": _MetricFormat("training accuracy", *_PERCENT),
    "train_loss": _MetricFormat("training loss"),
    "inference_seconds": _MetricFormat("inference time per clip", 1000, 1, " ms"),
}
_STORE_METRICS = ("accuracy", "precision", "recall", "f1", "roc_auc")
_FINGERPRINT_ADVICE = "`vnpipe extract --features fingerprint` adds it from the videos."
_FINDING_TITLES = {
    "duplicates": "Sets of identical files",
    "near_duplicates": "Pairs with a near-identical frame",
    "opposite_labels": "Duplicates with conflicting labels",
    "split_leaks": "Duplicates or groups in more than one official split",
}


def format_metrics(metrics: Mapping[str, Any]) -> dict[str, str]:
    """Return "mean ± standard deviation" by display label, for each known key of `metrics`."""
    fields = {}
    for key, (label, scale, decimals, unit) in _METRIC_FORMATS.items():
        if key in metrics:
            values = metrics[key], metrics.get("spread", {}).get(key)
            numbers = [f"{scale * value:.{decimals}f}" for value in values if value is not None]
            fields[label] = " ± ".join(numbers) + unit if numbers else "-"
    if "threshold" in metrics:
        label = "threshold of fold 1" if len(metrics.get("folds", ())) > 1 else "threshold"
        fields[label] = format_threshold(metrics["threshold"])
    return fields


def build_store_table(metrics: Mapping[str, Any]) -> list[list[str]]:
    """Return a header and a row of metrics for each store, or no rows for a single store."""
    header = ["store", "clips", *(_METRIC_FORMATS[key].label for key in _STORE_METRICS)]
    rows = [
        [
            store_name,
            f"{values['clips']:,}",
            *format_metrics({key: values[key] for key in _STORE_METRICS}).values(),
        ]
        for store_name, values in metrics.get("stores", {}).items()
    ]
    return [header, *rows] if len(rows) > 1 else []


def build_category_table(metrics: Mapping[str, Any]) -> list[list[str]]:
    """Return a header and a row for each category, or no rows if there is none."""
    count_key = "frames" if "videos" in metrics else "clips"
    rows = [
        [
            category,
            f"{values[count_key]:,}",
            format_percent(values["recall"]),
            format_percent(values["false_positive_rate"]),
        ]
        for category, values in metrics.get("categories", {}).items()
    ]
    return [["category", count_key, "recall", "false positive rate"], *rows] if rows else []


def describe_split(metrics: Mapping[str, Any]) -> list[str]:
    """Return sentences about the clips that a run's split held out, excluded or could not check."""
    lines = []
    if fraction := metrics.get("held_out_share"):
        subject = "The fold" if len(metrics["folds"]) == 1 else "The average fold"
        lines.append(f"{subject} held out {fraction:.0%} of the clips.")
    if count := metrics.get("left_out_copies"):
        clips = format_count(count, "training clip")
        lines.append(f"Left out {clips} with footage of a test clip.")
    if (count := metrics.get("clips_without_fingerprint")) and metrics["split"] != "random":
        lines.append(
            f"No fingerprint for {format_count(count, 'clip')}: remuxed or re-encoded copies may "
            f"be in both the training and the test set. {_FINGERPRINT_ADVICE}"
        )
    return lines


def format_training_result(run: Run) -> str:
    metrics = run.metrics
    folds = format_count(len(metrics["folds"]), f"{metrics['split']} fold")
    title = f"{run.path}: {format_count(metrics['clips'], 'held-out clip')} in {folds}"
    lines = [
        format_fields(title, {**format_metrics(metrics), "report": str(run.path / "report.html")}),
        *format_table(build_store_table(metrics)),
        *format_table(build_category_table(metrics)),
        *describe_split(metrics),
    ]
    if metrics["clips"] < _MIN_RELIABLE_CLIP_COUNT:
        lines.append("With so few clips, these metrics are unreliable. Add clips or use --folds.")
    return "\n".join(lines)


def format_evaluation_result(metrics: Mapping[str, Any]) -> str:
    excluded_counts = {
        key.removeprefix("left_out_"): count for key, count in metrics.items() if "left_out_" in key
    }
    if "videos" in metrics:
        frames = format_count(metrics["frames"], "frame")
        subject = f"{frames} of {format_count(metrics['videos'], 'video')}"
    else:
        subject = format_count(metrics.get("clips", 0), "clip")
    failures = [f"Failed: {name}: {reason}" for name, reason in metrics.get("failures", {}).items()]
    title = f"{subject} scored; left out: {format_count_list(excluded_counts)}"
    lines = [
        format_fields(title, format_metrics(metrics)),
        *format_table(build_store_table(metrics)),
        *format_table(build_category_table(metrics)),
    ]
    if count := metrics.get("clips_unchecked_for_copies"):
        lines.append(
            f"{format_count(count, 'clip')} could not be checked for remuxed or re-encoded "
            "training footage, because the store or the run has no fingerprints."
        )
    return "\n".join([*lines, *map(escape_line, failures)])


def build_experiment_table(experiment: Experiment) -> list[list[str]]:
    """Return a header, and a row for each cell."""
    metric_names = experiment.table.metric_names
    labels = [_METRIC_FORMATS[name].label for name in metric_names]
    rows = [
        [
            *cell.setting.values(),
            *(format_percent(cell.metrics[name], cell.spread.get(name)) for name in metric_names),
            format_percent(cell.paper),
        ]
        for cell in experiment.cells
    ]
    return [[*experiment.cells[0].setting, *labels, "paper"], *rows]


def format_experiment_result(experiment: Experiment) -> str:
    lines = format_table(build_experiment_table(experiment))
    report_line = escape_line(f"Report: {experiment.path / 'report.html'}")
    return "\n".join([*lines, experiment.table.note, report_line])


def format_audit_findings(findings: Mapping[str, Any]) -> str:
    lines = [format_count(findings["clips"], "clip")]
    missing_count = findings["clips_without_fingerprint"]
    for key, title in _FINDING_TITLES.items():
        groups = findings[key]
        is_unchecked = key == "near_duplicates" and missing_count == findings["clips"]
        lines.append(f"{title}: {'not checked' if is_unchecked else format(len(groups), ',')}")
        lines += [f"  {format_names(names, 4)}" for names in groups[:_MAX_LISTED_FINDINGS]]
        if len(groups) > _MAX_LISTED_FINDINGS:
            lines.append("  ... --json lists them all")
    if missing_count:
        lines.append(
            f"No fingerprint for {format_count(missing_count, 'clip')}: they were checked for "
            f"identical files, but not for remuxed or re-encoded copies. {_FINGERPRINT_ADVICE}"
        )
    for store_name, accuracies in findings["shortcuts"].items():
        lines += _describe_shortcuts(store_name, accuracies)
    return "\n".join(lines)


def _describe_shortcuts(store_name: str, accuracies: Mapping[str, float]) -> list[str]:
    if not accuracies:
        return [f"{escape_line(store_name)}: too few labeled clips to test for shortcuts"]
    title = f"Label predicted from metadata in {store_name} (balanced accuracy; 50% is chance)"
    fields = {name.replace("_", " "): format_percent(value) for name, value in accuracies.items()}
    lines = [format_fields(title, fields)]
    if max(accuracies.values()) >= _SHORTCUT_WARNING_ACCURACY:
        lines.append("A model could score well from this metadata without detecting violence.")
    return lines
