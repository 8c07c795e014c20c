"""ViolenceNet: 3D DenseNet -> multi-head self-attention -> bidirectional ConvLSTM -> classifier.

From Rendón-Segador, Álvarez-García, Enríquez and Deniz, Electronics 2021.
"""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from vnpipe.models.base import Batch, Network, choose_memory_format, pool_to_grid
from vnpipe.models.violencenet.inputs import PaperInputs, TunedInputs
from vnpipe.models.violencenet.stem import StemConvolution

GROWTH_RATE = 32
HEAD_COUNT, HEAD_SIZE = 6, 32
GRID_SIZE = 2  # the height and width to which the backbone's output is pooled

type Size3d = tuple[int, int, int]  # time, height, width


@dataclass(frozen=True)
class ViolenceNetArchitecture:
    stem_kernel: Size3d
    stem_stride: Size3d
    stem_pool: Size3d
    block_layer_counts: tuple[int, ...]
    lstm_filter_count: int
    # Shortcuts make a short schedule converge: dense blocks output all their layers, attention is
    # residual, and the classifier takes the LSTM's mean state instead of its last states.
    has_shortcuts: bool


class DenseBlock(nn.Module):
    """Outputs its last layer, or with `outputs_all_layers` its input and every layer."""

    def __init__(self, in_channels: int, layer_count: int, outputs_all_layers: bool) -> None:
        super().__init__()
        self.outputs_all_layers = outputs_all_layers
        skip_channels = in_channels if outputs_all_layers else 0
        widths = [skip_channels + count * GROWTH_RATE for count in range(1, layer_count + 1)]
        self.out_channels = widths[-1] if outputs_all_layers else GROWTH_RATE
        self.layers = nn.ModuleList(
            nn.Sequential(
                nn.BatchNorm3d(width),
                nn.Conv3d(width, GROWTH_RATE, 1),
                nn.ReLU(inplace=True),
                nn.BatchNorm3d(GROWTH_RATE),
                nn.Conv3d(GROWTH_RATE, GROWTH_RATE, 3, padding=1),
                nn.ReLU(inplace=True),
            )
            for width in [in_channels, *widths[:-1]]
        )

    def forward(self, x: Tensor) -> Tensor:
        outputs = [x] if self.outputs_all_layers else []
        for layer in self.layers:
            inputs = outputs or [x]
            outputs.append(layer(torch.cat(inputs, 1) if len(inputs) > 1 else inputs[0]))
        return torch.cat(outputs, 1) if self.outputs_all_layers else outputs[-1]


class DenseNet3d(nn.Sequential):
    def __init__(self, in_channels: int, architecture: ViolenceNetArchitecture) -> None:
        kernel, stride = architecture.stem_kernel, architecture.stem_stride
        time_padding, height_padding, width_padding = (
            (size - step + 1) // 2 for size, step in zip(kernel, stride, strict=True)
        )
        padding = time_padding, height_padding, width_padding
        super().__init__(
            StemConvolution(in_channels, GROWTH_RATE, kernel, stride, padding),
            nn.MaxPool3d(architecture.stem_pool, ceil_mode=True),
        )
        channels = GROWTH_RATE
        for block_number, layer_count in enumerate(architecture.block_layer_counts, start=1):
            self.append(block := DenseBlock(channels, layer_count, architecture.has_shortcuts))
            channels = block.out_channels
            if block_number < len(architecture.block_layer_counts):
                channels = channels // 2 + GROWTH_RATE // 2
                transition = nn.Conv3d(block.out_channels, channels, 1)
                self.extend([transition, nn.ReLU(inplace=True), SpatialAvgPool()])
        if architecture.has_shortcuts:
            self.append(nn.BatchNorm3d(channels))
        self.out_channels = channels


class SpatialAvgPool(nn.Module):
    """Average pooling by (1, 2, 2). A 1x1 map is unchanged."""

    def forward(self, x: Tensor) -> Tensor:
        # 2D pooling has faster kernels, and in channels-last format these views copy nothing.
        pooled = functional.avg_pool2d(x.transpose(1, 2).flatten(0, 1), 2, ceil_mode=True)
        return torch.unflatten(pooled, 0, (len(x), -1)).transpose(1, 2)


class SelfAttention(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.query_key_value = nn.Linear(channels, 3 * HEAD_COUNT * HEAD_SIZE)
        self.merge = nn.Linear(HEAD_COUNT * HEAD_SIZE, channels)

    def forward(self, tokens: Tensor) -> Tensor:
        projections = self.query_key_value(tokens).unflatten(2, (3, HEAD_COUNT, HEAD_SIZE))
        heads = functional.scaled_dot_product_attention(*projections.permute(2, 0, 3, 1, 4))
        output: Tensor = self.merge(heads.transpose(1, 2).flatten(2))
        return output


class BiConvLstm(nn.Module):
    """A bidirectional ConvLSTM with 1x1 kernels, which equals one LSTM applied to each cell."""

    def __init__(self, in_channels: int, filter_count: int) -> None:
        super().__init__()
        # A constant input channel supplies the equations' single bias. PyTorch would add two.
        self.lstm = nn.LSTM(
            in_channels + 1, filter_count, bias=False, batch_first=True, bidirectional=True
        )

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Map (B, T, cells, C) to the mean state (B, 2F) and the last states (B, cells * 2F)."""
        cell_sequences = functional.pad(x.transpose(1, 2).flatten(0, 1), (0, 1), value=1)
        states, (last_states, _) = self.lstm(cell_sequences)
        mean_state = states.reshape(len(x), -1, states.shape[-1]).mean(1)
        return mean_state, last_states.transpose(0, 1).reshape(len(x), -1)


class ViolenceNet(Network):
    def __init__(
        self,
        input_layer: PaperInputs | TunedInputs,
        architecture: ViolenceNetArchitecture,
        has_attention: bool,
    ) -> None:
        super().__init__()
        self.has_shortcuts = architecture.has_shortcuts
        self.input_layer = input_layer
        self.backbone = DenseNet3d(input_layer.out_channels, architecture)
        self.attention = SelfAttention(self.backbone.out_channels) if has_attention else None
        self.recurrent = BiConvLstm(self.backbone.out_channels, architecture.lstm_filter_count)
        state_count = 1 if self.has_shortcuts else GRID_SIZE**2
        widths = [2 * architecture.lstm_filter_count * state_count, 1024, 128, 16]
        self.classifier = nn.Sequential(
            nn.Dropout(0.2 if self.has_shortcuts else 0),
            *(layer for sizes in pairwise(widths) for layer in (nn.Linear(*sizes), nn.ReLU())),
            nn.Linear(widths[-1], 2),
        )

    def forward(self, batch: Batch) -> Tensor:
        clips = self.input_layer(batch)
        clips = clips.contiguous(memory_format=choose_memory_format(clips))
        maps = pool_to_grid(self.backbone(clips), GRID_SIZE)
        tokens = maps.flatten(2).transpose(1, 2)  # one per time step and grid cell
        if self.attention is not None:
            attention_output = self.attention(tokens)
            tokens = tokens + attention_output if self.has_shortcuts else attention_output
        mean_state, last_states = self.recurrent(tokens.unflatten(1, (-1, GRID_SIZE**2)))
        logits: Tensor = self.classifier(mean_state if self.has_shortcuts else last_states)
        return logits


class PaperViolenceNet(ViolenceNet):
    """ViolenceNet with the loss and the weight initialization of the authors' Keras model."""

    def __init__(
        self, input_layer: PaperInputs, architecture: ViolenceNetArchitecture, has_attention: bool
    ) -> None:
        super().__init__(input_layer, architecture, has_attention)
        for layer in self.modules():
            if isinstance(layer, nn.Conv3d | nn.Linear):
                nn.init.xavier_uniform_(layer.weight)
                nn.init.zeros_(layer.get_parameter("bias"))

    def compute_classification_losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        targets = functional.one_hot(labels, 2).float()
        losses = functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")
        return losses.mean(1)
