"""The papers' result tables. Each cell comes from an ordinary run, so an experiment resumes."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from vnpipe.console import Console
from vnpipe.errors import InputError
from vnpipe.models.data.examples import get_store_names
from vnpipe.models.options import TrainOptions
from vnpipe.models.runs import Run, choose_run_directory, write_json
from vnpipe.stores.reader import Store
from vnpipe.trainers.experiments.fusion import run_fusion_experiment
from vnpipe.trainers.experiments.tables import Experiment, ResultTable, TrainRuns
from vnpipe.trainers.experiments.violencenet import (
    run_ablation_experiment,
    run_cross_dataset_experiment,
)
from vnpipe.trainers.training import RunSpec, get_default_directory, train_runs

_SETTINGS_FILE_NAME = "experiment.json"


class ExperimentDefinition(NamedTuple):
    model: str
    build_table: Callable[[Sequence[Store], TrainOptions, TrainRuns], ResultTable]


EXPERIMENTS = {
    "ablation": ExperimentDefinition("violencenet", run_ablation_experiment),
    "cross-dataset": ExperimentDefinition("violencenet", run_cross_dataset_experiment),
    "fusion": ExperimentDefinition("fusion", run_fusion_experiment),
}


def get_experiment_definition(name: str) -> ExperimentDefinition:
    if name not in EXPERIMENTS:
        raise InputError(f"{name} is not an experiment. Choose from {', '.join(EXPERIMENTS)}.")
    return EXPERIMENTS[name]


def run_experiment(
    name: str,
    stores: Sequence[Store],
    output_directory: Path | None,
    options: TrainOptions,
    console: Console,
) -> Experiment:
    """Train or resume the experiment's runs, and write its results.json."""
    if options.init_from is not None:
        raise InputError("`experiment` does not accept --init-from.")
    if options.false_alarms_per_hour is not None:
        raise InputError("`experiment` does not accept --false-alarms-per-hour.")
    settings = _build_settings(name, stores, options)
    directory = choose_run_directory(
        output_directory, get_default_directory(name, stores), settings, _SETTINGS_FILE_NAME
    )
    stores_by_run: dict[str, Sequence[Store]] = {}

    def train_variants(
        variants: Mapping[str, tuple[Sequence[Store], TrainOptions]],
    ) -> dict[str, Run]:
        directory.parent.mkdir(parents=True, exist_ok=True)
        write_json(directory / _SETTINGS_FILE_NAME, settings)
        specs = []
        for run_name, (run_stores, run_options) in variants.items():
            stores_by_run[run_name] = run_stores
            specs.append(RunSpec(run_stores, directory / run_name, run_options))
        return dict(zip(variants, train_runs(specs, console), strict=True))

    table = get_experiment_definition(name).build_table(stores, options, train_variants)
    write_json(directory / "results.json", {"cells": msgspec.to_builtins(table.cells)})
    return Experiment(name, directory, table, stores_by_run)


def _build_settings(name: str, stores: Sequence[Store], options: TrainOptions) -> dict[str, Any]:
    """Return the contents of experiment.json. An experiment resumes only if they are equal."""
    return {
        "experiment": name,
        "stores": get_store_names(stores),
        "model": options.model,
        "choices": {
            "preset": options.preset,
            "inputs": options.inputs,
            "size": options.size,
            "attention": options.attention,
            "encoder": options.encoder,
            "combine": options.combine,
            "mapping": options.mapping,
            "correspondence": options.correspondence,
            "balance": options.balance,
        },
        "split": options.split,
        "folds": options.folds,
        "epochs": options.epochs,
        "batch_size": options.batch_size,
        "lr": options.lr,
        "seed": options.seed,
        # These three are constant, so that an experiment resumes on any device or cluster.
        "device": None,
        "cluster": False,
        "address": None,
        "clips": [store.digest for store in stores],
    }
