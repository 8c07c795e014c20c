"""The interfaces that every model implements, and the layers that models share."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, Self

import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from vnpipe.console import Console
from vnpipe.execution.cuda_graphs import GraphCache
from vnpipe.execution.devices import Device
from vnpipe.models.data.examples import Example
from vnpipe.models.schedule import Schedule
from vnpipe.stores.reader import Store

type ClipArrays = dict[str, NDArray[Any]]  # one clip's arrays, by input name
type Batch = dict[str, Tensor]  # views stacked along axis 0, by input name


class Network(nn.Module):
    """A classifier whose `forward` maps a `Batch` to logits (B, 2): non-violent, violent.

    The attribute names of submodules and buffers are keys in saved runs, so they cannot change.
    """

    label_smoothing = 0.0

    def __init__(self) -> None:
        super().__init__()
        self.scoring_graphs = GraphCache()

    def to_device(self, device: Device) -> Self:
        """Move the weights to `device`, in its fastest memory format for convolutions."""
        self.to(device.torch_device)
        for layer in self.modules():
            if isinstance(layer, nn.Conv3d):
                layer.to(memory_format=choose_memory_format(layer.weight))
        return self

    def fit_normalization(
        self, examples: Sequence[Example], read_clip: Callable[[Example], ClipArrays]
    ) -> None:
        """Compute input statistics from the training `examples`, before the first epoch."""

    def compute_log_odds(self, batch: Batch) -> Tensor:
        """Return each view's violent logit minus its non-violent logit (B,), in float32."""
        logits: Tensor = self(batch).float()
        return logits[:, 1] - logits[:, 0]

    def compute_losses(
        self, batch: Batch, labels: Tensor, class_weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the logits (B, 2) and the losses (B,). `class_weights` has the shape (B,)."""
        logits = self(batch).float()
        return logits, class_weights * self.compute_classification_losses(logits, labels)

    def compute_classification_losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return the unweighted cross-entropy of each clip (B,)."""
        return functional.cross_entropy(
            logits, labels, reduction="none", label_smoothing=self.label_smoothing
        )


class InputPipeline(Protocol):
    """Reads and preprocesses the clips of a store for a network.

    Each array of a clip is a scalar, or has one entry per step along axis 0. The network's input
    is a view: consecutive steps, whose start is random during training.
    """

    @property
    def view_shape(self) -> tuple[int, ...]:
        """(step_count,), or () if a view is a single step and has no step axis."""

    def read_clip(self, example: Example) -> ClipArrays:
        """Return the whole preprocessed clip. This is slow and deterministic."""

    def count_steps(self, example: Example) -> int:
        """Return the length of the arrays that `read_clip` returns, without reading them."""

    def list_view_starts(self, example: Example) -> list[int]:
        """Return the first step of each view whose logits are averaged to score the clip."""

    def is_worth_caching(self, example: Example) -> bool:
        """Return whether reading a copy on disk would be much faster than `read_clip`."""


class ModelInputs(Protocol):
    """What a model reads. It is a frozen `msgspec.Struct`, saved in run.json."""

    @property
    def inputs(self) -> Sequence[str]:
        """The names of the features that the model reads."""

    def validate_store(self, store: Store) -> None:
        """Raise `InputError` if `store` cannot supply the model's inputs."""


class ModelConfig(ModelInputs, Protocol):
    """The values from which a network is rebuilt."""

    @property
    def step_count(self) -> int:
        """The minimum number of motion steps that the model takes without padding."""

    def build_network(self) -> Network:
        """Return the network, with newly initialized weights."""

    def build_pipeline(
        self, examples: Sequence[Example], run_directory: Path, device: Device, console: Console
    ) -> InputPipeline:
        """Return the pipeline, prepared to train on `examples`. With none, it is only for scoring.

        `run_directory` contains the training plan's `files`.
        """


@dataclass(frozen=True)
class TrainingPlan:
    """The config and schedule that a model derives from `TrainOptions`."""

    config: ModelInputs
    schedule: Schedule
    files: Mapping[str, Path] = field(default_factory=dict)  # to copy, by path within the run
    notes: Sequence[str] = ()  # messages to print before training


class Standardize(nn.Module):
    """Scales each channel (the last axis) to mean 0 and variance 1 over the training clips."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, channel_count: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(channel_count))
        self.register_buffer("deviation", torch.ones(channel_count))

    def fit_statistics(self, clips: Iterable[NDArray[Any]]) -> None:
        """Set the mean and the standard deviation from `clips`, each of shape (..., C)."""
        matrices = (torch.tensor(clip).double().reshape(-1, len(self.mean)) for clip in clips)
        moments = [torch.stack([matrix.mean(0), matrix.square().mean(0)]) for matrix in matrices]
        if moments:
            mean, mean_square = torch.stack(moments).mean(0)
            variance = (mean_square - mean**2).clamp(min=0)
            self.mean.copy_(mean)
            # The added variance limits the gain of a channel that is nearly constant.
            self.deviation.copy_((variance + 0.01 * variance.median() + 1e-8).sqrt())

    def forward(self, x: Tensor) -> Tensor:
        return (x.float() - self.mean) / self.deviation


def pool_to_grid(maps: Tensor, grid_size: int) -> Tensor:
    """Average (..., H, W) to (..., grid_size, grid_size), with `adaptive_avg_pool2d`'s bins.

    That function has no deterministic backward pass on CUDA, and needs divisible sizes on MPS.
    """
    for dimension in -2, -1:
        if (size := maps.shape[dimension]) != grid_size:
            bounds = [
                (index * size // grid_size, math.ceil((index + 1) * size / grid_size))
                for index in range(grid_size)
            ]
            bins = [maps.narrow(dimension, start, stop - start) for start, stop in bounds]
            maps = torch.stack([values.mean(dimension) for values in bins], dimension)
    return maps


def choose_memory_format(tensor: Tensor) -> torch.memory_format:
    """Return channels-last, except on MPS, where BatchNorm has had wrong gradients with it."""
    return torch.contiguous_format if tensor.is_mps else torch.channels_last_3d
