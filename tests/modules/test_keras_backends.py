"""Keras on JAX and on torch, as the model and as the caller. A process has one backend."""

import tempfile

import numpy as np
import pytest

import crossgrad as cg
from support import run_function

_random = np.random.default_rng(2)
X, Y, KERNEL = (_random.normal(size=s).astype("float32") for s in ((6, 3), (6, 2), (3, 2)))


def normalized_step():
    """The loss, the kernel's gradient and the mean after one step of Dense and BatchNorm."""
    import torch

    kernel = torch.tensor(KERNEL, requires_grad=True)
    hidden = torch.tensor(X) @ kernel
    out = torch.nn.functional.batch_norm(hidden, None, None, training=True, eps=1e-3)
    loss = (out - torch.tensor(Y)).square().mean()
    return loss.item(), torch.autograd.grad(loss, kernel)[0].numpy(), 0.1 * (X @ KERNEL).mean(0)


def as_the_model(source):
    import jax
    import keras
    import torch

    dense = keras.layers.Dense(2, use_bias=False, name="dense")
    norm = keras.layers.BatchNormalization(momentum=0.9, name="norm")
    model = keras.Sequential([keras.Input((3,)), dense, norm], name="net")
    dense.kernel.assign(np.zeros_like(KERNEL))
    net = cg.wrap_module(model, source)
    noisy = cg.wrap_module(
        keras.Sequential([keras.Input((64,)), keras.layers.Dropout(0.5)]), source
    )
    if source == "torch":
        kernel = net.get_parameter("net/dense/kernel")
        kernel.data += torch.tensor(KERNEL)
        loss = (net(torch.tensor(X)) - torch.tensor(Y)).square().mean()
        loss.backward()
        found = loss.item(), kernel.grad, net.get_buffer("net/norm/moving_mean")
        hidden = net.layers[0](torch.tensor(X)).detach()
        first, second = (noisy(torch.ones(1, 64)).numpy() for _ in range(2))
        net.write_back()
    else:

        def loss(params):
            out, state = net.apply(params, net.state, X, training=True)
            return ((out - Y) ** 2).mean(), state

        params = net.params | {"net/dense/kernel": KERNEL}
        (value, state), gradients = jax.jit(jax.value_and_grad(loss, has_aux=True))(params)
        found = value, gradients["net/dense/kernel"], state["net/norm/moving_mean"]
        hidden = net.method("layers.0")(params, state, X)[0]
        first, moved = noisy.apply({}, noisy.state, np.ones((1, 64), "float32"), training=True)
        second, _ = noisy.apply({}, moved, np.ones((1, 64), "float32"), training=True)
        assert not norm.moving_mean.numpy().any()
        net.write_back(params, state)
    for got, expected in zip(found, normalized_step(), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-5)
    np.testing.assert_allclose(hidden, X @ KERNEL, atol=1e-5)
    np.testing.assert_allclose(norm.moving_mean.numpy(), found[2])
    assert not first.all() and (first != second).any()


def foreign_model(target):
    import torch
    from flax import nnx

    if target == "torch":
        model = torch.nn.Sequential(
            torch.nn.Linear(3, 2, bias=False), torch.nn.BatchNorm1d(2, eps=1e-3)
        )
        model[0].weight.data = torch.tensor(KERNEL.T.copy())
        return model, lambda: (model[0].weight.data.T, model[1].running_mean)
    dense = nnx.Linear(3, 2, use_bias=False, rngs=nnx.Rngs(0))
    dense.kernel[...] = KERNEL
    norm = nnx.BatchNorm(2, momentum=0.9, epsilon=1e-3, rngs=nnx.Rngs(0))
    return nnx.Sequential(dense, norm), lambda: (dense.kernel[...], norm.mean[...])


def as_the_caller(target):
    import jax.numpy as jnp
    import keras
    import torch

    original, read = foreign_model(target)
    layer = cg.wrap_module(original, "keras")
    model = keras.Sequential([keras.Input((3,)), layer])
    assert model.output_shape == (None, 2)
    model.compile(keras.optimizers.SGD(0.5), "mse")
    loss, gradient, mean = normalized_step()
    np.testing.assert_allclose(model.train_on_batch(X, Y), loss, rtol=1e-5)
    layer.write_back()
    np.testing.assert_allclose(read()[0], KERNEL - 0.5 * gradient, atol=1e-5)
    np.testing.assert_allclose(read()[1], mean, atol=1e-5)
    with tempfile.TemporaryDirectory() as folder:
        model.save(f"{folder}/a.keras")
        loaded = keras.models.load_model(f"{folder}/a.keras", safe_mode=False)
    np.testing.assert_allclose(*(m.predict(X, verbose=0) for m in (loaded, model)), atol=1e-6)

    product = cg.wrap("keras", target)(torch.matmul if target == "torch" else jnp.matmul)

    class Product(keras.Layer):
        def build(self, _):
            self.kernel = self.add_weight((3, 2), initializer=lambda *_, **__: KERNEL)

        def call(self, x):
            return product(x, self.kernel)

    model = keras.Sequential([keras.Input((3,)), Product()])
    model.compile(keras.optimizers.SGD(1.0), "mse")
    model.train_on_batch(X, Y)
    expected = KERNEL - 2 * X.T @ (X @ KERNEL - Y) / Y.size
    np.testing.assert_allclose(model.get_weights()[0], expected, atol=1e-5)


def both_ways(other):
    as_the_model(other)
    as_the_caller(other)
    if other == "jax":
        import keras
        import torch

        with pytest.raises(TypeError, match='"0" is a Keras layer'):
            cg.wrap_module(torch.nn.Sequential(keras.layers.Dense(1)), "jax")


@pytest.mark.parametrize(("backend", "other"), [("jax", "torch"), ("torch", "jax")])
def test_both_ways(backend, other):
    run_function(both_ways, other, env={"KERAS_BACKEND": backend})
