"""What must hold of a node's inputs, where TensorFlow's own kernel raises and XLA's goes on."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from ....._protocol import Array
from .graphs import Node
from .nests import is_known


def within(index: Array, low: Any, high: Any) -> Array:
    if is_known(index) and not tf.is_tensor(high):
        return (index >= low) & (index < high)
    index = tf.cast(index, tf.int64 if tf.as_dtype(index.dtype).size > 4 else tf.int32)
    return (index >= tf.cast(low, index.dtype)) & (index < tf.cast(high, index.dtype))


def _positions(shape: Any, indices: Array) -> Array:
    # With no axis of their own for the coordinates, a scatter takes them for rows.
    return within(indices, 0, np.array(shape[: indices.shape[-1]], np.int64))


def _of_integers(holds: Callable[[Array], Array]) -> Callable[..., Array]:
    return lambda node, _, y: holds(y) if node["T"].is_integer else True


def _differs_from_zero(x: Array) -> Array:
    return x != 0 if is_known(x) else tf.not_equal(x, 0)


def _slice(_: Node, x: Array, begin: Array, size: Array) -> Array:
    if not is_known(size):
        return True
    return within(begin, 0, np.array(x.shape, np.int64) - np.maximum(size, 0) + 1)


def _item(node: Node, items: Any, index: Array, _: Any) -> Array:
    may_grow = (
        "resize_if_index_out_of_bounds" in node.attributes and node["resize_if_index_out_of_bounds"]
    )
    return within(index, 0, np.iinfo(np.int32).max if may_grow else items.length)


_SCATTERS = ("Update", "Add", "Sub", "Max", "Min")
_DIVISIONS = ("Div", "FloorDiv", "TruncateDiv", "Mod", "FloorMod", "TruncateMod")
_SEGMENTS = ("Sum", "Prod", "Max", "Min")

_GROUPS: dict[tuple[str, ...], Callable[..., Array]] = {
    ("Assert",): lambda _, condition, *data: condition,
    ("CheckNumerics", "CheckNumericsV2"): lambda _, x: tf.math.is_finite(x),
    ("GatherV2",): lambda _, x, at, axis: (
        within(at, 0, x.shape[int(axis)]) if is_known(axis) else True
    ),
    ("ResourceGather",): lambda node, x, at: within(at, 0, x.shape[node["batch_dims"]]),
    ("Gather", *(f"ResourceScatter{kind}" for kind in _SCATTERS)): (
        lambda _, x, at, *rows: within(at, 0, x.shape[0])
    ),
    (
        *("GatherNd", "ResourceGatherNd"),
        *(
            f"{owner}{kind}"
            for owner in ("TensorScatter", "ResourceScatterNd")
            for kind in _SCATTERS
        ),
    ): lambda _, x, at, *updates: _positions(x.shape, at),
    ("ScatterNd",): lambda _, at, updates, shape: (
        _positions(shape, at) if is_known(shape) else True
    ),
    tuple(f"UnsortedSegment{kind}" for kind in _SEGMENTS): (
        lambda _, x, ids, count: within(ids, np.iinfo(np.int32).min, count)
    ),
    tuple(f"Segment{kind}V2" for kind in _SEGMENTS): lambda _, x, ids, count: within(ids, 0, count),
    ("Bincount", "DenseBincount"): lambda _, x, *rest: x >= 0,
    ("InvertPermutation",): lambda _, x: tf.sort(x) == tf.range(x.shape[0], dtype=x.dtype),
    ("ReverseSequence",): lambda node, x, n: within(n, 0, x.shape[node["seq_dim"]] + 1),
    ("SparseSoftmaxCrossEntropyWithLogits",): lambda _, x, labels: within(labels, 0, x.shape[1]),
    ("Slice",): _slice,
    ("TensorListGetItem", "TensorListSetItem", "TensorListGather"): _item,
    ("TensorListScatterIntoExistingList",): lambda _, items, x, at: within(at, 0, items.length),
    _DIVISIONS: _of_integers(_differs_from_zero),
    ("Pow",): _of_integers(lambda exponent: exponent >= 0),
}

GUARDS = {op: guard for ops, guard in _GROUPS.items() for op in ops}
"""Each takes a node and its inputs, and gives flags that must all be set."""
