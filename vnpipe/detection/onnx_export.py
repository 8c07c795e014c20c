"""Exporting ViolenceNet as an ONNX graph that maps a clip's stored integers to its score."""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import cv2
import msgspec
import numpy as np
import onnx
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from vnpipe.errors import InputError
from vnpipe.execution.devices import Device
from vnpipe.models.actions import is_action_run
from vnpipe.models.base import Network
from vnpipe.models.runs import Run
from vnpipe.models.scorer import WindowScorer
from vnpipe.models.violencenet import ViolenceNetConfig
from vnpipe.models.violencenet.preprocessing import (
    WholeClipPipeline,
    fit_step_count,
    get_flow_units_per_width,
)
from vnpipe.stores.catalog.features.layout import FeatureLayout
from vnpipe.stores.catalog.features.standard import build_standard_specs
from vnpipe.stores.catalog.recipe import Recipe
from vnpipe.stores.files import open_atomic_writer

_CLASS_NAMES = ["non-violent", "violent"]


def require_exportable(run: Run) -> None:
    """Raise `InputError` for an action run, before any output path inside it is created."""
    if is_action_run(run):
        raise InputError(
            "Only ViolenceNet can be exported, not the built-in detector or a probe trained from "
            "it. To use one in a program, call `vnpipe.load_detector`."
        )


def export_run(run: Run, output_path: Path) -> None:
    """Write the first fold's model of `run`, with its preprocessing, to `output_path`."""
    scorer = WindowScorer(run, Device.from_name("cpu"))
    if not isinstance(config := scorer.config, ViolenceNetConfig):
        raise InputError(f"Only ViolenceNet can be exported, and {run.path} holds {config}.")
    layouts = [
        FeatureLayout.from_recipe(build_standard_specs(run.recipe)[name], run.recipe)
        for name in config.inputs
    ]
    features = [torch.from_numpy(np.zeros((1, *layout.shape), layout.dtype)) for layout in layouts]
    default_length = np.zeros(1, np.int64)
    with _disable_exporter_warnings():
        program = torch.onnx.export(
            _TraceableScorer(config.pipeline, scorer.network, run.recipe).eval(),
            (*features, torch.ones(1), torch.from_numpy(default_length)),
            input_names=[*config.inputs, "step_seconds", "length"],
            output_names=["score"],
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    # In ONNX, an initializer with an input's name is that input's default value.
    model.graph.initializer.append(onnx.numpy_helper.from_array(default_length, "length"))
    for proto in [model.graph, *model.graph.node, *model.graph.value_info]:
        del proto.metadata_props[:]  # stack traces, which contain local paths
    metadata = msgspec.to_builtins(
        {"recipe": run.recipe, "classes": _CLASS_NAMES, "design": config}
    )
    onnx.helper.set_model_props(model, {key: json.dumps(value) for key, value in metadata.items()})
    with open_atomic_writer(output_path) as file:
        file.write(model.SerializeToString())


class _TraceableScorer(nn.Module):
    """`WindowScorer` for one clip, in tensor operations with static shapes.

    The network always gets as many views as a full-length clip has. The views that a shorter clip
    lacks have the weight 0 in the mean.
    """

    area_weights: Tensor
    view_starts: Tensor
    view_weights: Tensor

    def __init__(self, pipeline: WholeClipPipeline, network: Network, recipe: Recipe) -> None:
        super().__init__()
        self.pipeline, self.network, self.recipe = pipeline, network, recipe
        identity = np.eye(recipe.size, dtype=np.float32)
        output_size = pipeline.frame_size, recipe.size
        area_weights = cv2.resize(identity, output_size, interpolation=cv2.INTER_AREA)
        self.register_buffer("area_weights", torch.from_numpy(area_weights))
        # Both tables have a row for each clip length, from 0 to `recipe.fixed_frames`.
        lengths = range(recipe.fixed_frames + 1)
        starts = [torch.tensor(pipeline.list_window_starts(length)) for length in lengths]
        weights = [torch.full(row.shape, 1 / len(row)) for row in starts]
        self.register_buffer("view_starts", pad_sequence(starts, batch_first=True))
        self.register_buffer("view_weights", pad_sequence(weights, batch_first=True))

    def forward(self, *inputs: Tensor) -> Tensor:
        *features, step_seconds, length = inputs
        clip = {name: steps[0] for name, steps in zip(self.pipeline.inputs, features, strict=True)}
        length = torch.where(length > 0, length, _infer_length(clip)).clamp(
            max=self.recipe.fixed_frames
        )
        indices = self.view_starts[length][0, :, None] + torch.arange(self.pipeline.step_count)
        batch = {name: self._prepare_steps(name, steps)[indices] for name, steps in clip.items()}
        ones = torch.ones(len(indices))
        batch["step_seconds"] = step_seconds * ones
        batch["flow_units_per_width"] = get_flow_units_per_width(self.recipe) * ones
        return (self.view_weights[length] @ self.network.compute_log_odds(batch)).sigmoid()

    def _prepare_steps(self, name: str, steps: Tensor) -> Tensor:
        steps = self._downsample_frames(steps[: self.recipe.fixed_frames - 1])
        # A model that was also trained on a store of longer clips takes more steps than these.
        if (step_count := self.pipeline.step_count) > len(steps):
            return fit_step_count(name, steps, step_count)
        return steps

    def _downsample_frames(self, frames: Tensor) -> Tensor:
        """Reproduce OpenCV's `downsample_frames`, which cannot be traced, as matrix products."""
        if self.pipeline.frame_size == self.recipe.size:
            return frames.float()
        means = self.area_weights.T @ (frames.float() @ self.area_weights)
        # OpenCV rounds ties up at a ratio of 2, and to even at other ratios.
        is_halved = 2 * self.pipeline.frame_size == self.recipe.size
        rounded = (means + 0.5).floor() if is_halved else means.round()
        return rounded.int().float()  # -0.0 would reverse a direction in ONNX's arctangent


def _infer_length(clip: dict[str, Tensor]) -> Tensor:
    """Return the frame count before the padding, which has zero motion and repeats a frame."""
    floats = {name: steps.float().flatten(1) for name, steps in clip.items()}
    motion = [steps[1:] - steps[:-1] if name == "rgb" else steps for name, steps in floats.items()]
    has_motion = torch.stack([steps.abs().amax(1) for steps in motion]).amax(0).sign()
    return (has_motion * torch.arange(1, len(has_motion) + 1)).amax(0, keepdim=True).long() + 1


@contextmanager
def _disable_exporter_warnings() -> Iterator[None]:
    logger = logging.getLogger("torch.onnx")
    original_level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(original_level)
