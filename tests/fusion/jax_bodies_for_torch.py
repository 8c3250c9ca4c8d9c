"""JAX bodies that the tests of torch as a caller share."""

import jax
import jax.numpy as jnp
import numpy as np
import torch

import crossgrad as cg
from support import assert_close, ramp

fuse = cg.wrap("torch", "jax", route="fused")


def tensor(*shape, requires_grad=True):
    return torch.tensor(ramp(*shape), requires_grad=requires_grad)


def mixed(math):
    """The same body for `torch` and for `jax.numpy`."""
    return lambda x, w: math.sin(x @ w) * x.sum()


@jax.custom_vjp
def flip(x):
    return x


flip.defvjp(lambda x: (x, None), lambda _, gradient: (-gradient,))


def flipped(x, w):
    return jnp.sin(flip(x) @ w)


def scanned(x, w):
    last, rows = jax.lax.scan(lambda h, row: (jnp.tanh(h @ w + row), h * row), x[0], x)
    return rows + last


def branched(x, w):
    return jax.lax.cond(x.sum() > 0, lambda: jnp.sin(x @ w), lambda: x * w[0])


def halved(x):
    return jax.lax.while_loop(lambda y: jnp.abs(y).max() > 0.1, lambda y: y / 2, x)


def assert_as_jax(function, body, *tensors):
    """The value and every gradient."""
    found = function(*tensors)
    expected, pullback = jax.vjp(body, *(x.numpy(force=True) for x in tensors))
    seed = np.cos(ramp(*expected.shape)).astype(expected.dtype)
    gradients = torch.autograd.grad(found, tensors, torch.tensor(seed), materialize_grads=True)
    for got, want in zip([found, *gradients], [expected, *pullback(seed)], strict=True):
        assert_close(got.numpy(force=True), np.asarray(want))
