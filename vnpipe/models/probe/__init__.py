"""The probe: a linear head on a frozen encoder's embeddings and on optical flow statistics."""

import math
from collections.abc import Callable, Sequence
from copy import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from msgspec import field
from numpy.typing import NDArray
from torch import Tensor, nn

from vnpipe.console import Console
from vnpipe.execution.devices import Device
from vnpipe.models.base import (
    Batch,
    ClipArrays,
    InputPipeline,
    Network,
    Standardize,
    TrainingPlan,
)
from vnpipe.models.data.examples import Example, get_first_example, get_labels, require_features
from vnpipe.models.encoders.cache import EncodingCache
from vnpipe.models.encoders.config import EncoderConfig
from vnpipe.models.encoders.encoder import Encoder, encode_examples
from vnpipe.models.encoders.run_files import list_run_files
from vnpipe.models.encoders.stored_features import StoredEmbeddings, read_embeddings
from vnpipe.models.options import TrainOptions
from vnpipe.models.probe.motion import compute_motion_statistics, crop_to_motion, read_velocity
from vnpipe.models.schedule import Schedule
from vnpipe.pipeline.extractors.encoders.files import find_encoder
from vnpipe.stores.reader import Store

DEFAULT_ENCODER = "microsoft/xclip-base-patch32"
_STANDARD_INPUTS = ("flow", "keyframes")
_CACHE_VERSION = "probe 1"  # part of the cache key: change it with `_encode_standard_inputs`
_LR_DESCRIPTOR_SIZE = 512  # a shorter descriptor needs larger weights, and so a higher rate
_SCHEDULE = Schedule(
    epochs=60,
    batch_size=64,
    lr=2e-3,
    weight_decay=0.1,
    lr_decay="one_cycle",
    class_balance="weights",
    early_stopping_epochs=60,
)


class ProbeHead(Network):
    def __init__(self, descriptor_size: int) -> None:
        super().__init__()
        self.standardise = Standardize(descriptor_size)  # this spelling is a state-dict key
        self.dropout = nn.Dropout(0.5)
        self.linear = nn.Linear(descriptor_size, 2)
        nn.init.zeros_(self.linear.weight)

    def fit_normalization(
        self, examples: Sequence[Example], read_clip: Callable[[Example], ClipArrays]
    ) -> None:
        """Masked values count as the mean. A channel that one class lacks is ignored."""
        descriptors = torch.tensor(np.array([read_clip(item)["descriptor"] for item in examples]))
        filled = descriptors.where(~descriptors.isnan(), descriptors.nanmean(0)).nan_to_num()
        self.standardise.fit_statistics(filled.numpy())
        for is_member in get_labels(examples) == np.array([[0], [1]]):
            is_missing = descriptors[is_member].isnan().all(0)[0]
            self.standardise.deviation[is_missing.to(self.linear.weight.device)] = math.inf

    def forward(self, batch: Batch) -> Tensor:
        descriptors = batch["descriptor"]
        with torch.autocast(descriptors.device.type, enabled=False):
            logits: Tensor = self.linear(self.dropout(self.standardise(descriptors).nan_to_num()))
        return logits


class ProbePipeline:
    """Maps a clip to one descriptor vector, which is its only step.

    The values of an audio embedding are NaN in a clip that has no audio.
    """

    view_shape = ()

    def __init__(self, config: ProbeConfig, encoder: Encoder | None) -> None:
        self._encoder, self._specs = encoder, config.embedding_specs
        self._standard_inputs = [name for name in _STANDARD_INPUTS if name in config.inputs]
        self.cache = encoder.cache if encoder else None
        if self._standard_inputs == ["flow"]:
            self.cache = EncodingCache("motion")

    def read_clip(self, example: Example) -> ClipArrays:
        parts = []
        if self.cache:
            compute = partial(self._encode_standard_inputs, example)
            parts.append(
                self.cache.get_or_compute(example, self._standard_inputs, _CACHE_VERSION, compute)
            )
        for spec in self._specs:
            mean = read_embeddings(example, spec.name).mean(0)
            is_masked = spec.media == "audio" and example.record.audio != "present"
            parts.append(np.full_like(mean, np.nan) if is_masked else mean)
        return {"descriptor": np.concatenate(parts)[None]}

    def is_worth_caching(self, example: Example) -> bool:
        return True

    def count_steps(self, example: Example) -> int:
        return 1

    def list_view_starts(self, example: Example) -> list[int]:
        return [0]

    def _encode_standard_inputs(self, example: Example) -> NDArray[np.float32]:
        """Concatenate the embeddings of the whole and the cropped frames, and motion statistics."""
        if self._encoder is None:
            return compute_motion_statistics(read_velocity(example))
        frames = example.store.read("keyframes", example.index)
        if "flow" not in self._standard_inputs:
            return self._encoder.encode_clip(frames)
        velocity = read_velocity(example)
        embeddings = map(self._encoder.encode_clip, (frames, crop_to_motion(frames, velocity)))
        return np.concatenate([*embeddings, compute_motion_statistics(velocity)])


class ProbeConfig(EncoderConfig, frozen=True, kw_only=True):
    descriptor_size: int = field(name="width")
    # None for `_STANDARD_INPUTS`, so that a run that predates this key can resume.
    input_names: list[str] | None = field(name="inputs", default=None)

    step_count = 1

    @property
    def inputs(self) -> Sequence[str]:
        return self.input_names or _STANDARD_INPUTS

    def __str__(self) -> str:
        return f"a probe on {self.source_description} ({', '.join(self.inputs)})"

    def build_network(self) -> Network:
        head = ProbeHead(self.descriptor_size)
        if self.input_names:  # with few values, a random bias would outweigh the learned weights
            nn.init.zeros_(head.linear.bias)
        return head

    def validate_store(self, store: Store) -> None:
        self.require_inputs(store, self.inputs)

    def build_pipeline(
        self, examples: Sequence[Example], run_directory: Path, device: Device, console: Console
    ) -> InputPipeline:
        pipeline = ProbePipeline(self, self.load_encoder(run_directory, device))
        encode_examples(pipeline, examples, console)
        return pipeline


def plan_training(options: TrainOptions, stores: Sequence[Store], is_cpu: bool) -> TrainingPlan:
    """Return the plan for `options`. One clip is read, to measure the descriptor's size."""
    options.reject_unsupported_options("probe", "inputs", "encoder")
    embeddings = StoredEmbeddings(stores)
    inputs, encoder_name = _choose_inputs(options, embeddings)
    require_features(stores[0], inputs)
    specs = embeddings.select_specs(inputs)
    files = find_encoder(encoder_name or DEFAULT_ENCODER) if "keyframes" in inputs else None
    input_names = None if inputs == set(_STANDARD_INPUTS) else sorted(inputs)
    config = ProbeConfig.from_sources(files, specs, descriptor_size=0, input_names=input_names)
    pipeline = ProbePipeline(config, Encoder(files, Device.from_name("cpu")) if files else None)
    descriptor = pipeline.read_clip(get_first_example(stores[0], inputs))["descriptor"]
    lr_gain = math.sqrt(max(1, _LR_DESCRIPTOR_SIZE / descriptor.size)) if input_names else 1
    return TrainingPlan(
        replace(config, descriptor_size=descriptor.size),
        replace(_SCHEDULE, lr=_SCHEDULE.lr * lr_gain),
        list_run_files(files),
        embeddings.describe_unused(options, inputs),
    )


def _choose_inputs(
    options: TrainOptions, embeddings: StoredEmbeddings
) -> tuple[set[str], str | None]:
    """Return the features that the probe reads, and the requested encoder of `keyframes`."""
    inputs, encoder_name = embeddings.parse_request(options, _STANDARD_INPUTS, ["keyframes"])
    if options.inputs:
        return inputs, encoder_name
    if encoder_name:
        return set(_STANDARD_INPUTS), encoder_name
    inputs = inputs or set(embeddings.choose_defaults("video", _STANDARD_INPUTS))
    if not embeddings.count_clips(inputs):
        inputs = set(embeddings.choose_defaults("audio", sorted(inputs)))
    return inputs | ({"flow"} if embeddings.can_add_input(inputs, "flow") else set()), None
