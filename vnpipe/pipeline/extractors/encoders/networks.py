"""Loading an encoder's network and processor, without running any code that its files name."""

import inspect
import json
import math
import re
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from vnpipe.console import format_names
from vnpipe.errors import InputError
from vnpipe.pipeline.extractors.encoders.files import EncoderFiles

ALEXNET_IMAGE_SIZE = 227
# Keys of config.json: some take either a built-in name or a location, and others always load one.
_LOCATION_KEY = re.compile(r"(attn|experts)_implementation|^architecture$|^backbone$")
_LOADER_KEY = re.compile(
    r"checkpoint_path|pretrained|pretrained_cfg_overlay|quantization_config|use_pretrained_backbone"
)


class _AlexNet(nn.Module):
    """AlexNet with a Transformers model's outputs: the last feature map (256, 6, 6), and fc7."""

    def __init__(self, weights_path: Path) -> None:
        from torchvision.models import alexnet

        super().__init__()
        with torch.device("meta"):
            self.layers = alexnet()
        self.layers.load_state_dict(load_file(weights_path), assign=True)

    def forward(self, pixel_values: Tensor) -> SimpleNamespace:
        maps = self.layers.features(pixel_values)
        fc7 = self.layers.classifier[:-1](maps.flatten(1))
        return SimpleNamespace(last_hidden_state=maps, pooler_output=fc7)


class PretrainedNetwork:
    """An image or video encoder on `device`, in float32. Its methods take normalized pixels."""

    def __init__(self, files: EncoderFiles, device: torch.device) -> None:
        with torch.random.fork_rng(devices=[]):
            model = _load_model(files).eval()
        if hasattr(model, "text_model"):
            del model.text_model
        self._model, self._is_video_encoder = model.to(device), bool(files.frame_count)

    def embed_steps(self, steps: Tensor) -> Tensor:
        """Map (steps, frames, 3, H, W) to (steps, C). An image encoder takes one frame."""
        method_name = "get_video_features" if self._is_video_encoder else "get_image_features"
        pixels = steps if self._is_video_encoder else steps[:, 0]
        output = getattr(self._model, method_name, self._model)(pixel_values=pixels)
        return _get_pooled_output(output)

    def pool_images(self, images: Tensor) -> Tensor:
        """Map (N, 3, H, W) to (N, C), without the projection of an image-text model."""
        return _get_pooled_output(self._run_vision_model(images))

    def compute_feature_maps(self, images: Tensor) -> Tensor:
        """Map (N, 3, H, W) to the last feature maps (N, C, rows, columns)."""
        return _get_feature_maps(self._run_vision_model(images))

    def _run_vision_model(self, images: Tensor) -> Any:
        return getattr(self._model, "vision_model", self._model)(pixel_values=images)


def _load_model(files: EncoderFiles) -> nn.Module:
    """Return the network. Raise `InputError` unless it is a complete image or video encoder."""
    if key := next(_iter_external_references(files.model_config), None):
        raise InputError(
            f"{files} is not loaded: `{key}` in its config.json can load other files or code."
        )
    try:
        if files.is_alexnet:
            return _AlexNet(files.weights_path)
        model, missing_keys = _load_hub_model(files)
    except Exception as error:
        reason = str(error).partition("\n")[0]
        raise InputError(f"{files.weights_path} does not load: {reason}") from error
    takes_images = "pixel_values" in inspect.signature(model.forward).parameters
    if not takes_images or getattr(model.config, "is_encoder_decoder", False):
        raise InputError(
            f"{files} is a {type(model).__name__}, not an image or video encoder. "
            "Name one such as timm/resnet18.a1_in1k."
        )
    if missing_keys and all(key.startswith("pooler.") for key in missing_keys):
        model.pooler = None  # type: ignore[assignment]  # a classifier, such as ViT's, omits it
    elif missing_keys:  # they would keep their random initial values
        raise InputError(f"{files.weights_path} lacks weights: {format_names(missing_keys)}.")
    return model


def _get_pooled_output(output: Any) -> Tensor:
    """Return (N, C): the model's pooled output, or else the mean of its last hidden state."""
    pooled: Tensor | None = getattr(output, "pooler_output", None)
    if pooled is not None:
        return pooled.flatten(1)
    states: Tensor = output.last_hidden_state
    return states.mean(1) if states.ndim == 3 else _get_feature_maps(output).mean((2, 3))


def _get_feature_maps(output: Any) -> Tensor:
    """Return the last hidden state as (N, C, H, W). The input is square, so H equals W."""
    states: Tensor = output.last_hidden_state
    if states.ndim == 3:  # a transformer's tokens: any special tokens, then the patches
        side = math.isqrt(states.shape[1])
        return states[:, -side * side :].transpose(1, 2).reshape(len(states), -1, side, side)
    is_channels_last = states.shape[2] != states.shape[3]  # as in timm's Swin
    return states.permute(0, 3, 1, 2) if is_channels_last else states


def load_processor(files: EncoderFiles) -> Any:
    """Return the encoder's Transformers image processor."""
    from transformers import AutoImageProcessor

    with _disable_transformers_logging(), _stage_files(files) as directory:
        return AutoImageProcessor.from_pretrained(directory, trust_remote_code=False)


def load_processor_settings(files: EncoderFiles) -> dict[str, Any]:
    """Return the settings of the encoder's image processor, including its class's defaults."""
    processor = load_processor(files)
    disabled_flags = {"do_normalize": False, "do_rescale": False}  # the JSON omits unset flags
    return disabled_flags | dict(json.loads(processor.to_json_string()))


def _iter_external_references(config: dict[str, Any]) -> Iterator[str]:
    """Yield the keys that make Transformers or timm read a path, or download code or a model."""
    for key, value in config.items():
        is_location = _LOCATION_KEY.search(key) and re.search("[/:]", str(value))
        if is_location or (_LOADER_KEY.fullmatch(key) and value):
            yield key
        elif isinstance(value, dict) and key != "label2id":
            yield from _iter_external_references(value)


def _load_hub_model(files: EncoderFiles) -> tuple[nn.Module, list[str]]:
    """Return the model, and the names of the weights that its file lacks."""
    from transformers import AutoModel

    with _disable_transformers_logging(), _stage_files(files) as directory:
        model, loading_info = AutoModel.from_pretrained(
            directory,
            use_safetensors=True,
            trust_remote_code=False,
            dtype=torch.float32,
            output_loading_info=True,
        )
    return model, sorted(loading_info["missing_keys"])


@contextmanager
def _stage_files(files: EncoderFiles) -> Iterator[str]:
    """Yield a temporary directory that contains only `files`, under their standard names."""
    with tempfile.TemporaryDirectory() as directory:
        for name, path in files.paths.items():
            Path(directory, name).symlink_to(path.absolute())
        yield directory


@contextmanager
def _disable_transformers_logging() -> Iterator[None]:
    from transformers import logging
    from transformers.utils.logging import EmptyTqdm

    with ExitStack() as stack:
        stack.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity_error()
        # Even a disabled tqdm creates a semaphore, which a killed worker would leak.
        previous_hook = logging.set_tqdm_hook(lambda _, args, kwargs: EmptyTqdm(*args, **kwargs))
        stack.callback(logging.set_tqdm_hook, previous_hook)
        yield
