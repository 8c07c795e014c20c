"""The backbone's first convolution."""

from torch import Tensor, nn
from torch.nn import functional

_CHANNEL_ALIGNMENT = 8  # tensor cores need a multiple of this channel count


class StemConvolution(nn.Conv3d):
    """A convolution of spatial stride 2. It avoids CUDA's slow kernels for few input channels."""

    def forward(self, clips: Tensor) -> Tensor:
        if clips.is_cuda and self.in_channels % _CHANNEL_ALIGNMENT:
            return self.apply_folded_convolution(clips)
        return super().forward(clips)

    def apply_folded_convolution(self, clips: Tensor) -> Tensor:
        """Return the same result by space-to-depth: 2x2 pixels become channels, at stride 1."""
        time_padding, padding, _ = map(int, self.padding)
        output_size = (clips.shape[-1] + 2 * padding - self.kernel_size[-1]) // 2 + 1
        output = functional.conv3d(
            _pack_pixel_blocks(clips, padding),
            _pack_pixel_blocks(self.weight, 0),
            self.bias,
            stride=(self.stride[0], 1, 1),
            padding=(time_padding, 0, 0),
        )
        return output[..., :output_size, :output_size]


def _pack_pixel_blocks(values: Tensor, padding: int) -> Tensor:
    """Pad square (N, C, T, H, H), and fold it to channels-last (N, 4C or more, T, H/2, H/2)."""
    edge_padding = padding, padding + values.shape[-1] % 2
    pixels = functional.pad(values.movedim(1, -1), (0, 0, *edge_padding, *edge_padding))
    blocks = pixels.unflatten(3, (-1, 2)).unflatten(2, (-1, 2)).transpose(3, 4).flatten(4)
    return functional.pad(blocks, (0, -blocks.shape[-1] % _CHANNEL_ALIGNMENT)).movedim(-1, 1)
