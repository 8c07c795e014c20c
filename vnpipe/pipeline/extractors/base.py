"""`FeatureExtractor`, and the interfaces through which its per-worker state receives a clip."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import PurePath
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol

import msgspec
import numpy as np
from numpy.typing import ArrayLike, NDArray

from vnpipe.stores.catalog.features.specs import FeatureSpec, Provenance
from vnpipe.stores.catalog.features.timing import FrameBounds

if TYPE_CHECKING:
    from vnpipe.pipeline.media.video.source_frame import SourceFrame

DEFAULT_SNIPPET_FRAMES = 16  # as in the published UCF-Crime and XD-Violence features

type BatchFunction = Callable[[NDArray[Any]], ArrayLike]


class StepWriter(Protocol):
    """The destination of one clip's feature: a store, or memory."""

    def allocate_step(self) -> NDArray[Any]:
        """Return the array to fill with the next step. Steps that are never allocated are zero."""


class FeatureWorker:
    """One worker's state for one feature. It is reused for one clip after another."""

    def start_clip(self, bounds: FrameBounds, writer: StepWriter) -> None:
        """Prepare to write the steps that have these `bounds`. They exclude the padding."""
        self._writer = writer

    def process_frame(self, index: int, frame: SourceFrame) -> None:
        """Write the steps that the frame at `index` completes. Indices count from 0."""

    def process_audio(self, samples: NDArray[np.float32]) -> None:
        """Take the mono samples of the next step."""

    def finish_clip(self) -> None:
        """Write the steps that are still buffered."""


@dataclass(frozen=True, kw_only=True)
class FeatureExtractor(ABC):
    """The settings of one feature. To add a feature, override `get_spec` and `load_model`.

    An extractor is pickled and sent to each worker, so it holds no model. For settings of its own,
    make the subclass a frozen dataclass: the store records its fields.

    Attributes:
        snippet_frames: The value of `--snippet-frames`, for the `timing` of the spec.
        media: What the model takes: "video" or "audio".
        sampled_frames: The number of frames that the model gets of each step. They are evenly
            spaced over the step, and a single frame is its middle one.
        batch_size: The maximum number of steps in one call of the model.
        uses_device: Whether the model runs on `--device`. If not, its device is "cpu".
    """

    snippet_frames: int = DEFAULT_SNIPPET_FRAMES

    media: ClassVar[Literal["video", "audio"]] = "video"
    sampled_frames: ClassVar[int] = 1
    batch_size: ClassVar[int] = 16
    uses_device: ClassVar[bool] = False

    @abstractmethod
    def get_spec(self) -> FeatureSpec:
        """Describe the feature.

        Returns:
            The feature's name, dtype, step shape and timing.
        """

    def load_model(self, device: str) -> BatchFunction:
        """Load what the feature needs. Each worker calls this once.

        Args:
            device: The PyTorch name of the worker's device, such as "cpu" or "cuda:0".

        Returns:
            A function from a batch of one clip's steps to their values, (steps, *step_shape). For
            video, it takes the source's RGB pixels, uint8 (steps, sampled_frames, H, W, 3). For
            audio, it takes mono samples at 48 kHz, float32 (steps, samples).
        """
        raise NotImplementedError(f"{type(self).__name__} does not override load_model")

    def prepare_frame(self, image: NDArray[np.uint8]) -> NDArray[Any]:
        """Convert a frame before it is batched, for example to reduce its size.

        Args:
            image: The source's upright RGB pixels (H, W, 3).

        Returns:
            What the model gets for that frame. By default it is `image`.
        """
        return image

    def create_worker(self, device: str) -> FeatureWorker:
        """Return one worker's state. A feature that streams every frame overrides this."""
        from vnpipe.pipeline.extractors.batching import BatchWorker

        return BatchWorker(self, device)

    def get_model_bytes(self) -> int:
        """Estimate the memory of the model, which limits the number of workers with `uses_device`.

        Returns:
            The size of the weights that `load_model` loads, in bytes. By default it is 0.
        """
        return 0

    def get_provenance(self) -> Provenance:
        """Return what the store records of this extractor. Other values mean another feature."""
        config = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return Provenance(
            f"{type(self).__module__}:{type(self).__qualname__}",
            msgspec.json.decode(msgspec.json.encode(config, enc_hook=_encode_setting)),
        )


def _encode_setting(value: object) -> Any:
    """Return a JSON value that is equal in every process, and is not an absolute path."""
    if isinstance(value, PurePath):
        return value.name
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    return getattr(value, "__qualname__", type(value).__qualname__)
