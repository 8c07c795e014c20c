"""The stored embeddings that a model reads: selecting, validating and reading them.

An embedding is any feature that is not standard: an encoder's, a plug-in's or an added array.
"""

import math
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from vnpipe.console import escape_line
from vnpipe.errors import InputError
from vnpipe.models.data.examples import Example, require_features
from vnpipe.models.options import TrainOptions
from vnpipe.pipeline.extractors.encoders import ENCODER_DESCRIPTIONS, get_feature_name
from vnpipe.pipeline.extractors.encoders.base import is_from_encoder
from vnpipe.pipeline.extractors.encoders.files import find_encoder
from vnpipe.stores.catalog.features.specs import FeatureSpec
from vnpipe.stores.catalog.features.standard import STANDARD_FEATURES
from vnpipe.stores.reader import Store

_MAX_CHANNEL_COUNT = 1 << 16
_MIN_CLIP_FRACTION = 0.9  # a default input does not exclude many more clips than another would


class StoredEmbeddings:
    """The embeddings that all of `stores` have. `specs` has the first store's, by name."""

    def __init__(self, stores: Sequence[Store]) -> None:
        self._stores = stores
        self.specs = {
            name: spec
            for name, spec in stores[0].specs.items()
            if name not in STANDARD_FEATURES and all(name in store.specs for store in stores)
        }

    def parse_request(
        self, options: TrainOptions, standard_inputs: Sequence[str], image_inputs: Sequence[str]
    ) -> tuple[set[str], str | None]:
        """Return the features that `--input` and `--encoder` select, and the encoder to run.

        `--encoder` selects its stored embedding, unless `--input` names one of `image_inputs`.
        """
        inputs = self._parse_inputs(options, standard_inputs)
        if not options.encoder or not inputs.isdisjoint(image_inputs):
            return inputs, options.encoder
        if feature := self._find_encoder_feature(str(options.encoder)):
            return inputs | {feature}, None
        if inputs:
            raise InputError(
                f"--encoder {options.encoder} is not stored, and --input has no images for it. "
                f"Add {' or '.join(image_inputs)} to --input, or omit --encoder."
            )
        return inputs, options.encoder

    def choose_defaults(self, media: str, standard_inputs: Sequence[str]) -> list[str]:
        """Return the default inputs for `media`: the embeddings of pretrained encoders.

        Without any, return `standard_inputs` if the stores have them, or else the other vectors,
        whose run cannot score videos by itself.
        """
        clip_counts = {
            name: self.count_clips([name])
            for name, spec in self.specs.items()
            if spec.media == media and len(spec.step_shape) <= 1
        }
        standard_count = self.count_clips(standard_inputs)
        min_count = max(1, _MIN_CLIP_FRACTION * max([standard_count, *clip_counts.values()]))
        names = [name for name, count in clip_counts.items() if count >= min_count]
        if encoder_names := [name for name in names if is_from_encoder(self.specs[name])]:
            return encoder_names
        return list(standard_inputs) if standard_count >= min_count or not names else names

    def can_add_input(self, inputs: Collection[str], name: str) -> bool:
        """Return whether nearly all of the clips that have `inputs` also have `name`."""
        min_count = max(1, _MIN_CLIP_FRACTION * self.count_clips(inputs))
        return self.count_clips([*inputs, name]) >= min_count

    def count_clips(self, features: Collection[str]) -> int:
        """Return the number of clips that have all `features`, or 0 if a store lacks one."""
        if any({*features} - store.specs.keys() for store in self._stores):
            return 0
        return sum(len(store.select_clips(features)) for store in self._stores)

    def select_specs(self, inputs: Collection[str]) -> list[FeatureSpec]:
        """Return the specs of the embeddings among `inputs`, sorted by name."""
        specs = [self.specs[name] for name in sorted(self.specs.keys() & inputs)]
        for spec in specs:
            if math.prod(spec.step_shape) > _MAX_CHANNEL_COUNT:
                raise InputError(
                    f"A step of {spec.name} has the shape {spec.step_shape}. The model takes at "
                    f"most {_MAX_CHANNEL_COUNT:,} values."
                )
        for store in self._stores[1:]:
            require_specs(store, specs, str(self._stores[0].path))
        return specs

    def describe_unused(self, options: TrainOptions, inputs: Collection[str]) -> list[str]:
        """Return a note if the default `inputs` omit embeddings of any store."""
        unused_names = ", ".join(sorted(self._list_any_embeddings() - {*inputs}))
        if options.inputs or options.encoder or not unused_names:
            return []
        return [f"Not reading the stored {unused_names}. --input selects the model's inputs."]

    def _parse_inputs(self, options: TrainOptions, standard_inputs: Sequence[str]) -> set[str]:
        """Return the features that `--input` names: embeddings, or of `standard_inputs`."""
        inputs = {get_feature_name(name) if "/" in name else name for name in options.inputs or ()}
        for name in sorted(inputs - {*standard_inputs, *self.specs}):
            if name in ENCODER_DESCRIPTIONS or name in self._list_any_embeddings():
                for store in self._stores:
                    require_features(store, [name])
            choices = ", ".join([*standard_inputs, *self.specs])
            raise InputError(f"--input takes {choices}; not {escape_line(name)}.")
        return inputs

    def _find_encoder_feature(self, encoder: str) -> str | None:
        """Return the embedding that `--encoder` names or has computed, or None."""
        if encoder in ENCODER_DESCRIPTIONS:
            for store in self._stores:
                require_features(store, [encoder])
        if encoder in self.specs:
            return encoder
        specs = [spec for spec in self.specs.values() if is_from_encoder(spec)]
        model, _, revision = encoder.partition("@")
        if specs and Path(encoder).expanduser().exists():
            model, revision = "", find_encoder(encoder).digest
        for spec in specs:
            provenance = spec.provenance
            if provenance.config.get("model") == model and revision in ("", provenance.revision):
                return spec.name
        return None

    def _list_any_embeddings(self) -> set[str]:
        return {name for store in self._stores for name in store.specs} - {*STANDARD_FEATURES}


def require_specs(store: Store, specs: Iterable[FeatureSpec], owner: str) -> None:
    """Raise `InputError` unless `store` has the features of `specs`, which belong to `owner`."""
    for spec in specs:
        if (stored_spec := store.specs.get(spec.name)) is None:
            raise InputError(
                f"The model needs {spec.name}, which {store.path} lacks. Add that as it was added "
                f"for {owner}, with `vnpipe extract --features` or `add_feature`."
            )
        if stored_spec != spec:
            raise InputError(
                f"{spec.name} in {store.path} is not the same feature as in {owner}: "
                f"{stored_spec.describe_difference(spec)}."
            )


def read_embeddings(example: Example, feature: str) -> NDArray[np.float32]:
    """Return the clip's steps of `feature` as vectors (steps, C), without the padding."""
    store, index = example.store, example.index
    steps = store.read(feature, index)[: len(store.list_frame_bounds(feature, index))]
    return steps.reshape(len(steps), -1).astype(np.float32)
