"""Transformer layers. Matrix products use the checkpoint's `dtype`, and the residuals float32."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, Self

import torch
from torch import Tensor
from torch.nn import functional

type Activation = Literal["gelu", "quick_gelu"]

_TYPICAL_ROW_COUNT = 400  # oneDNN chooses the layout of prepacked weights for a number of rows
_QUICK_GELU_SCALE = 1.702


@dataclass(frozen=True)
class Checkpoint:
    """The tensors of a memory-mapped safetensors file whose names start with `prefix`."""

    file: Any
    device: torch.device
    dtype: torch.dtype
    prefix: str = ""

    def select_module(self, name: str) -> Self:
        return replace(self, prefix=f"{self.prefix}{name}.")

    def has_tensor(self, name: str) -> bool:
        return self.prefix + name in self.file.keys()  # noqa: SIM118

    def read_tensor(self, name: str, *, copy: bool = True) -> Tensor:
        """Return it in float32 on the device. Unless it is a copy, it keeps the file mapped."""
        tensor: Tensor = self.file.get_tensor(self.prefix + name)
        return tensor.to(self.device, torch.float32, copy=copy)

    def read_parameters(self, module: str) -> tuple[Tensor, Tensor]:
        """Return the weight and the bias of `module`. A missing bias is zero."""
        weight = self.read_tensor(f"{module}.weight", copy=False)
        if self.has_tensor(f"{module}.bias"):
            return weight, self.read_tensor(f"{module}.bias")
        return weight, weight.new_zeros(len(weight))

    def read_linear(self, module: str) -> Linear:
        return Linear(*self.read_parameters(module), self.dtype)


class Linear:
    def __init__(self, weight: Tensor, bias: Tensor, dtype: torch.dtype) -> None:
        self._weight, self._bias = weight.to(dtype), bias.to(dtype)
        if _supports_onednn(self._weight):
            self._weight = torch.ops.mkldnn._reorder_linear_weight(self._weight, _TYPICAL_ROW_COUNT)

    def __call__(self, inputs: Tensor) -> Tensor:
        inputs = inputs.to(self._bias.dtype)
        if not self._weight.is_mkldnn:
            return functional.linear(inputs, self._weight, self._bias)
        # It can fuse an activation, but with AVX2 that is slower than a separate pass.
        outputs: Tensor = torch.ops.mkldnn._linear_pointwise(
            inputs.contiguous(), self._weight, self._bias, "none", [], ""
        )
        return outputs


def _supports_onednn(weight: Tensor) -> bool:
    """Return whether oneDNN has a fast kernel for `weight`. On AMD it is faster than MKL."""
    if not (weight.is_cpu and torch.backends.mkldnn.is_available()):
        return False
    if weight.dtype == torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return weight.dtype == torch.float32 and bool(torch.cpu.get_capabilities().get("avx2"))


class LayerNorm:
    def __init__(self, checkpoint: Checkpoint, name: str, epsilon: float) -> None:
        self._weight = checkpoint.read_tensor(f"{name}.weight")
        self._bias = checkpoint.read_tensor(f"{name}.bias")
        self._epsilon = epsilon

    def __call__(self, states: Tensor) -> Tensor:
        shape = self._weight.shape
        return functional.layer_norm(states.float(), shape, self._weight, self._bias, self._epsilon)


class SelfAttention:
    def __init__(self, checkpoint: Checkpoint, head_count: int) -> None:
        self._query, self._key, self._value, self._output = (
            checkpoint.read_linear(f"{name}_proj") for name in ("q", "k", "v", "out")
        )
        self._dtype = checkpoint.dtype
        self._head_count = head_count

    def __call__(self, states: Tensor, query_count: int | None = None) -> Tensor:
        """Return the outputs of the first `query_count` tokens of `states` (N, tokens, C)."""
        states = states.to(self._dtype)
        queries = self._query(states[:, :query_count])
        keys, values = self._key(states), self._value(states)
        return self._output(compute_attention(queries, keys, values, self._head_count))


def compute_attention(queries: Tensor, keys: Tensor, values: Tensor, head_count: int) -> Tensor:
    """Return multi-head attention on (N, tokens, C)."""
    queries, keys, values = (
        tokens.unflatten(-1, (head_count, -1)).transpose(1, 2) for tokens in (queries, keys, values)
    )
    outputs = functional.scaled_dot_product_attention(queries, keys, values)
    return outputs.transpose(1, 2).flatten(2)


class FeedForward:
    def __init__(self, checkpoint: Checkpoint, activation: Activation) -> None:
        hidden_weight, hidden_bias = checkpoint.read_parameters("fc1")
        output_weight, output_bias = checkpoint.read_parameters("fc2")
        self._activate: Callable[[Tensor], Tensor] = functional.gelu
        if activation == "quick_gelu":  # equal to silu(scale * x) / scale, which is one pass
            self._activate = partial(functional.silu, inplace=True)
            hidden_weight = hidden_weight * _QUICK_GELU_SCALE
            hidden_bias = hidden_bias * _QUICK_GELU_SCALE
            output_weight = output_weight / _QUICK_GELU_SCALE
        self._hidden = Linear(hidden_weight, hidden_bias, checkpoint.dtype)
        self._output = Linear(output_weight, output_bias, checkpoint.dtype)

    def __call__(self, states: Tensor) -> Tensor:
        return self._output(self._activate(self._hidden(states)))


@dataclass(frozen=True)
class TransformerLayer:
    """A layer that normalizes before attention and before the feed-forward network."""

    attention_norm: LayerNorm
    attention: SelfAttention
    feed_forward_norm: LayerNorm
    feed_forward: FeedForward

    @classmethod
    def from_clip_checkpoint(
        cls,
        checkpoint: Checkpoint,
        head_count: int,
        activation: Activation,
        epsilon: float,
    ) -> Self:
        """Read a layer with CLIP's tensor names, which SigLIP and X-CLIP share."""
        return cls(
            LayerNorm(checkpoint, "layer_norm1", epsilon),
            SelfAttention(checkpoint.select_module("self_attn"), head_count),
            LayerNorm(checkpoint, "layer_norm2", epsilon),
            FeedForward(checkpoint.select_module("mlp"), activation),
        )

    def __call__(self, states: Tensor, query_count: int | None = None) -> Tensor:
        """Return the outputs of the first `query_count` tokens of `states` (N, tokens, C)."""
        attended = self.attention(self.attention_norm(states), query_count)
        states = states[:, :query_count] + attended
        return states.add_(self.feed_forward(self.feed_forward_norm(states)))


class PatchEmbedding:
    """Normalization and a convolution over non-overlapping patches, as one matrix product."""

    def __init__(self, checkpoint: Checkpoint, processor_config: dict[str, Any]) -> None:
        weight, bias = checkpoint.read_parameters("patch_embedding")
        self._patch_size = weight.shape[-1]
        self._projection = Linear(weight.permute(0, 2, 3, 1).flatten(1), bias, checkpoint.dtype)
        self._mean, self._std = (
            255
            * torch.tensor(processor_config[key], device=checkpoint.device).repeat(
                self._patch_size**2
            )
            for key in ("image_mean", "image_std")
        )

    def __call__(self, images: Tensor) -> Tensor:
        """Return tokens (N, patches, C) for uint8 `images` (N, H, W, 3)."""
        count, height, width, _ = images.shape
        size = self._patch_size
        patches = images.reshape(count, height // size, size, width // size, size * 3)
        patches = patches.transpose(2, 3).reshape(count, -1, size * size * 3)
        return self._projection((patches - self._mean).div_(self._std))
