"""The extractors of the encoders that are implemented in `towers`."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, override

import numpy as np
from numpy.typing import NDArray

from vnpipe.pipeline.extractors.encoders.base import EncoderExtractor
from vnpipe.pipeline.extractors.encoders.files import PROCESSOR_CONFIG_NAME
from vnpipe.stores.json_files import read_json

if TYPE_CHECKING:
    from vnpipe.execution.devices import Device
    from vnpipe.pipeline.extractors.encoders.inference import Network
    from vnpipe.pipeline.extractors.encoders.towers.layers import Checkpoint

_DEFAULT_IMAGE_SIZE = 224


@dataclass(frozen=True, kw_only=True)
class _TowerExtractor(EncoderExtractor):
    allows_half_precision: bool = False  # true only for weights whose accuracy was measured in it

    def _open_checkpoint(self, device: Device) -> Checkpoint:
        import torch
        from safetensors import safe_open

        from vnpipe.pipeline.extractors.encoders.towers.layers import Checkpoint

        dtype = device.precision if self.allows_half_precision else torch.float32
        return Checkpoint(safe_open(self.files.weights_path, "pt"), device.torch_device, dtype)

    def _read_processor_config(self) -> dict[str, Any]:
        return read_json(self.files.weights_path.with_name(PROCESSOR_CONFIG_NAME))

    def _get_image_size(self) -> int:
        size: int = self.files.model_config.get("image_size", _DEFAULT_IMAGE_SIZE)
        return size


@dataclass(frozen=True, kw_only=True)
class SiglipExtractor(_TowerExtractor):
    cpu_chunk_size: ClassVar[int] = 3

    @override
    def get_model_bytes(self) -> int:
        return super().get_model_bytes() // 4  # the rest of the file is the text tower

    @override
    def prepare_frame(self, image: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """Resize the whole frame to a square."""
        return resize_image(image, size := self._get_image_size(), size)

    @override
    def load_network(self, device: Device) -> Network:
        from vnpipe.pipeline.extractors.encoders.towers.siglip import SiglipTower

        return SiglipTower(
            self._open_checkpoint(device), self.files.model_config, self._read_processor_config()
        )


@dataclass(frozen=True, kw_only=True)
class XclipExtractor(_TowerExtractor):
    sampled_frames: ClassVar[int] = 8

    @override
    def prepare_frame(self, image: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """Resize the shorter side, and crop the central square."""
        size, shorter_side = self._get_image_size(), min(image.shape[:2])
        height, width = (size * side // shorter_side for side in image.shape[:2])
        top, left = (height - size) // 2, (width - size) // 2
        return resize_image(image, height, width)[top : top + size, left : left + size]

    @override
    def load_network(self, device: Device) -> Network:
        from vnpipe.pipeline.extractors.encoders.towers.xclip import XclipTower

        return XclipTower(
            self._open_checkpoint(device), self.files.model_config, self._read_processor_config()
        )


@dataclass(frozen=True, kw_only=True)
class WhisperExtractor(_TowerExtractor):
    media: ClassVar[Literal["video", "audio"]] = "audio"

    @override
    def load_network(self, device: Device) -> Network:
        from vnpipe.pipeline.extractors.encoders.towers.whisper import WhisperTower

        return WhisperTower(self._open_checkpoint(device), self.files.model_config)


def resize_image(image: NDArray[np.uint8], height: int, width: int) -> NDArray[np.uint8]:
    """Resize (H, W, 3) with the antialiased bilinear filter of Transformers' processors."""
    from torch.nn import functional
    from torch.utils.dlpack import from_dlpack

    # Unlike `from_numpy`, this accepts a read-only array without a warning.
    pixels = from_dlpack(np.ascontiguousarray(image))[None].permute(0, 3, 1, 2)
    resized = functional.interpolate(pixels, (height, width), mode="bilinear", antialias=True)
    return np.asarray(resized[0].permute(1, 2, 0))
