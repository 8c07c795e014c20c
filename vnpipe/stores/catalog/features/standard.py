"""The specs of the features that need no model. A store of format 1 has only these."""

from collections.abc import Iterable
from copy import replace

from vnpipe.errors import InputError
from vnpipe.stores.catalog.features.specs import FeatureSpec, Provenance
from vnpipe.stores.catalog.features.timing import Samples, Segments, Snippets
from vnpipe.stores.catalog.recipe import Recipe

FLOW_UNITS_PER_PIXEL = 32
KEYFRAME_COUNT = 8
AUDIO_SEGMENTS = 20
AUDIO_IMAGE_SIZE = 227
FINGERPRINT_FRAMES, FINGERPRINT_BYTES = 64, 32
PERIOD_FRAMES = 256  # a long clip has about KEYFRAME_COUNT and AUDIO_SEGMENTS steps in each period

DEFAULT_FEATURES = ("flow", "pseudo_flow", "envelope", "keyframes")


def build_standard_specs(recipe: Recipe) -> dict[str, FeatureSpec]:
    """Return the specs by name, in the order in which a store lists them."""
    image_shape, frame_pairs = (3, recipe.size, recipe.size), Snippets(2, overlap=1)
    envelope = FeatureSpec(
        "envelope",
        "uint8",
        (AUDIO_IMAGE_SIZE, AUDIO_IMAGE_SIZE),
        Segments(AUDIO_SEGMENTS, PERIOD_FRAMES),
        ("segment", "row", "column"),
        media="audio",
    )
    specs = [
        FeatureSpec(
            "flow",
            "int16",
            (2, recipe.size, recipe.size),
            frame_pairs,
            ("step", "component", "y", "x"),
            scale=1 / FLOW_UNITS_PER_PIXEL,
        ),
        FeatureSpec(
            "pseudo_flow",
            "int16",
            image_shape,
            frame_pairs,
            ("step", "channel", "y", "x"),
            shows_people=True,
        ),
        envelope,
        FeatureSpec(
            "keyframes",
            "uint8",
            image_shape,
            Samples(KEYFRAME_COUNT, PERIOD_FRAMES),
            ("keyframe", "channel", "y", "x"),
            shows_people=True,
        ),
        replace(envelope, name="spectrogram"),
        FeatureSpec(
            "rgb",
            "uint8",
            image_shape,
            dimensions=("frame", "channel", "y", "x"),
            shows_people=True,
        ),
        FeatureSpec(
            "fingerprint",
            "uint8",
            (FINGERPRINT_BYTES,),
            Samples(FINGERPRINT_FRAMES),
            ("sample", "byte"),
        ),
        FeatureSpec("timestamps", "float64", (), dimensions=("frame",)),
    ]
    configs = {"flow": {"method": recipe.flow}}
    return {
        spec.name: replace(spec, provenance=Provenance(spec.name, configs.get(spec.name, {})))
        for spec in specs
    }


STANDARD_FEATURES = tuple(build_standard_specs(Recipe()))


def sort_feature_names(names: Iterable[str]) -> tuple[str, ...]:
    """Return the unique `names`: the standard features, then the others in their given order."""
    unique_names = dict.fromkeys(names)
    return tuple(
        name for name in dict.fromkeys([*STANDARD_FEATURES, *unique_names]) if name in unique_names
    )


def normalize_feature_name(name: str) -> str:
    return name.strip().lower().replace("-", "_")


def parse_feature_names(features: str | Iterable[str]) -> tuple[str, ...]:
    """Return the stored features that a list or a comma-separated string names."""
    items = features.split(",") if isinstance(features, str) else features
    if not (names := sort_feature_names(filter(None, map(normalize_feature_name, items)))):
        raise InputError("--features names no feature.")
    return names
