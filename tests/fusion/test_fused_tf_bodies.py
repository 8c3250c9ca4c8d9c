"""TensorFlow bodies in JAX and in torch, in each mode. `make test-operators` runs more."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
import torch
from tf_modes import on_request, some

import crossgrad as cg
from support import assert_close, ramp, run_function

X = np.array([0.25, -1.5, 0.75, 0.875], "float32")
WEIGHTS = np.array([1.0, -0.5, 0.25, 2.0], "float32")
fuse = cg.wrap("jax", "tf", route="fused")


@tf.custom_gradient
def rounded(x):
    return tf.round(x), lambda gradient: gradient


@tf.custom_gradient
def clipped(x):
    return tf.identity(x), lambda gradient: tf.clip_by_value(gradient, -0.1, 0.1)


def mixed(x):
    return tf.sin(x) * tf.cumsum(x)


def force(x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        energy = tf.reduce_sum(mixed(x))
    return tape.gradient(energy, x)


def branching(x):
    return tf.cond(x[0] > 0, lambda: mixed(x), lambda: tf.exp(x))


def counted(x, step=mixed, rounds=3):
    return tf.while_loop(lambda n, _: n < rounds, lambda n, y: (n + 1, step(y) + x), (0, x))[1]


def until_large(x, **limit):
    step = lambda y: [mixed(y) + 1.5 * y]
    return tf.while_loop(lambda y: tf.norm(y) < 5, step, [x], **limit)[0]


def converted(x):
    for n in tf.range(4):
        if x[n] > 0:
            x = mixed(x) + x[n]
        if n > 1 and x[0] > 100:
            break
    return x


def pooled(x):
    image = tf.reshape(x[:, None] * mixed(x) * 1.001, [1, 4, 4, 1])
    return tf.reshape(tf.nn.max_pool2d(image, 3, 2, "SAME"), [4]) * x


def squared_spectrum(x):
    return tf.math.imag(tf.signal.ifft(tf.signal.fft(tf.cast(x, tf.complex64)) ** 2 * 1j))


def of_any_length(body):
    return tf.function(body, input_signature=[tf.TensorSpec([None])])


BODIES = {
    "rules": lambda x: tf.cumsum(rounded(x)) ** 2 * x * tf.stop_gradient(tf.exp(x)),
    "loop": counted,
    "force": force,
    "kinks": lambda x: (tf.nn.relu(x - 0.25) + abs(x + 1.5) + tf.minimum(x, 0.875)) * tf.cumsum(x),
    "nested function": tf.function(lambda x: mixed(x) * x),
    "float64": lambda x: tf.cast((tf.cast(x, tf.float64) + 1e8) - 1e8, tf.float32) * mixed(x),
    "int64": lambda x: mixed(x) * tf.cast(tf.cast(x + 70000, tf.int64) ** 2 / 2**32, "float32"),
    "complex": squared_spectrum,
    "pooling": pooled,
    "cond": branching,
    "cond in a loop": lambda x: counted(x, branching),
    "loop in a loop": lambda x: counted(x, lambda y: counted(y / 2, rounds=2), 2),
    "loop on data": lambda x: until_large(x, maximum_iterations=20),
    "scan": lambda x: tf.scan(lambda a, b: tf.sin(a) * b + b, x),
    "autograph": tf.function(converted),
    "any length": of_any_length(lambda x: counted(x, lambda y: mixed(y) * tf.reduce_mean(y))),
}


def jacobian(function):
    def of(x):
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(x)
            entries = tf.unstack(function(x), 4)
        return tf.stack([tape.gradient(y, x, unconnected_gradients="zero") for y in entries])

    return of


def gradient(function):
    def of(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = tf.reduce_sum(function(x) * WEIGHTS)
        return tf.convert_to_tensor(tape.gradient(loss, x))

    return of


@pytest.mark.parametrize("name", some(BODIES, "rules"))
def test_each_mode_and_the_second_order_are_tensorflows(name):
    body, fused = BODIES[name], fuse(BODIES[name])
    loss = lambda x: fused(x) @ WEIGHTS
    found = jax.jit(
        lambda x: [f(x) for f in (fused, jax.grad(loss), jax.jacfwd(fused), jax.hessian(loss))]
    )(X)
    # In Python's control flow.
    body = getattr(body, "python_function", body)
    orders = body, gradient(body), jacobian(body), jacobian(gradient(body))
    assert_close(found, [order(tf.constant(X)) for order in orders])


@on_request
def test_the_third_order():
    def orders(function):
        loss = lambda x: function(x) @ WEIGHTS
        return jax.jit(jax.jacrev(jax.jacrev(jax.jacfwd(loss))))(X)

    assert_close(orders(fuse(mixed)), orders(lambda x: jnp.sin(x) * jnp.cumsum(x)))


def test_complex_derivatives_follow_jaxs_convention():
    z = (X + 1j * WEIGHTS).astype("complex64")

    def both(function):
        return jax.vjp(function, z)[1](z[::-1]), jax.jvp(function, (z,), (z[::-1],))

    expected = both(lambda z: z * z.conj()[::-1] * z)
    assert_close(both(fuse(lambda z: z * tf.math.conj(z)[::-1] * z)), expected)


def test_a_gradient_that_clips_holds_and_has_no_forward_mode():
    fused = fuse(lambda x: clipped(x) * 2)
    assert_close(jax.grad(lambda x: fused(x) @ WEIGHTS)(X), 0.1 * np.sign(WEIGHTS))
    with pytest.raises(NotImplementedError, match="not a linear"):
        jax.jvp(fused, (X,), (WEIGHTS,))


def test_each_row_of_a_vmap_has_its_own_branch_rounds_and_draws():
    def body(x, seed):
        return until_large(branching(x)) + tf.random.stateless_normal([4], seed)

    rows, seeds = np.stack([X, -X, 3 * X]), np.array([[1, 2], [-3, 4], [1, 5]], "int32")
    expected = [body(tf.constant(x), seed) for x, seed in zip(rows, seeds)]
    assert_close(jax.jit(jax.vmap(fuse(body)))(rows, seeds), np.stack(expected))


def test_a_scan_with_a_checkpoint_has_no_callback():
    def loss(step):
        advance = jax.checkpoint(lambda x, row: (step(x) + row, None))
        return jax.jit(jax.grad(lambda x: jax.lax.scan(advance, x, ramp(3, 4))[0] @ WEIGHTS))

    fused = loss(fuse(mixed))
    assert "custom_call" not in fused.lower(X).as_text()
    assert_close(fused(X), loss(lambda x: jnp.sin(x) * jnp.cumsum(x))(X))


def sharded():
    def slope(function):
        return jax.jit(jax.grad(lambda x: (function(x) ** 2).sum()))

    mesh = jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Auto,))
    rows = jax.device_put(ramp(6, 4), jax.NamedSharding(mesh, jax.P("rows")))
    fused = fuse(lambda x: counted(x, lambda y: tf.sin(y) * tf.cumsum(y, 1)))

    def own(x):
        return jax.lax.fori_loop(0, 3, lambda _, y: jnp.sin(y) * jnp.cumsum(y, 1) + x, x)

    found = slope(fused)(rows)
    assert found.sharding.spec[0] == "rows"
    assert_close(np.asarray(found), slope(own)(ramp(6, 4)))
    mapped = jax.shard_map(fused, mesh=mesh, in_specs=jax.P("rows"), out_specs=jax.P("rows"))
    assert_close(np.asarray(slope(mapped)(rows)), np.asarray(found))


@on_request
def test_sharded_programs():
    run_function(sharded, env={"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"})


@pytest.mark.parametrize("name", some(["rules", "loop", "cond", "pooling", "scan"], "rules"))
def test_torch_calls_it_with_no_code_for_the_pair(name):
    body, x = BODIES[name], torch.tensor(X, requires_grad=True)
    y = cg.wrap("torch", "tf", route="fused")(body)(x)
    (slope,) = torch.autograd.grad(y, x, torch.tensor(WEIGHTS), create_graph=True)
    (bend,) = torch.autograd.grad(slope, x, torch.tensor(WEIGHTS))
    orders = body, gradient(body), gradient(gradient(body))
    assert_close([y.detach(), slope.detach(), bend], [order(tf.constant(X)) for order in orders])
