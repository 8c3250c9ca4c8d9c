"""What a SavedModel holds of a fused operation's derivatives: the VJP, and no more.

A saved gradient is given its cotangents alone, and captures the operands from its graph. But TF
differentiates a copy of a loaded branch or loop, where those captures fail. So there each operand
travels as a cotangent: that of a copy of it, which is multiplied by the operand.
"""

from __future__ import annotations

import uuid
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from ...._protocol import Array, Mask
from .. import private
from ..target.linearization import DIFFERENTIABLE


def is_under_way() -> bool:
    return private.is_saving is not None and bool(private.is_saving())


def gradients(
    name: str, pull: Callable[[], Sequence[Array | None]], like: Sequence[Array], wanted: Mask
) -> Sequence[Array | None]:
    """A body without a VJP can still be served, so its gradient fails only when it is run."""
    if not any(wanted):
        return [None] * len(wanted)
    try:
        return pull()
    except Exception as error:
        message = f"{name}: the SavedModel holds no gradient of this call ({error})"
    warnings.warn(message, stacklevel=1)
    # XLA drops an assertion.
    with tf.control_dependencies([tf.debugging.Assert(False, [message])]):
        return [x * float("nan") if flag else None for x, flag in zip(like, wanted)]


def final(name: str, gradient: Array) -> Array:
    message = (
        f"{name}: a SavedModel holds only the first derivative of a fused call, in reverse mode. "
        "Take the derivative inside the function that you save."
    )
    return tf.raw_ops.PreventGradient(input=gradient, message=message)


def encoded(tensors: Sequence[Array]) -> list[Array]:
    """Exactly, in types that have cotangents."""
    words = (tf.bitcast(x, tf.int32) if _is_wide_integer(x) else x for x in tensors)
    return [x if x.dtype in DIFFERENTIABLE else tf.cast(x, tf.float64) for x in words]


def handing_back(results: list[Array], copies: list[Array], codes: list[Array]) -> list[Array]:
    """`results`, whose backward pass gives each of the `copies` its code as a cotangent."""
    products = [copy * tf.stop_gradient(tf.math.conj(code)) for copy, code in zip(copies, codes)]
    name = f"CrossgradOperands_{uuid.uuid4().hex}"
    tf.RegisterGradient(name)(_with_ones_after(len(results)))
    with tf.compat.v1.get_default_graph().gradient_override_map({"IdentityN": name}):
        return list(tf.identity_n([*results, *products])[: len(results)])


def operands(like: Sequence[Array], codes: Sequence[Array]) -> list[Array]:
    """The inverse of `encoded`."""
    if len(codes) != len(like):
        raise NotImplementedError(
            "it is in a branch or a loop that was traced before the save. Save the tf.function, "
            "and not a concrete function of it"
        )
    return [
        tf.bitcast(tf.cast(code, tf.int32), x.dtype)
        if _is_wide_integer(x)
        else tf.cast(code, x.dtype)
        for x, code in zip(like, codes)
    ]


def _is_wide_integer(tensor: Array) -> bool:
    return tensor.dtype in (tf.int64, tf.uint64)


def _with_ones_after(count: int) -> Any:
    @tf.autograph.experimental.do_not_convert
    def gradient(operation: Any, *cotangents: Array | None) -> list[Array | None]:
        # Only a saved gradient has no operation to take the operands from.
        rest = [tf.ones_like(x) if operation is None else None for x in cotangents[count:]]
        return [*cotangents[:count], *rest]

    return gradient
