"""What a SavedModel holds of a fused operation's derivatives: the VJP, and no more."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

import tensorflow as tf

from ...._protocol import Array
from .. import private
from .derivatives import Recorded


def is_under_way() -> bool:
    return private.is_saving is not None and bool(private.is_saving())


def gradients(name: str, applied: Recorded, seeds: list[Array | None]) -> Sequence[Array | None]:
    """A body without a VJP can still be served, so its gradient fails only when it is run."""
    wanted = applied.tracked
    if not any(wanted):
        return [None] * len(wanted)
    try:
        return applied.vjp(seeds, wanted)
    except Exception as error:
        message = f"{name}: the SavedModel holds no gradient of this call ({error})"
    warnings.warn(message, stacklevel=1)
    # XLA drops an assertion.
    with tf.control_dependencies([tf.debugging.Assert(False, [message])]):
        return [x * float("nan") if flag else None for x, flag in zip(applied.inputs, wanted)]


def final(name: str, gradient: Array) -> Array:
    message = (
        f"{name}: a SavedModel holds only the first derivative of a fused call, in reverse mode. "
        "Take the derivative inside the function that you save."
    )
    return tf.raw_ops.PreventGradient(input=gradient, message=message)
