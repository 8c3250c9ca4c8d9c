"""Calls Python on a function's sizes while XLA compiles it, when all of them are known.

TF folds constants before it hands a graph to XLA, and a stateless Python operation may be one.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from ...._protocol import Array
from .recording import while_graph_lives
from .threads import spare_threads


def while_compiling(
    name: str, find: Callable[[Sequence[int]], list[int]], sizes: Sequence[Array], count: int
) -> list[Array]:
    """The `count` sizes that `find` makes of `sizes`. No Python is left in the compiled program."""

    def run(given: Any) -> Any:
        with tf.init_scope(), spare_threads():
            return np.array(find(given.tolist()), np.int32)

    forward = while_graph_lives(run, name)

    # Folding skips an operation whose shape TF has failed to infer. One that is inlined from a
    # function arrives too late to be asked.
    @tf.function(autograph=False)
    def ask(given: Array) -> Array:
        label = "shapes_of_wrapped_call"
        return tf.numpy_function(forward, [given], tf.int32, stateful=False, name=label)

    # TF's own inference may have lost the sizes, as after a loop. But a branch is compiled apart,
    # for the shapes that XLA has found for its arguments.
    @tf.function(autograph=False)
    def branch(*carriers: Array) -> list[Array]:
        found = ask(tf.stack([_size(carrier) for carrier in carriers]))
        return [_carrier(found[n]) for n in range(count)]

    spec = tf.TensorSpec([0, None], tf.bool)
    carriers = tf.raw_ops.StatelessCase(
        branch_index=0,
        input=[_carrier(size) for size in sizes],
        Tout=[tf.bool] * count,
        branches=[branch.get_concrete_function(*[spec] * len(sizes))],
        output_shapes=[spec.shape] * count,
    )
    return [_size(carrier) for carrier in carriers]


def _carrier(size: Array) -> Array:
    """An empty tensor. XLA knows a branch's shapes when it compiles, but not its values."""
    return tf.zeros([0, size], tf.bool)


def _size(carrier: Array) -> Array:
    return tf.shape(carrier)[1]
