"""Moves NumPy arrays in and out."""

from __future__ import annotations

import importlib
from collections.abc import Sequence

import numpy as np

from ... import _core
from ..._core import Buffer, Profile
from ..._protocol import Array, Arrays

_EXTENSION_DTYPES = ("bfloat16", "float8")


class NumpyArrays(Arrays):
    profile = Profile.builtin("numpy")

    def owns(self, cls: type) -> bool:
        is_number = issubclass(cls, np.generic) and not issubclass(cls, np.flexible)
        return is_number or issubclass(cls, np.ndarray)

    def is_number(self, cls: type) -> bool:
        return issubclass(cls, np.bool_) or super().is_number(cls)

    def export(self, array: Array, stream: int | None) -> object:
        if type(array) is not np.ndarray:
            if isinstance(array, np.ma.MaskedArray):
                raise TypeError("its mask would be lost. Pass array.filled(), and the mask apart.")
            array = np.asarray(array)
        dtype = array.dtype
        if dtype.isbuiltin == 2 and dtype.name.startswith(_EXTENSION_DTYPES):
            return _core.retyped(array.view(f"u{dtype.itemsize}"), dtype.name)
        if dtype.kind not in "biufc" or dtype.char in "gG":
            raise TypeError(f"its dtype {dtype} is not supported. Cast it to a numeric dtype.")
        if not dtype.isnative:
            array = array.astype(dtype.newbyteorder("="))
        try:
            return array.__dlpack__(max_version=(1, 0))
        except (BufferError, TypeError):
            # DLPack has no strides in bytes, and older NumPy has no read-only flag for it.
            return memoryview(array)

    def load(self, buffer: Buffer, stream: int | None) -> Array:
        if not buffer.dtype.startswith(_EXTENSION_DTYPES):
            return np.from_dlpack(buffer)
        dtype = getattr(importlib.import_module("ml_dtypes"), buffer.dtype)
        return np.from_dlpack(buffer.bits()).view(dtype)

    def stack(self, rows: Sequence[Array]) -> Array:
        return np.stack(rows)

    def unstack(self, array: Array) -> Sequence[Array]:
        return [array[row, ...] for row in range(len(array))]
