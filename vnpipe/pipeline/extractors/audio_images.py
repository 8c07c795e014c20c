"""Rendering an audio segment as a square image. Scales are fixed, so loudness is preserved."""

import math
from collections.abc import Callable
from typing import override

import numpy as np
from numpy.typing import NDArray

from vnpipe.pipeline.extractors.base import FeatureWorker
from vnpipe.pipeline.media.audio.samples import Samples
from vnpipe.stores.catalog.features.standard import AUDIO_IMAGE_SIZE

AudioImage = NDArray[np.uint8]  # (AUDIO_IMAGE_SIZE, AUDIO_IMAGE_SIZE)

_FFT_SIZE = 1024  # at 48 kHz, a row is 47 Hz and the top row is 10.6 kHz
_MIN_DECIBELS = -100
_ROW_INDICES = np.arange(AUDIO_IMAGE_SIZE, dtype=np.uint8)[:, None]


def render_envelope(samples: Samples) -> AudioImage:
    """Return the waveform: each column is white from its minimum to its maximum; +1 is row 0."""
    size = AUDIO_IMAGE_SIZE
    column_starts = np.arange(size) * len(samples) // size
    extremes = [ufunc.reduceat(samples, column_starts) for ufunc in (np.maximum, np.minimum)]
    top, bottom = np.rint((1 - np.clip(extremes, -1, 1)) * (size - 1) / 2).astype(np.uint8)
    image: AudioImage = ((top <= _ROW_INDICES) & (bottom >= _ROW_INDICES)) * np.uint8(255)
    return image


def render_spectrogram(samples: Samples) -> AudioImage:
    """Return power from -100 dB (black) to a full-scale sine (white); 0 Hz is the bottom row."""
    from scipy import fft

    size = AUDIO_IMAGE_SIZE
    hann = np.hanning(_FFT_SIZE + 1)[:-1].astype(np.float32)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(samples, _FFT_SIZE // 2), _FFT_SIZE)
    # Each column averages enough windows to cover every sample, for any segment length.
    windows_per_column = math.ceil(len(samples) / (size * _FFT_SIZE // 2))
    window_count = size * windows_per_column
    centers = (np.arange(window_count) + 0.5) * len(samples) / window_count
    power, taper = np.zeros((size, size), np.float32), 2 * hann / hann.sum()
    for indices in centers.astype(int).reshape(size, -1).T:  # one window for each column
        power += np.abs(fft.rfft(windows[indices] * taper)[:, :size]) ** 2 / windows_per_column
    decibels = 10 * np.log10(np.clip(power.T[::-1], 10 ** (_MIN_DECIBELS / 10), 1))
    image: AudioImage = np.rint(255 * (1 - decibels / _MIN_DECIBELS)).astype(np.uint8)
    return image


AUDIO_RENDERERS: dict[str, Callable[[Samples], AudioImage]] = {
    "envelope": render_envelope,
    "spectrogram": render_spectrogram,
}


class AudioImageWorker(FeatureWorker):
    def __init__(self, feature: str) -> None:
        self._render_image = AUDIO_RENDERERS[feature]
        # Rendered once, because padding and silence are common.
        self._silent_image = self._render_image(np.zeros(AUDIO_IMAGE_SIZE, np.float32))

    @override
    def process_audio(self, samples: Samples) -> None:
        image = self._render_image(samples) if samples.any() else self._silent_image
        self._writer.allocate_step()[:] = image
