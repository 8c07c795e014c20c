"""An encoder's input size and pixel normalization, from its image processor or timm data config.

Only the settings are taken from the libraries. Their transforms center-crop, and resize in uint8,
which would discard the edges of the frame and change the scores of saved runs.
"""

from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.nn import functional

from vnpipe.execution.process.cache_directory import get_cache_directory
from vnpipe.pipeline.extractors.encoders.files import PROCESSOR_CONFIG_NAME, EncoderFiles
from vnpipe.pipeline.extractors.encoders.networks import ALEXNET_IMAGE_SIZE, load_processor_settings
from vnpipe.stores.json_files import read_json, write_json

_DEFAULT_IMAGE_SIZE = 224  # in pixels, for an encoder that specifies none
_IMAGENET_STATISTICS = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


class Normalization(NamedTuple):
    """The mean and the standard deviation of each RGB channel, for pixels from 0 to 1."""

    mean: list[float]
    std: list[float]
    is_bgr: bool = False  # whether the channel order is reversed after normalization


class SquareTransform:
    """Resizes whole RGB images (N, 3, H, W) to an encoder's square input, and normalizes them."""

    def __init__(
        self, files: EncoderFiles, size: int | None = None, *, use_flags: bool = True
    ) -> None:
        self.size = ALEXNET_IMAGE_SIZE if files.is_alexnet else size or get_image_size(files)
        self._normalization = get_normalization(files, use_flags=use_flags)

    def __call__(self, images: Tensor) -> Tensor:
        pixels, (mean, std, is_bgr) = images.float(), self._normalization
        if pixels.shape[2:] != (shape := (self.size, self.size)):
            pixels = functional.interpolate(pixels, shape, mode="bilinear", antialias=True)
        offset, scale = 255 * pixels.new_tensor([mean, std]).view(2, 3, 1, 1)
        normalized: Tensor = (pixels - offset) / scale
        return normalized.flip(1) if is_bgr else normalized


def get_image_size(files: EncoderFiles) -> int:
    """Return the side of the encoder's square input, in pixels."""
    settings = _resolve_processor_settings(files)
    size = (
        files.model_config.get("pretrained_cfg", {}).get("input_size")
        or (settings.get("do_center_crop") is not False and settings.get("crop_size"))
        or settings.get("size")
        or files.model_config.get("image_size")
    )
    match size:
        case int(side) | [*_, int(side)] | {"height": int(side)} | {"shortest_edge": int(side)}:
            return side
    return _DEFAULT_IMAGE_SIZE


def has_processor_flags(files: EncoderFiles) -> bool:
    """Return whether the processor does more than apply the mean and std in its config file."""
    return get_normalization(files, use_flags=True) != get_normalization(files, use_flags=False)


def get_normalization(files: EncoderFiles, *, use_flags: bool) -> Normalization:
    """Return the processor's rescaling and normalization as one affine transform.

    Without `use_flags`, read only the mean and the std, as runs from 0.2.0 require.
    """
    settings = _resolve_processor_settings(files) if use_flags else _read_processor_config(files)
    timm_config = files.model_config.get("pretrained_cfg", {})
    mean, std = (
        np.broadcast_to(settings.get(f"image_{name}") or timm_config.get(name) or default, 3)
        for name, default in _IMAGENET_STATISTICS.items()
    )
    if not use_flags:
        return Normalization(mean.tolist(), std.tolist())
    second_std = std if settings.get("include_top") else 1  # EfficientNet divides by std twice
    if not settings.get("do_normalize", True):
        mean, std = np.zeros(3), np.ones(3)
    offset = bool(settings.get("rescale_offset") or settings.get("offset"))
    factor = (settings.get("rescale_factor") or 1 / 255) if settings.get("do_rescale", True) else 1
    scale = round(255 * factor, 6)
    return Normalization(
        ((mean + offset) / scale).tolist(),
        (std * second_std / scale).tolist(),
        is_bgr=bool(settings.get("do_flip_channel_order")),
    )


def _read_processor_config(files: EncoderFiles) -> dict[str, Any]:
    path = files.paths.get(PROCESSOR_CONFIG_NAME)
    return read_json(path) if path else {}


def _resolve_processor_settings(files: EncoderFiles) -> dict[str, Any]:
    """Return the processor's config file, completed with the defaults of its Transformers class.

    The result is cached on disk: importing Transformers takes seconds, and training on cached
    encodings does not otherwise need it.
    """
    settings = _read_processor_config(files)
    if not settings or "pretrained_cfg" in files.model_config:  # timm's data config is complete
        return settings
    cache_path = get_cache_directory("processors") / f"{files.digest}.json"
    if not cache_path.exists():
        # A processor that Transformers cannot build, such as custom code, has no known defaults.
        with suppress(ImportError, TypeError, ValueError):
            settings = load_processor_settings(files)
        write_json(cache_path, settings)
    return read_json(cache_path)
