"""A fused body under JAX's transforms, and in its sharded programs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from fused_bodies import X, fuse
from jax import lax

from support import assert_close, ramp, run_function

ROWS, MATRIX = np.stack([X, 2 * X, -X]), ramp(4, 4, start=-0.4, step=0.06)


def layer(math):
    # Unlike torch, JAX rounds a product to TF32 on a GPU.
    options = {"precision": "highest"} if math is jnp else {}
    return lambda x, w: math.tanh(math.matmul(x, w, **options)) * x


def loss_of(f):
    return lambda x, w: (f(x, w) ** 2 * X).sum()


def rollout(f, x, w):
    step = lambda x, _: (x - 0.1 * jax.grad(loss_of(f))(x, w), None)
    return lax.scan(step, x, length=3)[0] @ X


def until_small(f, x, w):
    return lax.while_loop(lambda x: jnp.abs(x).max() > 0.1, lambda x: f(x, w) / 2, x)


TRANSFORMS = {
    "vmap": lambda f: jax.vmap(f, (1, None), 1)(ROWS.T, MATRIX),
    "vmap of grad": lambda f: jax.vmap(jax.grad(loss_of(f), 1), (0, None))(ROWS, MATRIX),
    "grad of vmap": lambda f: jax.grad(loss_of(jax.vmap(f, (0, None))), (0, 1))(ROWS, MATRIX),
    "grad of two vmaps": lambda f: jax.grad(
        loss_of(jax.vmap(jax.vmap(f, (0, None)), (None, 0))), (0, 1)
    )(ROWS, np.stack([MATRIX, -MATRIX.T])),
    "hessian of vmap": lambda f: jax.hessian(loss_of(jax.vmap(f, (0, None))), 1)(ROWS, MATRIX),
    "reverse over forward": lambda f: jax.jacrev(jax.jacfwd(f), 1)(X, MATRIX),
    "third order": lambda f: jax.jacrev(jax.hessian(loss_of(f)))(X, MATRIX),
    "checkpoint": lambda f: jax.grad(loss_of(jax.checkpoint(f)), 1)(X, MATRIX),
    "grad of scan of grad": lambda f: jax.grad(lambda w: rollout(f, X, w))(MATRIX),
    "jvp of while": lambda f: jax.jvp(lambda x: until_small(f, x, MATRIX), (X,), (ROWS[2],)),
    "cond": lambda f: jax.grad(lambda x: lax.cond(x[0] > 0, f, lambda x, _: x, x, MATRIX) @ X)(X),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform_gives_what_it_gives_natively(name):
    found, expected = (
        jax.jit(lambda f=f: TRANSFORMS[name](f))() for f in (fuse(layer(torch)), layer(jnp))
    )
    assert_close(found, expected)


def test_transforms_without_jit():
    transform = TRANSFORMS["vmap of grad"]
    assert_close(transform(fuse(layer(torch))), transform(layer(jnp)))


def test_complex_derivatives_follow_jax():
    z, seed = (X + 1j * X[::-1]).astype("complex64"), (X[::-1] - 2j).astype("complex64")
    body = lambda z: z.cumsum(0) * z.conj() * z
    for f in jax.vjp, jax.linearize:
        assert_close(f(fuse(body), z)[1](seed), f(body, jnp.asarray(z))[1](seed))


def test_the_program_does_not_call_back():
    text = jax.jit(jax.grad(loss_of(fuse(layer(torch))))).lower(X, MATRIX).as_text()
    assert "dot_general" in text and "custom_call" not in text


def sharded():
    step = lambda f: jax.jit(jax.value_and_grad(loss_of(f), 1))
    rows, fused = ramp(8, 4, step=0.03), fuse(layer(torch))
    expected = step(layer(jnp))(rows, MATRIX)
    mesh = jax.make_mesh((4,), ("batch",), (jax.sharding.AxisType.Auto,))
    spread = jax.device_put(rows, jax.NamedSharding(mesh, jax.P("batch")))
    assert_close(step(fused)(spread, MATRIX), expected)
    assert "all-gather" not in step(fused).lower(spread, MATRIX).compile().as_text()
    assert len(jax.jit(fused)(spread, MATRIX).sharding.device_set) == 4
    specs = {"in_specs": (jax.P("batch"), jax.P()), "out_specs": jax.P("batch")}
    assert_close(step(jax.shard_map(fused, mesh=mesh, **specs))(spread, MATRIX), expected)
    mesh = jax.make_mesh((4,), ("batch",), (jax.sharding.AxisType.Explicit,))
    with jax.set_mesh(mesh):
        assert_close(step(fused)(jax.device_put(rows, jax.P("batch")), MATRIX), expected)


def test_sharded_programs():
    run_function(sharded, env={"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"})
