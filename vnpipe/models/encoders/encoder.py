"""Encoding a store's images with the extractors' networks, for a model that needs no video."""

import threading
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from vnpipe.console import Console
from vnpipe.errors import InputError, VnpipeError
from vnpipe.execution.devices import Device
from vnpipe.models.base import InputPipeline, pool_to_grid
from vnpipe.models.data.examples import Example
from vnpipe.models.encoders.cache import EncodingCache
from vnpipe.pipeline.extractors.encoders.files import EncoderFiles
from vnpipe.pipeline.extractors.encoders.inference import BatchRunner
from vnpipe.pipeline.extractors.encoders.networks import PretrainedNetwork
from vnpipe.pipeline.extractors.encoders.preprocessing import SquareTransform, has_processor_flags
from vnpipe.stores.catalog.features.timing import sample_even_indices

type Images = NDArray[np.uint8]  # RGB (N, 3, H, W)


class Encoder:
    """A pretrained network that is loaded on the first miss of `cache`. It is thread-safe.

    It runs in float32 on every device: in bfloat16, MobileNet's features have errors of up to 20%.
    """

    def __init__(
        self,
        files: EncoderFiles,
        device: Device,
        image_size: int | None = None,
        *,
        use_processor_flags: bool = True,
    ) -> None:
        self._files, self._device = files, device
        self._transform = SquareTransform(files, image_size, use_flags=use_processor_flags)
        self._network: PretrainedNetwork | None = None
        self._loading_lock = threading.Lock()
        cache_name = f"{files.digest}-{self._transform.size}-{device.torch_device.type}"
        if use_processor_flags and has_processor_flags(files):
            cache_name += "-flags"
        self.cache = EncodingCache(cache_name, self._load_network)

    def encode_clip(self, frames: Images) -> NDArray[np.float32]:
        """Return one embedding (C,): a video encoder's output, or the mean over `frames`."""
        network = self._load_network()
        if frame_count := self._files.frame_count:
            steps = frames[None, sample_even_indices(frame_count, len(frames))]
        else:
            steps = frames[:, None]
        return np.asarray(self._run_batch(network.embed_steps, steps).mean(0))

    def encode_images(self, images: Images, grid_size: int | None) -> NDArray[np.float16]:
        """Return feature maps (N, grid_size, grid_size, C), or embeddings (N, C) for None."""
        if self._files.frame_count:
            raise InputError(f"{self._files} encodes videos. `fusion` needs an image encoder.")
        network = self._load_network()

        def encode_pixels(pixels: Tensor) -> Tensor:
            if grid_size is None:
                return network.pool_images(pixels)
            return pool_to_grid(network.compute_feature_maps(pixels), grid_size).permute(0, 2, 3, 1)

        return self._run_batch(encode_pixels, images).astype(np.float16, order="C")

    def _run_batch(
        self, encode_pixels: Callable[[Tensor], Tensor], batch: Images
    ) -> NDArray[np.float32]:
        """Return `encode_pixels` of `batch` (N, ..., 3, H, W), resized and normalized."""

        def encode_chunk(chunk: Tensor) -> Tensor:
            pixels = self._transform(chunk.flatten(0, -4))
            return encode_pixels(pixels.unflatten(0, chunk.shape[:-3]))

        try:
            return BatchRunner(encode_chunk, self._device, len(batch))(batch)
        except VnpipeError:
            raise
        except Exception as error:  # the exception type for an invalid input depends on the model
            reason, size = str(error).partition("\n")[0], self._transform.size
            raise InputError(
                f"{self._files} cannot encode {size}x{size} RGB frames: {reason}"
            ) from error

    def _load_network(self) -> PretrainedNetwork:
        with self._loading_lock:
            if self._network is None:
                self._network = PretrainedNetwork(self._files, self._device.torch_device)
            return self._network


@runtime_checkable
class _HasCache(Protocol):
    @property
    def cache(self) -> EncodingCache | None: ...


def encode_examples(pipeline: InputPipeline, examples: Sequence[Example], console: Console) -> None:
    """Fill the `EncodingCache` of `pipeline`, if it has one, and show progress."""
    if isinstance(pipeline, _HasCache) and pipeline.cache:
        for example in console.track_progress(examples, len(examples), "Encoding", "clips"):
            pipeline.read_clip(example)


def get_mean_encoding_seconds(pipeline: InputPipeline, examples: Sequence[Example]) -> float:
    """Return the time per clip that `pipeline` spent on cached values, or 0 if it has none."""
    if isinstance(pipeline, _HasCache) and pipeline.cache:
        return fmean(map(pipeline.cache.get_encoding_seconds, examples))
    return 0.0
