"""What the stored files refer to by name. Change nothing that they hold.

Every function and model computes `tanh(x @ w)`. The models also count their training calls.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import keras
import numpy as np
import tensorflow as tf
import torch
from flax import nnx

import crossgrad as cg

ORIGINAL = np.array([[0.5, -0.25], [0.125, 0.75], [-0.5, 0.25]], "float32")
"""The weight of each model."""

TRAINED = ORIGINAL[::-1] * np.float32(0.5)
"""The weight of each wrapped model, when it was stored."""


@cg.wrap("torch", "jax")
def decorated(x, w):
    return jnp.tanh(x @ w)


def in_jax(x, w):
    return jnp.tanh(x @ w)


def in_numpy(x, w):
    return np.tanh(x @ w)


def in_torch(x, w):
    if not x.equal(torch.tensor(X)):
        raise ValueError("This body accepts no made-up data, and so needs out=.")
    return torch.tanh(x @ w)


def pull(args, out, cotangent):
    x, w = args
    inner = cotangent * (1 - out**2)
    return inner @ w.T, x.T @ inner


def push(args, out, tangents):
    return (1 - out**2) * (tangents[0] @ args[1] + args[0] @ tangents[1])


class Scaled:
    def __init__(self, scale):
        self.scale = scale

    def __call__(self, x, w):
        return tf.tanh(self.scale * x @ (w / 4))


class TorchNet(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.w = torch.nn.Parameter(torch.tensor(ORIGINAL))
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, x):
        self.calls += self.training
        return torch.tanh(x @ self.w)


@keras.saving.register_keras_serializable("stored")
class KerasNet(keras.Layer):
    def __init__(self, **options):
        super().__init__(**{"name": "net", **options})
        self.w = self.add_weight(ORIGINAL.shape, lambda shape, dtype: ORIGINAL, name="w")
        self.calls = self.add_weight((1,), "zeros", trainable=False, name="calls")
        self.built = True

    def call(self, x, training=False):
        self.calls.assign_add([float(training)])
        return tf.tanh(x @ self.w)


class ModuleNet(tf.Module):
    def __init__(self):
        self.w, self.calls = tf.Variable(ORIGINAL), tf.Variable([0.0], trainable=False)

    def __call__(self, x, training=False):
        self.calls.assign_add([float(training)])
        return tf.tanh(x @ self.w)


class NnxNet(nnx.Module):
    def __init__(self):
        self.w, self.calls = nnx.Param(jnp.array(ORIGINAL)), nnx.BatchStat(jnp.zeros(1))

    def __call__(self, x, training=False):
        self.calls[...] += training
        return jnp.tanh(x @ self.w[...])


class NnxNested(nnx.Module):
    def __init__(self):
        self.inner = NnxNet()

    def __call__(self, x):
        return -self.inner(x)


class EquinoxNet(eqx.Module):
    w: jax.Array
    calls: eqx.nn.StateIndex

    def __init__(self):
        self.w, self.calls = jnp.array(ORIGINAL), eqx.nn.StateIndex(jnp.zeros(1))

    def __call__(self, x, state, training=False):
        return jnp.tanh(x @ self.w), state.set(self.calls, state.get(self.calls) + training)


X = np.array([[1.0, -2.0, 0.5], [0.25, 1.5, -1.0]], "float32")

MODELS = {
    "torch": (TorchNet, "torch"),
    "keras": (KerasNet, "tf"),
    "tf_module": (ModuleNet, "tf"),
    "nnx": (NnxNet, "jax"),
    "equinox": (eqx.nn.make_with_state(EquinoxNet), "jax"),
}
"""Each kind's constructor and framework."""

PAIRS = [
    (kind, source)
    for kind, (_, framework) in MODELS.items()
    for source in ("torch", "jax", "tf", "drjit")
    if source != framework
]


def around(layer):
    """A Keras model of this one layer."""
    inputs = keras.Input((3,))
    return keras.Model(inputs, layer(inputs))
