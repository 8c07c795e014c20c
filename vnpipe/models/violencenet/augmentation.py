"""Random shifts, mirroring and time reversal of a batch (B, T, C, H, W), on its device."""

import torch
from torch import Tensor

from vnpipe.models.base import Batch
from vnpipe.models.violencenet.preprocessing import MOTION_INPUTS

_MAX_SHIFT_FRACTION = 1 / 7


def augment_views(views: Batch) -> Batch:
    """Apply an independent random transform to each view, the same for all of its inputs."""
    first_input = next(iter(views.values()))
    max_shift = round(first_input.shape[-1] * _MAX_SHIFT_FRACTION)
    shifts = torch.randint(
        -max_shift, max_shift + 1, (len(first_input), 2), device=first_input.device
    )
    is_mirrored, is_reversed = torch.rand(2, len(first_input), device=first_input.device) < 0.5
    return transform_views(views, shifts, is_mirrored, is_reversed)


def transform_views(
    views: Batch, shifts: Tensor, is_mirrored: Tensor, is_reversed: Tensor
) -> Batch:
    """Roll each view by `shifts` (B, 2), down and right, then mirror and reverse it as flagged.

    Views are rolled, not cropped: a network trained on crops is less accurate on whole frames.
    """
    view_count, step_count, _, size, _ = next(iter(views.values())).shape
    positions = torch.arange(size, device=shifts.device)
    rows, columns = ((positions - shifts.T[..., None]) % size).unbind()
    columns = torch.where(is_mirrored[:, None], columns.flip(1), columns)
    pixel_indices = (size * rows[:, :, None] + columns[:, None]).view(view_count, 1, 1, -1)
    step_indices = torch.arange(view_count * step_count, device=shifts.device).view(view_count, -1)
    step_indices = torch.where(is_reversed[:, None], step_indices.flip(1), step_indices).flatten()

    transformed = {}
    for name, values in views.items():
        planes = values.flatten(0, 1).index_select(0, step_indices).view(*values.shape[:3], -1)
        planes = planes.gather(3, pixel_indices.expand_as(planes))
        if name in MOTION_INPUTS:
            planes *= _to_signs(is_reversed).view(-1, 1, 1, 1)
        if name == "flow":
            planes[:, :, 0] *= _to_signs(is_mirrored).view(-1, 1, 1)
        transformed[name] = planes.view_as(values)
    return transformed


def _to_signs(is_negated: Tensor) -> Tensor:
    return 1 - 2 * is_negated.to(torch.int16)
