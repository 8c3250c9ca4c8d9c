"""What the gradient of an operation in a finished graph has to work out for itself."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from ...._protocol import Array, Mask
from ..target.linearization import DIFFERENTIABLE
from .derivatives import Recorded


def inexact(tensors: Sequence[Array]) -> list[bool]:
    return [tensor.dtype in DIFFERENTIABLE for tensor in tensors]


def wanted(inputs: Sequence[Array], operation: Any) -> list[bool]:
    """`tf.gradients` may ask about any tensor. A backward function asks about its arguments."""
    anything = operation is not None and operation.graph is tf.compat.v1.get_default_graph()
    return [x.dtype in DIFFERENTIABLE and (anything or _depends_on_arguments(x)) for x in inputs]


def pull_back(
    applied: Recorded, cotangents: Sequence[Array | None], kept: int
) -> list[Array | None]:
    """The gradients of the tracked inputs, of which all but the first `kept` are seeds."""
    seeds = _real_seeds(cotangents, applied.differentiable)
    # Forward mode transposes a VJP, and needs only the part for its seeds. That part raises no
    # order, so it is an operation of its own, and the graph prunes the other.
    gradients: list[Array | None] = [None] * len(applied.inputs)
    for for_seeds in (False, True):
        wrt = [flag and (n >= kept) == for_seeds for n, flag in enumerate(applied.tracked)]
        for n, gradient in enumerate(applied.vjp(seeds, wrt) if any(wrt) else ()):
            if wrt[n]:
                gradients[n] = gradient
    return gradients


def _depends_on_arguments(tensor: Array) -> bool:
    """Whether a gradient can flow from `tensor` to an argument or a capture of its function."""
    arguments = {argument.op for argument in getattr(tensor.graph, "inputs", ())}
    seen, pending = set(), [tensor.op]
    while pending:
        operation = pending.pop()
        if operation in arguments or operation.type == "Placeholder":
            return True
        if operation not in seen and operation.type != "StopGradient":
            seen.add(operation)
            pending += [
                x.op for x in operation.inputs if not (x.dtype.is_integer or x.dtype.is_bool)
            ]
    return False


def _real_seeds(cotangents: Sequence[Array | None], differentiable: Mask) -> list[Array | None]:
    """Drops the zeros that TF makes up for unused results: times infinity they would be NaN."""
    seeds = [seed if flag else None for seed, flag in zip(cotangents, differentiable)]
    real = [None if _is_zero(seed) else seed for seed in seeds]
    return real if any(seed is not None for seed in real) else seeds


def _is_zero(seed: Array) -> bool:
    if not tf.is_symbolic_tensor(seed) or seed.op.type not in ("ZerosLike", "Const", "Fill"):
        return False
    if seed.op.type == "ZerosLike":
        return True
    value = tf.get_static_value(seed.op.inputs[1] if seed.op.type == "Fill" else seed)
    return value is not None and not value.any()
