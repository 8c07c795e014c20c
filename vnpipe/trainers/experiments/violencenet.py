"""The ViolenceNet paper's ablation and cross-dataset experiments."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product

from vnpipe.console import Console
from vnpipe.errors import InputError
from vnpipe.execution.devices import Device
from vnpipe.models.data.examples import get_store_names
from vnpipe.models.options import TrainOptions
from vnpipe.stores.reader import Store
from vnpipe.trainers.evaluation import evaluate_run
from vnpipe.trainers.experiments.tables import Cell, ResultTable, TrainRuns

# Accuracy in percent, from the paper's tables 2 and 5 (flow).
_PAPER_ABLATION = {  # (with attention, without attention)
    "hockey": {"flow": (99.2, 99.0), "pseudo_flow": (97.5, 97.2)},
    "movies": {"flow": (100.0, 100.0), "pseudo_flow": (100.0, 100.0)},
    "violent-flows": {"flow": (96.9, 94.0), "pseudo_flow": (94.8, 92.5)},
    "rlvs": {"flow": (95.6, 93.4), "pseudo_flow": (94.1, 92.2)},
}
_PAPER_ONE_TO_ONE = {  # by training dataset, then by test dataset
    "hockey": {"movies": 65.18, "violent-flows": 62.56, "rlvs": 58.22},
    "movies": {"hockey": 54.92, "violent-flows": 52.32, "rlvs": 56.72},
    "violent-flows": {"hockey": 65.16, "movies": 60.02, "rlvs": 58.76},
    "rlvs": {"hockey": 69.24, "movies": 75.82, "violent-flows": 67.84},
}
_PAPER_THREE_TO_ONE = {"rlvs": 70.08, "violent-flows": 76.0, "movies": 81.51, "hockey": 79.87}


def run_ablation_experiment(
    stores: Sequence[Store], options: TrainOptions, train_runs: TrainRuns
) -> ResultTable:
    """Train on each store with flow and with pseudo-flow, with and without attention."""
    if options.inputs is not None or options.attention is not None:
        raise InputError("The ablation varies --input and --attention. Remove those options.")
    named_stores = zip(stores, get_store_names(stores), strict=True)
    variants, rows = {}, []
    for (store, store_name), feature, attention in product(
        named_stores, ("flow", "pseudo_flow"), (True, False)
    ):
        run_name = f"{store_name}-{feature}-{'attention' if attention else 'no-attention'}"
        variants[run_name] = [store], replace(options, inputs=(feature,), attention=attention)
        percents = _PAPER_ABLATION.get(store.origin.dataset)
        setting = {
            "dataset": store_name,
            "input": feature,
            "attention": "yes" if attention else "no",
        }
        rows.append((setting, percents[feature][not attention] / 100 if percents else None))
    cells = [
        Cell(setting, {"accuracy": run.metrics["accuracy"]}, run.metrics["spread"], paper_accuracy)
        for (setting, paper_accuracy), run in zip(rows, train_runs(variants).values(), strict=True)
    ]
    note = "The paper used random splits of the whole datasets, at 224x224."
    return ResultTable(cells, ("accuracy",), note)


def run_cross_dataset_experiment(
    stores: Sequence[Store], options: TrainOptions, train_runs: TrainRuns
) -> ResultTable:
    """Train on each store and test on every store. With three or more, also leave each one out."""
    if len(stores) < 2:
        raise InputError("cross-dataset requires at least two stores. Repeat --store for each.")
    store_names = dict(zip(stores, get_store_names(stores), strict=True))
    splits = [([store], stores) for store in stores]  # (training stores, test stores)
    if len(stores) > 2:
        splits += [([other for other in stores if other is not store], [store]) for store in stores]
    runs = train_runs(
        {
            "+".join(store_names[store] for store in train_stores): (train_stores, options)
            for train_stores, _ in splits
        }
    )

    cells, device = [], Device.from_name(options.driver_device)
    for (train_stores, test_stores), (run_name, run) in zip(splits, runs.items(), strict=True):
        for test_store in test_stores:
            if test_store in train_stores:
                metrics = run.metrics
            else:
                metrics = evaluate_run(run, [test_store], device, Console(quiet=True))
            cells.append(
                Cell(
                    {"trained on": run_name, "tested on": store_names[test_store]},
                    {"accuracy": metrics["accuracy"]},
                    metrics.get("spread", {}),
                    _get_paper_accuracy(train_stores, test_store),
                )
            )
    note = (
        "A training store is tested on its held-out clips, and any other store on all its clips.\n"
        "The paper reports 52-76% between two datasets, and 70-82% from three to the fourth."
    )
    return ResultTable(cells, ("accuracy",), note)


def _get_paper_accuracy(train_stores: Sequence[Store], test_store: Store) -> float | None:
    """Return the paper's cross-dataset accuracy, from 0 to 1, or None if it reports none."""
    train_names = [store.origin.dataset for store in train_stores]
    test_name, percent = test_store.origin.dataset, None
    if len(train_names) == 1:
        percent = _PAPER_ONE_TO_ONE.get(train_names[0], {}).get(test_name)
    elif sorted([*train_names, test_name]) == sorted(_PAPER_THREE_TO_ONE):
        percent = _PAPER_THREE_TO_ONE[test_name]
    return percent and percent / 100
