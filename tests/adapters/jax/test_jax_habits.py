"""`debug_nans`, weakly typed scalars and typed keys work as they do around native code."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import crossgrad as cg
from support import DRJIT, JAX, NUMPY, TF, TORCH, assert_close, assert_same, ramp

X = ramp(4)
WAYS = [(TORCH, "callback"), (TF, "callback"), (DRJIT, "callback"), (TORCH, "fused"), (TF, "fused")]
ways = pytest.mark.parametrize(("target", "route"), WAYS, ids=str)
routes = pytest.mark.parametrize("route", ["callback", "fused"])


def eagerly(fn):
    return fn


@routes
@pytest.mark.parametrize("compiled", [eagerly, jax.jit], ids=["eager", "jit"])
def test_debug_nans(compiled, route):
    @cg.wrap("jax", "torch", route=route)
    def roots(x):
        return {"sum": x.sum(), "root": (x * x.abs()).sqrt()}

    total = lambda x: roots(x)["root"].sum()
    push = lambda x: jax.jvp(total, (x,), (x + 1,))
    good, zeros = JAX.array(X), jnp.zeros(4)
    with jax.debug_nans(True):
        assert_close(compiled(jax.grad(total))(good), np.ones(4))
        for fn in total, jax.vmap(total), jax.value_and_grad(total):
            with pytest.raises(FloatingPointError, match=r'roots: .*\(nan\).* result\["root"\]'):
                compiled(fn)(-good)
        for fn in jax.grad(total), push:
            with pytest.raises(FloatingPointError, match=r"roots: .*\(nan\).* a derivative"):
                compiled(fn)(zeros)
    assert np.isnan(compiled(total)(-good))


@routes
def test_debug_infs(route):
    inverse, zeros = (
        cg.wrap("jax", "torch", route=route)(torch.reciprocal),
        jnp.zeros(2, "bfloat16"),
    )
    with jax.debug_nans(True):
        inverse(zeros)
    with jax.debug_infs(True), pytest.raises(FloatingPointError, match=r"reciprocal.*\(inf\)"):
        inverse(zeros)


def assert_like(found, wanted):
    found, wanted = jax.tree.leaves(found), jax.tree.leaves(wanted)
    assert [x.dtype for x in found] == [x.dtype for x in wanted]
    assert_close(found, wanted)


@pytest.mark.parametrize(("target", "route"), [*WAYS, (NUMPY, "callback")], ids=str)
@pytest.mark.parametrize(("dtype", "number"), [("float16", 1.5), ("float32", 3)])
def test_a_number_under_jit_keeps_the_arrays_dtype(dtype, number, target, route):
    body = lambda f, x, scale: (f.sum(x) * scale, x * scale)
    wrapped = cg.wrap("jax", target.name, route=route)(lambda *args: body(target, *args))
    x = JAX.array(X, dtype)
    assert_like(jax.jit(wrapped)(x, number), body(JAX, x, number))


@pytest.mark.parametrize("target", [TORCH, TF], ids=str)
def test_a_number_in_64_bit_mode(target, x64):
    body = lambda f, x, scale: f.sum(x) * scale
    wrapped = cg.wrap("jax", target.name)(lambda *args: body(target, *args))
    assert_like(jax.jit(wrapped)(JAX.array(X), 0.1), body(JAX, JAX.array(X), 0.1))


@routes
def test_a_weak_scalar_has_a_derivative(route):
    body = lambda x, scale: (x * x).sum() * scale
    wrapped, x = cg.wrap("jax", "torch", route=route)(body), JAX.array(X, "bfloat16")
    wanted = jax.value_and_grad(body, (0, 1))(x, 2.0)
    for compiled in eagerly, jax.jit:
        found = compiled(jax.value_and_grad(wrapped, (0, 1)))(x, 2.0)
        assert_like((found[0], found[1][0]), (wanted[0], wanted[1][0]))
        assert_close(found[1][1].astype("bfloat16"), wanted[1][1])


@routes
def test_a_weak_scalar_keeps_its_digits_and_a_strong_one_its_dtype(route):
    body = lambda x, t: (x.sum() * t, x.float() * t, t + 1e-3)
    step, x = jax.jit(cg.wrap("jax", "torch", route=route)(body)), JAX.array(X, "bfloat16")
    narrow, *wide = step(x, 0.1)
    assert narrow.dtype == "bfloat16"
    assert_like(wide, [x.astype("float32") * 0.1, np.float32(0.101)])
    assert step(x, np.float32(0.1))[0].dtype == "float32"


def test_a_body_that_needs_a_tensor_gets_one():
    wrapped = cg.wrap("jax", "torch")(lambda x, t: x.float().sum() * t.exp())
    assert_like(jax.jit(wrapped)(jnp.ones(2, "bfloat16"), 0.0), np.float32(2))


def test_eager_calls_do_not_repeat_a_trial_that_changed_nothing(capsys):
    wrapped = cg.wrap("jax", "torch")(lambda x, t: print("run") or x.float() * t)
    arrays = jnp.ones(2, "bfloat16"), jnp.asarray(2.0)
    wrapped(*arrays)
    capsys.readouterr()
    wrapped(*arrays)
    assert capsys.readouterr().out == "run\n"


def assert_same_keys(found, wanted):
    assert found.dtype == wanted.dtype
    assert_same(jax.random.key_data(found), jax.random.key_data(wanted))


@ways
def test_a_typed_key_passes_through(target, route):
    @cg.wrap("jax", target.name, route=route)
    def step(state):
        return {"x": state["x"] * target.sum(state["x"]), "key": state["key"]}

    def loss(x, key):
        state = jax.lax.scan(lambda s, _: (step(s), None), {"x": x, "key": key}, length=2)[0]
        return state["x"] @ X, state["key"]

    x, native = JAX.array(X), lambda x: x * x.sum()
    for key in jax.random.key(1), jax.random.key(2, impl="rbg"):
        assert_same_keys(step({"x": x, "key": key})["key"], key)
    gradient, returned = jax.jit(jax.grad(loss, has_aux=True))(x, key)
    assert_close(gradient, jax.grad(lambda x: native(native(x)) @ X)(x))
    assert_same_keys(returned, key)
    keys = jax.random.split(key, 3)
    assert_same_keys(jax.vmap(lambda key: step({"x": x, "key": key})["key"])(keys), keys)


def test_a_fused_body_is_traced_once_for_all_keys(capsys):
    wrapped = cg.wrap("jax", "torch", route="fused")(lambda key: print("traced") or key)
    wrapped(jax.random.key(0))
    capsys.readouterr()
    assert_same_keys(wrapped(jax.random.key(1)), jax.random.key(1))
    assert not capsys.readouterr().out


def test_a_body_reads_a_key_or_hands_it_to_jax():
    draw = cg.wrap("torch", "jax")(lambda x, key: x * jax.random.normal(key, x.shape))
    key, x = jax.random.key(5), JAX.array(X)
    noisy, words = cg.wrap("jax", "torch")(lambda x, key: (draw(x, key), key.data))(x, key)
    assert_close(noisy, x * jax.random.normal(key, x.shape))
    assert_same(words, jax.random.key_data(key))


def test_a_declared_result_may_hold_a_key():
    wrapped = cg.wrap("jax", "torch", out=lambda key: key)(lambda key: key)
    assert_same_keys(jax.jit(wrapped)(jax.random.key(3)), jax.random.key(3))


@pytest.mark.parametrize("source", [TORCH, TF, DRJIT], ids=str)
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_another_framework_carries_a_key_between_jax_calls(source, compiled, fresh_dynamo):
    @jax.jit
    def step(x, key):
        key, used = jax.random.split(key)
        return x * jax.random.normal(used, x.shape), key

    wrapped, key = cg.wrap(source.name, "jax")(step), jax.random.key(7)
    both = lambda x: wrapped(*wrapped(x, key))[0]
    found = source.grad(source.compile(both) if compiled else both, source.array(X))
    assert_close(found, jax.grad(lambda x: step(*step(x, key))[0].sum())(JAX.array(X)))


def test_a_converted_key_can_be_stored():
    key = jax.random.key(9, impl="rbg")
    assert_same_keys(cg.convert(pickle.loads(pickle.dumps(cg.convert(key, "numpy"))), "jax"), key)
