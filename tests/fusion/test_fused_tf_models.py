"""Keras models and `tf.Module`s on the fused route. `make test-operators` runs more of them."""

import jax
import keras
import numpy as np
import optax
import pytest
import tensorflow as tf
from keras import layers
from tf_modes import on_request
from tf_operations import IMAGE, SERIES, compare_model, sampled

import crossgrad as cg
from support import assert_close, assert_same, ramp, run_script

WITHOUT_TENSORFLOW = """
    import sys
    sys.modules["tensorflow"] = sys.modules["keras"] = sys.modules["crossgrad"] = None
    import jax, numpy as np
    program = jax.export.deserialize(bytearray(open(sys.argv[1], "rb").read()))
    value, pull = jax.vjp(program.call, np.array(eval(sys.argv[2]), "float32"))
    print([value.tolist(), pull(value)[0].tolist()])
"""


def convolutional():
    features = layers.Conv2D(4, 3, padding="same"), layers.BatchNormalization(), layers.ReLU()
    head = layers.MaxPooling2D(), layers.Flatten(), layers.Dropout(0.25), layers.Dense(3)
    return keras.Sequential([*features, *head]), IMAGE


def recurrent():
    tokens = np.array([[3, 1, 2, 0], [2, 2, 0, 0]], "int32")
    parts = layers.Embedding(4, 3, mask_zero=True), layers.LSTM(4, recurrent_dropout=0.25)
    return keras.Sequential([*parts, layers.Dense(2)]), tokens


def attending():
    x = keras.Input(SERIES[1:])
    y = x + layers.MultiHeadAttention(2, 4, dropout=0.1)(x, x, use_causal_mask=True)
    y = layers.Dense(3)(layers.Dense(8, "gelu")(layers.LayerNormalization()(y))) + y
    return keras.Model(x, layers.GlobalAveragePooling1D()(y)), SERIES


@on_request
@pytest.mark.parametrize("build", [convolutional, recurrent, attending])
def test_the_result_gradients_and_state_are_tensorflows(build):
    keras.utils.set_random_seed(0)
    model, argument = build()
    compare_model(model, sampled([argument]))


def test_optax_trains_it_as_keras_would_and_its_export_needs_no_tensorflow(tmp_path):
    keras.utils.set_random_seed(0)
    parts = layers.Dense(6), layers.BatchNormalization(momentum=0.5), layers.Dropout(0.25)
    model = keras.Sequential([keras.Input((3,)), *parts, layers.Dense(2)])
    net, optimizer = cg.wrap_module(model, "jax", route="fused"), optax.sgd(0.1)

    @jax.jit
    def step(params, state, x):
        def loss(params):
            out, after = net.apply(params, state, x, training=True)
            return ((out - x[:, :2]) ** 2).mean(), after

        slopes, state = jax.grad(loss, has_aux=True)(params)
        updates = optimizer.update(slopes, optimizer.init(params))[0]
        return optax.apply_updates(params, updates), state

    params, state = net.params, net.state
    for x in sampled([(8, 3)] * 3):
        params, state = step(params, state, x)
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x, training=True) - x[:, :2]) ** 2)
        for weight, slope in zip(
            model.trainable_weights, tape.gradient(loss, model.trainable_weights)
        ):
            weight.assign_sub(0.1 * slope)
    weights = params | state
    assert_close([weights[v.path] for v in model.variables], [v.numpy() for v in model.variables])

    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 3"), x.dtype)
    exported = jax.export.export(jax.jit(lambda x: net.apply(params, state, x)[0]))(rows)
    (tmp_path / "program").write_bytes(exported.serialize(vjp_order=1))
    found = eval(run_script(WITHOUT_TENSORFLOW, tmp_path / "program", x.tolist()))
    with tf.GradientTape() as tape:
        tape.watch(x := tf.constant(x))
        value = model(x)
    assert_close([np.float32(part) for part in found], [value, tape.gradient(value, x, value)])


class Noisy(tf.Module):
    def __init__(self):
        self.table = tf.Variable(ramp(3, 2))
        self.uses = tf.Variable(tf.zeros(3), trainable=False)
        self.generator = tf.random.Generator.from_seed(5)

    @tf.function
    def __call__(self, rows):
        for row in rows:
            if row > 0:
                self.uses.scatter_nd_add([[row]], [1.0])
        return tf.gather(self.table, rows) ** 2 * self.generator.normal([4, 2])


@on_request
def test_a_module_writes_in_loops_and_draws_from_its_generator():
    model, rows = Noisy(), np.array([2, 0, 2, 1], "int32")
    net = cg.wrap_module(model, "jax", route="fused")

    @jax.jit
    def step(state, rows):
        out, pull, state = jax.vjp(lambda p: net.apply(p, state, rows), net.params, has_aux=True)
        return out, pull(out)[0]["table"], state

    state = net.state
    for _ in range(2):
        *found, state = step(state, rows)
        with tf.GradientTape() as tape:
            out = model(rows)
        assert_close(found, [out, tf.convert_to_tensor(tape.gradient(out, model.table, out))])
    assert_same(state["uses"], model.uses.numpy())
    assert np.isnan(step(state, rows + 1)[0]).all()


def test_a_write_to_a_trained_weight_gives_nan_and_a_warning():
    class Decaying(tf.Module):
        def __init__(self):
            self.scale = tf.Variable(2.0)

        def __call__(self, x):
            return x * self.scale.assign_sub(0.5)

    net = cg.wrap_module(Decaying(), "jax", route="fused")
    with pytest.warns(match="assigned to the weight.*scale"):
        assert np.isnan(net.apply(net.params, net.state, ramp(3))[0]).all()
