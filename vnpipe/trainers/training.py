"""Training runs from stores: planning, locking, dispatching the folds and summarizing them."""

import shutil
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from vnpipe.console import Console, escape_line, format_count
from vnpipe.errors import InputError
from vnpipe.execution.devices import Device
from vnpipe.models import runs
from vnpipe.models.actions.stored_clips import find_window_classes
from vnpipe.models.alarms.thresholds import read_run_threshold
from vnpipe.models.base import TrainingPlan
from vnpipe.models.data.examples import (
    get_labels,
    get_store_names,
    list_examples,
    select_labeled_examples,
)
from vnpipe.models.data.window_layout import choose_window_frames
from vnpipe.models.data.windows import TrainingWindows, has_window_labels
from vnpipe.models.options import TrainOptions
from vnpipe.models.registry import get_model_definition
from vnpipe.models.runs import Run
from vnpipe.stores.files import acquire_exclusive_lock, open_atomic_writer, require_writable
from vnpipe.stores.reader import Store
from vnpipe.trainers.data.splits import Fold, choose_split_method, list_fold_examples, make_folds
from vnpipe.trainers.data.training_footage import TrainingFootage
from vnpipe.trainers.evaluation import select_usable_clips
from vnpipe.trainers.folds.action_probe import plan_action_probe
from vnpipe.trainers.folds.cluster import open_cluster_trainer
from vnpipe.trainers.folds.job import TrainingJob
from vnpipe.trainers.metrics import (
    aggregate_fold_metrics,
    compute_metrics,
    compute_metrics_by_store,
    compute_recall_by_category,
)
from vnpipe.trainers.operating_point import require_validation_footage
from vnpipe.trainers.run_config import build_run_config

_RUNS_DIRECTORY = Path("runs")


class RunSpec(NamedTuple):
    """The data, output directory and options of one run."""

    stores: Sequence[Store]
    output_directory: Path | None  # None selects a directory in runs/
    options: TrainOptions


def train_runs(specs: Sequence[RunSpec], console: Console) -> list[Run]:
    """Train or resume each run that is unfinished. The first spec selects the device or cluster."""
    options = specs[0].options
    with open_cluster_trainer(options, console) as cluster, ExitStack() as locks:
        is_cpu = not cluster.has_gpus if cluster else Device.from_name(options.device).is_cpu
        jobs = [_prepare_job(spec, is_cpu, locks, console) for spec in specs]
        pending_jobs = [job for job in jobs if job.folds]
        if cluster and pending_jobs:
            stores = [store for spec in specs for store in spec.stores]
            cluster.train_folds(pending_jobs, stores, console)
        for job, spec in zip(jobs, specs, strict=True):
            if job.folds and not cluster:
                job.train_folds(console)
            # Categories may have been imported since the run finished.
            has_categories = any(clip.category for store in spec.stores for clip in store.clips)
            if not job.run.is_finished or has_categories:
                _write_summary(job.run, spec.stores)
    return [job.run for job in jobs]


def get_default_directory(prefix: str, stores: Sequence[Store]) -> Path:
    """Return the directory for a run or an experiment that has no `--out`."""
    return _RUNS_DIRECTORY / f"{prefix}-{'+'.join(get_store_names(stores))}"


def _prepare_job(spec: RunSpec, is_cpu: bool, locks: ExitStack, console: Console) -> TrainingJob:
    """Choose the model config and the folds, then lock and initialize the run directory."""
    stores, output_directory, options = spec
    if output_directory is not None and not (output_directory / "metrics.json").exists():
        require_writable(output_directory, is_directory=True)
    _require_both_classes(stores, console)
    plan = _plan_training(spec, is_cpu)
    frame_count = choose_window_frames(stores, plan.config.inputs)
    recipe = msgspec.structs.replace(stores[0].recipe, frames=frame_count)
    stores = [select_usable_clips(plan.config, recipe, store, console) for store in stores]
    examples = select_labeled_examples(list_examples(stores))

    is_network = options.init_from is None
    find_classes = TrainingWindows(frame_count).find_classes if is_network else find_window_classes
    split_method = options.split or choose_split_method(examples, options.folds)
    folds = make_folds(examples, split_method, options.folds, options.seed, find_classes(examples))
    if options.init_from is not None:
        folds = _hold_out_unseen_clips(folds, Run.open(options.init_from), console)
    config = build_run_config(options, plan, recipe, stores, split_method, folds)
    default_directory = get_default_directory(options.model, stores)
    run = Run(runs.choose_run_directory(output_directory, default_directory, config), config)
    require_validation_footage(run, folds)
    for note in plan.notes:
        console.print_message(note)
    if run.is_finished:
        console.print_message(f"{escape_line(str(run.path))} already holds this run, finished.")
        return TrainingJob(run, {}, options.device)

    schedule = config.schedule
    epochs = f"{format_count(schedule.epochs, 'epoch')} in batches of {schedule.batch_size}; "
    console.print_message(
        f"{escape_line(f'{run.path}: {config.description}')}.\n{epochs * is_network}"
        f"{format_count(len(folds), f'{split_method} fold')} of "
        f"{format_count(len(examples), 'clip')}."
    )
    if is_network and any(store.recipe.frames == "all" for store in stores):
        console.print_message(f"Clips of any length are read in windows of {frame_count} frames.")
    locks.enter_context(acquire_exclusive_lock(run.path / runs.LOCK_NAME, str(run.path)))
    # Check again: another process may have written a different run before the lock was acquired.
    runs.choose_run_directory(run.path, default_directory, config)
    runs.write_json(run.path / "run.json", config)
    for name, source_path in plan.files.items():
        with source_path.open("rb") as source, open_atomic_writer(run.path / name) as target:
            shutil.copyfileobj(source, target)
    pending_folds = {
        fold_number: fold
        for fold_number, fold in enumerate(folds, start=1)
        if not run.get_fold_path(fold_number).exists()
    }
    return TrainingJob(run, pending_folds, options.device)


def _plan_training(spec: RunSpec, is_cpu: bool) -> TrainingPlan:
    """Return the model's plan. A resumed run keeps its encoder revision, even if `main` moved."""
    stores, output_directory, options = spec
    definition = get_model_definition(options.model)
    if options.init_from is not None:
        return plan_action_probe(options, Run.open(options.init_from))
    plan = definition.plan_training(options, stores, is_cpu)
    if output_directory is None or not (output_directory / "run.json").is_file():
        return plan
    recorded_config = Run.open(output_directory).config.model_config
    planned_config = msgspec.to_builtins(plan.config)
    encoder, revision = recorded_config.get("encoder"), recorded_config.get("encoder_revision")
    is_pinned = "@" in str(options.encoder)
    if is_pinned or not revision or encoder != planned_config.get("encoder"):
        return plan
    if revision == planned_config["encoder_revision"]:
        return plan
    pinned_options = replace(options, encoder=f"{encoder}@{revision}")
    return definition.plan_training(pinned_options, stores, is_cpu)


def _hold_out_unseen_clips(folds: Sequence[Fold], initial_run: Run, console: Console) -> list[Fold]:
    """Remove the footage that `initial_run` was trained on from the validation and test sets."""
    examples = list_fold_examples(folds)
    seen = set(compress(examples, TrainingFootage(initial_run).find_seen_clips(examples)))
    folds = [
        replace(
            fold,
            train=fold.train + [clip for clip in fold.validation if clip in seen],
            validation=[clip for clip in fold.validation if clip not in seen],
            test=[clip for clip in fold.test if clip not in seen],
        )
        for fold in folds
    ]
    message = (
        f"The run of --init-from was trained on {len(seen):,} of these {len(examples):,} clips"
    )
    if not all(fold.test for fold in folds):
        raise InputError(f"{message}, which leaves a fold with none to test on. Add other clips.")
    if seen:
        console.print_message(f"{message}, so they are not held out.")
    return folds


def _require_both_classes(stores: Sequence[Store], console: Console) -> None:
    """Raise `InputError` unless the labeled clips include both classes. Report skipped clips."""
    for store in stores:
        if not (labeled_count := len(select_labeled_examples(list_examples([store])))):
            raise InputError(
                f"{store.path} has no finished clip with a label. Extract again with "
                "--violent DIRECTORY, or from a CSV manifest with a `label` column."
            )
        skipped_counts = {
            "unfinished or failed": store.info()["clips"] - len(store),
            "unlabeled": len(store) - labeled_count,
        }
        for reason, count in skipped_counts.items():
            if count:
                clips = format_count(count, f"{reason} clip")
                console.print_message(f"Leaving out {clips} of {escape_line(store.name)}.")
    examples = select_labeled_examples(list_examples(stores))
    labels = get_labels(examples)
    # Time ranges can give a violent clip non-violent windows, which `make_folds` counts.
    if len(set(labels)) < 2 and not (labels[0] and any(map(has_window_labels, examples))):
        class_name = "violent" if labels[0] else "non-violent"
        raise InputError(f"Every labeled clip is {class_name}, and training needs both classes.")


def _write_summary(run: Run, stores: Sequence[Store]) -> None:
    """Write the predictions of all folds, then metrics.json, which marks the run as finished."""
    folds, predictions = run.read_folds(), run.read_predictions()
    labels, scores = runs.get_labels_and_scores(predictions)
    thresholds = np.array(run.read_thresholds())
    store_name_by_id = {example.name: example.store_name for example in list_examples(stores)}
    store_names = [store_name_by_id[prediction.clip_id] for prediction in predictions]
    category_by_id = {example.name: example.record.category for example in list_examples(stores)}
    categories = [category_by_id[prediction.clip_id] for prediction in predictions]
    fold_metrics = [fold.metrics for fold in folds]
    means, standard_deviations = aggregate_fold_metrics(fold_metrics)
    runs.write_predictions(run.path / "predictions.csv", predictions)
    runs.write_ranking(run.path / "predictions.trec", predictions)
    runs.write_json(
        run.path / "metrics.json",
        {
            **means,
            "map": compute_metrics(labels, scores)["average_precision"],
            "threshold": read_run_threshold(run),
            "spread": standard_deviations,
            "folds": fold_metrics,
            "split": run.config.split,
            **run.config.split_details,
            "clips": len(predictions),
            "stores": compute_metrics_by_store(store_names, labels, scores, thresholds),
            "categories": compute_recall_by_category(categories, labels, scores >= thresholds),
            "parameters": folds[0].parameter_count,
            "device": folds[0].device,
        },
    )
