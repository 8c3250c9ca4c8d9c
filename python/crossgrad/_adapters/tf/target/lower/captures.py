"""The values of the tensors that a graph closes over."""

from __future__ import annotations

import functools

import numpy as np
import tensorflow as tf

from ....._protocol import Array
from ....._runtime.fusion import blame
from . import kernels


def value_of(captured: Array) -> Array:
    """A resource stands for itself."""
    if tf.is_symbolic_tensor(captured):
        with tf.init_scope():
            captured = tf.function(lambda: _copied(captured), autograph=False)()
    return captured if captured.dtype == tf.resource else np.asarray(captured)


def _copied(tensor: Array) -> Array:
    """A table that the body has cached in an earlier trace, made anew from its constants."""

    @functools.cache
    def copy(operation: tf.Operation) -> list[Array]:
        attributes = dict(operation.node_def.attr)
        calls = any(value.func.name or value.list.func for value in attributes.values())
        if calls or operation.type.startswith("Placeholder") or operation.op_def.is_stateful:
            cause = "it closes over a tensor of another graph"
            raise blame.refusal(cause, "", "pass the tensor as an argument")
        inputs = [copy(x.op)[x.value_index] for x in operation.inputs]
        return kernels.create(operation.type, inputs, attributes)

    return copy(tensor.op)[tensor.value_index]
