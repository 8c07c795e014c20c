"""Mixing audio channels to mono, so that no channel is canceled or attenuated by the others."""

import math

import av
import numpy as np
from numpy.typing import NDArray

Samples = NDArray[np.float32]

_TIME_CONSTANT_SECONDS = 1.0  # of the exponential moving average of the channel statistics
_OPPOSITE_CORRELATION = -0.9
_NOISE_POWER = 1e-7  # -70 dB: the phase of anything quieter is a codec's artifact
_STEREO_WEIGHTS = np.full(2, 0.5, np.float32)


def get_channel_view(block: av.AudioFrame) -> NDArray[np.float32]:
    """Return a frame of packed floats as an array (samples, channels), without copying it."""
    channel_count = block.layout.nb_channels
    values = np.frombuffer(memoryview(block.planes[0]), np.float32, block.samples * channel_count)
    return values.reshape(-1, channel_count)


class Downmixer:
    """Mixes the consecutive blocks of one stream.

    A channel in opposite phase to the loudest one is inverted. Stereo is then averaged. More
    channels are summed, and scaled down to the power of the loudest, since most may be silent.
    """

    def __init__(self, channel_count: int, sample_rate: int) -> None:
        self._time_constant_samples = _TIME_CONSTANT_SECONDS * sample_rate
        self._covariance = np.zeros((channel_count, channel_count))
        self._stereo_product = 0.0
        self.has_opposite_phase = False

    def mix_block(self, block: NDArray[np.float32]) -> Samples:
        """Return the mono samples of `block` (samples, channels)."""
        if block.shape[1] == 1:
            return block[:, 0].copy()
        decay = math.exp(-len(block) / self._time_constant_samples)
        if block.shape[1] == 2 and self._stereo_product >= 0 and not block.any():
            self._stereo_product *= decay  # digital silence, as on many surveillance tracks
            return block[:, 0].copy()
        with np.errstate(all="ignore"):  # float formats may hold NaN and infinity
            if block.shape[1] == 2:  # in-phase stereo is common, and needs no covariance
                product = float(block[:, 0] @ block[:, 1])
                self._stereo_product = decay * self._stereo_product + product
                if not self._stereo_product < 0:
                    return block @ _STEREO_WEIGHTS
            products = block.T @ block / self._time_constant_samples
            if math.isfinite(products.trace()):
                self._covariance = decay * self._covariance + products
            return block @ np.array(self._compute_weights(), np.float32)

    def _compute_weights(self) -> list[float]:
        powers = self._covariance.diagonal().tolist()
        max_power = max(powers)
        products = self._covariance[powers.index(max_power)].tolist()
        limits = (_OPPOSITE_CORRELATION * math.sqrt(max_power * power) for power in powers)
        signs = [
            -1 if product < limit - _NOISE_POWER else 1
            for product, limit in zip(products, limits, strict=True)
        ]
        self.has_opposite_phase |= -1 in signs
        if len(signs) == 2:
            return [sign / 2 for sign in signs]
        sum_power = float(signs @ self._covariance @ signs)
        gain = math.sqrt(max_power / sum_power) if sum_power > max_power else 1.0
        return [sign * gain for sign in signs]
