"""Whisper's log-mel features and audio encoder."""

import math
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from vnpipe.pipeline.extractors.encoders.towers.layers import (
    Checkpoint,
    FeedForward,
    LayerNorm,
    Linear,
    SelfAttention,
    TransformerLayer,
)

_EPSILON = 1e-5
_SAMPLE_RATE, _DECIMATION = 16_000, 3  # the input is at 48 kHz
_FFT_SIZE, _HOP_SIZE = 400, 160
_TOKEN_SIZE = 2 * _HOP_SIZE  # in samples
_PADDING_TOKEN_COUNT = 5  # the second to last of them has no audio in its receptive field
_LOG_RANGE = 8.0  # in powers of ten, below the maximum of the spectrogram
# The low-pass filter of FFmpeg's default resampler, which Whisper's own loader uses.
_FILTER_RADIUS, _FILTER_CUTOFF, _KAISER_BETA = 49, 0.97, 9.0


class WhisperTower:
    def __init__(self, checkpoint: Checkpoint, config: dict[str, Any]) -> None:
        has_head = checkpoint.has_tensor("model.encoder.conv1.weight")
        encoder = checkpoint.select_module("model.encoder" if has_head else "encoder")
        self._low_pass_filter = _build_low_pass_filter().to(encoder.device)
        self._mel_filters = _build_mel_filters(config["num_mel_bins"]).to(encoder.device)
        self._window = torch.hann_window(_FFT_SIZE, device=encoder.device)
        self._convolutions = [
            Linear(weight.flatten(1), bias, encoder.dtype)
            for weight, bias in map(encoder.read_parameters, ("conv1", "conv2"))
        ]
        self._positions = encoder.read_tensor("embed_positions.weight")
        self._layers = [
            _read_layer(encoder.select_module(f"layers.{index}"), config["encoder_attention_heads"])
            for index in range(config["encoder_layers"])
        ]
        self._final_norm = LayerNorm(encoder, "layer_norm", _EPSILON)

    def __call__(self, samples: Tensor) -> Tensor:
        """Return the mean hidden state (steps, C) for 48 kHz `samples` (steps, samples)."""
        has_signal = samples.any(dim=1)
        if has_signal.all():
            return self._encode_samples(samples)
        embeddings = self._silence_embedding.repeat(len(samples), 1)
        if has_signal.any():
            embeddings[has_signal] = self._encode_samples(samples[has_signal])
        return embeddings

    @cached_property
    def _silence_embedding(self) -> Tensor:
        """Padding is silence too, so this does not depend on the length."""
        return self._encode_samples(self._window.new_zeros(1, 1))

    def _encode_samples(self, samples: Tensor) -> Tensor:
        """Pad each step to the encoder's window of 30 s, and encode it.

        A longer step has several windows, which are weighted by the length of their audio.
        """
        samples = functional.conv1d(
            samples[:, None], self._low_pass_filter, stride=_DECIMATION, padding=_FILTER_RADIUS
        )[:, 0]
        window_size = len(self._positions) * _TOKEN_SIZE
        embeddings = [
            self._encode_window(window) * (window.shape[1] / samples.shape[1])
            for window in samples.split(window_size, dim=1)
        ]
        return torch.stack(embeddings).sum(0)

    def _encode_window(self, samples: Tensor) -> Tensor:
        states = self._embed_samples(samples) + self._positions
        for layer in self._layers:
            states = layer(states)
        return self._final_norm(states).mean(1)

    def _embed_samples(self, samples: Tensor) -> Tensor:
        """Return the tokens (steps, positions, C) of `samples`, padded to a whole window.

        The tokens of the padding are equal, except at its two ends, so only a few are computed.
        """
        sample_count, position_count = samples.shape[1], len(self._positions)
        token_count = min(position_count, sample_count // _TOKEN_SIZE + _PADDING_TOKEN_COUNT)
        padding = 0, token_count * _TOKEN_SIZE - sample_count
        states = self._compute_log_mel(functional.pad(samples, padding))
        for stride, convolution in enumerate(self._convolutions, start=1):
            windows = functional.pad(states, (0, 0, 1, 1)).unfold(1, 3, stride)
            states = functional.gelu(convolution(windows.flatten(2)))
        repeated = states[:, -2:-1].expand(-1, position_count - token_count, -1)
        return torch.cat([states[:, :-1], repeated, states[:, -1:]], 1)

    def _compute_log_mel(self, samples: Tensor) -> Tensor:
        """Return (steps, time, mel bins)."""
        spectrum = torch.stft(
            samples, _FFT_SIZE, _HOP_SIZE, window=self._window, return_complex=True
        )
        spectrum = spectrum.transpose(1, 2)[:, :-1]
        power = spectrum.real.square() + spectrum.imag.square()
        logarithms = (power @ self._mel_filters).clamp_(min=1e-10).log10_()
        floor = logarithms.amax((1, 2), keepdim=True) - _LOG_RANGE
        return torch.maximum(logarithms, floor) / 4 + 1


def _read_layer(checkpoint: Checkpoint, head_count: int) -> TransformerLayer:
    return TransformerLayer(
        LayerNorm(checkpoint, "self_attn_layer_norm", _EPSILON),
        SelfAttention(checkpoint.select_module("self_attn"), head_count),
        LayerNorm(checkpoint, "final_layer_norm", _EPSILON),
        FeedForward(checkpoint, "gelu"),
    )


def _build_low_pass_filter() -> Tensor:
    offsets = torch.arange(-_FILTER_RADIUS, _FILTER_RADIUS + 1)
    window = torch.kaiser_window(len(offsets), periodic=False, beta=_KAISER_BETA)
    taps = torch.sinc(offsets * _FILTER_CUTOFF / _DECIMATION) * window
    return (taps / taps.sum()).view(1, 1, -1)


def _build_mel_filters(bin_count: int) -> Tensor:
    """Return (frequencies, bin_count): triangles of unit area, on Slaney's mel scale.

    That scale is linear up to 1 kHz, which is 15 mel. Above it, 27 mel are a factor of 6.4.
    """
    max_mel = 15 + 27 * math.log(_SAMPLE_RATE / 2 / 1000, 6.4)
    mels = torch.linspace(0, max_mel, bin_count + 2, dtype=torch.float64)
    edges = 1000 * torch.where(mels < 15, mels / 15, 6.4 ** ((mels - 15) / 27))
    lower, center, upper = edges[:-2], edges[1:-1], edges[2:]
    frequencies = torch.linspace(0, _SAMPLE_RATE / 2, _FFT_SIZE // 2 + 1)[:, None]
    rising, falling = (
        (frequencies - lower) / (center - lower),
        (upper - frequencies) / (upper - center),
    )
    return (torch.minimum(rising, falling).clamp(min=0) * 2 / (upper - lower)).float()
