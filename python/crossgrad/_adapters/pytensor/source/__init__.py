"""PyTensor as the caller: a call is one node of the graph, and runs when that is evaluated."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Constant
from pytensor.scalar import ScalarType

from ...._core import Op
from ...._protocol import Array, Source
from . import rewrites
from .operations import Call, Traced, is_inexact
from .shapes import result_types

rewrites.register()


class PyTensorSource(Source):
    def bind(self, op: Op, arrays: list[Array]) -> Sequence[Array]:
        if op.ordered:
            raise NotImplementedError(
                f"{op.name}: PyTensor may drop, reorder or repeat any operation, so it cannot "
                "honour ordered=True. Leave that out, and keep the effects outside the graph."
            )
        inputs = [_as_tensor(op, position, array) for position, array in enumerate(arrays)]
        traced = Traced(op, [x.type for x in inputs], result_types(op, inputs))
        *results, _key = Call(traced, list(map(is_inexact, inputs))).make_node(*inputs).outputs
        return list(results)

    def known_value(self, array: Array) -> Array | None:
        value = array.data if isinstance(array, Constant) else array
        return value if isinstance(value, np.ndarray) else None


def _as_tensor(op: Op, position: int, array: Array) -> Array:
    is_plain = isinstance(array, np.ndarray) and not isinstance(array, np.ma.MaskedArray)
    if not is_plain and type(getattr(array, "type", None)) not in (pt.TensorType, ScalarType):
        raise TypeError(
            f"{op.name}: {op.paths()[position]} ({type(array).__name__}) cannot cross: it is not a "
            "plain, dense tensor. Convert it to one."
        )
    return pt.as_tensor_variable(array)
