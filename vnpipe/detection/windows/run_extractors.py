"""Finding the extractors of a run's stored embeddings. Only what the user names is imported."""

from collections.abc import Sequence

from vnpipe.console import escape_line
from vnpipe.errors import InputError
from vnpipe.pipeline.extractors import registry
from vnpipe.pipeline.extractors.base import FeatureExtractor
from vnpipe.pipeline.extractors.encoders.base import is_from_encoder
from vnpipe.stores.catalog.features.specs import FeatureSpec
from vnpipe.stores.catalog.features.timing import Snippets
from vnpipe.stores.catalog.recipe import Recipe


def find_run_extractors(
    specs: Sequence[FeatureSpec], recipe: Recipe, requests: Sequence[str | FeatureExtractor]
) -> dict[str, FeatureExtractor]:
    """Return an extractor for each of `specs`, by name. `requests` is the value of `--features`."""
    for spec in specs:
        if not spec.provenance.extractor:
            raise InputError(
                f"The run cannot score videos: it reads {spec.name}, which `add_feature` stored, "
                "so no extractor computes it. `vnpipe evaluate --store` scores stored clips."
            )
    extractors = dict(_match_request(request, specs, recipe) for request in requests)
    for spec in specs:
        if spec.name not in extractors and not registry.is_restorable(spec):
            raise InputError(_describe_unnamed_extractor(spec))
    for spec in specs:
        if spec.name not in extractors:
            extractors[spec.name] = registry.restore_extractor(spec, recipe)
            _require_same_feature(registry.describe_extractor(extractors[spec.name]), spec)
    return extractors


def _match_request(
    request: str | FeatureExtractor, specs: Sequence[FeatureSpec], recipe: Recipe
) -> tuple[str, FeatureExtractor]:
    """Return the name of the run's feature that `request` computes, and its extractor."""
    extractor = request
    if isinstance(extractor, str):
        extractor = registry.find_extractor(extractor, recipe, None)
    actual = registry.describe_extractor(extractor)
    expected = next((spec for spec in specs if spec.name == actual.name), None)
    if expected is None:
        raise InputError(f"--features names {actual.name}, but the run does not need it.")
    snippet_frames = expected.provenance.config.get("snippet_frames")
    if is_from_encoder(expected) and isinstance(expected.timing, Snippets):
        snippet_frames = expected.timing.frames
    if actual != expected and isinstance(request, str) and isinstance(snippet_frames, int):
        extractor = registry.find_extractor(request, recipe, snippet_frames)
        actual = registry.describe_extractor(extractor)
    _require_same_feature(actual, expected)
    return expected.name, extractor


def _require_same_feature(actual: FeatureSpec, expected: FeatureSpec) -> None:
    if actual != expected:
        raise InputError(
            f"This {actual.name} is not the feature that the run was trained on: "
            f"{actual.describe_difference(expected)}."
        )


def _describe_unnamed_extractor(spec: FeatureSpec) -> str:
    if is_from_encoder(spec):
        origin, advice = "a local encoder", "Name its directory with --features."
    else:
        origin = f"the plug-in {escape_line(spec.provenance.extractor)}"
        advice = "A run never imports code by itself: name the plug-in with --features."
    return f"The run cannot score videos yet: it reads {spec.name}, from {origin}. {advice}"
