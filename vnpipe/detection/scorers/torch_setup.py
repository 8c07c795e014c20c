"""PyTorch's device and thread count for scoring. Importing this module imports PyTorch."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from vnpipe.detection.options import DetectionOptions
from vnpipe.execution.devices import Device

_default_count_lock = threading.Lock()


def choose_device(options: DetectionOptions) -> Device:
    device = Device.from_name(options.device_name)
    if device.cuda_error:
        options.console.print_message(f"Not using the GPU. CUDA does not work: {device.cuda_error}")
    return device


def set_local_thread_count(thread_count: int) -> None:
    """Set PyTorch's thread count for the calling thread alone.

    OpenMP keeps a count for each thread, but `set_num_threads` also replaces the process-wide
    default, which a thread reads on its first use of PyTorch. A temporary thread restores that.
    """
    with _default_count_lock:
        if torch.get_num_threads() == thread_count:
            return
        with ThreadPoolExecutor(1) as temporary_thread:
            default_count = temporary_thread.submit(torch.get_num_threads).result()
            torch.set_num_threads(thread_count)
            temporary_thread.submit(torch.set_num_threads, default_count).result()
