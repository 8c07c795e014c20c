"""The training options. The CLI imports this module, so it imports no heavy library."""

import math
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, fields
from pathlib import Path
from typing import Any, Literal, Self, get_args

from vnpipe.errors import InputError

Preset = Literal["tuned", "paper"]
SplitMethod = Literal["grouped", "random", "official"]
CombineMethod = Literal["concat", "add"]
BalanceMethod = Literal["weights", "augment"]

_MODEL_SPECIFIC_OPTIONS = {
    *("preset", "inputs", "size", "attention", "encoder"),
    *("combine", "mapping", "correspondence", "balance"),
}
_LITERAL_OPTIONS = {
    "split": SplitMethod,
    "preset": Preset,
    "combine": CombineMethod,
    "balance": BalanceMethod,
}


def count_threshold_decimals(score: float) -> int:
    """Return the decimals that give three digits of the distance from `score` to 0 or 1."""
    return 2 - math.floor(math.log10(max(1e-10, min(score, 1 - score))))


def check_false_alarm_rate(false_alarms_per_hour: float | None) -> None:
    if false_alarms_per_hour is not None and not 0 < false_alarms_per_hour < 1e6:
        raise InputError(
            f"--false-alarms-per-hour must be above 0 and below 1e6, got {false_alarms_per_hour}."
        )


@dataclass(frozen=True)
class TrainOptions:
    """The options of `train` and `experiment`. `vnpipe.train` documents each field.

    None selects the default of the model and its preset.
    """

    model: str
    _: KW_ONLY
    init_from: Path | None = None
    preset: Preset = "tuned"
    inputs: tuple[str, ...] | None = None
    size: int | None = None
    attention: bool | None = None
    encoder: str | None = None
    combine: CombineMethod | None = None
    mapping: bool | None = None
    correspondence: bool | None = None
    balance: BalanceMethod | None = None
    split: SplitMethod | None = None
    folds: int = 1
    epochs: int | None = None
    batch_size: int | None = None
    lr: float | None = None
    seed: int = 0
    false_alarms_per_hour: float | None = None
    device: str | None = None
    cluster: bool = False
    address: str | None = None

    def __post_init__(self) -> None:
        for name in "folds", "epochs", "batch_size", "lr":
            value = getattr(self, name)
            if value is not None and not 0 < value < 1e6:
                raise InputError(
                    f"--{name.replace('_', '-')} must be above 0 and below 1e6, got {value}."
                )
        check_false_alarm_rate(self.false_alarms_per_hour)
        if self.seed < 0:
            raise InputError(f"--seed must be at least 0, got {self.seed}.")
        for name, literal_type in _LITERAL_OPTIONS.items():
            value, valid_values = getattr(self, name), get_args(literal_type)
            if value not in (None, *valid_values):
                raise InputError(f"--{name} must be one of {', '.join(valid_values)}, got {value}.")

    @classmethod
    def from_keywords(
        cls, model: str, /, *, inputs: str | Iterable[str] | None = None, **keywords: Any
    ) -> Self:
        """Return the options for an API call, splitting and normalizing the `inputs` names."""
        if not inputs:
            return cls(model, **keywords)
        names = ",".join([inputs] if isinstance(inputs, str) else inputs).split(",")
        normalized_names = tuple(name.strip().lower().replace("-", "_") for name in names)
        return cls(model, inputs=normalized_names, **keywords)

    @property
    def driver_device(self) -> str | None:
        """The device for work in this process. A cluster's driver may lack the workers' GPUs."""
        is_remote = self.cluster or self.address
        return None if is_remote and self.device != "cpu" else self.device

    def reject_unsupported_options(self, subject: str, *supported_names: str) -> None:
        """Raise `InputError` if a model-specific option outside `supported_names` is set.

        `subject` is the model or command that the error message names.
        """
        unsupported_names = _MODEL_SPECIFIC_OPTIONS.difference(supported_names)
        for field in fields(self):
            if field.name in unsupported_names and getattr(self, field.name) != field.default:
                raise InputError(f"`{subject}` does not accept --{field.name.removesuffix('s')}.")
