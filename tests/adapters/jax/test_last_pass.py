"""A program frees a call's residuals in its backward pass, where no other pass can follow."""

import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import crossgrad as cg
from support import assert_close, assert_released, held

pytestmark = pytest.mark.usefixtures("quick_collections")
X, W = np.linspace(0.1, 1, 4, dtype="float32"), np.array([1, -2, 3, 0.5], "float32")
GRADIENT = np.triu(np.ones((4, 4), "float32")) @ (np.cos(np.cumsum(X)) * W)


def counted():
    runs = []
    return cg.wrap("jax", "torch")(lambda x: runs.append(0) or torch.sin(x.cumsum(0))), runs


def once(fn):
    return jax.grad(lambda x: fn(x) @ W)(X)


def twice(fn):
    pullback = jax.vjp(fn, X)[1]
    return pullback(3 * W)[0] - pullback(2 * W)[0]


def in_a_loop(fn):
    pullback = jax.vjp(fn, X)[1]
    return jax.lax.fori_loop(0, 3, lambda i, total: total + pullback(i * W / 3)[0], 0 * X)


def again_in_a_branch(fn):
    out, pullback = jax.vjp(fn, X)
    first = pullback(2 * W)[0]
    return first - jax.lax.cond(first[0] != 0, lambda: pullback(W)[0], lambda: out)


def in_each_iteration(fn):
    gradient = jax.grad(lambda x: fn(x) @ W)
    return jax.lax.map(gradient, jnp.stack([X + 1, X]))[1]


def whole_jacobian(fn):
    return W @ jax.jacrev(fn)(X)


@pytest.mark.parametrize("program", [once, in_each_iteration, whole_jacobian])
def test_nothing_is_held_between_steps(program):
    fn, _ = counted()
    step, before = jax.jit(lambda: program(fn)), held()
    for _ in range(3):
        assert_close(np.asarray(step()), GRADIENT)
    assert_released(before)


@pytest.mark.parametrize("program", [once, twice, in_a_loop, again_in_a_branch])
def test_the_body_runs_once_a_step(program):
    fn, runs = counted()
    step = jax.jit(lambda: program(fn))
    step().block_until_ready()
    runs.clear()
    for _ in range(3):
        assert_close(np.asarray(step()), GRADIENT)
    assert len(runs) == 3


def step_that_returns_its_pullback(fn):
    @jax.jit
    def step(x):
        pullback = jax.vjp(fn, x)[1]
        return pullback(2 * W)[0], pullback

    return step


def use_both_gradients(step):
    for _ in range(3):
        gradient, pullback = step(X)
        assert_close(np.asarray(gradient - pullback(W)[0]), GRADIENT)


def test_a_returned_pullback_finds_its_residuals():
    fn, runs = counted()
    step = step_that_returns_its_pullback(fn)
    step.lower(X)
    runs.clear()
    use_both_gradients(step)
    assert len(runs) == 3


def test_a_returned_pullback_that_earlier_steps_ignored():
    fn, runs = counted()
    step = step_that_returns_its_pullback(fn)
    for _ in range(2):
        step(X)
    use_both_gradients(step)
    runs.clear()
    use_both_gradients(step)
    assert len(runs) == 3


def test_a_torch_body_frees_each_layer_as_the_pass_goes():
    alive = []

    def body(x):
        hidden = 2 * x
        # Only the sine's node keeps this tensor.
        inner = hidden + 1
        saved = weakref.ref(inner.untyped_storage())
        if hidden.requires_grad:
            hidden.register_hook(lambda _: alive.append(saved() is not None))
        return torch.sin(inner)

    step = jax.jit(jax.grad(lambda x: cg.wrap("jax", "torch")(body)(x) @ W))
    for _ in range(3):
        assert_close(np.asarray(step(X)), 2 * np.cos(2 * X + 1) * W)
    assert alive == [True, False, False]
