"""X-CLIP's video tower: a frame encoder with messages between frames, then a temporal layer."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from vnpipe.pipeline.extractors.encoders.towers.layers import (
    Checkpoint,
    LayerNorm,
    PatchEmbedding,
    SelfAttention,
    TransformerLayer,
)

_EPSILON = 1e-5


class _DistinctFrames:
    """The frames that differ from their predecessor. Sampling a short snippet repeats some.

    Equal frames of one step have equal states in the frame encoder, so it computes them once.
    """

    def __init__(self, frames: Tensor) -> None:
        is_distinct = frames.new_ones(frames.shape[:2], dtype=torch.bool)
        is_distinct[:, 1:] = (frames[:, 1:] != frames[:, :-1]).flatten(2).any(2)
        self._indices = is_distinct.nonzero(as_tuple=True)
        self.inverse_indices = is_distinct.flatten().cumsum(0).view_as(is_distinct) - 1

    def select_rows(self, values: Tensor) -> Tensor:
        """Return (distinct frames, ...) for `values` (steps, frames, ...)."""
        return values[self._indices]


class _CrossFrameLayer:
    """A transformer layer in which each frame also attends to a message from the other frames."""

    def __init__(self, checkpoint: Checkpoint, head_count: int) -> None:
        self._message = checkpoint.read_linear("message_fc")
        self._message_norm = LayerNorm(checkpoint, "message_ln", _EPSILON)
        self._message_attention = SelfAttention(
            checkpoint.select_module("message_attn"), head_count
        )
        self._layer = TransformerLayer.from_clip_checkpoint(
            checkpoint, head_count, "quick_gelu", _EPSILON
        )

    def __call__(self, states: Tensor, frames: _DistinctFrames, query_count: int) -> Tensor:
        messages = self._message(states[:, 0]).float()[frames.inverse_indices]
        messages = messages + self._message_attention(self._message_norm(messages))
        return self._layer(
            torch.cat([states, frames.select_rows(messages)[:, None]], 1), query_count
        )


class XclipTower:
    def __init__(
        self, checkpoint: Checkpoint, config: dict[str, Any], processor_config: dict[str, Any]
    ) -> None:
        vision = checkpoint.select_module("vision_model")
        self._patches = PatchEmbedding(vision.select_module("embeddings"), processor_config)
        self._class_token = vision.read_tensor("embeddings.class_embedding")
        self._positions = vision.read_tensor("embeddings.position_embedding.weight")
        self._first_norm = LayerNorm(vision, "pre_layernorm", _EPSILON)
        self._layers = [
            _CrossFrameLayer(
                vision.select_module(f"encoder.layers.{index}"), config["num_attention_heads"]
            )
            for index in range(config["num_hidden_layers"])
        ]
        self._final_norm = LayerNorm(vision, "post_layernorm", _EPSILON)
        self._projection = checkpoint.read_linear("visual_projection")
        self._frame_positions = checkpoint.read_tensor("mit.position_embedding")
        self._temporal_layers = [
            TransformerLayer.from_clip_checkpoint(
                checkpoint.select_module(f"mit.encoder.layers.{index}"),
                config["mit_num_attention_heads"],
                "quick_gelu",
                _EPSILON,
            )
            for index in range(config["mit_num_hidden_layers"])
        ]

    def __call__(self, frames: Tensor) -> Tensor:
        """Return `get_video_features` (steps, C) for uint8 `frames` (steps, frames, H, W, 3).

        With fewer frames than the model was trained on, their position embeddings are interpolated.
        """
        frame_count, distinct = frames.shape[1], _DistinctFrames(frames)
        patches = self._patches(distinct.select_rows(frames)).float()
        class_tokens = self._class_token.expand(len(patches), 1, -1)
        states = self._first_norm(torch.cat([class_tokens, patches], 1) + self._positions)
        for layer in self._layers:  # only the class token of the last layer is used
            states = layer(states, distinct, 1 if layer is self._layers[-1] else states.shape[1])
        embeddings = self._projection(self._final_norm(states)).float()
        embeddings = embeddings[distinct.inverse_indices, 0]
        states = (
            embeddings
            + functional.interpolate(self._frame_positions.mT, frame_count, mode="linear").mT
        )
        for temporal_layer in self._temporal_layers:
            states = temporal_layer(states)
        return (states + embeddings).mean(1)
