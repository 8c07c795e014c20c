"""The device that a model runs on: its selection, training precision and backend settings."""

import os
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from vnpipe.errors import InputError
from vnpipe.execution.threads import count_usable_cores
from vnpipe.execution.worker_placement import DEVICE_VARIABLE

_NATIVE_BFLOAT16_CAPABILITY = (8, 0)
_HOST_CACHE_BYTES = 256 << 20  # above this, the page cache is as fast and can be reclaimed


@dataclass(frozen=True)
class Device:
    torch_device: torch.device
    precision: torch.dtype  # of training; final scores are always float32
    cuda_error: str = ""  # why CUDA is unusable, on a machine that has a GPU

    @classmethod
    def from_name(cls, name: str | None) -> Self:
        """Return the device `name`, such as `cuda:1`. For None, return the fastest usable one.

        In a worker, the device that the executor assigned replaces None and any CUDA index.
        """
        if name is None or name.lower().startswith("cuda"):
            name = os.environ.get(DEVICE_VARIABLE) or name
        kind, _, index = (name or "").lower().partition(":")
        cuda_count, cuda_error = (0, "") if kind in ("cpu", "mps") else _count_cuda_devices()
        device_counts = {
            "cuda": cuda_count,
            "mps": int(torch.backends.mps.is_available()),
            "cpu": 1,
        }
        available_kinds = [kind for kind, count in device_counts.items() if count]
        kind = kind or available_kinds[0]
        if not (index or "0").isdecimal() or int(index or 0) >= device_counts.get(kind, 0):
            names = [f"cuda:{n}" for n in range(cuda_count)]
            names += available_kinds[bool(cuda_count) :]
            reason = f" CUDA does not work: {cuda_error}" if cuda_error else ""
            raise InputError(f"There is no device {name} here, only {', '.join(names)}.{reason}")
        if kind == "cuda":  # with an index, since each thread has its own current device
            device = torch.device(kind, int(index) if index else torch.cuda.current_device())
        else:
            device = torch.device(kind)
        return cls(device, _choose_precision(device), cuda_error)

    def __str__(self) -> str:
        name = torch.cuda.get_device_name(self.torch_device) if self.is_cuda else self.torch_device
        reason = f" (CUDA does not work: {self.cuda_error})" if self.cuda_error else ""
        return f"{name} in {self.precision_name}{reason}"

    @property
    def precision_name(self) -> str:
        return str(self.precision).removeprefix("torch.")

    @property
    def is_cuda(self) -> bool:
        return self.torch_device.type == "cuda"

    @property
    def is_cpu(self) -> bool:
        return self.torch_device.type == "cpu"

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Apply this device's backend settings, and restore the caller's afterwards."""
        with ExitStack() as stack:
            if self.is_cuda:
                stack.enter_context(torch.cuda.device(self.torch_device))
                stack.enter_context(_CUDA_SETTINGS)
            # PyTorch ignores a container's CPU quota.
            if (thread_count := torch.get_num_threads()) > (core_count := count_usable_cores()):
                stack.callback(torch.set_num_threads, thread_count)
                torch.set_num_threads(core_count)
            yield

    @contextmanager
    def use_seed(self, seed: Sequence[int]) -> Iterator[None]:
        """Seed the CPU's generator and this device's, and restore the caller's afterwards."""
        seed_value, device = (
            int(np.random.SeedSequence(seed).generate_state(1)[0]),
            self.torch_device,
        )
        with torch.random.fork_rng([] if self.is_cpu else [device], device_type=device.type):
            torch.default_generator.manual_seed(seed_value)
            if self.is_cuda:
                torch.cuda.default_generators[device.index].manual_seed(seed_value)
            elif not self.is_cpu:
                torch.mps.manual_seed(seed_value)
            yield

    def autocast(self) -> AbstractContextManager[Any]:
        is_mixed = self.precision != torch.float32
        # A CUDA graph would keep reading a cached cast after the weights have changed.
        return torch.autocast(
            self.torch_device.type,
            self.precision if is_mixed else None,
            enabled=is_mixed,
            cache_enabled=False,
        )

    def get_cache_budget(self) -> int:
        """Return the maximum size of the clip cache on the device, in bytes."""
        if not self.is_cuda:
            return _HOST_CACHE_BYTES
        unused_bytes = torch.cuda.memory_reserved(self.torch_device) - torch.cuda.memory_allocated(
            self.torch_device
        )
        return (torch.cuda.mem_get_info(self.torch_device)[0] + unused_bytes) // 2


def get_host_memory_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


class _CudaSettings:
    """IEEE float32 and deterministic kernels. The settings are global, so uses are counted."""

    def __init__(self) -> None:
        self._lock, self._use_count, self._exit_stack = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        cudnn: Any = torch.backends.cudnn
        settings = [
            (cudnn.conv, "fp32_precision", "ieee"),
            (cudnn.rnn, "fp32_precision", "ieee"),
            (torch.backends.cuda.matmul, "fp32_precision", "ieee"),
            (cudnn, "benchmark", False),
            (cudnn, "deterministic", True),
        ]
        with self._lock:
            self._use_count += 1
            if self._use_count == 1:
                for backend, name, value in settings:
                    self._exit_stack.callback(setattr, backend, name, getattr(backend, name))
                    setattr(backend, name, value)

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._use_count -= 1
            if not self._use_count:
                self._exit_stack.close()


_CUDA_SETTINGS = _CudaSettings()


def _count_cuda_devices() -> tuple[int, str]:
    """Return the number of usable GPUs, and the reason if there is a GPU but it is unusable."""
    with warnings.catch_warnings(record=True, action="always") as caught_warnings:
        try:
            # `device_count` alone queries NVML, which also counts GPUs whose driver is too old.
            if torch.cuda.is_available():
                torch.ones(1, device="cuda").item()  # fails if PyTorch has no kernels for it
                return torch.cuda.device_count(), ""
            reason = str(caught_warnings[0].message) if caught_warnings else ""
        except RuntimeError as error:
            reason = str(error)
    return 0, reason.strip().partition("\n")[0].partition(". ")[0]


def _choose_precision(device: torch.device) -> torch.dtype:
    """Return half precision only if it is native. Emulation is slower than float32."""
    if device.type == "cuda":
        has_bfloat16 = torch.cuda.get_device_capability(device) >= _NATIVE_BFLOAT16_CAPABILITY
        return torch.bfloat16 if has_bfloat16 else torch.float16
    if device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16"):
        return torch.bfloat16
    return torch.float32
