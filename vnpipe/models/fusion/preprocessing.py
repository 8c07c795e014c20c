"""The fusion model's preprocessing: 20 steps for each input, from stored embeddings or images."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from vnpipe.errors import InputError
from vnpipe.models.base import ClipArrays
from vnpipe.models.data.examples import Example
from vnpipe.models.encoders.cache import EncodingCache
from vnpipe.models.encoders.encoder import Encoder, Images
from vnpipe.models.encoders.stored_features import read_embeddings
from vnpipe.stores.catalog.features.specs import FeatureSpec
from vnpipe.stores.catalog.features.standard import AUDIO_SEGMENTS
from vnpipe.stores.catalog.features.timing import sample_even_indices

VISUAL_INPUTS, AUDIO_INPUTS = ("pseudo_flow", "keyframes"), ("envelope", "spectrogram")
_MODALITIES = ("visual", "video", VISUAL_INPUTS), ("audio", "audio", AUDIO_INPUTS)
_SEQUENCE_LENGTH = AUDIO_SEGMENTS  # visual inputs are resampled to the same length
_CACHE_VERSION = "fusion 1"  # part of the cache key: change it when the images change
_TUNED_GAIN_SECONDS = 2 / 25  # the gain of differences is 2 at 25 fps, and proportional to fps
_NOISE_STD = 6  # in gray levels
_MAX_ROTATION_DEGREES = 10
_MAX_SHIFT_FRACTION = 0.08


@dataclass(frozen=True)
class FusionPipeline:
    """Maps a clip to its encodings. Each step, and so each view, is one copy of the whole clip."""

    encoder: Encoder | None  # None if all inputs are embeddings
    inputs: Sequence[str]
    embedding_specs: Sequence[FeatureSpec]
    grid_size: int
    is_tuned: bool
    copy_count: int  # copy 0 is the original clip, and the others are augmented
    visual_channels: int  # that the network takes, or 0 if not yet known

    view_shape = ()

    @property
    def cache(self) -> EncodingCache | None:
        return self.encoder.cache if self.encoder else None

    def read_clip(self, example: Example) -> ClipArrays:
        """Return `visual` (copies, T, H, W, C), `audio` (copies, T, C) and two scalar flags."""
        record = example.record
        clip = {
            "has_audio": np.array(record.audio == "present"),
            "modalities_correspond": np.array({record.audio_label, record.visual_label} != {0, 1}),
        }
        for modality, media, features in _MODALITIES:
            if encodings := self._read_modality(example, media, features):
                clip[modality] = np.concatenate(encodings, axis=-1)
        if self.visual_channels and clip["visual"].shape[-1] != self.visual_channels:
            raise InputError(
                f"The run takes {self.visual_channels} feature channels, and its encoder gives "
                f"{clip['visual'].shape[-1]}. Train the run again."
            )
        return clip

    def is_worth_caching(self, example: Example) -> bool:
        return self.copy_count == 1  # more copies would duplicate much of the encoder's cache

    def count_steps(self, example: Example) -> int:
        return self.copy_count

    def list_view_starts(self, example: Example) -> list[int]:
        return [0]

    def _read_modality(
        self, example: Example, media: str, features: Sequence[str]
    ) -> list[NDArray[Any]]:
        """Return each input's encodings. An embedding is repeated for each copy and grid cell."""
        encodings: list[NDArray[Any]] = [
            self._encode_feature(example, name) for name in features if name in self.inputs
        ]
        grid_shape = () if media == "audio" else (self.grid_size if encodings else 1,) * 2
        for spec in self.embedding_specs:
            if spec.media == media:
                steps = read_embeddings(example, spec.name)
                steps = steps[sample_even_indices(_SEQUENCE_LENGTH, len(steps))]
                steps = steps.reshape(_SEQUENCE_LENGTH, *[1] * len(grid_shape), -1)
                encodings.append(np.tile(steps, (self.copy_count, 1, *grid_shape, 1)))
        return encodings

    def _encode_feature(self, example: Example, feature: str) -> NDArray[np.float16]:
        encoder, record, is_audio = self.encoder, example.record, feature in AUDIO_INPUTS
        assert encoder is not None
        read_originals = cache(lambda: read_images(example, feature, self.is_tuned))
        grid_size = None if is_audio else self.grid_size

        def encode_copy(copy_index: int) -> NDArray[np.float16]:
            rng = np.random.default_rng([copy_index, int(record.digests.get(feature, "0"), 16)])
            images = read_originals()
            if copy_index:
                images = augment_images(images, is_audio, rng)
            if is_audio and record.audio != "present":  # it is masked, so only its shape matters
                images = images[:1]
            encodings = encoder.encode_images(images, grid_size)
            return encodings[sample_even_indices(_SEQUENCE_LENGTH, len(images))]

        cache_tag = f"{_CACHE_VERSION} {feature} {grid_size} {self.is_tuned} {record.audio}"
        copies = [
            encoder.cache.get_or_compute(
                example,
                [feature],
                f"{cache_tag} {copy_index}",
                partial(encode_copy, copy_index),
                is_augmented=copy_index > 0,
            )
            for copy_index in range(self.copy_count)
        ]
        return np.stack(copies)


def read_images(example: Example, feature: str, is_tuned: bool) -> Images:
    """Return the clip's `feature` as RGB images."""
    values, record = example.store.read_stored(feature, example.index), example.record
    if feature in AUDIO_INPUTS:
        return values[:, None].repeat(3, axis=1)
    if feature == "keyframes":
        return values
    # `tuned` excludes the padding, because clip length can leak the label.
    step_count = max(1, record.length - 1) if is_tuned else len(values)
    differences = values[sample_even_indices(_SEQUENCE_LENGTH, step_count)]
    gain = np.float32(_TUNED_GAIN_SECONDS / record.frame_interval if is_tuned else 0.5)
    images: Images = (128 + gain * differences).clip(0, 255).astype(np.uint8)
    return images


def augment_images(images: Images, is_audio: bool, rng: np.random.Generator) -> Images:
    """Apply one random rotation and shift, and add noise.

    Audio images are only shifted in time, since their vertical axis is amplitude or frequency.
    """
    side = images.shape[-1]
    degrees = 0 if is_audio else rng.uniform(-_MAX_ROTATION_DEGREES, _MAX_ROTATION_DEGREES)
    matrix = cv2.getRotationMatrix2D((side / 2, side / 2), degrees, 1)
    shift = rng.uniform(-_MAX_SHIFT_FRACTION, _MAX_SHIFT_FRACTION, 2) * side
    matrix[:, 2] += shift * (1, not is_audio)
    warp = partial(cv2.warpAffine, M=matrix, dsize=(side, side), borderMode=cv2.BORDER_REFLECT)
    warped = np.array([[warp(plane) for plane in image] for image in images])
    noise = _NOISE_STD * rng.standard_normal(warped.shape, np.float32)
    augmented: Images = (warped + noise).clip(0, 255).astype(np.uint8)
    return augmented
