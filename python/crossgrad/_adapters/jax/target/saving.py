"""Keeps a compiled forward pass from saving what the backward pass can redo for free.

Within one program XLA fuses such values away. Between two, each is an array to write and read:
`tanh` alone saves both its result and one minus that squared.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax

from ...._protocol import Array, FlatFunction, Mask
from .run import Linear, linearize

# Below this many bytes of arguments, the extra tracing would cost more than it saves.
_LARGE = 1 << 18
_CHEAP = frozenset(
    (
        "add",
        "sub",
        "mul",
        "div",
        "neg",
        "integer_pow",
        "square",
        "one_minus_square",
        "broadcast_in_dim",
    )
)


def _is_worth_saving(primitive: Any, *operands: Any, **_: Any) -> bool:
    # With one array among its operands, redoing an operation never needs more to be saved.
    return primitive.name not in _CHEAP or sum(bool(operand.shape) for operand in operands) > 1


def _nbytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def frugal(fn: FlatFunction, inputs: Sequence[Array], active: Mask) -> FlatFunction:
    """`fn`, or an equal function whose linearization saves less."""
    if _nbytes(inputs) < _LARGE:
        return fn
    lean: FlatFunction = jax.checkpoint(fn, policy=_is_worth_saving, prevent_cse=False)

    def saved_by(candidate: FlatFunction) -> int:
        def both_passes(*arrays: Array) -> Any:
            outputs, slope = linearize(candidate, arrays, active)
            Linear(arrays, outputs, active).vjp(slope, outputs)
            return [jax.numpy.asarray(residual) for residual in jax.tree.leaves(slope)]

        return _nbytes(jax.eval_shape(both_passes, *inputs))

    try:
        return lean if saved_by(lean) < saved_by(fn) else fn
    except Exception:  # `checkpoint` refuses some effects, and a loop has no reverse mode.
        return fn
