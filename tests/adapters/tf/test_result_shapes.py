"""Result shapes in graphs with unknown dimensions, at sizes that no trace has seen."""

import gc
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
import torch

import crossgrad as cg
from support import DRJIT, assert_close, ramp

compiled = pytest.mark.parametrize("xla", [False, True], ids=["graph", "xla"])


def graph(fn, xla, *shapes):
    signature = [tf.TensorSpec(shape) for shape in shapes]
    return tf.function(fn, input_signature=signature, jit_compile=xla, autograph=False)


def static_shape(fn, *shapes):
    return (
        graph(lambda *xs: fn(*xs), False, *shapes).get_concrete_function().output_shapes.as_list()
    )


def gradient(fn, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        out = fn(x)
        loss = tf.reduce_sum(out * tf.sin(tf.cumsum(tf.ones_like(out), axis=-1)))
    return out, tape.gradient(loss, x)


def data(*shape):
    return tf.constant(ramp(*shape, step=0.001))


def chain(x):
    """A window, a stride and a crop."""
    return (x[:, 20:] * x[:, :-20])[:, ::7][:, :30]


@compiled
@pytest.mark.parametrize("target", ["jax", "torch"])
def test_values_and_gradients_on_both_sides_of_a_crop(target, xla):
    wrapped = cg.wrap("tf", target)(chain)
    fn = graph(lambda x: gradient(lambda x: wrapped(tf.tanh(x)), x), xla, [None, None])
    for shape in (2, 25), (3, 300):
        assert_close(fn(data(*shape)), gradient(lambda x: chain(tf.tanh(x)), data(*shape)))


RULES = {
    "pad": lambda x: np.pad(x, (0, max(1000 - len(x), 0))),
    "blocks": lambda x: np.pad(x, (0, -len(x) % 256)).reshape(-1, 256).sum(1),
    "power of two": lambda x: np.resize(x, 1 << len(x).bit_length()),
    "long window": lambda x: np.lib.stride_tricks.sliding_window_view(x, 400)[::160, :3],
}


@compiled
def test_rules_of_a_body_that_can_only_be_run(xla):
    body = lambda x: [rule(x) for rule in RULES.values()]
    wrapped = cg.wrap("tf", "numpy")(body)
    fn = graph(lambda x: wrapped(x), xla, [None])
    fn.get_concrete_function()
    gc.collect()
    for size in (400, 2100):
        assert_close(fn(data(size)), body(data(size).numpy()))


@pytest.mark.parametrize("name", RULES)
def test_no_dimension_that_varies_is_static(name):
    assert static_shape(cg.wrap("tf", "numpy")(RULES[name]), [None])[0] is None


def test_symbolic_sizes_see_a_limit_that_no_sample_reaches():
    body = cg.wrap("tf", "jax")(lambda x: jnp.concatenate([x[10**8 :], jnp.ones((5, 3))]))
    assert static_shape(body, [None, 3]) == [None, 3]


def test_a_branch_on_a_symbolic_size_proves_nothing():
    pad = cg.wrap("tf", "torch")(
        lambda x: torch.nn.functional.pad(x, (0, max(900 - x.shape[1], 0)))
    )
    assert static_shape(pad, [3, None]) == [3, None]


@pytest.mark.parametrize(
    ("target", "body"),
    [
        ("numpy", lambda x: x.sum(1) @ ramp(3, 5)),
        ("jax", jax.jit(lambda x: x.sum(1) @ ramp(3, 5))),
        ("torch", lambda x: x.sum(1) @ torch.ones(3, 5)),
    ],
)
def test_features_stay_static(target, body):
    assert static_shape(cg.wrap("tf", target)(body), [None, None, 3]) == [None, 5]


@compiled
def test_sizes_that_the_body_ties_only_in_part(xla):
    body = lambda x, y, kernel: np.convolve(x * y, kernel, "valid")
    wrapped = cg.wrap("tf", "numpy")(body)
    fn = graph(lambda *xs: wrapped(*xs), xla, [None], [None], [None])
    arrays = data(9), data(9), data(4)
    assert_close(fn(*arrays), body(*(x.numpy() for x in arrays)))


@compiled
def test_after_a_loop_in_a_branch_and_from_an_outer_graph(xla):
    sine = cg.wrap("tf", "drjit")(DRJIT.sin)
    thirds = cg.wrap("tf", "jax")(lambda x: x[::3] ** 2)

    def program(first, second):
        def run(x):
            x = tf.while_loop(
                lambda n, x: n < 2, lambda n, x: (n + 1, x * 2), (0, x), maximum_iterations=2
            )[1]
            return tf.cond(x[0] > -9, lambda: second(first(x) + 1), lambda: second(x))

        return run

    inner = graph(program(sine, thirds), xla, [None])
    outer = graph(lambda x: inner(x), False, [None])
    for size in (4, 11):
        assert_close(outer(data(size)), program(tf.sin, lambda x: x[::3] ** 2)(data(size)))


@compiled
def test_vectorized_map_of_a_crop(xla):
    body = lambda x: (x * x)[:9:2]
    wrapped = cg.wrap("tf", "jax")(body)
    rows = lambda fn: lambda x: tf.vectorized_map(lambda row: gradient(fn, row), x)
    fn = graph(rows(wrapped), xla, [None, None])
    for shape in (2, 5), (3, 40):
        assert_close(fn(data(*shape)), rows(body)(data(*shape)))


@compiled
def test_a_size_is_inferred_with_the_options_of_its_own_call(xla):
    crop = cg.wrap("tf", "numpy")(lambda x, options: x[: options["length"]])

    def run(x):
        options = {"length": 5}
        first = crop(x, options)
        options["length"] = 3
        return first, crop(x, options)

    assert_close(graph(run, xla, [None])(data(9)), [data(9)[:5], data(9)[:3]])


@compiled
def test_a_declared_result_costs_no_run_and_a_refused_size_gives_the_bodys_error(xla):
    runs = itertools.count()

    @cg.wrap("tf", "jax", out=lambda x: cg.Spec((min(x.shape[0], 12) // 2, 2), "float32"))
    def declared(x):
        next(runs)
        return x[:12].reshape(-1, 2)

    assert graph(lambda x: declared(x), xla, [None])(data(30)).shape == (6, 2)
    assert next(runs) == 1
    pairs = cg.wrap("tf", "numpy")(lambda x: x.reshape(-1, 2))
    with pytest.raises(tf.errors.OpError, match="cannot reshape"):
        graph(lambda x: pairs(x), xla, [None])(data(7))
