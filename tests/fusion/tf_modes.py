"""TensorFlow's ways to differentiate and to run a function of one tensor."""

import os

import numpy as np
import pytest
import tensorflow as tf

IS_WHOLE = os.environ.get("CROSSGRAD_TEST_OPERATORS") == "all"
on_request = pytest.mark.skipif(not IS_WHOLE, reason="make test-operators runs it")

CALLERS = {
    "eager": lambda fn, **_: fn,
    "graph": lambda fn, **options: tf.function(fn, autograph=False, **options),
    "xla": lambda fn, **options: tf.function(fn, autograph=False, jit_compile=True, **options),
}
graph, xla = CALLERS["graph"], CALLERS["xla"]


def some(cases, *always):
    """`make test-operators` runs all the cases, and other runs only those that are named."""
    return list(cases if IS_WHOLE else always)


def each(argument, cases, *always):
    """Gives a test the values of `some` of the cases."""
    names = some(cases, *always)
    return pytest.mark.parametrize(argument, [cases[name] for name in names], ids=names)


def seed_like(x):
    steps = tf.reshape(tf.range(tf.size(x), dtype=tf.float32), tf.shape(x))
    values = tf.cos(steps * 2 + 0.5)
    return tf.cast(tf.complex(values, tf.sin(steps + 1)) if x.dtype.is_complex else values, x.dtype)


def reverse(fn):
    def gradient(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = fn(x)
        return tf.convert_to_tensor(tape.gradient(y, x, seed_like(y)))

    return gradient


def forward(fn):
    def tangent(x):
        with tf.autodiff.ForwardAccumulator(x, seed_like(x)) as accumulator:
            y = fn(x)
        return accumulator.jvp(y)

    return tangent


def jacobian(fn):
    def rows(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = fn(x)
        return tape.jacobian(y, x)

    return rows


def vectorized(fn):
    return lambda rows: tf.vectorized_map(fn, rows, fallback_to_while_loop=False)


def data(*shape):
    return tf.constant(np.sin(np.arange(1.0, np.prod(shape) + 1)).reshape(shape), tf.float32)


def operations(function, *arguments):
    """The types of all the operations in a `tf.function`, at any depth."""
    definition = function.get_concrete_function(*arguments).graph.as_graph_def()
    inner = (node for body in definition.library.function for node in body.node_def)
    return {node.op for node in (*definition.node, *inner)}
