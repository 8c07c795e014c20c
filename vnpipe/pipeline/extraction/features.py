"""Decides which features a job computes, and with which extractors."""

from collections.abc import Iterable
from functools import cache, partial

from vnpipe.errors import InputError
from vnpipe.pipeline.extraction.options import ExtractOptions
from vnpipe.pipeline.extractors import registry
from vnpipe.pipeline.extractors.base import FeatureExtractor
from vnpipe.stores.catalog.catalog import Catalog
from vnpipe.stores.catalog.columns import add_specs
from vnpipe.stores.catalog.features.specs import FeatureSpec
from vnpipe.stores.catalog.features.standard import DEFAULT_FEATURES, STANDARD_FEATURES
from vnpipe.stores.catalog.features.timing import Snippets


class FeatureSelection:
    """The features of one job. A model is located only when it is needed, and only once."""

    def __init__(self, options: ExtractOptions) -> None:
        self._requests, self._snippet_frames = options.features or (), options.snippet_frames
        self._find_extractor = cache(
            partial(registry.find_extractor, snippet_frames=options.snippet_frames)
        )

    def add_features(self, catalog: Catalog) -> None:
        """Add the requested features to `catalog`, to which the other methods then refer."""
        self._catalog = catalog
        self._named_extractors: dict[str, FeatureExtractor] = {}
        requests = list(self._requests)
        if not catalog.specs:
            requests = [*(requests or DEFAULT_FEATURES), "fingerprint"]
            requests += ["timestamps"] * (catalog.recipe.frames == "all")
        for request in requests:
            if isinstance(request, FeatureExtractor):
                self._add_extractor(request)
            elif not self._is_restorable(request):
                self._add_extractor(self._find_extractor(request, catalog.recipe))
        # The others come from `add_feature`, or from a plug-in that the user has not named.
        self.computable_features = tuple(
            name
            for name, spec in catalog.specs.items()
            if name in self._named_extractors or registry.is_restorable(spec)
        )
        if not self.computable_features:
            raise InputError(
                f"The store has only {', '.join(catalog.features)}, which no built-in extractor "
                "computes. Name a plug-in, or another feature, with --features."
            )

    def get_extractors(self, features: Iterable[str]) -> dict[str, FeatureExtractor]:
        """Return the extractors of those of `features` that are not standard, by name."""
        return {
            name: self._named_extractors.get(name)
            or registry.restore_extractor(self._catalog.specs[name], self._catalog.recipe)
            for name in features
            if name not in STANDARD_FEATURES
        }

    def _is_restorable(self, request: str) -> bool:
        """Return whether `request` is a stored feature. That keeps its model's revision."""
        spec = self._catalog.specs.get(registry.get_built_in_name(request) or request)
        if spec is None:
            models = {spec.provenance.config.get("model"): spec for spec in self._list_restorable()}
            spec = models.get(request)
        return spec in self._list_restorable() and (
            self._snippet_frames is None or spec.timing == Snippets(self._snippet_frames)
        )

    def _list_restorable(self) -> list[FeatureSpec]:
        return list(filter(registry.is_restorable, self._catalog.specs.values()))

    def _add_extractor(self, extractor: FeatureExtractor) -> None:
        spec = registry.describe_extractor(extractor)
        existing = self._catalog.specs.get(spec.name, spec)
        is_used = spec.name in self._named_extractors or any(
            spec.name in clip.digests for clip in self._catalog.clips
        )
        if is_used and existing != spec:
            raise InputError(
                f"There is another feature named {spec.name}: "
                f"{existing.describe_difference(spec)}. Choose another name, or another --out."
            )
        add_specs(self._catalog, [spec])
        self._named_extractors[spec.name] = extractor
