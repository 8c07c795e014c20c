"""ViolenceNet's config and its two presets."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from msgspec import Struct, field

from vnpipe.console import Console
from vnpipe.errors import InputError
from vnpipe.execution.devices import Device
from vnpipe.models.base import InputPipeline, Network, TrainingPlan
from vnpipe.models.data.examples import Example, require_features
from vnpipe.models.data.window_layout import choose_window_frames
from vnpipe.models.options import TrainOptions
from vnpipe.models.schedule import Schedule
from vnpipe.models.violencenet.inputs import PaperInputs, TunedInputs
from vnpipe.models.violencenet.network import PaperViolenceNet, ViolenceNet, ViolenceNetArchitecture
from vnpipe.models.violencenet.preprocessing import (
    INPUT_CHANNEL_COUNTS,
    WholeClipPipeline,
    WindowPipeline,
    get_required_features,
)
from vnpipe.stores.catalog.recipe import MIN_SIZE
from vnpipe.stores.reader import Store

_PAPER_ARCHITECTURE = ViolenceNetArchitecture(
    stem_kernel=(7, 7, 7),
    stem_stride=(1, 2, 2),
    stem_pool=(2, 2, 2),
    block_layer_counts=(6, 12, 24, 17),
    lstm_filter_count=208,
    has_shortcuts=False,
)
_TUNED_ARCHITECTURE = ViolenceNetArchitecture(
    stem_kernel=(2, 4, 4),
    stem_stride=(2, 2, 2),
    stem_pool=(1, 2, 2),
    block_layer_counts=(1, 2, 2, 2),
    lstm_filter_count=64,
    has_shortcuts=True,
)
_SCHEDULES = {
    "paper": Schedule(
        epochs=100,
        batch_size=12,
        lr=1e-4,
        weight_decay=0.1,
        lr_decay="none",
        class_balance="none",
        early_stopping_epochs=100,
    ),
    "tuned": Schedule(
        epochs=40,
        batch_size=16,
        lr=1e-3,
        weight_decay=0.05,
        lr_decay="one_cycle",
        class_balance="weights",
        early_stopping_epochs=15,
    ),
}
_MAX_WINDOW_STEP_COUNT = 8


class ViolenceNetConfig(Struct, frozen=True):
    preset: str
    inputs: Sequence[str]
    frame_size: int = field(name="size")  # in pixels
    step_count: int = field(name="steps")  # in one view
    has_attention: bool = field(name="attention")

    def __str__(self) -> str:
        name = f"{self.preset} ViolenceNet{'' if self.has_attention else ' without attention'}"
        shape = f"{self.step_count} steps of {self.frame_size}x{self.frame_size}"
        return f"{name} ({', '.join(self.inputs)}; {shape})"

    @property
    def pipeline(self) -> WholeClipPipeline:
        pipeline_type = WholeClipPipeline if self.preset == "paper" else WindowPipeline
        return pipeline_type(tuple(self.inputs), self.frame_size, self.step_count)

    def build_network(self) -> Network:
        inputs = tuple(self.inputs)
        if self.preset == "paper":
            return PaperViolenceNet(PaperInputs(inputs), _PAPER_ARCHITECTURE, self.has_attention)
        network = ViolenceNet(TunedInputs(inputs), _TUNED_ARCHITECTURE, self.has_attention)
        network.label_smoothing = 0.05
        return network

    def validate_store(self, store: Store) -> None:
        require_features(store, get_required_features(tuple(self.inputs), store))
        if store.recipe.size < self.frame_size:
            raise InputError(
                f"{store.path} has frames of {store.recipe.size} pixels, and the model takes "
                f"{self.frame_size}. Extract at that --size or above, or train at a smaller one."
            )

    def build_pipeline(
        self, examples: Sequence[Example], run_directory: Path, device: Device, console: Console
    ) -> InputPipeline:
        return self.pipeline


def plan_training(options: TrainOptions, stores: Sequence[Store], is_cpu: bool) -> TrainingPlan:
    """Return the plan for `options`, with defaults that suit the stores and the device."""
    options.reject_unsupported_options("violencenet", "preset", "inputs", "size", "attention")
    if unknown_inputs := set(options.inputs or ()) - INPUT_CHANNEL_COUNTS.keys():
        raise InputError(
            f"--input takes {', '.join(INPUT_CHANNEL_COUNTS)}; not {', '.join(unknown_inputs)}."
        )
    if options.size is not None and options.size < MIN_SIZE:
        raise InputError(f"--size takes a number from {MIN_SIZE} up, not {options.size}.")

    frame_counts = (
        choose_window_frames(stores) if store.recipe.frames == "all" else store.recipe.frames
        for store in stores
    )
    step_count = round(fmean(frame_count - 1 for frame_count in frame_counts))
    if options.preset == "paper":
        default_inputs, default_size = ["flow"], 56 if is_cpu else 224
    else:
        default_inputs, default_size = _list_available_inputs(stores), 56 if is_cpu else 112
        step_count = max(2, min(step_count, _MAX_WINDOW_STEP_COUNT))
    inputs = options.inputs or default_inputs or ["flow"]
    config = ViolenceNetConfig(
        preset=options.preset,
        inputs=[name for name in INPUT_CHANNEL_COUNTS if name in inputs],
        frame_size=options.size or min(default_size, *(store.recipe.size for store in stores)),
        step_count=step_count,
        has_attention=options.attention is not False,
    )
    return TrainingPlan(config, _SCHEDULES[options.preset])


def _list_available_inputs(stores: Sequence[Store]) -> list[str]:
    """Return the inputs that every clip of every store can supply."""
    return [
        name
        for name in INPUT_CHANNEL_COUNTS
        if all(
            get_required_features((name,), store) <= set(store.complete_features)
            for store in stores
        )
    ]
