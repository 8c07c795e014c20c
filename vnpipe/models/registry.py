"""The built-in models, by name."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import msgspec

from vnpipe.errors import InputError
from vnpipe.models import fusion, probe, violencenet
from vnpipe.models.base import ModelConfig, TrainingPlan
from vnpipe.models.options import TrainOptions
from vnpipe.models.runs import RunConfig
from vnpipe.stores.reader import Store


class ModelDefinition(NamedTuple):
    config_type: type[ModelConfig]
    plan_training: Callable[[TrainOptions, Sequence[Store], bool], TrainingPlan]  # bool: is_cpu


MODELS = {
    "violencenet": ModelDefinition(violencenet.ViolenceNetConfig, violencenet.plan_training),
    "fusion": ModelDefinition(fusion.FusionConfig, fusion.plan_training),
    "probe": ModelDefinition(probe.ProbeConfig, probe.plan_training),
}


def get_model_definition(name: str) -> ModelDefinition:
    if name not in MODELS:
        raise InputError(f"{name} is not a model. Choose from {', '.join(MODELS)}.")
    return MODELS[name]


def decode_model_config(run_config: RunConfig) -> ModelConfig:
    """Return a run's model config. Raise `msgspec.ValidationError` if it is malformed."""
    config_type = get_model_definition(run_config.model_name).config_type
    return msgspec.convert(run_config.model_config, config_type)
