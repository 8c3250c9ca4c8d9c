"""The contract for the sources beyond the main four. torch gives the expected results."""

import collections
import functools

import numpy as np
import pytest
from bodies import DivergedError, W, X, curve, dropout, flaky, native_curve, wrap, wrapped_curve
from cells import FIRST_ORDER, Limit, cells
from test_higher_orders import SECOND, THIRD, differentiate, native

from support import (
    CALLERS,
    FRAMEWORKS,
    JAX,
    NUMPY,
    PYTENSOR,
    TORCH,
    WARP,
    assert_close,
    assert_released,
    assert_same,
    error_text,
    held,
    ramp,
)

SECTION = "Further sources"
EVERY = [(source, target) for source in CALLERS for target in [*FRAMEWORKS, NUMPY]]
SOME = [(source, target) for source, target in EVERY if target in (TORCH, JAX)]
TO_TORCH = [(source, TORCH) for source in CALLERS]
BEYOND_REVERSE = [(source, target) for source, target in EVERY if source is not WARP]

Pair = collections.namedtuple("Pair", "x indices")


def compare(source, mode, fn, reference, *values):
    expected = TORCH.derivative(mode, reference, *map(TORCH.array, values))
    assert_close(source.derivative(mode, fn, *map(source.array, values)), expected)


@cells(SECTION, "Values, and reverse mode", EVERY)
def test_further_reverse_mode(source, target):
    wrapped = wrapped_curve(source, target)
    # The second call shares where the first one copied.
    for scale in (1, -2):
        compare(source, "reverse", wrapped, native_curve(TORCH), scale * X, W)


@cells(SECTION, "Values, and forward mode", BEYOND_REVERSE)
def test_further_forward_mode(source, target):
    compare(source, "forward", wrapped_curve(source, target), native_curve(TORCH), X, W)


@cells(SECTION, "Second order", BEYOND_REVERSE, modes=SECOND[:3], limits=FIRST_ORDER)
def test_further_second_order(source, target, modes):
    wrapped = wrapped_curve(source, target)
    actual = differentiate(source, modes, lambda x: wrapped(x, W))(source.array(X))
    assert_close(actual, native(modes))


@cells(SECTION, "Third order", [pair for pair in TO_TORCH if pair[0] is not WARP], modes=THIRD)
def test_further_third_order(source, target, modes):
    test_further_second_order(source=source, target=target, modes=modes)


@cells(SECTION, "Several results, and several calls", SOME)
def test_further_chains(source, target):
    def layer(f, matrix, x):
        hidden = f.sin(f.matvec(matrix, x))
        return hidden, x * f.sum(hidden * hidden), x

    def chain(fn):
        return lambda matrix, x: fn(matrix, fn(matrix, fn(matrix, x)[2])[1])

    wrapped = wrap(source, target)(functools.partial(layer, target))
    compare(
        source, "reverse", chain(wrapped), chain(functools.partial(layer, TORCH)), ramp(2, 3), X
    )


@cells(SECTION, "A second backward pass", SOME)
def test_further_backward_passes(source, target):
    matrix = source.array([[1, 2], [3, 4], [5, 6]])
    product = wrap(source, target)(target.matvec)
    _, pullback = source.vjp(lambda x: product(matrix, x), source.array([1, 1]))
    seed, other = source.array([1, 0, -2]), source.array([0, 1, 0])
    found = [pullback(cotangent)[0] for cotangent in (seed, seed, other)]
    assert_close(found, [[-9, -10], [-9, -10], [3, 4]])
    assert_close(seed, [1, 0, -2])


@cells(SECTION, "Nested arguments, keywords and integers", SOME)
def test_further_trees(source, target):
    def body(f, tree, *, w, power):
        pair = tree["pair"]
        taken = f.take(pair.x, pair.indices) ** power * w
        return {"taken": [taken], "next": pair.indices + 1, "label": tree["label"]}

    def call(f, fn, x, w):
        pair = Pair(x, f.array([2, 0, 2], "int32"))
        result = fn({"pair": pair, "label": "a"}, w=w, power=2)
        assert result["label"] == "a"
        return result["taken"][0], result["next"]

    wrapped = wrap(source, target)(functools.partial(body, target))
    reference = lambda x, w: call(TORCH, functools.partial(body, TORCH), x, w)[0]
    compare(source, "reverse", lambda x, w: call(source, wrapped, x, w)[0], reference, X, W)
    found = source.call(functools.partial(call, source, wrapped), source.array(X), source.array(W))
    assert_same(found[1], np.array([3, 1, 3], "int32"))


@cells(SECTION, "A result that is not used", TO_TORCH)
def test_further_unused_results(source, target):
    wrapped = wrap(source, target)(lambda x: (3 * x, (x - x).sqrt()))
    assert_close(source.grad(lambda x: wrapped(x)[0], source.array(X)), [3, 3, 3])


@cells(SECTION, "Nested wraps", SOME)
def test_further_nested_wraps(source, target):
    wrapped = wrap(source, target)(wrapped_curve(target, JAX if target is TORCH else TORCH))
    compare(source, "reverse", wrapped, native_curve(TORCH), X, W)


PURE = Limit(
    "PyTensor takes its operations to be pure, so a body that draws has no derivative.",
    "NotImplementedError.*random",
    lambda source, **_: source is PYTENSOR,
)


@cells(SECTION, "One run a call, with its random draws", TO_TORCH, limits=[PURE])
def test_further_random_draws(source, target):
    runs = []
    wrapped = wrap(source, target)(lambda x: runs.append(1) or dropout(target, x))
    x = source.array(np.ones(64, "float32"))
    for step in (1, 2):
        out, (gradient,) = source.derivative("reverse", wrapped, x)
        assert_same(gradient, source.numpy(out) * source.numpy(source.seeds(x)))
        assert len(runs) == step


@cells(SECTION, "Bodies that write to their arguments", TO_TORCH)
def test_further_writes(source, target):
    wrapped = wrap(source, target)(lambda x: x.mul_(3))
    x = source.array(X)
    for _ in range(2):
        assert_close([source.call(wrapped, x), source.grad(wrapped, x), x], [3 * X, [3, 3, 3], X])


@cells(SECTION, "Exceptions keep their type, and the next call works", SOME)
def test_further_exceptions(source, target):
    failing = [True]
    wrapped = wrap(source, target)(flaky(failing))
    with pytest.raises(DivergedError):
        source.grad(wrapped, source.array(X))
    failing.clear()
    assert_close(source.grad(wrapped, source.array(X)), [3, 3, 3])


@cells(SECTION, "A missing rule is an error", [(source, NUMPY) for source in CALLERS])
def test_further_missing_rules(source, target):
    def underived(x):
        return 2 * x

    with pytest.raises(NotImplementedError) as caught:
        source.grad(wrap(source, target)(underived), source.array(X))
    assert "underived" in error_text(caught.value)


# PyTensor caches operations, and with them the last step.
@cells(SECTION, "Nothing stays behind", [pair for pair in TO_TORCH if pair[0] is not PYTENSOR])
def test_further_lifetime(source, target, quick_collections):
    before = held()
    wrapped = wrap(source, target)(lambda x: curve(target, x, x))
    source.grad(wrapped, source.array(X))
    source.vjp(wrapped, source.array(X))
    assert_released(before)
