"""The part of a model's config that identifies its pretrained encoder and stored embeddings."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, Self

from msgspec import Struct, field

from vnpipe.execution.devices import Device
from vnpipe.models.data.examples import require_features
from vnpipe.models.encoders.encoder import Encoder
from vnpipe.models.encoders.run_files import find_run_encoder
from vnpipe.models.encoders.stored_features import require_specs
from vnpipe.models.runs.records import DEFAULT_ENCODER_SIZE
from vnpipe.pipeline.extractors.encoders.files import EncoderFiles
from vnpipe.pipeline.extractors.encoders.preprocessing import get_image_size, has_processor_flags
from vnpipe.stores.catalog.features.specs import FeatureSpec
from vnpipe.stores.reader import Store


class EncoderConfig(Struct, frozen=True, kw_only=True):
    """The defaults are for runs from 0.2.0 and earlier, which did not record those fields."""

    encoder_name: str = field(name="encoder")  # "" for the copy in the run directory
    encoder_digest: str  # "" if the model encodes no images
    encoder_revision: str = ""
    encoder_size: int = DEFAULT_ENCODER_SIZE
    use_processor_flags: bool = False
    # None if there are none, so that a run that predates this key can resume.
    stored_features: list[FeatureSpec] | None = None

    @classmethod
    def from_sources(
        cls, files: EncoderFiles | None, specs: list[FeatureSpec], **fields: Any
    ) -> Self:
        """Return the config for the encoder `files`, the embeddings `specs` and other `fields`."""
        if files is None:
            return cls(encoder_name="", encoder_digest="", stored_features=specs or None, **fields)
        return cls(
            encoder_name=files.name,
            encoder_digest=files.digest,
            encoder_revision=files.revision,
            encoder_size=get_image_size(files),
            use_processor_flags=has_processor_flags(files),
            stored_features=specs or None,
            **fields,
        )

    @property
    def embedding_specs(self) -> Sequence[FeatureSpec]:
        return self.stored_features or ()

    @property
    def source_description(self) -> str:
        if not self.encoder_digest:
            return "stored features"
        suffix = " and stored features" if self.stored_features else ""
        return (self.encoder_name or "a local encoder") + suffix

    def require_inputs(self, store: Store, inputs: Collection[str]) -> None:
        """Raise `InputError` unless `store` has `inputs`, and the same embeddings as the run."""
        require_specs(store, self.embedding_specs, "the run")
        require_features(store, inputs)

    def load_encoder(self, run_directory: Path, device: Device) -> Encoder | None:
        """Return the encoder that the run in `run_directory` was trained with, if it has one."""
        if not self.encoder_digest:
            return None
        files = find_run_encoder(
            run_directory, self.encoder_name, self.encoder_digest, self.encoder_revision
        )
        return Encoder(
            files, device, self.encoder_size, use_processor_flags=self.use_processor_flags
        )
