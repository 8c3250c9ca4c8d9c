"""The contract for autograd as a target."""

import functools

import numpy as np
from bodies import W, X, curve, dropout, wrap, wrapped_curve
from cells import cells
from test_contract_derivatives import check_curve
from test_higher_orders import SECOND, THIRD, differentiate, native, run

from support import AUTOGRAD, CALLERS, DRJIT, FRAMEWORKS, JAX, MODES, TORCH, assert_close

SECTION = "autograd as target"
EVERY = [(source, AUTOGRAD) for source in FRAMEWORKS] if CALLERS else []
COMPILING = [pair for pair in EVERY if pair[0] is not DRJIT]
MAPPING = [pair for pair in EVERY if pair[0] in (TORCH, JAX)]


@cells(SECTION, "Values, and both modes", EVERY)
def test_autograd_bodies(source, target):
    check_curve(source, wrapped_curve(source, target))


@cells(SECTION, "Nested wraps, there and back", EVERY)
def test_autograd_bodies_that_call_back(source, target):
    inner = wrapped_curve(target, source)
    check_curve(source, wrap(source, target)(lambda x, w: 2 * inner(x, w) - curve(target, x, w)))


@cells(SECTION, "One run a call, with its random draws", EVERY, mode=MODES)
def test_autograd_bodies_run_once(source, target, mode):
    runs = []
    wrapped = wrap(source, target)(lambda x: runs.append(1) or dropout(target, x))
    x = source.array(np.ones(64, "float32"))
    out, derivative = source.derivative(mode, wrapped, x)
    assert_close(derivative if mode == "forward" else derivative[0], out * source.seeds(x))
    assert len(runs) == 1


@cells(SECTION, "Second and third order", COMPILING, modes=SECOND + THIRD)
def test_autograd_bodies_at_higher_orders(source, target, modes):
    assert_close(run(source, modes, wrapped_curve(source, target)), native(modes))


@cells(SECTION, "Complex derivatives", MAPPING)
def test_complex_autograd_bodies(source, target):
    def body(f, z):
        return z * z * f.math.conj(z) * (2 - 1j)

    z = source.array(X + 1j * W, "complex64")
    wrapped = wrap(source, target)(functools.partial(body, target))
    for modes in MODES + SECOND[:3]:
        expected = differentiate(source, modes, functools.partial(body, source))(z)
        assert_close(differentiate(source, modes, wrapped)(z), expected)


@cells(SECTION, "Compiled callers", COMPILING)
def test_autograd_bodies_in_compiled_code(source, target, fresh_dynamo):
    loss = wrap(source, target)(lambda x, w: target.sum(curve(target, x, w)))
    primals = source.array(X), source.array(W)
    expected = source.derivative("reverse", lambda *xs: source.sum(curve(source, *xs)), *primals)
    compiled = source.compile(lambda x, w: loss(x, w))
    assert_close(compiled(*primals), expected[0])
    assert_close(source.derivative("reverse", compiled, *primals), expected)


@cells(SECTION, "`vmap` of `grad`", MAPPING)
def test_autograd_bodies_in_a_batch(source, target):
    transforms = source.module.func if source is TORCH else source.module
    loss = wrap(source, target)(lambda x, w: target.sum(curve(target, x, w)))
    batch = source.array(np.stack([X, W])), source.array(np.stack([W, 2 * X]))
    expected = transforms.vmap(transforms.grad(lambda x, w: curve(source, x, w).sum()))(*batch)
    assert_close(transforms.vmap(transforms.grad(loss))(*batch), expected)
