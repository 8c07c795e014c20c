"""What the extractors of all pretrained encoders share: their identity, files and spec."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, override

from vnpipe.errors import VnpipeError
from vnpipe.execution.process.garbage_collection import pause_garbage_collection
from vnpipe.pipeline.extractors.base import BatchFunction, FeatureExtractor
from vnpipe.pipeline.extractors.encoders.files import (
    ALEXNET,
    EncoderFiles,
    download_hub_model,
    find_encoder,
    require_complete_files,
)
from vnpipe.stores.catalog.features.specs import FeatureSpec, Provenance
from vnpipe.stores.catalog.features.timing import Snippets

if TYPE_CHECKING:
    from vnpipe.execution.devices import Device
    from vnpipe.pipeline.extractors.encoders.inference import Network

_PROVENANCE_NAME = "encoder"


@dataclass(frozen=True)
class EncoderSource:
    """One exact version of an encoder, which any worker can locate."""

    model: str  # the name to download it by, or "" for local files
    revision: str  # the hub's commit hash, or else the digest of the files
    weights_path: Path | None = None  # of local files

    @classmethod
    def from_files(cls, files: EncoderFiles) -> EncoderSource:
        weights_path = None if files.name else files.weights_path.absolute()
        return cls(files.name, files.revision or files.digest, weights_path)


def is_from_encoder(spec: FeatureSpec) -> bool:
    return spec.provenance.extractor == _PROVENANCE_NAME


@cache
def locate_files(source: EncoderSource) -> EncoderFiles:
    """Return the files of `source`, and download them if this machine's cache lacks them."""
    if source.weights_path:
        files = require_complete_files(
            EncoderFiles("", source.weights_path), str(source.weights_path.parent)
        )
    elif source.model == ALEXNET:
        files = find_encoder(ALEXNET)
    else:
        files = download_hub_model(source.model, source.revision)
        return require_complete_files(files, source.model)
    if files.digest != source.revision:
        raise VnpipeError(
            f"{files} changed: expected digest {source.revision}, got {files.digest}."
        )
    return files


@dataclass(frozen=True, kw_only=True)
class EncoderExtractor(FeatureExtractor):
    """One float16 embedding for each snippet, from a frozen pretrained encoder."""

    name: str
    source: EncoderSource
    embedding_size: int

    batch_size: ClassVar[int] = 32
    uses_device: ClassVar[bool] = True
    cpu_chunk_size: ClassVar[int] = 1  # the number of steps in one call of the network

    @property
    def files(self) -> EncoderFiles:
        return locate_files(self.source)

    @override
    def get_model_bytes(self) -> int:
        return self.files.weights_path.stat().st_size

    @override
    def get_spec(self) -> FeatureSpec:
        return FeatureSpec(
            self.name, "float16", (self.embedding_size,), Snippets(self.snippet_frames)
        )

    @override
    def get_provenance(self) -> Provenance:
        return Provenance(_PROVENANCE_NAME, {"model": self.source.model}, self.source.revision)

    @override
    @pause_garbage_collection()
    def load_model(self, device: str) -> BatchFunction:
        import torch

        from vnpipe.execution.devices import Device
        from vnpipe.pipeline.extractors.encoders.inference import BatchRunner

        target = Device.from_name(device)
        if target.is_cuda:  # as fast as bfloat16, and closer to float32
            target = replace(target, precision=torch.float16)
        try:
            network = self.load_network(target)
        except torch.OutOfMemoryError:
            raise VnpipeError(
                f"{device} has too little free memory to load {self.name}. "
                "Lower --workers, or pass --device cpu."
            ) from None
        return BatchRunner(
            network, target, self.cpu_chunk_size if target.is_cpu else self.batch_size
        )

    @abstractmethod
    def load_network(self, device: Device) -> Network:
        """Return a function from a batch of prepared steps on `device` to their embeddings."""
