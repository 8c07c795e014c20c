"""The fusion paper's experiment: single modalities, late fusion, feature fusion and ablations."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import expit
from sklearn.neural_network import MLPClassifier
from sklearn.svm import SVC

from vnpipe.errors import InputError
from vnpipe.execution.devices import Device
from vnpipe.models import fusion
from vnpipe.models.data.examples import Example, Labels, Scores, list_examples, require_features
from vnpipe.models.fusion.preprocessing import AUDIO_INPUTS, VISUAL_INPUTS
from vnpipe.models.options import TrainOptions
from vnpipe.models.runs import FoldResult, Prediction, get_labels_and_scores
from vnpipe.stores.reader import Store
from vnpipe.trainers.experiments.embeddings import compute_embedding_projections
from vnpipe.trainers.experiments.tables import Cell, ResultTable, TrainRuns
from vnpipe.trainers.metrics import (
    DEFAULT_THRESHOLD,
    aggregate_fold_metrics,
    compute_accuracy,
    compute_metrics,
    find_best_threshold,
)

# Each row's title, and the paper's MAP on MediaEval 2015.
_ROWS = {
    "audio": ("audio only", 0.1647),
    "visual": ("visual only", 0.2021),
    "svm": ("late fusion: SVM", 0.174),
    "average": ("late fusion: average", 0.191),
    "perceptron": ("late fusion: perceptron", 0.186),
    "add": ("Add", 0.292),
    "concat": ("concatenation", 0.3154),
    "no-mapping": ("concatenation, no mapping", None),
    "no-correspondence": ("concatenation, no correspondence labels", None),
    "spectrogram": ("concatenation, spectrogram for envelope", None),
}
_METRIC_NAMES = ("accuracy", "accuracy_with_sound", "precision", "recall", "f1", "map")


class _FoldPredictions(NamedTuple):
    predictions: list[Prediction]  # for the test clips
    threshold: float


def run_fusion_experiment(
    stores: Sequence[Store], options: TrainOptions, train_runs: TrainRuns
) -> ResultTable:
    """Train each variant of the fusion model, and fit late fusion on the single-modality runs."""
    options.reject_unsupported_options("experiment fusion", "preset", "encoder", "balance")
    if audio_problem := fusion.describe_missing_audio(stores):
        raise InputError(f"{audio_problem}, and this experiment needs it in both classes.")
    inputs = fusion.get_default_inputs(options.preset)
    for store in stores:
        require_features(store, inputs)
    # Every row gets the same clips, and therefore the same folds.
    stores = [store.select_clips(inputs) for store in stores]
    examples = {example.name: example for example in list_examples(stores)}

    variants, notes = _list_variants(stores, options)
    runs = train_runs({name: (stores, variant) for name, variant in variants.items()})
    folds = {name: run.read_folds() for name, run in runs.items()}
    rows = {
        name: [_FoldPredictions(fold.test_predictions, fold.threshold) for fold in folds[name]]
        for name in folds
    }
    rows.setdefault("no-correspondence", rows["concat"])

    has_validation = all(
        len({prediction.label for prediction in fold.validation_predictions}) == 2
        for fold in folds["audio"]
    )
    for method in ["average", "svm", "perceptron"] if has_validation else ["average"]:
        rows[method] = [
            _apply_late_fusion(method, audio_fold, visual_fold, examples)
            for audio_fold, visual_fold in zip(folds["audio"], folds["visual"], strict=True)
        ]
    if not has_validation:
        notes.append("There are too few validation clips to fit the SVM and the perceptron.")

    cells = [
        _build_cell(title, rows[name], paper_map, examples)
        for name, (title, paper_map) in _ROWS.items()
        if name in rows
    ]
    test_examples = [examples[prediction.clip_id] for prediction in rows["concat"][0].predictions]
    device = Device.from_name(options.driver_device)
    embeddings = compute_embedding_projections(runs["concat"], test_examples, device)
    note = "\n".join(["The paper's MAP is on MediaEval 2015, which is 4.6% violent.", *notes])
    return ResultTable(cells, _METRIC_NAMES, note, embeddings)


def _list_variants(
    stores: Sequence[Store], options: TrainOptions
) -> tuple[dict[str, TrainOptions], list[str]]:
    """Return the options of each run by name, and a note for each run that is skipped."""
    default_inputs = fusion.get_default_inputs(options.preset)
    options = replace(options, inputs=default_inputs)  # not the stores' embeddings
    visual_inputs = tuple(name for name in default_inputs if name in VISUAL_INPUTS)
    variants = {
        "audio": replace(options, inputs=AUDIO_INPUTS[:1]),
        "visual": replace(options, inputs=visual_inputs),
        "add": replace(options, combine="add"),
        "concat": options,
        "no-mapping": replace(options, mapping=False),
        "no-correspondence": replace(options, correspondence=False),
        "spectrogram": replace(options, inputs=(*visual_inputs, "spectrogram")),
    }
    notes = []
    if not all("spectrogram" in store.complete_features for store in stores):
        del variants["spectrogram"]
        notes.append("The spectrogram row needs `vnpipe extract --features spectrogram`.")
    clips = (clip for store in stores for clip in store.clips)
    if not any({clip.audio_label, clip.visual_label} == {0, 1} for clip in clips):
        del variants["no-correspondence"]
        notes.append(
            "No clip has different audio and visual labels, so correspondence has no effect."
        )
    return variants, notes


def _build_cell(
    title: str,
    folds: Sequence[_FoldPredictions],
    paper_map: float | None,
    examples: Mapping[str, Example],
) -> Cell:
    """Return a row's metrics, averaged over `folds`. MAP is over their pooled predictions."""
    fold_metrics = []
    for predictions, threshold in folds:
        metrics = compute_metrics(*get_labels_and_scores(predictions), threshold)
        with_audio = [prediction for prediction in predictions if _has_audio(prediction, examples)]
        metrics["accuracy_with_sound"] = (
            compute_accuracy(*get_labels_and_scores(with_audio), threshold) if with_audio else None
        )
        fold_metrics.append(metrics)
    means, standard_deviations = aggregate_fold_metrics(fold_metrics)
    pooled_predictions = [prediction for fold in folds for prediction in fold.predictions]
    means["map"] = compute_metrics(*get_labels_and_scores(pooled_predictions))["average_precision"]
    return Cell({"model": title}, means, standard_deviations, paper_map)


def _apply_late_fusion(
    method: str, audio_fold: FoldResult, visual_fold: FoldResult, examples: Mapping[str, Example]
) -> _FoldPredictions:
    """Combine the test scores of the two modalities.

    The combiner is fitted on validation clips, because the scores of training clips are overfitted.
    """

    def stack_scores(
        audio_predictions: Sequence[Prediction], visual_predictions: Sequence[Prediction]
    ) -> Scores:
        """Return shape (clips, 2). A clip without audio has its visual score in both columns."""
        pairs = [
            (audio.score if _has_audio(visual, examples) else visual.score, visual.score)
            for audio, visual in zip(audio_predictions, visual_predictions, strict=True)
        ]
        return np.array(pairs).reshape(-1, 2)

    labels, _ = get_labels_and_scores(visual_fold.validation_predictions)
    scores = stack_scores(audio_fold.validation_predictions, visual_fold.validation_predictions)
    combine_scores = _fit_combiner(method, labels, scores)
    threshold = (
        find_best_threshold(labels, combine_scores(scores)) if len(labels) else DEFAULT_THRESHOLD
    )
    test_predictions = visual_fold.test_predictions
    fused_scores = combine_scores(stack_scores(audio_fold.test_predictions, test_predictions))
    fused_predictions = [
        prediction._replace(score=score)
        for prediction, score in zip(test_predictions, fused_scores.tolist(), strict=True)
    ]
    return _FoldPredictions(fused_predictions, threshold)


def _fit_combiner(method: str, labels: Labels, scores: Scores) -> Callable[[Scores], Scores]:
    """Return a function from audio and visual scores (clips, 2) to fused scores (clips,)."""
    if method == "svm":
        svm = SVC(kernel="linear", class_weight="balanced").fit(scores, labels)
        return lambda pairs: expit(svm.decision_function(pairs))
    if method == "perceptron":
        perceptron = MLPClassifier((8,), solver="lbfgs", alpha=0.1, max_iter=2000, random_state=0)
        perceptron.fit(scores, labels)
        return lambda pairs: perceptron.predict_proba(pairs)[:, 1]
    return lambda pairs: pairs.mean(1)


def _has_audio(prediction: Prediction, examples: Mapping[str, Example]) -> bool:
    return examples[prediction.clip_id].record.audio == "present"
