"""Merges what a catalog records once for all clips: recipe, specs, origin and versions."""

from collections.abc import Callable, Iterable, Sequence
from copy import replace
from typing import Any

from vnpipe.errors import InputError
from vnpipe.stores.catalog.catalog import DATASET_SEPARATOR, Catalog, Origin
from vnpipe.stores.catalog.columns import add_specs
from vnpipe.stores.catalog.features.specs import FeatureSpec, Provenance
from vnpipe.stores.catalog.features.standard import build_standard_specs
from vnpipe.stores.catalog.recipe import Recipe
from vnpipe.stores.transfer.selection import StoreSelection

_TEXT_SEPARATOR = " | "


def merge_headers(inputs: Sequence[StoreSelection]) -> Catalog:
    """Return the merged catalog without its clips. Raise `InputError` for a conflict."""
    catalogs = [selection.catalog for selection in inputs]
    merged = replace(
        catalogs[0],
        recipe=_merge_recipes(inputs),
        origin=_merge_origins([catalog.origin for catalog in catalogs]),
        versions={
            library: _join_unique((other.versions.get(library, "") for other in catalogs), " ")
            for catalog in catalogs
            for library in catalog.versions
        },
        omitted={key: reason for catalog in catalogs for key, reason in catalog.omitted.items()},
        clips=[],
    )
    specs = _merge_specs(inputs)
    if any(catalog.recipe.frames != merged.recipe.frames for catalog in catalogs):
        specs.append(build_standard_specs(merged.recipe)["timestamps"])
    add_specs(merged, specs)
    return merged


def _merge_recipes(inputs: Sequence[StoreSelection]) -> Recipe:
    recipes = [selection.catalog.recipe for selection in inputs]
    min_fps = min((recipe.fps for recipe in recipes if recipe.fps), default=float("inf"))

    def describe_sized_features(catalog: Catalog) -> str:
        specs = catalog.specs.items()
        standard_specs = build_standard_specs(catalog.recipe)
        return ", ".join(
            name for name, spec in specs if name in standard_specs and "y" in spec.dimensions
        )

    def describe_trimmed_clips(catalog: Catalog) -> str:
        has_trimmed_clips = any(clip.length < clip.source_frames for clip in catalog.clips)
        return "the frames of its trimmed clips" * has_trimmed_clips

    def describe_faster_clips(catalog: Catalog) -> str:
        has_faster_clips = any(clip.frame_rate > min_fps for clip in catalog.clips)
        return f"the frames of its videos above {min_fps:g} fps" * has_faster_clips

    frame_counts = {recipe.frames for recipe in recipes}
    return Recipe(
        frames=frame_counts.pop() if len(frame_counts) == 1 else "all",
        size=_choose_setting(inputs, "size", describe_sized_features),
        fit=_choose_setting(inputs, "fit", describe_trimmed_clips),
        fps=_choose_setting(inputs, "fps", describe_faster_clips),
        flow=_choose_setting(inputs, "flow", lambda catalog: "flow" * ("flow" in catalog.specs)),
    )


def _choose_setting(
    inputs: Sequence[StoreSelection], name: str, describe_dependents: Callable[[Catalog], str]
) -> Any:
    """Return the recipe's `name` in the stores whose content depends on it, or in the first."""
    dependents = {
        getattr(selection.catalog.recipe, name): (selection.source, description)
        for selection in reversed(inputs)
        if (description := describe_dependents(selection.catalog))
    }
    if len(dependents) > 1:
        settings = [
            f"{store} has {f'--{name} {value}' if value else f'no --{name}'}, which determines "
            f"{description}"
            for value, (store, description) in reversed(dependents.items())
        ]
        advice = " or omit those features with `vnpipe copy --features`," * (
            name in ("size", "flow")
        )
        raise InputError(
            f"The recipes differ: {'; '.join(settings)}. Extract with the same --{name},{advice} "
            "and merge again."
        )
    return next(iter(dependents), getattr(inputs[0].catalog.recipe, name))


def _merge_specs(inputs: Sequence[StoreSelection]) -> list[FeatureSpec]:
    first_inputs: dict[str, StoreSelection] = {}
    for selection in inputs:
        for name, spec in selection.catalog.specs.items():
            first = first_inputs.setdefault(name, selection)
            expected, actual = map(_omit_function_hash, (first.catalog.specs[name], spec))
            if actual != expected:
                raise InputError(
                    f"{selection.source} and {first.source} have different features named {name}: "
                    f"{actual.describe_difference(expected)}. Compute it the same way in both, or "
                    "omit it from one with `vnpipe copy --features`."
                )
    return [selection.catalog.specs[name] for name, selection in first_inputs.items()]


def _omit_function_hash(spec: FeatureSpec) -> FeatureSpec:
    """The hash of an `add_feature` function depends on the script and the Python version."""
    return spec if spec.provenance.extractor else replace(spec, provenance=Provenance())


def _merge_origins(origins: Sequence[Origin]) -> Origin:
    if len(set(origins)) == 1:
        return origins[0]

    def join_texts(field: str) -> str:
        texts = (
            text if DATASET_SEPARATOR in origin.dataset else f"{origin.dataset}: {text}"
            for origin in origins
            if (text := getattr(origin, field))
        )
        return _join_unique(texts, _TEXT_SEPARATOR)

    return Origin(
        _join_unique((origin.dataset for origin in origins), DATASET_SEPARATOR),
        join_texts("credit"),
        join_texts("licence"),
        any(origin.forbids_sharing for origin in origins),
    )


def _join_unique(texts: Iterable[str], separator: str) -> str:
    parts = (part for text in texts for part in text.split(separator) if part)
    return separator.join(dict.fromkeys(parts))
