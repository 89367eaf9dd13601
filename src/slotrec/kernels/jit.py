"""The `kernel` decorator: a Python function compiled by Numba, cached on disk, and run without the GIL.

A kernel's annotations are its Numba signature, so it is compiled once, can be loaded before any clock starts, and
refuses arrays of another type or layout. Kernels allocate nothing and check no bounds: their Python callers do both.
"""

import gc
import inspect
import logging
import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property
from typing import Annotated, Any, Generic, ParamSpec, TypeVar, cast

import numba
import numpy as np
from numba.extending import register_jitable
from numpy.typing import NDArray

from slotrec.kernels.cache import KernelCache

U8 = Annotated[NDArray[np.uint8], numba.uint8[::1]]
I32 = Annotated[NDArray[np.int32], numba.int32[::1]]
I64 = Annotated[NDArray[np.int64], numba.int64[::1]]
F32 = Annotated[NDArray[np.float32], numba.float32[::1]]
F64 = Annotated[NDArray[np.float64], numba.float64[::1]]
# The Read types also accept read-only arrays, such as Arrow's.
ReadU8 = Annotated[NDArray[np.uint8], numba.types.Array(numba.uint8, 1, "C", readonly=True)]
ReadI32 = Annotated[NDArray[np.int32], numba.types.Array(numba.int32, 1, "C", readonly=True)]
ReadI64 = Annotated[NDArray[np.int64], numba.types.Array(numba.int64, 1, "C", readonly=True)]
ReadF32 = Annotated[NDArray[np.float32], numba.types.Array(numba.float32, 1, "C", readonly=True)]
ReadF64 = Annotated[NDArray[np.float64], numba.types.Array(numba.float64, 1, "C", readonly=True)]
ReadF32x2 = Annotated[NDArray[np.float32], numba.types.Array(numba.float32, 2, "C", readonly=True)]
I32x2 = Annotated[NDArray[np.int32], numba.int32[:, ::1]]
I64x2 = Annotated[NDArray[np.int64], numba.int64[:, ::1]]
F32x2 = Annotated[NDArray[np.float32], numba.float32[:, ::1]]
F64x2 = Annotated[NDArray[np.float64], numba.float64[:, ::1]]
F32x3 = Annotated[NDArray[np.float32], numba.float32[:, :, ::1]]

_SCALARS = {int: numba.int64, float: numba.float32, bool: numba.boolean}
# Without reference counting (_nrt), passing an array to a helper costs nothing.
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}

P = ParamSpec("P")
R = TypeVar("R")
log = logging.getLogger("slotrec")

_thread_buffers = threading.local()


class Kernel(Generic[P, R]):
    """A function that Numba compiles, or loads from its cache, on first use."""

    def __init__(self, function: Callable[P, R]) -> None:
        self._function = function

    @cached_property
    def cache(self) -> KernelCache | None:
        try:
            return KernelCache(self._function)
        except RuntimeError:  # no cache folder is writable
            log.debug("Compiling %s without a cache.", self._function.__name__)
            return None

    @cached_property
    def compiled(self) -> Callable[P, R]:
        annotations = (parameter.annotation for parameter in inspect.signature(self._function).parameters.values())
        signature = tuple(_SCALARS.get(kind) or kind.__metadata__[0] for kind in annotations)
        dispatcher = numba.njit(**_OPTIONS)(self._function)
        dispatcher._cache = self.cache or dispatcher._cache
        with self.cache.one_compiler() if self.cache else nullcontext(), _without_garbage_collection():
            dispatcher.compile(signature)
        dispatcher.disable_compile()
        return dispatcher

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.compiled(*args, **kwargs)


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Compiling makes so many objects that the collector would go through all of torch's again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


_declared: list[Kernel[..., Any]] = []


def kernel(function: Callable[P, R]) -> Kernel[P, R]:
    _declared.append(declared := Kernel(function))
    return declared


def helper(function: Callable[P, R]) -> Callable[P, R]:
    """Mark a function that kernels inline."""
    dispatcher = numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function)
    template = dispatcher.get_call_template  # which would compile the helper again for each constant that it is passed
    dispatcher.get_call_template = lambda types, keywords: template(tuple(map(numba.types.unliteral, types)), keywords)
    return cast(Callable[P, R], dispatcher)


def subroutine(function: Callable[P, R]) -> Callable[P, R]:
    """Mark a function that kernels call and that is too long to inline, so that it is compiled once."""
    return cast(Callable[P, R], register_jitable(**_OPTIONS)(function))


def load_kernels(only_cached: bool = False) -> None:
    """Compile or load every kernel imported so far, so that no step has to. Any that is left out waits for its use."""
    for declared in _declared:
        if not only_cached or (declared.cache and declared.cache.exists()):
            _ = declared.compiled


def aligned_empty(*shape: int) -> NDArray[np.float32]:
    """Return an uninitialised float32 array that starts on a cache line."""
    size = math.prod(shape)
    raw = np.empty(size + 16, np.float32)
    start = -raw.__array_interface__["data"][0] % 64 // 4
    return raw[start : start + size].reshape(shape)


def thread_buffer(key: str, *shape: int) -> NDArray[np.float32]:
    """Return an uninitialised array that reuses the memory of this thread's last call with the same `key`."""
    buffers, size = vars(_thread_buffers), math.prod(shape)
    if key not in buffers or buffers[key].size < size:
        buffers[key] = aligned_empty(size + size // 8)
    return buffers[key][:size].reshape(shape)
