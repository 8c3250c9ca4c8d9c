"""Derivatives for `gradcheck`, by `ForwardAccumulator` and `GradientTape`."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from ..._protocol import Array, Autodiff, Derivatives, FlatFunction, Values


class TensorFlowAutodiff(Autodiff):
    def dtype(self, array: Array) -> str | None:
        dtype = tf.as_dtype(array.dtype)
        return str(dtype.name) if dtype.is_floating or dtype.is_complex else None

    def read(self, array: Array) -> Values:
        return np.asarray(tf.convert_to_tensor(array))

    def make(self, values: Values, like: Array) -> Array:
        like = tf.convert_to_tensor(like)
        with tf.device(like.device):
            return tf.convert_to_tensor(values.astype(like.dtype.as_numpy_dtype))

    def jvp(
        self, fn: FlatFunction, inputs: Sequence[Array], tangents: Sequence[Array]
    ) -> Derivatives:
        with tf.autodiff.ForwardAccumulator(list(inputs), list(tangents)) as accumulator:
            outputs = _tensors(fn(*inputs))
        return _tensors(accumulator.jvp(outputs))

    def vjp(
        self, fn: FlatFunction, inputs: Sequence[Array], cotangents: Sequence[Array]
    ) -> Derivatives:
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(list(inputs))
            # A tensor that is returned twice needs a place for each of its cotangents.
            outputs = [tf.identity(output) for output in fn(*inputs)]
        return _tensors(tape.gradient(outputs, list(inputs), list(cotangents)))


def _tensors(values: Sequence[Array | None]) -> list[Array | None]:
    """Reads variables, and makes sparse gradients dense."""
    return [None if value is None else tf.convert_to_tensor(value) for value in values]
