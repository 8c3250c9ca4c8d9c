"""JAX and torch bodies as part of TensorFlow's programs. `make test-operators` runs more."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
import torch
from fused_bodies import BODIES, WEIGHTS, X, orders_in_torch
from tf_modes import (
    CALLERS,
    data,
    each,
    forward,
    graph,
    jacobian,
    on_request,
    operations,
    reverse,
    some,
    vectorized,
    xla,
)

import crossgrad as cg
from support import assert_close, assert_same

fuse = cg.wrap("tf", "jax", route="fused")
each_caller = each("caller", CALLERS, "graph")

fused = fuse(lambda x: jnp.sin(x) * x[::-1])
native = lambda x: tf.sin(x) * x[::-1]
fused_pair = fuse(lambda x, w: jnp.sin(x * w) * x[::-1])
native_pair = lambda x, w: tf.sin(x * w) * x[::-1]

MODES = {
    "value": lambda fn: fn,
    "reverse": reverse,
    "forward": forward,
    "third order": lambda fn: reverse(reverse(reverse(fn))),
    "forward over reverse": lambda fn: forward(reverse(fn)),
    "reverse over forward": lambda fn: reverse(forward(fn)),
    "forward twice": lambda fn: forward(forward(fn)),
    "jacobian": jacobian,
    "recomputed": lambda fn: reverse(tf.recompute_grad(fn)),
    "branch": lambda fn: reverse(lambda x: tf.cond(x[0] > 0, lambda: fn(x), lambda: x)),
    "loop": lambda fn: reverse(
        lambda x: tf.while_loop(
            lambda n, _: n < 3, lambda n, y: (n + 1, fn(y) + x), (0, x), maximum_iterations=3
        )[1]
    ),
}


@each("caller", CALLERS, "eager", "xla")
@each("mode", MODES, "forward over reverse", "reverse over forward", "loop")
def test_derivatives(mode, caller):
    assert_close(caller(mode(fused))(data(4)), mode(native)(data(4)))


@pytest.mark.parametrize("caller", [graph, xla], ids=["graph", "xla"])
@pytest.mark.parametrize(
    "mode", some(["reverse", "forward", "forward over reverse", "jacobian"], "reverse")
)
def test_derivatives_from_outside_the_function(mode, caller):
    assert_close(MODES[mode](caller(fused))(data(4)), MODES[mode](native)(data(4)))


BATCHES = {
    "rows": lambda fn: vectorized(lambda x: fn(x, data(4))),
    "gradient of each row": lambda fn: vectorized(lambda x: reverse(lambda w: fn(x, w))(data(4))),
    "shared weight": lambda fn: reverse(lambda xs: vectorized(lambda x: fn(x, xs[0]))(xs)),
    "tangents": lambda fn: forward(graph(lambda xs: vectorized(lambda x: fn(x, xs[0]))(xs))),
    "nested": lambda fn: reverse(
        lambda xs: vectorized(lambda w: vectorized(lambda x: fn(x, w))(xs))(xs[:2])
    ),
    "nothing mapped": lambda fn: reverse(lambda xs: vectorized(lambda x: x * fn(xs[0], xs[1]))(xs)),
    "hessian": lambda fn: lambda xs: jacobian(jacobian(lambda x: fn(x, xs[1])))(xs[0]),
}


@each_caller
@each("batch", BATCHES, "shared weight")
def test_batches(batch, caller):
    assert_close(caller(batch(fused_pair))(data(3, 4)), graph(batch(native_pair))(data(3, 4)))


@on_request
def test_a_batch_of_unknown_length_is_one_operation():
    function = graph(reverse(vectorized(fused)), input_signature=[tf.TensorSpec([None, 4])])
    assert not [kind for kind in operations(function) if "While" in kind or "PyFunc" in kind]
    for rows in 1, 3:
        assert_close(function(data(rows, 4)), reverse(vectorized(native))(data(rows, 4)))


@each_caller
def test_variables_are_read_on_each_call(caller):
    weight = tf.Variable(data(4) * 2)

    def step(fn, x):
        with tf.GradientTape() as tape:
            y = fn(x, weight) * x
        return [y, tape.gradient(y, weight)]

    function = caller(lambda x: step(fused_pair, x))
    for _ in range(2):
        assert_close(function(data(4)), step(native_pair, data(4)))
        weight.assign_add(data(4))


@each_caller
def test_an_unused_result_adds_no_nan(caller):
    both = fuse(lambda x: {"root": jnp.sqrt(x), "square": x * x, "largest": x.argmax()})
    x = tf.constant([0.0, 3.0])
    expected = reverse(tf.square)(x)
    assert_close(caller(reverse(lambda x: both(x)["square"]))(x), expected)
    assert_close(reverse(caller(lambda x: both(x)["square"]))(x), expected)
    assert_same(caller(both)(x)["largest"], np.int32(1))


@pytest.mark.parametrize(
    "mode", some(["reverse", "forward", "forward over reverse"], "reverse", "forward")
)
def test_complex_numbers_follow_tensorflow(mode):
    square = fuse(lambda z: z * z[::-1] * z.conj())
    z = tf.constant([1 + 2j, -0.5 + 1j], tf.complex64)
    expected = MODES[mode](lambda z: z * z[::-1] * tf.math.conj(z))(z)
    assert_close(graph(MODES[mode](square))(z), expected)


@each("caller", {"graph": graph, "xla": xla}, "graph")
def test_one_trace_serves_every_size(caller):
    centred = fuse(lambda x, y: ((x - x.mean(0)) * y[:, None]).reshape(-1))
    own = lambda x, y: tf.reshape((x - tf.reduce_mean(x, 0)) * y[:, None], [-1])
    step = lambda fn: lambda x, y: [fn(x, y), reverse(lambda x: fn(x * x, y))(x)]
    specs = [tf.TensorSpec([None, 2]), tf.TensorSpec([None])]
    function = caller(step(centred), input_signature=specs)
    for rows in 1, 5:
        assert_close(function(data(rows, 2), data(rows)), step(own)(data(rows, 2), data(rows)))
    with pytest.raises(tf.errors.InvalidArgumentError, match="sizes that equal|not compatible"):
        function(data(2, 2), data(3))


@on_request
def test_unknown_sizes_are_equal_only_where_the_body_needs_that():
    attend = lambda q, k, v: (q @ k.mT) @ v
    function = graph(fuse(attend), input_signature=[tf.TensorSpec([None, None, 2])] * 3)
    q, k, v = data(2, 3, 2), data(2, 5, 2), data(2, 5, 2) ** 2
    assert_close(function(q, k, v), attend(q.numpy(), k.numpy(), v.numpy()))


def test_unknown_rank_is_refused():
    with pytest.raises(cg.FusionError, match=r"args\[0\] has unknown rank.*ensure_shape"):
        graph(fused).get_concrete_function(tf.TensorSpec(None))


@on_request
def test_loops_draws_and_integers_in_the_body():
    def body(x, labels):
        noise = jax.random.normal(jax.random.key(labels[0]), x.shape)
        return jax.lax.scan(lambda y, n: (jnp.tanh(y * n + x), y), noise, labels)[1]

    labels = np.array([3, 1, 2])
    expected, pull = jax.vjp(lambda x: body(x, labels), data(4).numpy())
    fn = fuse(body)
    call = lambda x: fn(x, tf.constant(labels))
    found = xla(lambda x: [call(x), reverse(call)(x)])(data(4))
    assert_close(found, [expected, pull(reverse(lambda y: y)(data(3, 4)).numpy())[0]])


def _function_of(matrix):
    values, vectors = jnp.linalg.eigh(matrix)
    return (vectors * jnp.sin(values)) @ vectors.conj().T


LINEAR_ALGEBRA = {
    "solve": lambda a: jnp.linalg.solve(a, a[0] ** 2),
    "eigh": _function_of,
    "cholesky": lambda a: jnp.linalg.cholesky(a @ a.T),
    "qr": lambda a: jnp.linalg.qr(a)[0],
}


@on_request
@each("body", LINEAR_ALGEBRA)
def test_xla_stands_in_for_the_kernels_of_jaxlib(body):
    matrix = data(3, 3) + tf.linalg.diag([0.0, 2.0, 4.0])
    called_back = cg.wrap("tf", "jax", route="callback")(jax.jit(body))
    both = lambda fn: lambda x: [fn(x), reverse(fn)(x)]
    assert_close(xla(both(fuse(body)))(matrix), both(called_back)(matrix))


def test_a_kernel_without_a_stand_in_is_refused_with_its_line():
    def spectrum(a):
        return jnp.abs(jnp.linalg.eigvals(a * 2))

    with pytest.raises(cg.FusionError, match=r"(?s)spectrum.* eig .*callback.*eigvals\(a \* 2"):
        graph(fuse(spectrum)).get_concrete_function(data(3, 3))


@pytest.mark.parametrize(
    "name", some(["straight through", "hook", "views", "force", "float64"], "hook")
)
def test_torch_bodies(name):
    fn = cg.wrap("tf", "torch", route="fused")(BODIES[name])
    loss = lambda x: tf.tensordot(fn(x), WEIGHTS, 1)
    orders = fn, jacobian(loss), jacobian(fn), jacobian(jacobian(loss))
    found = xla(lambda x: [order(x) for order in orders])(tf.constant(X))
    assert_close(found, orders_in_torch(BODIES[name]))


def test_a_graph_releases_its_fused_call():
    function = graph(reverse(fused))
    reference = weakref.ref(function.get_concrete_function(data(4)).graph)
    del function
    gc.collect()
    assert reference() is None


def reasons_to_call_back(run):
    with cg.trace() as trace:
        run()
    calls = (event for event in trace.events if event.kind == "pass" and event.phase == "call")
    return {event.why for event in calls if event.direction == "tf -> jax"}


def test_auto_fuses_only_under_xla():
    wrapped = cg.wrap("tf", "jax")(jax.jit(lambda x: jnp.sin(x) * x[::-1]))
    check = lambda fn: assert_close(fn(data(4)), reverse(native)(data(4)))
    assert reasons_to_call_back(lambda: check(xla(reverse(wrapped)))) == {None}
    for caller in CALLERS["eager"], graph:
        (reason,) = reasons_to_call_back(lambda caller=caller: check(caller(reverse(wrapped))))
        assert "caller neither compiles" in reason


def test_auto_calls_back_where_a_program_could_tell():
    total = cg.wrap("tf", "jax")(jax.jit(lambda x: x.sum()))
    open_sized = xla(total, input_signature=[tf.TensorSpec([None])])
    (reason,) = reasons_to_call_back(lambda: assert_close(open_sized(tf.zeros([0])), 0))
    assert "unknown size" in reason

    vectors, matrix = jax.jit(lambda a: jnp.linalg.eigh(a)[1]), data(3, 3)
    run = lambda: assert_close(xla(cg.wrap("tf", "jax")(vectors))(matrix), vectors(matrix.numpy()))
    (reason,) = reasons_to_call_back(run)
    assert "eigh needs kernels" in reason


def test_a_second_run_takes_the_route_of_the_first():
    wrapped = cg.wrap("tf", "jax")(jax.jit(jnp.sin))

    @cg.wrap("tf", "torch")
    def dropped(x):
        return torch.nn.functional.dropout(x) + x

    x = data(32)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = xla(tf.recompute_grad(lambda x: dropped(wrapped(x))))(x)
    assert_close(tape.gradient(y, x), y / tf.sin(x) * tf.cos(x))


def test_an_extreme_of_a_nan_is_nan():
    def extremes(x):
        pairs = jnp.maximum(x, x[::-1]), jnp.minimum(x, x[::-1])
        return jnp.concatenate([*pairs, x.min()[None], x.max()[None], x[1:].max()[None]])

    fused = tf.function(cg.wrap("tf", "jax", route="fused")(extremes), jit_compile=True)
    x = np.array([np.nan, 1, 2], "float32")
    np.testing.assert_array_equal(fused(tf.constant(x)), extremes(x))
