"""Compute one video's features as `extract` does, without starting a worker process."""

from types import SimpleNamespace

import numpy as np

from vnpipe.pipeline.datasets.clips import Clip
from vnpipe.pipeline.extractors.clip_extractor import ClipExtractor
from vnpipe.pipeline.extractors.clip_features import compute_features
from vnpipe.pipeline.media.timing.scan import scan_timeline
from vnpipe.stores.catalog.features.layout import FeatureLayout
from vnpipe.stores.catalog.recipe import Recipe


def compute_clip(path, feature="rgb", timeline=None, size=32):
    """Return the clip's metadata, and the values of `feature` for all its frames."""
    timeline = scan_timeline(path) if timeline is None else timeline
    recipe = Recipe(frames=max(2, len(timeline)), size=size)
    extractor = ClipExtractor(recipe)
    layout = FeatureLayout.from_recipe(extractor.specs[feature], recipe)
    values = np.zeros(layout.shape, layout.dtype)
    writer = SimpleNamespace(allocate_step=iter(values).__next__)
    clip = compute_features(Clip("", path), timeline, len(timeline), extractor, {feature: writer})
    return clip.metadata | ({"notices": clip.notices} if clip.notices else {}), values
