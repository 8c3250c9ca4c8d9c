"""SavedModels that hold fused calls, and Keras layers on the fused route."""

import copy

import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
from flax import nnx
from fused_bodies import BODIES
from tf_modes import data, each, forward, graph, on_request, reverse, vectorized, xla

import crossgrad as cg
from support import assert_close, assert_same, run_script

fuse = cg.wrap("tf", "jax", route="fused")


@jax.custom_vjp
def flipped(x):
    return x


flipped.defvjp(lambda x: (x, None), lambda _, gradient: (-gradient,))


def body(x, w):
    return jnp.sin(flipped(x) * w) * x[::-1], x.argmax()


def saved(path, **functions):
    module = tf.Module()
    vars(module).update(functions)
    tf.saved_model.save(module, str(path))
    return tf.saved_model.load(str(path))


SERVE = """
    import sys
    sys.modules.update(dict.fromkeys(["crossgrad", "jax", "jaxlib", "torch"]))
    import numpy as np, tensorflow as tf

    model, cases = tf.saved_model.load(sys.argv[1]), np.load(sys.argv[2])
    for name in sys.argv[3:]:
        x = tf.constant(cases[f"{name} x"])
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = getattr(model, name)(x)
        gradients = tape.gradient(y, [x, model.weight], y + 1, unconnected_gradients="zero")
        for n, found in enumerate([y, *map(tf.convert_to_tensor, gradients)]):
            np.testing.assert_allclose(found, cases[f"{name} {n}"], 1e-5, 1e-5, err_msg=name)
        print(name)
"""


def test_a_saved_model_needs_neither_crossgrad_nor_the_target(tmp_path):
    module, fused, in_torch = tf.Module(), fuse(body), cg.wrap("tf", "torch", route="fused")
    module.weight = weight = tf.Variable(data(4) + 1)
    hooked, auto = in_torch(BODIES["hook"]), cg.wrap("tf", "jax")(jax.jit(body))
    call = lambda x: fused(x, weight)[0]
    one, rows = tf.TensorSpec([4]), tf.TensorSpec([None, 4])
    functions = {
        "plain": graph(call, input_signature=[one]),
        "compiled": xla(call, input_signature=[one]),
        "any_rows": graph(lambda x: fused(x, weight[None])[0], input_signature=[rows]),
        "mapped": graph(vectorized(call), input_signature=[rows]),
        "force": graph(reverse(call), input_signature=[one]),
        "torch": graph(lambda x: hooked(x * weight), input_signature=[one]),
        "auto": graph(lambda x: auto(x, weight)[0], input_signature=[one]),
    }
    cases = {}
    for name, function in functions.items():
        x = data(3, 4) if function.input_signature[0] == rows else data(4)
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = function(x)
        results = [y, *map(tf.convert_to_tensor, tape.gradient(y, [x, weight], y + 1))]
        cases |= {f"{name} x": x, **{f"{name} {n}": result for n, result in enumerate(results)}}
        setattr(module, name, function)
    y, pull = jax.vjp(lambda *xs: body(*xs)[0], data(4).numpy(), weight.numpy())
    assert_close([cases[f"plain {n}"] for n in range(3)], [y, *pull(y + 1)])

    tf.saved_model.save(module, str(tmp_path / "model"))
    np.savez(tmp_path / "cases.npz", **cases)
    served = run_script(SERVE, tmp_path / "model", tmp_path / "cases.npz", *functions)
    assert served.split() == list(functions)


def test_a_loaded_call_refuses_the_derivatives_that_it_lacks(tmp_path):
    call = saved(tmp_path, call=graph(fuse(jnp.sin), input_signature=[tf.TensorSpec([4])])).call
    for mode in forward, lambda fn: reverse(reverse(fn)):
        with pytest.raises(LookupError, match="sin: a SavedModel holds only the first derivative"):
            mode(call)(data(4))


@on_request
def test_a_body_without_a_gradient_is_saved_with_a_warning(tmp_path):
    halved = fuse(lambda x: jax.lax.while_loop(lambda y: y.max() > 0.2, lambda y: y / 2, x))
    with pytest.warns(UserWarning, match="holds no gradient.*while_loop"):
        model = saved(tmp_path, call=graph(halved, input_signature=[tf.TensorSpec([4])]))
    assert_close(model.call(data(4)), data(4) / 8)
    with pytest.raises(tf.errors.InvalidArgumentError, match="holds no gradient"):
        reverse(model.call)(data(4))


def looped(fn):
    return lambda x: tf.while_loop(lambda n, _: n < 2, lambda n, y: (n + 1, fn(y)), (0, x))[1]


PLACES = {
    "function": graph,
    "branch": lambda fn: lambda x: tf.cond(x[0] > 0, lambda: fn(x), lambda: x),
    "loop": looped,
    "function in a loop": lambda fn: looped(graph(fn)),
    "gradient of a loop": lambda fn: reverse(looped(fn)),
}
of_each_kind = fuse(lambda x, n, flag, z: jnp.where(flag, body(x, n * (z * z).imag)[0], x))


@each("place", PLACES, "loop")
def test_a_call_in_an_inner_graph(place, tmp_path):
    complex_of = lambda x: tf.complex(x, x[::-1])
    call = place(lambda x: of_each_kind(x, tf.constant(-2, tf.int64), x > -1, complex_of(x)))
    function = graph(lambda x: call(x * 2), input_signature=[tf.TensorSpec([4])])
    model = saved(tmp_path, call=function)
    assert_close(model.call(data(4)), function(data(4)))
    assert_close(reverse(model.call)(data(4)), reverse(function)(data(4)))


@on_request
def test_a_loop_that_was_traced_before_the_save_is_saved_with_a_warning(tmp_path):
    function = graph(looped(fuse(jnp.sin))).get_concrete_function(data(4))
    with pytest.warns(UserWarning, match="holds no gradient.*Save the tf.function"):
        model = saved(tmp_path, call=function)
    assert_close(model.call(data(4)), function(data(4)))


def test_saving_a_callback_names_the_fused_route(tmp_path):
    called_back = cg.wrap("tf", "jax", route="callback")(jax.jit(jnp.sin))
    with pytest.raises(ValueError, match='sin: a wrapped call.*route="fused"'):
        saved(tmp_path, call=graph(called_back, input_signature=[tf.TensorSpec([4])]))


class FlaxNet(nnx.Module):
    def __init__(self, rate):
        rngs = nnx.Rngs(0)
        self.first, self.last = nnx.Linear(3, 8, rngs=rngs), nnx.Linear(8, 1, rngs=rngs)
        self.norm, self.dropout = nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(rate, rngs=rngs)

    def __call__(self, x):
        return self.last(self.dropout(jnp.tanh(self.norm(self.first(x)))))


def torch_net(rate):
    torch.manual_seed(0)
    nn = torch.nn
    layers = nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(rate), nn.Linear(8, 1)
    return nn.Sequential(*layers)


each_net = pytest.mark.parametrize("build", [FlaxNet, torch_net], ids=["flax", "torch"])
FEATURES, TARGETS = data(10, 3).numpy() ** 3, data(10, 1).numpy()


def trained(net, route):
    model = keras.Sequential([keras.Input([3]), cg.wrap_module(net, "tf", route=route)])
    model.compile(keras.optimizers.SGD(0.1), "mse")
    model.fit(FEATURES, TARGETS, batch_size=4, epochs=2, shuffle=False, verbose=0)
    return model


@on_request
@each_net
def test_fit_gives_the_weights_and_statistics_of_the_callback(build):
    fused, called_back = (trained(build(0.0), route) for route in ("fused", "callback"))
    found = {weight.name: weight.numpy() for weight in fused.weights}
    for weight in called_back.weights:
        assert_close(found[weight.name], weight.numpy())


@on_request
@each_net
def test_a_trained_model_is_stored_and_exported(build, tmp_path):
    model = trained(build(0.5), "fused")
    x, expected = tf.constant(FEATURES), model.predict(FEATURES, verbose=0)
    draws = graph(lambda x: model(x, training=True))
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras", safe_mode=False)
    assert_close(loaded.predict(FEATURES, verbose=0), expected)

    loaded.export(tmp_path / "exported", verbose=False)
    served = tf.saved_model.load(str(tmp_path / "exported"))
    assert_close(served.serve(x[:3]), expected[:3])
    assert_close(
        reverse(served.serve)(x),
        reverse(graph(model, input_signature=[tf.TensorSpec([None, 3])]))(x),
    )
    assert not np.allclose(draws(x), draws(x))


@on_request
@each_net
def test_a_recomputed_layer_draws_and_moves_on_once(build):
    layer = cg.wrap_module(build(0.5), "tf", route="fused")
    twin, x = copy.deepcopy(layer), tf.constant(FEATURES)
    found = reverse(tf.recompute_grad(lambda x: layer(x, training=True)))(x)
    assert_close(found, reverse(lambda x: twin(x, training=True))(x))
    assert_same(layer.get_weights(), twin.get_weights())
