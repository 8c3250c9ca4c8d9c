"""Tapes, accumulators and graphs around a wrapped call."""

import gc
import itertools

import numpy as np
import pytest
import tensorflow as tf
import torch

import crossgrad as cg
from support import MODES, PUBLIC_ONLY, TF, assert_close, assert_released, error_text, held, ramp

to_torch = cg.wrap("tf", "torch")
X = tf.constant(ramp(3))
COMPILERS = {
    "eager": lambda fn, **options: fn,
    "graph": lambda fn, **options: tf.function(fn, autograph=False, **options),
    "xla": lambda fn, **options: tf.function(fn, autograph=False, jit_compile=True, **options),
}
everywhere = pytest.mark.parametrize("compiler", COMPILERS.values(), ids=COMPILERS)
compiled = pytest.mark.parametrize("compiler", [*COMPILERS.values()][1:], ids=[*COMPILERS][1:])

curve = to_torch(lambda x: x.sin() * x.cumsum(0))
native_curve = lambda x: tf.sin(x) * tf.cumsum(x)


def grad(fn, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        out = fn(x)
    return tape.gradient(out, x)


def counted(fn):
    """A wrapped torch function, and the list that grows with each run of it."""
    runs = []
    return to_torch(lambda *args: (runs.append(1), fn(*args))[1]), runs


def square(**rules):
    return cg.wrap("tf", "numpy", **rules)(lambda x: x * x)


VJP = {"vjp": lambda args, out, cotangent: (2 * args[0] * cotangent,)}
JVP = {"jvp": lambda args, out, tangents: 2 * args[0] * tangents[0]}
# On its public route, forward mode starts from the reverse pass.
FORWARD = JVP | VJP if PUBLIC_ONLY else JVP


def test_a_persistent_tape_reuses_one_run():
    wrapped, runs = counted(lambda x: x.cumsum(0))
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(X)
        out = wrapped(X)
    found = [tape.gradient(out, X, seed) for seed in tf.eye(3)]
    assert_close([tf.stack(found), tape.jacobian(out, X)], [np.tri(3)] * 2)
    assert len(runs) == 1


def test_an_accumulator_uses_the_forward_rule_alone():
    assert_close(TF.jvp(square(**FORWARD), [X], [X])[1], 2 * X * X)
    if PUBLIC_ONLY:
        with pytest.raises(NotImplementedError, match="needs vjp= as well as jvp="):
            TF.jvp(square(**JVP), [X], [X])


@compiled
@pytest.mark.parametrize("mode", MODES)
def test_first_derivatives_from_outside_need_no_higher_order(mode, compiler):
    wrapped = square(**(FORWARD if mode == "forward" else VJP))
    found = TF.derivative(mode, compiler(lambda x: wrapped(x)), X)
    assert_close(found, TF.derivative(mode, tf.square, X))


@everywhere
def test_an_unused_result_sends_back_no_nan(compiler):
    both = to_torch(lambda x: (2 * x, x.sqrt()))
    first = lambda x: both(x)[0]
    assert_close(compiler(lambda x: grad(first, x))(tf.zeros(2)), np.full(2, 2))
    assert_close(grad(compiler(first), tf.zeros(2)), np.full(2, 2))


@pytest.mark.parametrize("modes", [*itertools.product(MODES, MODES)], ids="-".join)
def test_several_results_to_second_order(modes):
    def second(fn):
        inner = lambda x: tf.add_n(tf.nest.flatten(TF.derivative(modes[1], fn, x)[1]))
        return TF.derivative(modes[0], inner, X)

    both = to_torch(lambda x: (x.sin(), x.argmax(), x.cumsum(0) * x))
    product = lambda x: tf.multiply(*both(x)[::2])
    assert_close(second(product), second(lambda x: tf.sin(x) * tf.cumsum(x) * x))


@compiled
def test_constants_and_stopped_tensors_get_no_gradient_from_outside(compiler):
    rule = lambda args, out, cotangent: (cotangent * args[1] * args[2], None, None)
    product = cg.wrap("tf", "numpy", vjp=rule)(lambda a, b, c: a * b * c)
    function = compiler(lambda x: product(x, tf.stop_gradient(x) + 1, tf.fill([3], 2.0)))
    assert_close(grad(function, X), 2 * (X + 1))


@compiled
def test_a_gradient_that_only_the_outer_tape_wants_names_the_remedy(compiler):
    no_rules = square()
    with pytest.raises(tf.errors.OpError, match="tf.stop_gradient"):
        grad(compiler(lambda x: no_rules(x)), X)


@compiled
def test_a_long_loop_keeps_each_steps_random_mask(compiler):
    noisy, runs = counted(lambda x: x * (1 + torch.rand_like(x) / 100))

    def run(x):
        step = lambda n, x: (n + 1, noisy(x))
        return tf.while_loop(lambda n, _: n < 100, step, (0, x), maximum_iterations=100)[1]

    function = compiler(lambda x: (lambda out, pullback: (out, pullback(x)[0]))(*TF.vjp(run, x)))
    function.get_concrete_function(X)
    runs.clear()
    assert_close(*function(X))
    assert len(runs) == 100


def test_tf_gradients_may_ask_about_a_constant():
    def gradient():
        x = tf.constant(ramp(3))
        return tf.gradients(curve(x), x)[0]

    assert_close(COMPILERS["graph"](gradient)(), grad(native_curve, X))


def test_recompute_grad():
    assert_close(grad(tf.recompute_grad(lambda x: curve(x)), X), grad(native_curve, X))


def test_autograph_converts_around_the_call():
    @tf.function
    def step(x):
        for _ in tf.range(2):
            x = curve(x)
        return x

    assert_close(grad(step, X), grad(lambda x: native_curve(native_curve(x)), X))


def test_a_plain_function_inside_a_compiled_one():
    inner = COMPILERS["graph"](lambda x: curve(x))
    assert_close([COMPILERS["xla"](lambda x: inner(x))(X), inner(X)], [native_curve(X)] * 2)

    traced_first = COMPILERS["graph"](lambda x: curve(x))
    traced_first(X)
    with pytest.raises(tf.errors.InvalidArgumentError, match="first_traced_without_jit_compile"):
        COMPILERS["xla"](lambda x: traced_first(x))(X)


@everywhere
def test_vectorized_map_calls_the_target_once(compiler):
    wrapped, runs = counted(lambda x, w: x.sin() * (x * w).sum())
    native = lambda x, w: tf.sin(x) * tf.reduce_sum(x * w)

    def per_row_gradients(fn, rows):
        return tf.vectorized_map(lambda row: TF.vjp(fn, row, X)[1](row), rows)

    rows = tf.constant(ramp(5, 3))
    function = compiler(lambda rows: per_row_gradients(wrapped, rows))
    assert_close(function(rows), per_row_gradients(native, rows))
    runs.clear()
    function(rows)
    assert len(runs) == 1


@everywhere
def test_a_hessian_by_two_jacobians(compiler):
    def hessian(fn, x):
        with tf.GradientTape() as outer:
            outer.watch(x)
            with tf.GradientTape() as inner:
                inner.watch(x)
                out = fn(x)
            first = inner.jacobian(out, x)
        return outer.jacobian(first, x)

    assert_close(compiler(lambda x: hessian(curve, x))(X), hessian(native_curve, X))


@compiled
def test_unknown_dimensions_in_expressions(compiler):
    @to_torch
    def body(x, y):
        return (x * y).reshape(-1), x[::2].T, y.sum(0)

    def step(fn, x, y):
        outs = fn(x, y)
        assert [out.shape.as_list() for out in outs] in ([[None], [3, None], [3]], static)
        loss = lambda x: tf.add_n([tf.reduce_sum(out * out) for out in fn(x, y)])
        return *outs, grad(loss, x)

    native = lambda x, y: (tf.reshape(x * y, [-1]), tf.transpose(x[::2]), tf.reduce_sum(y, 0))
    static = None
    function = compiler(
        lambda x, y: step(body, x, y), input_signature=[tf.TensorSpec([None, 3])] * 2
    )
    for rows in (5, 2):
        x = tf.constant(ramp(rows, 3))
        found = function(x, x + 1)
        static = [[3 * rows], [3, (rows + 1) // 2], [3]]
        assert_close(found, step(native, x, x + 1))


@compiled
def test_vectorized_map_over_unknown_dimensions(compiler):
    def gradient(fn, rows):
        return tf.vectorized_map(lambda row: grad(fn, row), rows)

    signature = [tf.TensorSpec([None, None])]
    function = compiler(lambda rows: gradient(curve, rows), input_signature=signature)
    rows = tf.constant(ramp(2, 4))
    assert_close(function(rows), gradient(native_curve, rows))


@compiled
def test_a_dimension_that_fits_no_expression(compiler):
    triangle = to_torch(lambda x: torch.combinations(x))
    options = {"input_signature": [tf.TensorSpec([None])]}
    assert_close(
        compiler(lambda x: triangle(x), **options)(X), torch.combinations(torch.tensor(ramp(3)))
    )


def test_an_unknown_rank_names_the_remedy():
    with pytest.raises(ValueError, match=r"args\[0\].*tf.ensure_shape"):
        COMPILERS["graph"](lambda x: curve(x), input_signature=[tf.TensorSpec(None)])(X)


@compiled
@pytest.mark.usefixtures("quick_collections")
def test_residuals_go_with_their_function(compiler):
    before = held()
    function = compiler(lambda x: curve(x))
    grad(function, X)
    assert held(collect=False)["residuals"] == before["residuals"] + 1
    del function
    assert_released(before)


@pytest.mark.usefixtures("quick_collections")
def test_an_iterator_keeps_its_call_alive():
    iterator = iter(tf.data.Dataset.from_tensors(X).repeat().map(to_torch(lambda x: 2 * x)))
    gc.collect()
    assert_close(next(iterator), 2 * X)


def test_stop_iteration_does_not_end_a_dataset_in_silence():
    @cg.wrap("tf", "numpy", out=cg.Spec((3,), "float32"))
    def exhausted(x):
        raise StopIteration

    with pytest.raises(tf.errors.OpError) as caught:
        list(tf.data.Dataset.from_tensors(X).map(exhausted))
    assert "StopIteration" in error_text(caught.value)


def test_a_wrapper_passed_to_a_function_stays_a_wrapper():
    apply = tf.function(lambda x, fn: fn(x), autograph=False)
    bodies = [cg.wrap("tf", "numpy")(lambda x, n=n: x.copy() * n) for n in (2, 3)]
    assert [apply(tf.ones(()), body).numpy() for body in bodies * 2] == [2, 3, 2, 3]
    assert apply.experimental_get_tracing_count() == 2


def test_a_builtin_without_a_signature_can_be_compiled():
    assert_close(tf.function(to_torch(torch.neg))(X), -X)
