"""Running a network on batches of steps, on any device."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vnpipe.errors import VnpipeError
from vnpipe.execution.devices import Device
from vnpipe.execution.process.allocator import retain_freed_blocks
from vnpipe.execution.process.watchdog import send_heartbeat
from vnpipe.execution.worker_placement import get_worker_thread_count, is_worker_process

type Network = Callable[[Tensor], Tensor]  # from (steps, ...) to (steps, C)


class BatchRunner:
    """A function from a batch of steps to their embeddings, which splits the batch into chunks.

    On a CPU, chunks have a fixed size and each runs on one of the worker's threads, so the values
    do not depend on the number of threads. On a GPU, the size is halved when memory runs out.
    """

    def __init__(self, network: Network, device: Device, chunk_size: int) -> None:
        self._network, self._device, self._chunk_size = network, device, chunk_size
        if is_worker_process():
            retain_freed_blocks()
        thread_count = get_worker_thread_count() if device.is_cpu else 1
        self._map_chunks = ThreadPoolExecutor(thread_count).map if thread_count > 1 else map

    def __call__(self, batch: NDArray[Any]) -> NDArray[np.float32]:
        with self._device.activate():
            while True:
                size = min(self._chunk_size, len(batch))
                try:
                    return self._encode_chunks(np.split(batch, range(size, len(batch), size)))
                except torch.OutOfMemoryError:
                    if size == 1:
                        raise VnpipeError(
                            f"{self._device.torch_device} has too little free memory for one step "
                            "of the encoder. Lower --workers, or pass --device cpu."
                        ) from None
                    self._chunk_size = size // 2
                torch.cuda.empty_cache()  # here, the traceback no longer holds the tensors

    def _encode_chunks(self, chunks: list[NDArray[Any]]) -> NDArray[np.float32]:
        embeddings = []
        for values in self._map_chunks(self._encode_chunk, chunks):
            embeddings.append(values)
            send_heartbeat()
        return np.concatenate(embeddings)

    def _encode_chunk(self, chunk: NDArray[Any]) -> NDArray[np.float32]:
        device = self._device.torch_device
        inputs = torch.from_numpy(np.require(chunk, requirements=["C", "W"]))
        if self._device.is_cuda:
            inputs = inputs.pin_memory()
        with torch.inference_mode(), torch.autocast(device.type, enabled=False):
            outputs = self._network(inputs.to(device, non_blocking=self._device.is_cuda))
            embeddings: NDArray[np.float32] = outputs.float().cpu().numpy()
        return embeddings
