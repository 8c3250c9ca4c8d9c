"""TensorFlow bodies: custom gradients, XLA, batching, and probes that leave no trace."""

import numpy as np
import pytest
import tensorflow as tf
import torch

import crossgrad as cg
from crossgrad._adapters.tf import ADAPTER
from support import MODES, PUBLIC_ONLY, TF, TORCH, assert_close, assert_same, ramp

from_torch = cg.wrap("torch", "tf")
X = ramp(3)


@tf.custom_gradient
def rounded(x):
    return tf.round(x), lambda cotangent: tf.cumsum(cotangent, reverse=True)


@pytest.mark.parametrize("compiler", [lambda fn: fn, tf.function], ids=["plain", "function"])
@pytest.mark.parametrize("mode", MODES)
def test_a_custom_gradient_is_honoured(mode, compiler):
    found = TORCH.derivative(mode, from_torch(compiler(lambda x: rounded(x))), torch.tensor(X))
    assert_close(found[1], TORCH.derivative(mode, lambda x: x.cumsum(0), torch.tensor(X))[1])


def test_forward_mode_refuses_a_custom_gradient_that_it_cannot_transpose():
    @tf.custom_gradient
    def opaque(x):
        return 2 * x, lambda cotangent: tf.constant(2 * cotangent.numpy())

    wrapped = from_torch(lambda x: opaque(x) + tf.sin(x))
    assert_close(TORCH.grad(wrapped, torch.tensor(X)), 2 + np.cos(X))
    with pytest.raises(NotImplementedError, match="jvp="):
        TORCH.derivative("forward", wrapped, torch.tensor(X))


@pytest.mark.parametrize("flow", ["while_loop", "cond"])
def test_xla_with_control_flow_runs_once_to_second_order(flow):
    runs = tf.Variable(0)

    @from_torch
    @tf.function(jit_compile=True)
    def cube(x):
        runs.assign_add(1)
        if flow == "cond":
            return tf.cond(x[0] > 0, lambda: x * x * x, lambda: x)
        return tf.while_loop(lambda n, _: n < 2, lambda n, y: (n + 1, y * x), (0, x))[1]

    x = torch.tensor(X, requires_grad=True)
    (first,) = torch.autograd.grad(cube(x).sum(), x, create_graph=True)
    assert_close([first, *torch.autograd.grad(first.sum(), x)], [3 * X**2, 6 * X])
    assert runs.numpy() == 1
    assert_close(TORCH.jvp(cube, [x.detach()], [x.detach()])[1], 3 * X**3)


def test_a_compiled_loop_deeper_in_the_body_names_the_remedy():
    loop = lambda x: tf.while_loop(
        lambda n, _: n < 2, lambda n, y: (n + 1, y * x), (0, x), maximum_iterations=2
    )[1]
    compiled = tf.function(loop, jit_compile=True, autograph=False)
    with pytest.raises(tf.errors.OpError) as caught:
        from_torch(lambda x: compiled(x) + 1)(torch.tensor(X, requires_grad=True))
    assert "Wrap the compiled function itself" in caught.value.__notes__[0]


def test_a_captured_variable_is_the_constant_that_the_run_saw():
    weight = tf.Variable(X)
    x = torch.ones(3, requires_grad=True)
    out = from_torch(lambda x: x * weight)(x)
    weight.assign(-X)
    out.sum().backward()
    assert_close(x.grad, X)


@pytest.mark.parametrize("tracked", [False, True])
def test_editing_a_returned_variable_leaves_the_variable_alone(tracked):
    count = tf.Variable(X)
    outs = from_torch(lambda x: (count.assign_add(x), count, x))(
        torch.ones(3, requires_grad=tracked)
    )
    for out in outs[:2]:
        out.zero_()
    assert_close(count.numpy(), X + 1)


def test_a_body_may_use_a_tape_of_its_own():
    slope = from_torch(lambda x: TF.grad(lambda x: x**3, x))
    assert_close(slope(torch.tensor(X)), 3 * X**2)
    assert_close(TORCH.grad(slope, torch.tensor(X)), 6 * X)


def test_a_body_runs_eagerly_while_tf_traces_further_up():
    gradient = lambda: TORCH.grad(from_torch(lambda x: x * x.numpy()), torch.tensor(X)).numpy()
    assert_close(tf.function(gradient, autograph=False)(), X)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_large_batch_is_one_call(compiled):
    runs = []

    def body(x, w):
        runs.append(x.shape)
        return tf.sin(x) * tf.reduce_sum(w * x)

    wrapped = from_torch(tf.function(body) if compiled else body)
    native = lambda x, w: x.sin() * (w * x).sum()
    primals = torch.tensor(ramp(256, 3, step=0.001)), torch.tensor(X)
    for _ in range(1 + compiled):
        found, expected = (
            TORCH.vjp(torch.vmap(fn, (0, None)), *primals) for fn in (wrapped, native)
        )
        assert_close((found[0], found[1](primals[0])), (expected[0], expected[1](primals[0])))
    assert runs == [(3,)]


def test_a_large_jacobian():
    x = torch.tensor(ramp(70, step=0.01))
    found = torch.func.jacrev(from_torch(lambda x: tf.cumsum(x * x)))(x)
    assert_close(found, torch.func.jacrev(lambda x: (x * x).cumsum(0))(x))


def test_batching_keeps_custom_gradients_and_the_order_of_state():
    rows = torch.tensor(ramp(2, 3))
    batched = torch.vmap(from_torch(tf.function(lambda x: rounded(x))))
    assert_close(TORCH.grad(batched, rows), np.array([[3, 2, 1]] * 2))

    count = tf.Variable(0.0)
    numbered = from_torch(tf.function(lambda x: 0 * x + count.assign_add(1)))
    assert_close(torch.vmap(numbered)(rows), np.array([[1] * 3, [2] * 3]))


def stateful_model():
    tf.keras.utils.set_random_seed(3)
    tf.random.set_global_generator(tf.random.Generator.from_seed(5))
    norm, dropout = tf.keras.layers.BatchNormalization(), tf.keras.layers.Dropout(0.5)
    count = tf.Variable(0.0)
    advance = tf.function(lambda: count.assign_add(1))

    def model(x):
        noise = tf.random.get_global_generator().normal(x.shape)
        # Unlike a generator's, the state of these draws is in no variable, and has no public route.
        if not PUBLIC_ONLY:
            noise += tf.random.normal(x.shape) + tf.random.uniform(x.shape, seed=1)
        return dropout(norm(x, training=True), training=True) + noise + advance() + norm.moving_mean

    return model


def test_a_journal_leaves_no_trace_in_variables_or_random_streams():
    x, target = tf.constant(ramp(4, 3)), ADAPTER.target
    model = stateful_model()
    expected = [model(x), model(x)]

    model = stateful_model()
    found = []
    for _ in range(2):
        state = target.random_state()
        with target.journal():
            model(x + 1)
        target.set_random_state(state)
        found.append(model(x))
    assert_same(found, expected)


def test_a_committing_journal_undoes_only_a_failure():
    count = tf.Variable(0)
    with ADAPTER.target.journal(commit=True):
        count.assign_add(1)
    with pytest.raises(KeyError), ADAPTER.target.journal(commit=True):
        count.assign_add(10)
        raise KeyError
    assert count.numpy() == 1


def test_a_seeded_draw_replays():
    tf.random.set_seed(7)
    state = ADAPTER.target.random_state()
    first = tf.random.normal([3])
    ADAPTER.target.set_random_state(state)
    with ADAPTER.target.journal():
        second = tf.random.normal([3])
    # The public route cannot replay, so a second run is refused for its other result.
    assert np.array_equal(second, first) != PUBLIC_ONLY
