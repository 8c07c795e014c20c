"""SigLIP's image tower. SigLIP 2 has the same architecture at a fixed resolution."""

from typing import Any

from torch import Tensor
from torch.nn import functional

from vnpipe.pipeline.extractors.encoders.towers.layers import (
    Activation,
    Checkpoint,
    FeedForward,
    LayerNorm,
    Linear,
    PatchEmbedding,
    TransformerLayer,
    compute_attention,
)

_EPSILON = 1e-6
# The model was trained with the tanh approximation, which is within 0.0005 but slower on a CPU.
_ACTIVATION: Activation = "gelu"
_DEFAULT_CONFIG = {"num_hidden_layers": 12, "num_attention_heads": 12}  # config.json omits these


class SiglipTower:
    def __init__(
        self, checkpoint: Checkpoint, config: dict[str, Any], processor_config: dict[str, Any]
    ) -> None:
        config, checkpoint = _DEFAULT_CONFIG | config, checkpoint.select_module("vision_model")
        self._head_count = config["num_attention_heads"]
        self._patches = PatchEmbedding(checkpoint.select_module("embeddings"), processor_config)
        self._positions = checkpoint.read_tensor("embeddings.position_embedding.weight")
        self._layers = [
            TransformerLayer.from_clip_checkpoint(
                checkpoint.select_module(f"encoder.layers.{index}"),
                self._head_count,
                _ACTIVATION,
                _EPSILON,
            )
            for index in range(config["num_hidden_layers"])
        ]
        self._final_norm = LayerNorm(checkpoint, "post_layernorm", _EPSILON)

        head, width = checkpoint.select_module("head"), self._positions.shape[1]
        weight = head.read_tensor("attention.in_proj_weight")
        bias = head.read_tensor("attention.in_proj_bias")
        query = functional.linear(head.read_tensor("probe"), weight[:width], bias[:width])
        self._pooling_query = query.to(head.dtype)
        self._pooling_key_value = Linear(weight[width:], bias[width:], head.dtype)
        self._pooling_output = head.read_linear("attention.out_proj")
        self._pooling_norm = LayerNorm(head, "layernorm", _EPSILON)
        self._pooling_feed_forward = FeedForward(head.select_module("mlp"), _ACTIVATION)

    def __call__(self, frames: Tensor) -> Tensor:
        """Return `get_image_features` (steps, C) for uint8 `frames` (steps, 1, H, W, 3)."""
        states = self._patches(frames[:, 0]) + self._positions
        for layer in self._layers:
            states = layer(states)
        keys, values = self._pooling_key_value(self._final_norm(states)).chunk(2, dim=-1)
        queries = self._pooling_query.repeat(len(states), 1, 1)
        pooled = self._pooling_output(compute_attention(queries, keys, values, self._head_count))
        return (pooled.float() + self._pooling_feed_forward(self._pooling_norm(pooled)))[:, 0]
