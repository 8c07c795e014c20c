"""CUDA graphs: a function's kernels, captured once and replayed with a single launch."""

import os
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

type TensorFunction = Callable[[dict[str, Tensor]], Tensor]

# Eager calls create the optimizer's state and the libraries' workspaces, which capture cannot.
_EAGER_CALL_COUNT = 2


@dataclass(frozen=True)
class _CapturedGraph:
    graph: torch.cuda.CUDAGraph
    inputs: dict[str, Tensor]
    output: Tensor

    def run_graph(self, inputs: Mapping[str, Tensor]) -> Tensor:
        for name, values in inputs.items():
            self.inputs[name].copy_(values)
        self.graph.replay()
        return self.output.clone()


class GraphCache:
    """One function's graphs, by input shapes and autocast state. Not thread-safe."""

    def __init__(self) -> None:
        self._is_enabled = os.environ.get("VNPIPE_CUDA_GRAPHS") == "1"
        self._graphs: dict[Hashable, _CapturedGraph] = {}
        self._call_counts = Counter[Hashable]()

    def run_function(self, function: TensorFunction, inputs: dict[str, Tensor]) -> Tensor:
        """Return `function(inputs)`, which must not synchronize with the host.

        The function is not stored: a reference cycle would delay freeing the graphs' memory.
        """
        if not (self._is_enabled and next(iter(inputs.values())).is_cuda):
            return function(inputs)
        key = torch.is_autocast_enabled("cuda"), *(values.shape for values in inputs.values())
        if key not in self._graphs:
            self._call_counts[key] += 1
            if self._call_counts[key] <= _EAGER_CALL_COUNT:
                return self._run_eagerly(function, inputs)
            self._graphs[key] = self._record_graph(function, inputs)
        return self._graphs[key].run_graph(inputs)

    @cached_property
    def _stream(self) -> torch.cuda.Stream:
        """Capture cannot use the default stream, and workspaces belong to one stream."""
        return torch.cuda.Stream()

    def _run_eagerly(self, function: TensorFunction, inputs: dict[str, Tensor]) -> Tensor:
        self._stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self._stream):
                return function(inputs)
        finally:
            torch.cuda.current_stream().wait_stream(self._stream)

    def _record_graph(self, function: TensorFunction, inputs: dict[str, Tensor]) -> _CapturedGraph:
        graph = torch.cuda.CUDAGraph()
        static_inputs = {name: values.clone() for name, values in inputs.items()}
        # Replays never overlap and outputs are cloned, so the graphs can share their memory.
        pool = next((entry.graph.pool() for entry in self._graphs.values()), None)
        # "thread_local" lets the loader's threads allocate and copy during the capture.
        with torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"):
            output = function(static_inputs)
        return _CapturedGraph(graph, static_inputs, output)
