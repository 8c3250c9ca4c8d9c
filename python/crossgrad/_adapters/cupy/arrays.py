"""Moves CuPy arrays in and out."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import cupy

from ..._core import Buffer, Profile
from ..._protocol import Array, Arrays
from . import streams

_NO_ORDERING = -1


class _Described:
    """Offers an array through the CUDA array interface alone."""

    def __init__(self, array: Array) -> None:
        self.array = array
        self.__cuda_array_interface__ = array.__cuda_array_interface__


class CuPyArrays(Arrays):
    profile = Profile.builtin("cupy")

    def owns(self, cls: type) -> bool:
        return issubclass(cls, cupy.ndarray)

    def export(self, array: Array, stream: int | None) -> object:
        if array.dtype.kind not in "biufcV" or array.dtype.names:
            raise TypeError(
                f"its dtype {array.dtype} is not supported. Cast it to a numeric dtype."
            )
        # CuPy's DLPack export garbles negative strides.
        if not array.flags.c_contiguous and min(array.strides) < 0:
            return _Described(array)
        return array.__dlpack__(stream=_NO_ORDERING)

    def load(self, buffer: Buffer, stream: int | None) -> Array:
        return cupy.from_dlpack(buffer.capsule())

    def stream(self, device: int) -> object:
        return cupy.cuda.get_current_stream(device)

    def on_stream(
        self, device: int, stream: int, capturing: bool
    ) -> contextlib.AbstractContextManager[object] | None:
        is_current = (cupy.cuda.get_current_stream(device).ptr or 1) == stream
        if is_current and not capturing and cupy.cuda.runtime.getDevice() == device:
            return None
        return streams.switched(device, None if is_current else stream, capturing)

    def stack(self, rows: Sequence[Array]) -> Array:
        # `cupy.stack` may upload a table of addresses, which no graph can capture.
        stacked = cupy.empty((len(rows), *rows[0].shape), cupy.result_type(*rows))
        for n, row in enumerate(rows):
            if row.shape != rows[0].shape:
                raise ValueError("The rows of a batch must have results of one shape.")
            stacked[n] = row
        return stacked
