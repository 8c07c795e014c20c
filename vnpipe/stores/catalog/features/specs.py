"""What a store records of each feature, so that reading it needs no extractor."""

import math
import re
from collections.abc import Mapping
from typing import Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from vnpipe.console import escape_line
from vnpipe.errors import InputError
from vnpipe.stores.catalog.features.timing import Segments, Snippets, StepTiming

_MAX_STEP_BYTES = 64 << 20
_MAX_STEP_AXES = 8
# A name becomes a directory, and some file systems ignore case.
_NAME = re.compile(r"[a-z][a-z0-9_]{0,99}")
_DTYPES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64"),
)


class Provenance(msgspec.Struct, frozen=True):
    """What computed a feature. It is only a record: nothing that it names is imported."""

    extractor: str = ""  # "" for a feature from `Store.add_feature`
    config: dict[str, Any] = msgspec.field(default_factory=dict)
    revision: str = ""  # of the model's weights


class FeatureSpec(msgspec.Struct, frozen=True):
    """The description of a feature. A clip's values have the shape (steps, *step_shape).

    Attributes:
        name: The name of the feature and of its array: lowercase letters, digits and underscores.
        dtype: The name of the stored NumPy type, such as "float16".
        step_shape: The shape of one step.
        timing: Which frames each step covers. The default is one step for each frame.
        dimensions: The names of the step axis and of the axes of `step_shape`. The default is
            `<name>_step`, `<name>_axis_1` and so on.
        scale: The factor by which `Store.read` multiplies the stored values, or None.
        encoding: How the values are stored. It is always "exact".
        shows_people: Whether people can be recognized in the values. The data card warns of that.
        provenance: The `extractor` that computed the feature, its `config`, and the `revision` of
            its model. `extract` fills it in.
        media: What the feature is computed from: "video" or "audio". `extract` fills it in. Models
            mask an audio feature in a clip that has no audio.
    """

    name: str
    dtype: str
    step_shape: tuple[int, ...]
    timing: StepTiming = Snippets()
    dimensions: tuple[str, ...] = ()
    scale: float | None = None
    encoding: Literal["exact"] = "exact"
    shows_people: bool = False
    provenance: Provenance = msgspec.field(default_factory=Provenance)
    media: Literal["video", "audio"] = "video"

    def __post_init__(self) -> None:
        if not _NAME.fullmatch(self.name):
            raise InputError(
                "A feature's name starts with a lowercase letter, and has at most 100 lowercase "
                f"letters, digits and underscores; got {escape_line(self.name)}."
            )
        if self.dtype not in _DTYPES:
            raise InputError(
                f"The dtype of {self.name} is {self.dtype!r}. Choose from {', '.join(_DTYPES)}."
            )
        if not (
            len(self.step_shape) <= _MAX_STEP_AXES
            and all(size > 0 for size in self.step_shape)
            and self.step_bytes <= _MAX_STEP_BYTES
        ):
            raise InputError(
                f"A step of {self.name} has the shape {self.step_shape}. It needs at least one "
                f"value, and at most {_MAX_STEP_AXES} axes and {_MAX_STEP_BYTES >> 20} MiB."
            )
        names = self.dimension_names
        if len({*names, "clip"}) != len(self.step_shape) + 2 or not all(
            map(_NAME.fullmatch, names)
        ):
            raise InputError(
                f"{self.name} needs a distinct lowercase name for its step axis and for each axis "
                f"of {self.step_shape}, other than `clip`; got {names}."
            )

    def describe_invalid_values(self, values: NDArray[Any]) -> str:
        """Return why `values` cannot be stored as `dtype`, or "". Rounding a float is allowed."""
        if values.dtype.kind not in "biuf":
            return f"values of type {values.dtype}, not real numbers"
        if not np.isfinite(values).all():
            return "NaN or infinity"
        with np.errstate(all="ignore"):
            stored = values.astype(self.dtype, copy=False)
        is_stored = np.isfinite(stored) if stored.dtype.kind == "f" else stored == values
        return "" if is_stored.all() else f"{values[~is_stored][0]}, which {self.dtype} cannot hold"

    def describe_difference(self, other: FeatureSpec) -> str:
        """Return the first field in which this spec differs from `other`, and both values."""
        own, others = (_flatten_values(msgspec.to_builtins(spec)) for spec in (self, other))
        key = next(key for key in own | others if own.get(key) != others.get(key))
        return escape_line(f"its {key} is {own.get(key)!r}, not {others.get(key)!r}")

    @property
    def step_bytes(self) -> int:
        return math.prod(self.step_shape) * np.dtype(self.dtype).itemsize

    @property
    def dimension_names(self) -> tuple[str, ...]:
        axes = (f"axis_{index + 1}" for index in range(len(self.step_shape)))
        return self.dimensions or tuple(f"{self.name[:90]}_{axis}" for axis in ("step", *axes))

    @property
    def has_own_step_counts(self) -> bool:
        """Whether each clip has a step count that its frame count does not determine."""
        return isinstance(self.timing, Segments) and not self.timing.count

    @property
    def array_attributes(self) -> dict[str, float]:
        """The attributes of the feature's array. xarray applies `scale_factor`."""
        return {} if self.scale is None else {"scale_factor": self.scale}


def _flatten_values(values: Mapping[str, object]) -> dict[str, object]:
    """Return the leaves of nested mappings, by their dotted paths."""
    leaves: dict[str, object] = {}
    for key, value in values.items():
        children = _flatten_values(value) if isinstance(value, Mapping) else {"": value}
        leaves |= {f"{key}.{path}".rstrip("."): child for path, child in children.items()}
    return leaves
