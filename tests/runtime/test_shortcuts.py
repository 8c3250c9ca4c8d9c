"""The shortcuts do what the full route does, and a plain step takes them."""

import contextlib
import gc
import pathlib
import sys
import threading
import weakref

import numpy as np
import pytest

import crossgrad as cg
from crossgrad import _core
from support import DRJIT, JAX, PUBLIC_ONLY, TORCH, assert_close, assert_same, ramp

PAIRS = [(TORCH, JAX), (TORCH, DRJIT), (DRJIT, JAX), (DRJIT, TORCH), (JAX, TORCH), (JAX, DRJIT)]
CALLS = 4
"""Enough for every lesson to settle."""

BODIES = {
    "product": lambda m: lambda x, y: x * x * y,
    "two results": lambda m: lambda x, y: (x * x * y, x + y),
    "an argument": lambda m: lambda x, y: (x, x * y),
    "one result twice": lambda m: lambda x, y: (z := x * y, z),
    "an unused argument": lambda m: lambda x, y: y * y,
    "an integer result": lambda m: lambda x, y: (x * y, m.cast(x, "int32")),
}


@contextlib.contextmanager
def full_route():
    _core.set_shortcuts(False)
    try:
        yield
    finally:
        _core.set_shortcuts(True)


def wrapped(source, target, body):
    return cg.wrap(source.name, target.name)(target.compile(body) if target is JAX else body)


def two_pullbacks(source, fn, x, y):
    out, pullback = source.vjp(fn, x, y)
    seeds = source.seeds(out)
    return [*out, *pullback(seeds), *pullback(tuple(seed * seed for seed in seeds))]


def one_tracked(source, fn, x, y):
    out, gradients = source.derivative("reverse", lambda y: fn(x, y), y)
    return [*out, *gradients]


def forward(source, fn, x, y):
    out, tangents = source.derivative("forward", fn, x, y)
    return [*out, *tangents]


def untracked(source, fn, x, y):
    return fn(x, y)


def history(source, target, name, step):
    """Each step's arrays and crossings, over shapes that change."""
    call = wrapped(source, target, BODIES[name](target))

    def fn(x, y):
        out = call(x, y)
        return (out,) if source.owns(out) else out[: 1 if "integer" in name else None]

    found = []
    # Dr.Jit tracks no empty array.
    for shape in [(2, 8)] * CALLS + [(4, 4), (4, 1) if DRJIT in (source, target) else (0, 4)]:
        values = np.linspace(1, 2, np.prod(shape), dtype="float32").reshape(shape)
        with cg.trace() as trace:
            arrays = step(source, fn, source.array(values), source.array(values * values))
        events = [(event.kind, event.phase, event.leaf, event.bytes) for event in trace.events]
        found.append(([source.numpy(array) for array in arrays], events))
    return found


@pytest.mark.parametrize("step", [two_pullbacks, one_tracked, forward, untracked])
@pytest.mark.parametrize("name", BODIES)
@pytest.mark.parametrize(("source", "target"), PAIRS, ids=str)
def test_both_routes_agree(source, target, name, step):
    with full_route():
        expected = history(source, target, name, step)
    for got, want in zip(history(source, target, name, step), expected, strict=True):
        assert got[1] == want[1]
        for left, right in zip(got[0], want[0], strict=True):
            assert_same(left, right)


def settled(source, target, body=None):
    fn = wrapped(source, target, body or (lambda x: target.sin(x) * x))
    for _ in range(CALLS):
        source.derivative("reverse", fn, source.array(ramp(16)))
    return fn


@pytest.mark.skipif(PUBLIC_ONLY, reason="the shortcuts need private entry points")
@pytest.mark.parametrize(("source", "target"), PAIRS[:4], ids=str)
def test_a_plain_step_runs_no_method_of_an_adapter(source, target):
    fn, x, names = settled(source, target), source.array(ramp(16)), set()
    package = str(pathlib.Path(cg.__file__).parent)

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(package):
            names.add(frame.f_code.co_name)

    sys.setprofile(note)
    try:
        source.derivative("reverse", fn, x)
    finally:
        sys.setprofile(None)
    slow = {"bind", "export", "load", "linearize", "vjp", "settings", "pull"}
    if target is DRJIT and "mitsuba" in sys.modules:
        slow.remove("settings")
    assert "__call__" in names
    assert not names & slow or source.device == "cuda"


@pytest.mark.parametrize("target", [JAX, DRJIT], ids=str)
def test_torch_notices_edits_and_freed_graphs_in_a_settled_call(target):
    fn = settled(TORCH, target)
    leaf = TORCH.array(ramp(16)).requires_grad_()
    out = fn(x := leaf * 1)
    x += 1
    with pytest.raises(RuntimeError, match="inplace operation"):
        out.sum().backward()
    out = fn(x := leaf * 1)
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match=r"args\[0\] was freed or moved"):
        out.sum().backward()
    (total := fn(leaf).sum()).backward()
    with pytest.raises(RuntimeError, match="a second time"):
        total.backward()


def test_a_settled_call_has_a_second_derivative_after_its_first():
    grad, values = TORCH.module.autograd.grad, ramp(16)
    x = TORCH.array(values).requires_grad_()
    total = settled(TORCH, JAX)(x).sum()
    (first,) = grad(total, x, retain_graph=True)
    (again,) = grad(total, x, create_graph=True)
    (second,) = grad(again.sum(), x)
    assert_close(TORCH.numpy(first), np.sin(values) + values * np.cos(values))
    assert_close(TORCH.numpy(second), 2 * np.cos(values) - values * np.sin(values))


def test_a_settled_jitted_body_follows_the_settings():
    fn = wrapped(TORCH, JAX, lambda x: x * (2 if JAX.module.config.jax_enable_x64 else 3))
    x = TORCH.array([1.0])
    for is_wide in False, False, True, True, False:
        with JAX.module.enable_x64(is_wide):
            assert TORCH.grad(fn, x).item() == (2 if is_wide else 3)


@pytest.mark.parametrize("target", [JAX, DRJIT], ids=str)
def test_threads_share_the_passes_of_one_call(target):
    values, found = ramp(16), []
    out, pullback = TORCH.vjp(settled(TORCH, target), TORCH.array(values))

    def pull(scale):
        for _ in range(20):
            found.append(TORCH.numpy(pullback(out.detach() * 0 + scale)[0]) / scale)

    threads = [threading.Thread(target=pull, args=[scale]) for scale in (1, 2, 4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(found) == 60
    for gradient in found:
        assert_close(gradient, np.sin(values) + values * np.cos(values))


@pytest.mark.parametrize("target", [JAX, DRJIT], ids=str)
def test_a_body_that_holds_its_settled_result_is_collected(target):
    class Model:
        def run(self, x):
            return target.sin(x)

    model = Model()
    model.result = settled(TORCH, target, model.run)(TORCH.array(ramp(16)).requires_grad_())
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None
