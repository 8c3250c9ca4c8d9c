"""Stateless draws with the numbers of TensorFlow's kernels. XLA's make others of the same bits."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from ....._protocol import Array
from .graphs import Node

_PHILOX, _THREEFRY = 1, 2
_SCRAMBLING_KEY = np.array([0x02461E293EC8F720], np.uint64)


def _words(count: int, key: Array, counter: Array, dtype: Any = tf.uint32) -> Array:
    options = {"key": key, "counter": counter, "alg": _PHILOX, "dtype": dtype}
    return tf.raw_ops.StatelessRandomUniformFullIntV2(shape=[count], **options)


def _key_and_counter(_: Node, seed: Array) -> list[Array]:
    mixed = _words(2, _SCRAMBLING_KEY, tf.bitcast(tf.cast(seed, tf.int64), tf.uint64), tf.uint64)
    return [mixed[:1], tf.pad(mixed[1:], [[1, 0]])]


def _unit(count: int, dtype: Any, key: Array, counter: Array) -> Array:
    """The low bits of each word are the mantissa."""
    if dtype == tf.float64:
        high, low = tf.unstack(
            tf.cast(tf.reshape(_words(2 * count, key, counter), [-1, 2]), dtype), axis=1
        )
        return (high % 2.0**20 * 2.0**32 + low) * 2.0**-52
    bits = {tf.float32: 23, tf.float16: 10, tf.bfloat16: 7}[dtype]
    mantissa = tf.cast(tf.bitwise.bitwise_and(_words(count, key, counter), 2**bits - 1), tf.float32)
    return tf.cast(mantissa * 2.0**-bits, dtype)


def _uniform(node: Node, count: int, key: Array, counter: Array) -> Array:
    return _unit(count, node["dtype"], key, counter)


def _normal(node: Node, count: int, key: Array, counter: Array) -> Array:
    """By Box and Muller's method."""
    dtype = tf.float64 if node["dtype"] == tf.float64 else tf.float32
    pairs = tf.reshape(_unit(count + count % 2, dtype, key, counter), [-1, 2])
    radius = tf.sqrt(-2 * tf.math.log(tf.maximum(pairs[:, :1], 1e-7)))
    angle = 2 * math.pi * pairs[:, 1]
    both = radius * tf.stack([tf.sin(angle), tf.cos(angle)], 1)
    return tf.cast(tf.reshape(both, [-1])[:count], node["dtype"])


def _integers(node: Node, count: int, key: Array, counter: Array, *limits: Array) -> Array:
    unsigned = tf.uint64 if node["dtype"].size == 8 else tf.uint32
    words = _words(count, key, counter, unsigned)
    if limits:
        low, high = (tf.bitcast(limit, unsigned) for limit in limits)
        words = low + words % (high - low)
    return tf.bitcast(words, node["dtype"])


def _shaped(draw: Callable[..., Array]) -> Callable[..., Any]:
    def rule(
        node: Node, shape: Array, key: Array, counter: Array, kind: Array, *rest: Array
    ) -> Any:
        if not isinstance(shape, np.ndarray) or (
            isinstance(kind, np.ndarray) and kind == _THREEFRY
        ):
            return NotImplemented
        return [tf.reshape(draw(node, int(shape.prod()), key, counter, *rest), shape)]

    return rule


RULES: dict[str, Callable[..., Any]] = {
    "StatelessRandomGetKeyCounter": _key_and_counter,
    "StatelessRandomGetAlg": lambda _: [np.array(_PHILOX, np.int32)],
    "StatelessRandomUniformV2": _shaped(_uniform),
    "StatelessRandomNormalV2": _shaped(_normal),
    "StatelessRandomUniformIntV2": _shaped(_integers),
    "StatelessRandomUniformFullIntV2": _shaped(_integers),
}
