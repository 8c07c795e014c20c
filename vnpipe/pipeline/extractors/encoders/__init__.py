"""Pretrained encoders as features: the named ones, and any other from the hub or a directory.

Importing this package imports neither PyTorch nor Transformers.
"""

import os
import re
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import xxhash

from vnpipe.console import Console, escape_line
from vnpipe.errors import InputError, VnpipeError
from vnpipe.pipeline.extractors.base import FeatureExtractor
from vnpipe.pipeline.extractors.encoders.base import EncoderSource, locate_files
from vnpipe.pipeline.extractors.encoders.files import (
    ALEXNET,
    COMMIT_HASH,
    FILE_NAMES,
    WEIGHTS_NAME,
    find_cached_commit,
    find_encoder,
)
from vnpipe.pipeline.extractors.encoders.tower_extractors import (
    SiglipExtractor,
    WhisperExtractor,
    XclipExtractor,
)
from vnpipe.stores.catalog.features.specs import FeatureSpec
from vnpipe.stores.catalog.features.timing import Snippets


class _NamedEncoder(NamedTuple):
    extractor_type: type[SiglipExtractor | XclipExtractor | WhisperExtractor]
    model: str
    revision: str  # fixed, so that stores that were extracted at different times can be merged
    digest: str  # of that revision's files
    embedding_size: int
    step_description: str


class MissingEncoderError(InputError):
    """A named encoder's files can be neither found nor downloaded."""


_NAMED_ENCODERS = {
    "siglip2": _NamedEncoder(
        SiglipExtractor,
        "google/siglip2-base-patch16-224",
        "75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2",
        "2216a953e80a4b2664394f0e468cb413",
        768,
        "The middle frame of each snippet",
    ),
    "xclip": _NamedEncoder(
        XclipExtractor,
        "microsoft/xclip-base-patch32",
        "a2e27a78a2b5d802e894b8a1ef14f3a8ce490963",
        "5f62c74725ee1655acd798b2ab85737c",
        512,
        "Eight frames of each snippet",
    ),
    "whisper": _NamedEncoder(
        WhisperExtractor,
        "openai/whisper-tiny",
        "169d4a4341b33bc18d8881c4b69c2e104e1cc0af",
        "80dc209d8a2350328f2b113b00b2c2a6",
        384,
        "The audio of each snippet",
    ),
}
ENCODER_DESCRIPTIONS = {
    name: f"{encoder.step_description}, through {encoder.model}"
    for name, encoder in _NAMED_ENCODERS.items()
}

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_REQUIRED_MODULES = ("huggingface_hub", "platformdirs", "safetensors", "torch", "transformers")
_MAX_NAME_LENGTH = 80
_SHORT_HASH_LENGTH = 8


def get_feature_name(name: str) -> str:
    """Return the feature name of an encoder, such as `timm_resnet18_a1_in1k` or `local_mine`."""
    if name in _NAMED_ENCODERS:
        return name
    path = Path(name).expanduser()
    if path.exists():
        label = f"local_{path.resolve().name}"
    else:
        label = COMMIT_HASH.sub(lambda match: match[0][:_SHORT_HASH_LENGTH], name)
    feature_name = re.sub(r"[^a-z0-9]+", "_", label.lower()).strip("_")
    if not feature_name[:1].isalpha():
        feature_name = f"encoder_{feature_name}"
    if len(feature_name) > _MAX_NAME_LENGTH or not label.isascii():
        suffix = xxhash.xxh3_64_hexdigest(os.fsencode(label))[:_SHORT_HASH_LENGTH]
        return f"{feature_name[:_MAX_NAME_LENGTH]}_{suffix}"
    return feature_name


def find_extractor(name: str, snippet_frames: int) -> FeatureExtractor:
    """Download and validate the encoder `name`, and return its extractor at a fixed revision."""
    _require_modules(name)
    if encoder := _NAMED_ENCODERS.get(name):
        source = EncoderSource(encoder.model, encoder.revision)
    else:
        source = EncoderSource.from_files(find_encoder(name))
    return _build_extractor(get_feature_name(name), source, snippet_frames)


def find_named_extractor(name: str, directory: Path | None, console: Console) -> FeatureExtractor:
    """Return a named encoder's extractor. Its files are in `directory`/`name`, or on the hub."""
    _require_modules(name)
    encoder = _NAMED_ENCODERS[name]
    if directory is None:
        source = EncoderSource(encoder.model, encoder.revision)
        problem = f"{encoder.model} is not cached, and cannot be downloaded."
        if not find_cached_commit(encoder.model, encoder.revision):
            console.print_message(f"Downloading {encoder.model}, for this and later runs.")
    else:  # `locate_files` checks the digest
        source = EncoderSource("", encoder.digest, (directory / name / WEIGHTS_NAME).absolute())
        problem = f"{escape_line(str(directory / name))} is not a complete copy of {encoder.model}."
    try:
        return _build_extractor(name, source, FeatureExtractor.snippet_frames)
    except VnpipeError as error:
        raise MissingEncoderError(problem) from error


def format_download_command(name: str) -> str:
    """Return a shell command that saves the named encoder in `encoders`/`name`."""
    encoder = _NAMED_ENCODERS[name]
    return (
        f"hf download {encoder.model} {' '.join(FILE_NAMES)} --revision {encoder.revision} "
        f"--local-dir encoders/{name}"
    )


def restore_extractor(spec: FeatureSpec) -> FeatureExtractor:
    """Return the extractor of a stored feature whose encoder was not a local directory.

    `spec` is untrusted: it can name only a commit of a hub model, or AlexNet.
    """
    model, revision = spec.provenance.config.get("model"), spec.provenance.revision
    is_hub_commit = (
        isinstance(model, str) and _HUB_NAME.fullmatch(model) and COMMIT_HASH.fullmatch(revision)
    )
    if not (is_hub_commit or model == ALEXNET) or not isinstance(spec.timing, Snippets):
        raise InputError(
            f"The store's record of {spec.name} is invalid: expected snippets and a commit of a "
            f"hub model, got {escape_line(f'{model}@{revision}')} and {spec.timing}."
        )
    _require_modules(spec.name)
    return _build_extractor(spec.name, EncoderSource(str(model), revision), spec.timing.frames)


def _build_extractor(name: str, source: EncoderSource, snippet_frames: int) -> FeatureExtractor:
    config = locate_files(source).model_config
    for encoder in _NAMED_ENCODERS.values():
        if source.revision in (encoder.revision, encoder.digest):
            return encoder.extractor_type(
                name=name,
                source=source,
                embedding_size=encoder.embedding_size,
                snippet_frames=snippet_frames,
                allows_half_precision=True,
            )
    if config.get("model_type") == "whisper":
        return WhisperExtractor(
            name=name,
            source=source,
            embedding_size=config["d_model"],
            snippet_frames=snippet_frames,
        )
    from vnpipe.pipeline.extractors.encoders.transformers_extractor import TransformersExtractor

    return TransformersExtractor.from_source(name, source, snippet_frames)


def find_missing_module() -> str | None:
    """Return a module that encoders need and that is not installed, if there is one."""
    return next((module for module in _REQUIRED_MODULES if find_spec(module) is None), None)


def _require_modules(name: str) -> None:
    if module := find_missing_module():
        raise InputError(
            f"The feature {name} needs {module}, from vnpipe's `train` extra. "
            "In vnpipe's directory, run: pip install '.[train]'"
        )
