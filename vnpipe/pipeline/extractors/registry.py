"""Finds the extractor that a name selects, or that computed a stored feature."""

from copy import replace
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

from vnpipe.console import escape_line
from vnpipe.errors import InputError
from vnpipe.pipeline.extractors import encoders
from vnpipe.pipeline.extractors.actions.layout import ACTION_FEATURE, ACTION_SPEC
from vnpipe.pipeline.extractors.base import FeatureExtractor
from vnpipe.pipeline.extractors.encoders.base import is_from_encoder
from vnpipe.pipeline.extractors.standard import STANDARD_DESCRIPTIONS, create_standard_extractor
from vnpipe.plugins import list_plugins, load_plugin
from vnpipe.stores.catalog.features.specs import FeatureSpec
from vnpipe.stores.catalog.features.standard import normalize_feature_name
from vnpipe.stores.catalog.features.timing import Snippets, TimedSegments
from vnpipe.stores.catalog.recipe import Recipe

ENTRY_POINT_GROUP = "vnpipe.extractors"
_DESCRIPTIONS = {
    **STANDARD_DESCRIPTIONS,
    **encoders.ENCODER_DESCRIPTIONS,
    ACTION_FEATURE: "What the built-in detector reads: views and motion of every 2 seconds",
}


@dataclass(frozen=True)
class ExtractorSummary:
    """An extractor that `--features` can name.

    Attributes:
        name: The name to give to `--features`.
        description: What it computes, or for a plug-in, which package provides it.
        is_plugin: Whether it comes from an installed package's entry point.
    """

    name: str
    description: str
    is_plugin: bool = False


def list_extractor_summaries() -> list[ExtractorSummary]:
    return [ExtractorSummary(*item) for item in _DESCRIPTIONS.items()] + [
        ExtractorSummary(name, f"{plugin.value}, from {plugin.dist and plugin.dist.name}", True)
        for name, plugin in sorted(list_plugins(ENTRY_POINT_GROUP).items())
        if name not in _DESCRIPTIONS
    ]


def get_built_in_name(name: str) -> str | None:
    """Return the built-in feature that `name` spells, in any letter case, or None."""
    name = normalize_feature_name(name)
    return name if name in _DESCRIPTIONS else None


def find_extractor(name: str, recipe: Recipe, snippet_frames: int | None) -> FeatureExtractor:
    """Return the extractor of a built-in name, a plug-in, a hub model or a model's directory."""
    options = {} if snippet_frames is None else {"snippet_frames": snippet_frames}
    built_in_name = get_built_in_name(name)
    if built_in_name in STANDARD_DESCRIPTIONS:
        return create_standard_extractor(built_in_name, recipe)
    if built_in_name == ACTION_FEATURE:
        return _find_action_extractor()
    is_model = built_in_name or "/" in name or Path(name, "config.json").exists()
    if is_model:
        frames = snippet_frames or FeatureExtractor.snippet_frames
        return encoders.find_extractor(built_in_name or name, frames)
    if (plugin := load_plugin(name, ENTRY_POINT_GROUP)) is None:
        names = ", ".join(summary.name for summary in list_extractor_summaries())
        raise InputError(
            f"{escape_line(name)} is not a feature. Choose from {names}, or name a hub model as "
            "owner/model, or your own extractor as pkg.module:name."
        )
    if isinstance(plugin, FeatureExtractor):
        return replace(plugin, **options) if options else plugin
    if not (isinstance(plugin, type) and issubclass(plugin, FeatureExtractor)):
        raise InputError(
            f"{name} is neither a subclass nor an instance of vnpipe.FeatureExtractor."
        )
    try:
        return plugin(**options)
    except Exception as error:
        raise InputError(f"{name}() failed: {type(error).__name__}: {error}") from error


def is_restorable(spec: FeatureSpec) -> bool:
    """Return whether `restore_extractor` can compute `spec` without the user naming its code."""
    if is_from_encoder(spec):  # without PyTorch, the other features still update
        return bool(spec.provenance.config.get("model")) and not encoders.find_missing_module()
    if spec.name == ACTION_FEATURE:
        return spec == ACTION_SPEC and not encoders.find_missing_module()
    return spec.name == spec.provenance.extractor in STANDARD_DESCRIPTIONS


def restore_extractor(spec: FeatureSpec, recipe: Recipe) -> FeatureExtractor:
    """Return the extractor of a stored feature that `is_restorable`."""
    if spec.name in STANDARD_DESCRIPTIONS:
        return create_standard_extractor(spec.name, recipe)
    if spec.name == ACTION_FEATURE:
        return _find_action_extractor()
    return encoders.restore_extractor(spec)


def _find_action_extractor() -> FeatureExtractor:
    from vnpipe.pipeline.extractors.actions.extractor import ActionExtractor  # imports OpenCV

    return ActionExtractor.from_environment()


def describe_extractor(extractor: FeatureExtractor) -> FeatureSpec:
    """Return the spec to store for `extractor`, with its provenance, after validating it."""
    class_name = type(extractor).__name__
    try:
        provenance = extractor.get_provenance()
        spec = replace(extractor.get_spec(), provenance=provenance, media=extractor.media)
        # Decoding checks the fields' types, and gives the spec that a reader will get.
        data = msgspec.json.encode(spec, enc_hook=np.generic.item)
        spec = msgspec.json.decode(data, type=FeatureSpec)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"{class_name}.get_spec gave no valid FeatureSpec: {type(error).__name__}: {error}"
        ) from error
    has_overlap = isinstance(spec.timing, Snippets) and spec.timing.overlap
    is_timed_video = isinstance(spec.timing, TimedSegments) and extractor.media == "video"
    has_unknown_count = spec.has_own_step_counts and not is_timed_video
    if has_unknown_count or (extractor.media == "audio" and has_overlap):
        raise InputError(f"{class_name} can't compute {extractor.media} steps for {spec.timing}.")
    return spec
