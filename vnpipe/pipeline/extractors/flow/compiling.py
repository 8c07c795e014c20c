"""Compiling the kernels with Numba, and caching them on disk."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast

from numba import njit
from numba.core.caching import FunctionCache


class _FastLoadCache(FunctionCache):
    """Loads a kernel without initializing Numba's compiler, which takes a third of a small job.

    This is valid only for code that calls no external function.
    """

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        return self._load_overload(signature, target_context)


def compile_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Return `function` as a cached kernel that releases the GIL."""
    # No reference counting: kernels allocate nothing, and counts are atomic operations in loops.
    kernel = njit(function, nogil=True, error_model="numpy", _nrt=False)
    with suppress(RuntimeError):  # no cache directory is writable: compile in each process instead
        kernel._cache = _FastLoadCache(function)
    return cast(Function, kernel)


def compile_inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Return `function` as a helper that is inlined into each kernel that calls it."""
    return cast(Function, njit(function, error_model="numpy", _nrt=False, forceinline=True))
