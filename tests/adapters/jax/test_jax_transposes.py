"""A linear body can be transposed, as JAX's iterative solvers do. Any other body raises."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.scipy.sparse import linalg

import crossgrad as cg
from support import DRJIT, JAX, NUMPY, TF, TORCH, assert_close, error_text, held, ramp

MATRIX = ramp(3, 3) ** 2 * np.float32([1, -0.5, 0.25]) + 4 * np.eye(3, dtype="float32")
X, SEED = ramp(3), ramp(3, start=1.1, step=-0.7)
WAYS = [(TORCH, "callback"), (TF, "callback"), (DRJIT, "callback"), (TORCH, "fused"), (TF, "fused")]
routes = pytest.mark.parametrize("route", ["callback", "fused"])


def transposed(fn, seed, like=None):
    return jax.linear_transpose(fn, seed if like is None else like)(seed)[0]


def product(route):
    return cg.wrap("jax", "torch", route=route)(lambda matrix, x: matrix @ x)


@pytest.mark.parametrize(("target", "route"), WAYS, ids=str)
def test_a_linear_body(target, route):
    wrapped = cg.wrap("jax", target.name, route=route)(lambda a, x: target.matvec(a, x))
    pull = lambda a, seed: transposed(lambda x: wrapped(a, x), seed)
    for run in pull, jax.jit(pull):
        assert_close(run(JAX.array(MATRIX), JAX.array(SEED)), MATRIX.T @ SEED)


def test_a_hand_written_rule_is_the_transpose():
    rule = lambda args, out, seed: (NUMPY.array(MATRIX).T @ seed,)
    wrapped = cg.wrap("jax", "numpy", vjp=rule)(lambda x: MATRIX @ x)
    assert_close(transposed(wrapped, JAX.array(SEED)), MATRIX.T @ SEED)


def once(fn, a, seed):
    return transposed(lambda x: fn(a, x), seed)


def twice(fn, a, seed):
    return transposed(lambda y: once(fn, a, y), seed)


def differentiated(fn, a, seed):
    return jax.grad(lambda a, seed: (once(fn, a, seed) ** 2).sum(), (0, 1))(a, seed)


def batched(fn, a, seed):
    return jax.vmap(lambda a: once(fn, a, seed))(jnp.stack([a, a.T]))


def of_a_batch(fn, a, seed):
    return transposed(jax.vmap(lambda x: fn(a, x)), jnp.stack([seed, seed**2]))


def of_a_gradient(fn, a, seed):
    return transposed(jax.vmap(jax.grad(lambda x: (fn(a, x) ** 2).sum())), jnp.stack([seed, -seed]))


def complex_valued(fn, a, seed):
    return once(fn, a + 1j * a.T, seed + 1j * seed**2)


def in_half_precision(fn, a, seed):
    return [once(fn, a.astype(dtype), seed.astype(dtype)) for dtype in ("float16", "bfloat16")]


USES = twice, differentiated, batched, of_a_batch, of_a_gradient, complex_valued, in_half_precision


@routes
@pytest.mark.parametrize("use", USES, ids=lambda use: use.__name__)
def test_it_composes(use, route):
    wrapped, arrays = product(route), (JAX.array(MATRIX), JAX.array(SEED))
    assert_close(jax.jit(lambda *a: use(wrapped, *a))(*arrays), use(jnp.matmul, *arrays))


@routes
@pytest.mark.parametrize("solver", ["cg", "gmres", "bicgstab"])
def test_iterative_solvers(solver, route):
    matrix = JAX.array(MATRIX @ MATRIX.T if solver == "cg" else MATRIX)
    wrapped, solve = product(route), getattr(linalg, solver)
    loss = lambda a, b: solve(lambda x: wrapped(a, x), b, tol=1e-7)[0] @ SEED
    exact = lambda a, b: jnp.linalg.solve(a, b) @ SEED
    before = held()["residuals"]
    found, wanted = (jax.jit(jax.value_and_grad(f, (0, 1)))(matrix, X) for f in (loss, exact))
    assert_close(found, wanted)
    assert held()["residuals"] <= before + 2


def test_a_tree_that_is_linear_in_part():
    body = lambda p, scale: {"sum": p["u"] * scale + p["v"].sum(), "other": scale**2}
    point = {"u": JAX.array(X), "v": JAX.array(MATRIX)}
    found, wanted = (
        transposed(lambda p, f=f: f(p, JAX.array(SEED))["sum"], JAX.array(X), point)
        for f in (cg.wrap("jax", "torch")(body), body)
    )
    assert_close(jax.tree.leaves(found), jax.tree.leaves(wanted))


def test_a_body_that_rounds_more_than_its_dtype_is_linear():
    weights = torch.randn(200, 200, generator=torch.Generator().manual_seed(0)).bfloat16()
    wrapped = cg.wrap("jax", "torch")(lambda x: (weights @ x.bfloat16()).float())
    seed = JAX.array(np.sin(np.arange(200.0)), "float32")
    assert_close(transposed(wrapped, seed), jax.vjp(wrapped, seed)[1](seed)[0])


def test_nan_in_another_argument_is_passed_on():
    matrix = JAX.array(MATRIX).at[0, 0].set(jnp.nan)
    np.testing.assert_allclose(once(product("callback"), matrix, SEED), matrix.T @ SEED, rtol=1e-5)


NOT_LINEAR = {
    "square": lambda x: x * x,
    "slightly": lambda x: x + 1e-5 * x**3,
    "offset": lambda x: x + 1e-6,
    "relu": lambda x: x.clamp(min=0),
    "floor": lambda x: x.clamp(min=-0.5),
    "ceiling": lambda x: x.clamp(max=100),
    "root": lambda x: x.sqrt(),
    "sign": lambda x: x + x.sign(),
    "detached": lambda x: x + x.detach(),
    "one entry": lambda x: torch.cat([x[:1].tanh(), x[1:]]),
    "exponential": lambda x: x.expm1(),
    "random": lambda x: x * torch.rand_like(x),
}


@pytest.mark.parametrize("size", [1, 10_000])
@pytest.mark.parametrize("name", NOT_LINEAR)
def test_a_body_that_is_not_linear(name, size):
    with pytest.raises(ValueError, match=r"<lambda>.*not linear in args\[0\].*jax.vjp"):
        transposed(cg.wrap("jax", "torch")(NOT_LINEAR[name]), jnp.ones(size))


def test_a_median_scales_but_is_not_linear():
    smooth = cg.wrap("jax", "torch")(lambda x: torch.stack([x, x.roll(1), x.roll(2)]).median(0)[0])
    with pytest.raises(ValueError, match="not linear"):
        transposed(smooth, jnp.ones(16))


@routes
def test_compiled_code_raises_too(route):
    power = cg.wrap("jax", "torch", route=route)(lambda x, bend: x + bend * x * x)
    pull = jax.jit(jax.vmap(lambda bend: transposed(lambda x: power(x, bend), JAX.array(SEED))))
    assert_close(pull(jnp.zeros(2)), np.stack([SEED, SEED]))
    with pytest.raises(Exception) as caught:
        pull(jnp.array([0.0, 1.0])).block_until_ready()
    assert "not linear in args[0]" in error_text(caught.value)
    assert_close(pull(jnp.zeros(2)), np.stack([SEED, SEED]))


def test_an_exported_program_gives_nan():
    power = cg.wrap("jax", "torch", route="fused")(lambda x, bend: x + bend * x * x)
    pull = jax.jit(lambda bend: transposed(lambda x: power(x, bend), JAX.array(SEED)))
    exported = jax.export.export(pull)(np.float32(0))
    assert_close(exported.call(np.float32(0)), SEED)
    assert np.isnan(exported.call(np.float32(1))).all()


@routes
def test_inside_shard_map(route):
    wrapped, mesh = product(route), jax.sharding.Mesh(jax.devices()[:1], "rows")
    specs = {"in_specs": (jax.P(), jax.P("rows")), "out_specs": jax.P("rows")}
    pull = jax.shard_map(lambda a, seed: once(wrapped, a, seed), mesh=mesh, **specs)
    assert_close(jax.jit(pull)(MATRIX, SEED), MATRIX.T @ SEED)


def test_integers_are_refused():
    with pytest.raises(TypeError, match=r"integers have no derivative.*args\[0\]"):
        transposed(cg.wrap("jax", "torch")(lambda x: 2 * x), jnp.arange(3))
