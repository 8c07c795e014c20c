"""Input layers, which convert a batch's integers to floats (B, C, T, H, W) on the device."""

import torch
from torch import Tensor, nn

from vnpipe.models.base import Batch
from vnpipe.models.violencenet.augmentation import augment_views
from vnpipe.models.violencenet.preprocessing import INPUT_CHANNEL_COUNTS

_TYPICAL_SPEED = 25 / 224  # frame widths per second: one pixel per frame at 224 pixels and 25 fps
_TYPICAL_CHANGE_RATE = 8 * 25  # gray levels per second
_BRIGHTNESS_JITTER, _COLOR_JITTER = 0.3, 0.1


class PaperInputs(nn.Module):
    """Converts each input to an RGB image."""

    def __init__(self, inputs: tuple[str, ...]) -> None:
        super().__init__()
        self.inputs = inputs
        self.out_channels = 3 * len(inputs)

    def forward(self, batch: Batch) -> Tensor:
        images = [
            convert_flow_to_rgb(batch[name].float()) if name == "flow" else batch[name] / 255
            for name in self.inputs
        ]
        return torch.cat(images, 2).transpose(1, 2)


class TunedInputs(nn.Module):
    """Augments the inputs in training, and compresses the range of motion.

    Motion is measured per second and per frame width, so it is independent of frame rate and size.
    """

    def __init__(self, inputs: tuple[str, ...]) -> None:
        super().__init__()
        self.inputs = inputs
        self.out_channels = sum(INPUT_CHANNEL_COUNTS[name] for name in inputs)

    def forward(self, batch: Batch) -> Tensor:
        step_seconds = batch["step_seconds"].view(-1, 1, 1, 1, 1)
        flow_units = batch["flow_units_per_width"].view(-1, 1, 1, 1, 1)
        gain = _sample_color_gains(step_seconds) if self.training else 1.0
        if self.training:
            batch = augment_views({name: batch[name] for name in self.inputs})
        channels = []
        if "flow" in self.inputs:
            velocity = batch["flow"] / (flow_units * step_seconds * _TYPICAL_SPEED)
            channels.append(_compress_range(velocity))
        if "pseudo_flow" in self.inputs:
            change_rate = batch["pseudo_flow"] * (gain / (step_seconds * _TYPICAL_CHANGE_RATE))
            channels.append(_compress_range(change_rate))
        if "rgb" in self.inputs:
            channels.append(batch["rgb"] * (gain / 64) - 2)
        return torch.cat(channels, 2).transpose(1, 2)


def convert_flow_to_rgb(flow: Tensor) -> Tensor:
    """Return the paper's visualization (..., 3, H, W), from 0 to 1, of `flow` (..., 2, H, W).

    In HSV, the hue is the direction, and the value is the magnitude, min-max normalized per frame.
    """
    dx, dy = torch.split(flow, 1, dim=-3)
    magnitude = torch.sqrt(dx * dx + dy * dy)  # ONNX has no hypot
    above_min = magnitude - magnitude.amin((-2, -1), keepdim=True)
    value = above_min / above_min.amax((-2, -1), keepdim=True).clamp(min=1e-6)
    hue = torch.atan2(dy, dx) * (3 / torch.pi)  # in sectors of 60 degrees
    sectors = torch.cat([hue + offset for offset in (5, 3, 1)], dim=-3) % 6
    return value * (1 - torch.minimum(sectors, 4 - sectors).clamp(0, 1))


def _sample_color_gains(like: Tensor) -> Tensor:
    """Return random RGB gains (B, 1, 3, 1, 1), for the batch size and the device of `like`."""
    noise = torch.rand(len(like), 1, 4, 1, 1, device=like.device) * 2 - 1
    return torch.exp(noise[:, :, :1] * _BRIGHTNESS_JITTER + noise[:, :, 1:] * _COLOR_JITTER)


def _compress_range(x: Tensor) -> Tensor:
    """Return sign(x) * log(1 + |x|). It resembles asinh, which has no fast CPU kernel."""
    return x.abs().log1p_().mul_(x.sign())
