"""The operations on a variable, as functions from its value to its next one and their results."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from ....._protocol import Array
from .graphs import Node

are_allowed = contextvars.ContextVar("are_allowed", default=False)
"""Whether the graph that is being traced will be rewritten, and so may make `Local`s."""


@contextlib.contextmanager
def allowed() -> Iterator[None]:
    token = are_allowed.set(True)
    try:
        yield
    finally:
        are_allowed.reset(token)


class Local:
    """A variable that lives for one run of a graph, which a `tf.Variable` cannot."""

    def __init__(self, value: Array) -> None:
        self.dtype = value.dtype
        self.handle = tf.raw_ops.VarHandleOp(dtype=value.dtype, shape=value.shape)
        tf.raw_ops.AssignVariableOp(resource=self.handle, value=value)

    def read_value(self) -> Array:
        return tf.raw_ops.ReadVariableOp(resource=self.handle, dtype=self.dtype)


class Handle:
    """Stands for a `Local` on a walk through its graph."""


def _gather(node: Node, value: Array, indices: Array) -> list[Array]:
    axis = node["batch_dims"]
    return [value, tf.gather(value, indices, axis=axis, batch_dims=axis)]


def _scatter_rows(scatter: Callable[..., Array]) -> Callable[..., list[Array]]:
    def rule(_: Node, value: Array, indices: Array, rows: Array) -> list[Array]:
        rows = tf.broadcast_to(rows, [*indices.shape, *value.shape[1:]])
        return [
            scatter(value, tf.reshape(indices, [-1, 1]), tf.reshape(rows, [-1, *value.shape[1:]]))
        ]

    return rule


def _assign_slice(node: Node, value: Array, begin: Any, end: Any, strides: Any, part: Any) -> Any:
    masks = {name: node[name] for name in node.attributes if name.endswith("_mask")}
    options = {"begin": begin, "end": end, "strides": strides, **masks}
    return [tf.raw_ops.TensorStridedSliceUpdate(input=value, value=part, **options)]


def _skip_draws(_: Node, state: Array, algorithm: Array, count: Array) -> list[Array]:
    """A generator's state is its counter and its key. Philox's counter has two words."""
    words = tf.unstack(tf.bitcast(state, tf.uint64))
    low = words[0] + tf.cast(count, tf.uint64) * 256
    high = [word + tf.cast(low < words[0], tf.uint64) for word in words[1:-1]]
    moved = tf.bitcast(tf.stack([low, *high, words[-1]]), tf.int64)
    return [moved, tf.pad(state, [[0, 3 - len(words)]])]


_SCATTERS = {
    "Update": tf.tensor_scatter_nd_update,
    "Add": tf.tensor_scatter_nd_add,
    "Sub": tf.tensor_scatter_nd_sub,
    "Max": tf.tensor_scatter_nd_max,
    "Min": tf.tensor_scatter_nd_min,
}

RULES: dict[str, Callable[..., list[Any]]] = {
    "ReadVariableOp": lambda _, value: [value, value],
    "AssignVariableOp": lambda _, value, new: [new],
    "AssignAddVariableOp": lambda _, value, step: [tf.add(value, step)],
    "AssignSubVariableOp": lambda _, value, step: [tf.subtract(value, step)],
    "DisableCopyOnRead": lambda _, value: [value],
    "VariableShape": lambda node, value: [value, np.array(value.shape, node.dtypes[0].name)],
    "ResourceGather": _gather,
    "ResourceGatherNd": lambda _, value, indices: [value, tf.gather_nd(value, indices)],
    "ResourceStridedSliceAssign": _assign_slice,
    "RngReadAndSkip": _skip_draws,
    **{f"ResourceScatter{kind}": _scatter_rows(f) for kind, f in _SCATTERS.items()},
    **{f"ResourceScatterNd{kind}": lambda _, *x, f=f: [f(*x)] for kind, f in _SCATTERS.items()},
}
