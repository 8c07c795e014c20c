"""One optimizer step: mixed precision, gradient accumulation and graph capture."""

import math
from typing import Any

import torch
from torch import Tensor

from vnpipe.errors import VnpipeError
from vnpipe.execution.cuda_graphs import GraphCache
from vnpipe.execution.devices import Device, get_host_memory_bytes
from vnpipe.models.base import Batch, Network
from vnpipe.models.schedule import Schedule
from vnpipe.trainers.data.loader import split_evenly

_MEMORY_HEADROOM = 3  # a multiple of the saved activations, to cover gradients and workspace


class Optimizer:
    """AdamW for one network. A step never synchronizes with the host."""

    def __init__(self, network: Network, schedule: Schedule, device: Device) -> None:
        self._network, self._device, self._graphs = network, device, GraphCache()
        self._adamw = torch.optim.AdamW(
            network.parameters(),
            torch.tensor(schedule.lr, device=device.torch_device),  # updatable in a captured graph
            weight_decay=schedule.weight_decay,
            fused=True,
            capturable=device.is_cuda,
        )
        is_float16 = device.precision == torch.float16
        self._scaler = torch.GradScaler(device.torch_device.type, enabled=is_float16)
        self.micro_batch_size = 0  # clips in one forward pass; set by the first step

    def run_step(self, batch: Batch, labels: Tensor, class_weights: Tensor, lr: float) -> Tensor:
        """Update the network, and return the batch's [summed loss, correct prediction count]."""
        self._adamw.param_groups[0]["lr"].fill_(lr)
        self.micro_batch_size = self.micro_batch_size or self._estimate_micro_batch_size(batch)
        inputs = {**batch, "label": labels, "class_weight": class_weights}
        while True:
            try:
                return self._graphs.run_function(self._update_weights, inputs)
            except torch.OutOfMemoryError:
                if (failed_size := min(self.micro_batch_size, len(labels))) == 1:
                    raise VnpipeError(
                        f"One clip does not fit in the free memory of {self._device}. "
                        "Use a smaller --size, or another --device."
                    ) from None
            self.micro_batch_size = math.ceil(failed_size / 2)
            self.release_memory()

    def release_memory(self) -> None:
        self._adamw.zero_grad()
        self._graphs = GraphCache()

    def get_state(self) -> tuple[dict[int, dict[str, Tensor]], dict[str, Any]]:
        """Return each parameter's moments by index, and the state that is not tensors."""
        scalars = {"micro_batch_size": self.micro_batch_size, "scaler": self._scaler.state_dict()}
        return self._adamw.state_dict()["state"], scalars

    def load_state(self, moments: dict[int, dict[str, Tensor]], scalars: dict[str, Any]) -> None:
        """Restore what `get_state` returned, possibly on another device."""
        self._adamw.load_state_dict({**self._adamw.state_dict(), "state": moments})
        for parameter, state in self._adamw.state.items():
            for name in "exp_avg", "exp_avg_sq":  # the fused kernel needs the parameter's strides
                state[name] = torch.empty_like(parameter).copy_(state[name])
        self.micro_batch_size = scalars.get("micro_batch_size", 0)
        if scalars.get("scaler"):
            self._scaler.load_state_dict(scalars["scaler"])

    def _update_weights(self, inputs: Batch) -> Tensor:
        self._adamw.zero_grad()
        clip_count, totals = len(inputs["label"]), []
        for batch_slice in split_evenly(clip_count, self.micro_batch_size):
            batch = {name: values[batch_slice] for name, values in inputs.items()}
            labels, class_weights = batch.pop("label"), batch.pop("class_weight")
            with self._device.autocast():
                logits, losses = self._network.compute_losses(batch, labels, class_weights)
            self._scaler.scale(losses.sum() / clip_count).backward()
            totals.append(torch.stack([losses.detach().sum(), (logits.argmax(1) == labels).sum()]))
        self._scaler.step(self._adamw)
        self._scaler.update()
        return torch.stack(totals).sum(0)

    def _estimate_micro_batch_size(self, batch: Batch) -> int:
        """Return how many clips fit in one forward and backward pass.

        CUDA needs no estimate, because `run_step` catches its out-of-memory error. When host memory
        is exhausted, the operating system kills the process instead.
        """
        if self._device.is_cuda:
            return 1 << 20
        saved_bytes = 0

        def count_bytes(tensor: Tensor) -> Tensor:
            nonlocal saved_bytes
            saved_bytes += 0 if tensor.is_leaf and tensor.requires_grad else tensor.nbytes
            return tensor.detach()

        self._network.eval()  # so that running statistics and the RNG state are unchanged
        with (
            torch.autograd.graph.saved_tensors_hooks(count_bytes, lambda tensor: tensor),
            self._device.autocast(),
        ):
            self._network({name: values[:1] for name, values in batch.items()})
        self._network.train()
        return max(1, get_host_memory_bytes() // 2 // (_MEMORY_HEADROOM * saved_bytes + 1))
