"""The types that experiments take and return."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from vnpipe.models.data.examples import Labels
from vnpipe.models.options import TrainOptions
from vnpipe.models.runs import Run
from vnpipe.stores.reader import Store
from vnpipe.trainers.metrics import Metrics

# Trains several runs, keyed by directory name, in one call: a cluster runs their folds in parallel.
type TrainRuns = Callable[[Mapping[str, tuple[Sequence[Store], TrainOptions]]], dict[str, Run]]
type LabeledPoints = tuple[NDArray[np.float32], Labels]  # shapes (clips, 2) and (clips,)


class Cell(msgspec.Struct, frozen=True):
    """The result for one configuration of an experiment: one entry of `results.json`.

    Attributes:
        setting: The values that identify the configuration, such as `{"model": "audio only"}`.
        metrics: Each metric's mean over folds. A metric that is undefined is None.
        spread: Each metric's sample standard deviation over folds.
        paper: The published value of the table's last metric, or None if there is none.
    """

    setting: dict[str, str] = msgspec.field(name="setting")
    metrics: Metrics = msgspec.field(name="metrics")
    spread: Metrics = msgspec.field(name="spread")
    paper: float | None = msgspec.field(name="paper")


@dataclass(frozen=True)
class ResultTable:
    cells: list[Cell]
    metric_names: tuple[str, ...]  # the columns to display
    note: str
    embeddings: dict[str, LabeledPoints] = field(default_factory=dict)  # by plot title


@dataclass(frozen=True)
class Experiment:
    """A finished experiment.

    Attributes:
        name: `ablation`, `cross-dataset` or `fusion`.
        path: The directory with `results.json`, `report.html` and a subdirectory for each run.
        table: The cells, with the notes and plots that the report shows.
        stores_by_run: The stores that each run was trained on, by the run's directory name.
    """

    name: str
    path: Path
    table: ResultTable
    stores_by_run: dict[str, Sequence[Store]]

    @property
    def cells(self) -> list[Cell]:
        """The result for each configuration, in table order."""
        return self.table.cells
