"""What a recipe makes of a TensorFlow function, by TensorFlow's own tapes."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from ....._core import Recipe
from ....._protocol import Array, FlatFunction, Mask
from ....._runtime.derivatives import marked
from ...arrays import as_tensor


def derived(function: FlatFunction, recipe: Recipe) -> FlatFunction:
    for mode, wrt, of in recipe.derivatives:
        function = functools.partial(_derive, function, mode, wrt, of)
    return function


def _derive(function: FlatFunction, mode: str, wrt: Mask, of: Mask, *arrays: Array) -> list[Array]:
    # New tensors, so that the derivative is with respect to this use alone.
    arguments = [tf.identity(x) if flag else x for x, flag in zip(arrays, wrt)]
    inputs, seeds = marked(arguments, wrt), arrays[len(wrt) :]
    tape, outputs = _taped(lambda: marked(function(*arguments), of), inputs)
    if mode == "vjp":
        return _pulled(tape, outputs, inputs, seeds)
    # The transpose of the VJP. An accumulator would ignore custom gradients.
    cotangents = [tf.identity(tf.ones_like(output)) for output in outputs]
    transpose, gradients = _taped(lambda: _pulled(tape, outputs, inputs, cotangents), cotangents)
    return _pulled(transpose, gradients, cotangents, seeds)


def _taped(function: FlatFunction, watched: list[Array]) -> tuple[Any, list[Array]]:
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(watched)
        # A tensor that is returned twice needs a place for each of its cotangents.
        return tape, [tf.identity(as_tensor(output)) for output in function()]


def _pulled(
    tape: Any, outputs: list[Array], inputs: list[Array], seeds: Sequence[Array]
) -> list[Array]:
    found = tape.gradient(outputs, inputs, list(seeds))
    gradients = (tf.zeros_like(x) if y is None else as_tensor(y) for x, y in zip(inputs, found))
    return [tf.ensure_shape(gradient, x.shape) for x, gradient in zip(inputs, gradients)]
