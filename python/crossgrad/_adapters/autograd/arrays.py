"""autograd's boxes. What is in them is NumPy's, and crosses as NumPy's arrays do."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import autograd.numpy as anp
import numpy as np
from autograd.builtins import DictBox, SequenceBox
from autograd.extend import notrace_primitive
from autograd.numpy.numpy_boxes import ArrayBox

from ..._core import Buffer, Profile
from ..._protocol import Array, Arrays, Container
from ..._protocol.arrays import NUMPY_DTYPES
from ..._runtime import registry
from .boxes import conjugated, values_of

NUMPY = registry.resolve("numpy", "target").adapter

_type_inside = notrace_primitive(lambda value: type(value))


class AutogradArrays(Arrays):
    profile = Profile(NUMPY_DTYPES, layouts="any", read_only_views=True, takes_numpy=True)

    def owns(self, cls: type) -> bool:
        return issubclass(cls, ArrayBox)

    def export(self, array: Array, stream: int | None) -> object:
        return NUMPY.arrays.export(values_of(array), stream)

    def load(self, buffer: Buffer, stream: int | None) -> Array:
        return np.from_dlpack(buffer)

    def split(self, value: Any) -> Container | None:
        """`grad` puts a whole container into one box."""
        if type(value) is DictBox:
            keys = list(value)
            return [value[key] for key in keys], lambda children: dict(zip(keys, children))
        if type(value) is SequenceBox:
            cls = _type_inside(value)
            return [value[i] for i in range(len(value))], getattr(cls, "_make", cls)
        return None

    def adjoint(self, derivative: Array) -> Array:
        return conjugated(derivative)

    def stack(self, rows: Sequence[Array]) -> Array:
        return anp.concatenate([row[None] for row in rows])

    def unstack(self, array: Array) -> Sequence[Array]:
        return NUMPY.arrays.unstack(array)
