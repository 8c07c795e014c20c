"""The extractor of any image or video encoder that Transformers or timm can load. It is float32."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar, Self, override

import numpy as np
from numpy.typing import NDArray

from vnpipe.errors import InputError, VnpipeError
from vnpipe.execution.process.cache_directory import get_cache_directory
from vnpipe.pipeline.extractors.encoders.base import EncoderExtractor, EncoderSource, locate_files
from vnpipe.pipeline.extractors.encoders.files import EncoderFiles
from vnpipe.pipeline.extractors.encoders.tower_extractors import resize_image
from vnpipe.stores.json_files import read_struct, write_json

if TYPE_CHECKING:
    from vnpipe.execution.devices import Device
    from vnpipe.pipeline.extractors.encoders.inference import Network

type _FrameTransform = Callable[[NDArray[np.uint8]], NDArray[np.float32]]

_TRIAL_FRAME_SHAPE = (240, 320, 3)


@dataclass(frozen=True, kw_only=True)
class TransformersExtractor(EncoderExtractor):
    batch_size: ClassVar[int] = 16  # prepared frames are float32
    cpu_chunk_size: ClassVar[int] = 2

    @classmethod
    def from_source(cls, name: str, source: EncoderSource, snippet_frames: int) -> Self:
        """Return the extractor. The first call for a revision runs the encoder, to validate it."""
        extractor = cls(name=name, source=source, embedding_size=1, snippet_frames=snippet_frames)
        cache_path = get_cache_directory("encoders") / f"{source.revision}.json"
        with suppress(InputError, KeyError):
            return replace(
                extractor, embedding_size=read_struct(cache_path, dict[str, int])["size"]
            )
        embedding_size = extractor._measure_embedding_size()
        write_json(cache_path, {"size": embedding_size})
        return replace(extractor, embedding_size=embedding_size)

    @property
    @override
    def sampled_frames(self) -> int:  # type: ignore[override]
        return self.files.frame_count or 1

    @override
    def prepare_frame(self, image: NDArray[np.uint8]) -> NDArray[np.float32]:
        """Return the processor's `pixel_values` (3, H, W)."""
        return _load_frame_transform(self.source)(image)

    @override
    def load_network(self, device: Device) -> Network:
        from vnpipe.pipeline.extractors.encoders.networks import PretrainedNetwork

        network = PretrainedNetwork(self.files, device.torch_device)
        _load_frame_transform(self.source)
        return network.embed_steps

    def _measure_embedding_size(self) -> int:
        encode_batch = self.load_model("cpu")
        try:
            frame = self.prepare_frame(np.zeros(_TRIAL_FRAME_SHAPE, np.uint8))
            return int(np.shape(encode_batch(np.stack([frame] * self.sampled_frames)[None]))[1])
        except VnpipeError:
            raise
        except Exception as error:  # the exception type for an invalid input depends on the model
            reason = str(error).partition("\n")[0]
            raise InputError(f"{self.files} cannot encode RGB frames: {reason}") from error


@cache
def _load_frame_transform(source: EncoderSource) -> _FrameTransform:
    from vnpipe.pipeline.extractors.encoders.networks import load_processor

    files = locate_files(source)
    try:
        processor = load_processor(files)
    except ImportError, OSError, TypeError, ValueError:  # it has none, or one with custom code
        return _build_default_transform(files)

    def transform_frame(image: NDArray[np.uint8]) -> NDArray[np.float32]:
        from PIL import Image

        pixels: Any = processor([Image.fromarray(image)], return_tensors="pt")["pixel_values"]
        return np.asarray(pixels.reshape(pixels.shape[-3:]), np.float32)

    return transform_frame


def _build_default_transform(files: EncoderFiles) -> _FrameTransform:
    """Return a transform that resizes the whole frame to a square, and normalizes it."""
    import torch

    from vnpipe.pipeline.extractors.encoders.preprocessing import SquareTransform

    transform = SquareTransform(files)

    def transform_frame(image: NDArray[np.uint8]) -> NDArray[np.float32]:
        resized = resize_image(image, transform.size, transform.size)  # faster than in float32
        return np.ascontiguousarray(transform(torch.tensor(resized).permute(2, 0, 1)[None])[0])

    return transform_frame
