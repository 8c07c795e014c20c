"""The built-in detector and the probes that start from it: linear heads on `action_embeddings`.

No module of this package imports PyTorch.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Self

from msgspec import Struct

from vnpipe.errors import InputError
from vnpipe.models.data.examples import require_features
from vnpipe.models.runs import Run
from vnpipe.pipeline.extractors.actions.layout import ACTION_FEATURE, ACTION_SPEC
from vnpipe.stores.reader import Store

BUILTIN_NAME = "builtin"
BUILTIN_DIRECTORY = Path(__file__).with_name(BUILTIN_NAME)


class ActionConfig(Struct, frozen=True):
    """The `design` object of such a run's run.json."""

    initial_head: str  # the digest of the weights that fitting started from; "" for `builtin`

    @classmethod
    def from_run(cls, run: Run) -> Self:
        return cls(str(run.config.model_config["initial_head"]))

    @property
    def inputs(self) -> Sequence[str]:
        return (ACTION_FEATURE,)

    def __str__(self) -> str:
        return f"a probe on {ACTION_FEATURE}" if self.initial_head else "the built-in detector"

    def validate_store(self, store: Store) -> None:
        require_features(store, self.inputs)
        if (spec := store.specs[ACTION_FEATURE]) != ACTION_SPEC:
            raise InputError(
                f"{store.path} has another {ACTION_FEATURE} than the model reads: "
                f"{spec.describe_difference(ACTION_SPEC)}. Extract it into a new store."
            )


def is_action_run(run: Run) -> bool:
    return "initial_head" in run.config.model_config
