"""A caller's array changes neither through a derivative, nor after the call that it was lent to."""

import types

import numpy as np
import pytest
from bodies import W, X, refused, with_custom_rule, wrap
from cells import ALL_PAIRS, COMPILED_PAIRS, directions, from_source, to_target

from support import DRJIT, JAX, MODES, NUMPY, PAIRS, TORCH, assert_close, ramp

pytestmark = pytest.mark.usefixtures("quick_collections")
STEPS = range(3)


def triple_in_place(seed):
    seed *= 3
    return seed


def hooked(x):
    out = x + 0
    if out.requires_grad:
        out.register_hook(triple_in_place)
    return out


def writing_to_seeds(source, target, how, **options):
    """A function whose derivative triples its seed in place."""
    if how == "rules":
        options["vjp"] = lambda args, out, cotangent: (triple_in_place(cotangent),)
        options["jvp"] = lambda args, out, tangents: triple_in_place(tangents[0])
        return wrap(source, target, **options)(lambda x: 3 * x)
    custom = with_custom_rule(target, lambda x: 3 * x, triple_in_place)
    return wrap(source, target, **options)(hooked if how == "hook" else custom)


def ways_to_write(target):
    return {TORCH: ["custom", "hook", "rules"], DRJIT: ["custom", "rules"]}.get(target, ["rules"])


@directions(to_target(TORCH, DRJIT, NUMPY))
@pytest.mark.parametrize("copy", [None, True])
def test_a_derivative_that_writes_to_its_seed(source, target, copy):
    for how in ways_to_write(target):
        wrapped = writing_to_seeds(source, target, how, copy=copy)
        x, seed = source.array(X), source.array(W)
        for _ in STEPS:
            assert_close([*source.vjp(wrapped, x)[1](seed), seed], [3 * W, W])
            if how != "hook":
                assert_close([source.jvp(wrapped, [x], [seed])[1], seed], [3 * W, W])


def test_a_second_derivative_through_a_backward_that_writes_to_its_seed():
    class Square(TORCH.module.autograd.Function):
        forward = staticmethod(lambda ctx, x: ctx.save_for_backward(x) or x * x)
        backward = staticmethod(lambda ctx, seed: seed.mul_(2) * ctx.saved_tensors[0])

    square, seed = wrap(JAX, TORCH)(lambda x: Square.apply(x)), JAX.array(W)
    gradient = lambda x: JAX.vjp(square, x)[1](seed)[0]
    for _ in STEPS:
        assert_close([JAX.jvp(gradient, [JAX.array(X)], [seed])[1], seed], [2 * W * W, W])


@directions(to_target(TORCH, pairs=COMPILED_PAIRS))
@pytest.mark.parametrize("how", ["custom", "hook"])
def test_a_compiled_programs_constant_cotangent_survives(source, target, how):
    wrapped, seed = writing_to_seeds(source, target, how), source.array(W)
    step = source.compile(lambda x: source.vjp(wrapped, x)[1](seed)[0])
    for _ in STEPS:
        assert_close(step(source.array(X)), 3 * W)


@directions(to_target(TORCH))
@pytest.mark.parametrize("size", [3, 1 << 15])
def test_a_backward_that_writes_only_in_a_later_pass(source, target, size):
    class Clipped(TORCH.module.autograd.Function):
        forward = staticmethod(lambda ctx, x: x + 0)

        @staticmethod
        def backward(ctx, seed):
            if seed.max() > 2:
                seed.clamp_(max=2)
            return seed

    wrapped = wrap(source, target)(lambda x: Clipped.apply(x))
    for value in 1, 1, 5:
        seed = source.array(full := np.full(size, value, "float32"))
        assert_close([*source.vjp(wrapped, seed)[1](seed), seed], [full.clip(max=2), full])


@directions(to_target(TORCH))
def test_a_write_to_a_seed_that_nothing_foretold_raises_once(source, target):
    edits = [lambda seed: 3 * seed]
    wrapped = wrap(source, target)(with_custom_rule(target, lambda x: 3 * x, lambda g: edits[0](g)))
    x, seed = source.array(X), source.array(W)
    source.vjp(wrapped, x)[1](seed)
    edits[0] = triple_in_place
    with refused(RuntimeError, "written to by the derivative", "copy=True"):
        source.vjp(wrapped, x)[1](seed)
    seed = seed if source.device == "cpu" else source.array(W)
    assert_close([*source.vjp(wrapped, x)[1](seed), seed], [3 * W, W])


@directions(to_target(TORCH))
@pytest.mark.parametrize("how", ["custom", "rules"])
def test_a_derivative_that_writes_to_the_primals(source, target, how):
    class Exp(TORCH.module.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x, out := x.exp())
            return out

        backward = staticmethod(lambda ctx, seed: spend(*ctx.saved_tensors, seed))

    def spend(x, out, seed):
        x.data.zero_()
        return out.data.mul_(seed)

    rule = {"vjp": lambda args, out, seed: (spend(args[0], out, seed),)} if how == "rules" else {}
    wrapped = wrap(source, target, **rule)(lambda x: Exp.apply(x))
    for _ in STEPS:
        out, pullback = source.vjp(wrapped, x := source.array(X))
        assert_close([*pullback(source.array(W)), x, out], [W * np.exp(X), X, np.exp(X)])


def running_sum(target, state, view=False):
    def body(x):
        if state.total is None:
            state.total = target.reshape(x, (3,)) if view else x
        else:
            state.total += x
        return state.total * 1

    return body


@directions(to_target(TORCH, DRJIT, NUMPY))
@pytest.mark.parametrize("view", [False, True], ids=["itself", "a view"])
def test_a_running_sum_that_starts_from_an_argument(source, target, view):
    state = types.SimpleNamespace(total=None)
    wrapped = wrap(source, target)(running_sum(target, state, view))
    for _ in STEPS:
        state.total, arrays = None, [source.array(X * n) for n in (1, 2, 3)]
        assert_close([wrapped(x) for x in arrays], [X, 3 * X, 6 * X])
        assert_close(arrays, [X, 2 * X, 3 * X])


@directions(to_target(TORCH, NUMPY))
def test_an_argument_that_only_a_later_call_keeps(source, target):
    history = []

    @wrap(source, target)
    def body(x):
        for earlier in history:
            earlier += x
        if float(x[0]) > 1:
            history.append(x)
        return x * 1

    arrays = [source.array([n, -n]) for n in range(5)]
    for x in arrays:
        body(x)
    assert_close([arrays, history], [[[n, -n] for n in range(5)], [[9, -9], [7, -7], [4, -4]]])


def test_an_argument_that_a_function_keeps_as_its_own_attribute():
    def body(x):
        if x[0] == 1:
            body.total = x
        elif x[0] > 1:
            body.total += x
        return x * 1

    wrapped, arrays = wrap(JAX, TORCH)(body), [JAX.array([n, n]) for n in range(3)]
    assert_close([list(map(wrapped, arrays)), arrays], [[[0, 0], [1, 1], [2, 2]]] * 2)
    assert_close(body.total, [3, 3])


@directions(from_source(JAX, pairs=to_target(TORCH, NUMPY, pairs=COMPILED_PAIRS)))
def test_a_running_sum_in_compiled_code(source, target):
    state = types.SimpleNamespace(total=None)
    step = source.compile(wrap(source, target)(running_sum(target, state)))
    for _ in STEPS:
        state.total, arrays = None, [source.array(X * n) for n in (1, 2, 3)]
        assert_close([source.numpy(step(x)) for x in arrays], [X, 3 * X, 6 * X])
        assert_close(arrays, [X, 2 * X, 3 * X])


@directions(from_source(TORCH, pairs=ALL_PAIRS))
def test_a_kept_argument_does_not_follow_the_callers_edits(source, target):
    state = types.SimpleNamespace(last=target.array(np.zeros(64, "float32")))

    @wrap(source, target)
    def change(x):
        step, state.last = x - state.last, x
        return step

    x = TORCH.array(np.zeros(64, "float32"))
    for _ in STEPS:
        assert_close(change(x.add_(TORCH.array(ramp(64)))), ramp(64))


@directions(from_source(TORCH))
@pytest.mark.parametrize("mode", [None, *MODES])
def test_editing_a_result_that_is_the_bodys_argument(source, target, mode):
    rules = {
        "vjp": lambda args, out, g: (g[0] + 2 * g[1],),
        "jvp": lambda a, o, t: (t[0], 2 * t[0]),
    }
    options = {} if (source, target) in PAIRS else rules
    wrapped = wrap(source, target, **options)(lambda x: (x, 2 * x))
    for _ in STEPS:
        x = TORCH.array(X)
        (same, _), _ = (wrapped(x), None) if mode is None else source.derivative(mode, wrapped, x)
        same.detach().add_(10)
        assert_close([x, same], [X, X + 10])
