"""A torch body's derivatives, where torch's own state or rules would spoil them."""

import contextlib

import jax
import jax.numpy as jnp
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import crossgrad as cg
from support import DRJIT, JAX, MODES, TORCH, assert_close, ramp

X = ramp(3)


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_forward(x)
        return x * x

    @staticmethod
    def jvp(ctx, tangent):
        return 2 * ctx.saved_tensors[0] * tangent


def curve(x):
    return x * x.cumsum(0) ** 2


@pytest.mark.parametrize("inner", [contextlib.nullcontext, torch.enable_grad])
@pytest.mark.parametrize(
    "transform", [jax.jacrev, jax.jacfwd, jax.hessian, lambda f: jax.jacrev(jax.jacfwd(f))]
)
def test_inside_inference_mode(transform, inner):
    with torch.inference_mode(), inner():
        found = transform(cg.wrap("jax", "torch")(curve))(jnp.asarray(X))
    assert_close(found, transform(curve)(jnp.asarray(X)))


def test_a_forward_rule_inside_inference_mode():
    wrapped = cg.wrap("jax", "torch")(lambda x: Square.apply(x).cumsum(0))
    with torch.inference_mode():
        found = JAX.derivative("forward", wrapped, JAX.array(X))
    assert_close(found, JAX.derivative("forward", lambda x: (x * x).cumsum(), JAX.array(X)))


@pytest.mark.parametrize("mode", MODES)
def test_logcumsumexp(mode):
    wrapped = cg.wrap("jax", "torch")(lambda x: x.logcumsumexp(0))
    expected = JAX.derivative(mode, jax.lax.cumlogsumexp, JAX.array(X))
    assert_close(JAX.derivative(mode, wrapped, JAX.array(X)), expected)


def test_a_backward_pass_inside_the_body_adds_nothing():
    def body(x):
        (x * x).sum().backward()
        return curve(x)

    found = DRJIT.derivative("reverse", cg.wrap("drjit", "torch")(body), DRJIT.array(X))
    assert_close(found, TORCH.derivative("reverse", curve, TORCH.array(X)))


def test_a_result_over_foreign_memory_keeps_its_values():
    kept = torch.zeros(2).numpy()
    double = cg.wrap("jax", "torch")(lambda x: torch.from_numpy(kept).copy_(2 * x).detach())
    results = [double(jnp.array(values)) for values in ([1.0, 2.0], [3.0, 4.0])]
    assert_close(results, [[2, 4], [6, 8]])


def test_a_second_pass_does_not_trust_a_compiled_backward():
    class CompiledFunction(torch.autograd.Function):
        """Overwrites its residual with no new version, as a kernel from Inductor's cache can."""

        @staticmethod
        def forward(ctx, x):
            ctx.slope = x.cos()
            return x.sin()

        @staticmethod
        def backward(ctx, cotangent):
            return ctx.slope.mul_(cotangent).clone()

    # The compiled route is off in a second run.
    is_compiled = torch.compile(lambda x: x + torch.compiler.is_compiling(), backend="eager")
    body = lambda x: CompiledFunction.apply(x) if is_compiled(torch.zeros(())) else x.sin()
    _, pullback = jax.vjp(cg.wrap("jax", "torch")(body), JAX.array(X))
    for seed in X + 2, X - 3, X * X:
        assert_close(pullback(JAX.array(seed))[0], jnp.cos(X) * seed)


def test_a_body_may_close_over_a_compiled_result():
    weight = TORCH.array(X).requires_grad_()
    doubled = torch.compile(lambda w: 2 * w, backend="aot_eager")(weight)
    scale = cg.wrap("jax", "torch")(lambda x: x.flip(0) * doubled)
    x, seed = JAX.array(X), JAX.array(X + 2)
    assert_close(jax.jvp(scale, (x,), (seed,))[1], seed[::-1] * 2 * X)
    pullback = jax.vjp(scale, x)[1]
    for _ in range(2):
        assert_close(pullback(seed)[0], (seed * 2 * X)[::-1])


def test_a_checkpointed_body_is_looped_over_a_batch():
    @cg.wrap("jax", "torch")
    def body(x):
        return checkpoint(lambda x: x.cumsum(0).sin(), x, use_reentrant=False)

    rows = JAX.array(ramp(2, 3))
    gradients = lambda fn: jax.vmap(jax.grad(lambda x: fn(x) @ X))(rows)
    assert_close(gradients(body), gradients(lambda x: jnp.sin(x.cumsum())))
