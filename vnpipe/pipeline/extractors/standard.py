"""The extractors of the features that need no model."""

from dataclasses import dataclass
from typing import override

from vnpipe.pipeline.extractors.base import FeatureExtractor, FeatureWorker
from vnpipe.stores.catalog.features.specs import FeatureSpec, Provenance
from vnpipe.stores.catalog.features.standard import build_standard_specs
from vnpipe.stores.catalog.recipe import Recipe

STANDARD_DESCRIPTIONS = {
    "flow": "Optical flow between consecutive frames",
    "pseudo_flow": "Each frame minus the next one",
    "envelope": "Waveform images of the audio",
    "keyframes": "Evenly spaced frames",
    "spectrogram": "Spectrogram images of the audio",
    "rgb": "Every frame",
    "fingerprint": "Perceptual hashes for finding duplicates; a new store always has them",
    "timestamps": "The seconds of every frame; a store with --frames all always has them",
}


@dataclass(frozen=True, kw_only=True)
class FrameExtractor(FeatureExtractor):
    """A standard feature that is computed from the frames at the recipe's size."""

    name: str
    recipe: Recipe

    @override
    def get_spec(self) -> FeatureSpec:
        return build_standard_specs(self.recipe)[self.name]

    @override
    def get_provenance(self) -> Provenance:
        return self.get_spec().provenance

    @override
    def create_worker(self, device: str) -> FeatureWorker:
        from vnpipe.pipeline.extractors.frame_features import FRAME_WORKERS  # imports OpenCV

        return FRAME_WORKERS[self.name](self.recipe)


class AudioImageExtractor(FrameExtractor):
    """A standard feature that renders each audio segment as an image."""

    media = "audio"

    @override
    def create_worker(self, device: str) -> FeatureWorker:
        from vnpipe.pipeline.extractors.audio_images import AudioImageWorker

        return AudioImageWorker(self.name)


def create_standard_extractor(name: str, recipe: Recipe) -> FeatureExtractor:
    is_audio = name in ("envelope", "spectrogram")
    return (AudioImageExtractor if is_audio else FrameExtractor)(name=name, recipe=recipe)
