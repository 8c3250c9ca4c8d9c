"""A view that refuses writes. CuPy's arrays have neither a read-only flag nor a version."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import cupy

from ...._protocol import Array

REFUSAL = "this CuPy array is the caller's own memory, and is read-only"


class _CallersMemory(cupy.cuda.UnownedMemory):
    """Marks the views of a protected array. Its copies have the same class, but other memory."""


def _refuse_write(array: object) -> None:
    if isinstance(array, SharedArray) and isinstance(array.data.mem, _CallersMemory):
        raise ValueError(REFUSAL)


def _guarded(name: str) -> Callable[..., Any]:
    def method(self: Array, *args: Any, **kwargs: Any) -> Any:
        _refuse_write(self)
        return getattr(cupy.ndarray, name)(self, *args, **kwargs)

    return method


def _plain(value: Any) -> Any:
    return value.view(type=cupy.ndarray) if isinstance(value, SharedArray) else value


class SharedArray(cupy.ndarray):
    __setitem__ = _guarded("__setitem__")
    fill = _guarded("fill")
    partition = _guarded("partition")
    put = _guarded("put")
    set = _guarded("set")
    sort = _guarded("sort")

    def __cupy_override_elementwise_kernel__(self, kernel: Any, *args: Any, **kwargs: Any) -> Any:
        """CuPy calls this for ufuncs and elementwise kernels, and so for in-place operators."""
        outputs = *args[kernel.nin :], kwargs.get("out")
        for output in outputs:
            _refuse_write(output)
        return kernel(*map(_plain, args), **{name: _plain(v) for name, v in kwargs.items()})


def protect(array: Array) -> Array:
    if array.size == 0:
        return array
    memory = _CallersMemory(array.data.ptr, array.nbytes, array, array.data.device_id)
    return SharedArray(array.shape, array.dtype, cupy.cuda.MemoryPointer(memory, 0), array.strides)
