"""JAX bodies that the tests of torch as a caller share."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import crossgrad as cg
from support import DEVICE, assert_close, ramp

fuse = cg.wrap("torch", "jax", route="fused")
RUNS_ALL = os.environ.get("CROSSGRAD_TEST_OPERATORS") == "all"


def on_request(*cases):
    """Slow cases, which `make test-operators` runs."""
    return list(cases) if RUNS_ALL else []


slow = pytest.mark.skipif(not RUNS_ALL, reason="make test-operators runs it.")


def placed(values):
    return torch.tensor(np.asarray(values, "float32"), device=DEVICE)


def tensor(*shape, requires_grad=True):
    return placed(ramp(*shape)).requires_grad_(requires_grad)


def exactly():
    """On a GPU, JAX would round a product's operands to ten bits."""
    return jax.default_matmul_precision("highest")


class Calls(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *tensors):
        return self.function(*tensors)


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


def recurrent(x, w):
    """Too long to be unrolled."""
    step = lambda h, time: (jnp.tanh(0.2 * h @ w + x[1] * jnp.sin(time)), h)
    last, rows = jax.lax.scan(step, x[0], np.arange(30, dtype="float32"), reverse=True)
    return rows[::15] + last


def branched(x, w):
    return jax.lax.cond(x.sum() > 0, lambda: jnp.sin(x @ w), lambda: x * w[0])


ROWS = np.array([[3.0, -1.0], [0.3, 0.01], [0.05, 0.0]], "float32")


def halved(x):
    return jax.lax.while_loop(lambda y: jnp.abs(y).max() > 0.1, lambda y: y / 2, x)


def assert_as_jax(function, body, *tensors):
    """The value and every gradient."""
    found = function(*tensors)
    seed = np.cos(ramp(*found.shape))
    gradients = torch.autograd.grad(found, tensors, placed(seed), materialize_grads=True)
    with exactly():
        expected, pullback = jax.vjp(jax.jit(body), *(x.numpy(force=True) for x in tensors))
        assert_close([found, *gradients], [expected, *pullback(seed)])


def assert_halves(function):
    for row in ROWS:
        assert_close(function(placed(row)), halved(row))
