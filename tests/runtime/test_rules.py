"""Hand-written rules: the arguments that they see and must answer for, and their copies."""

import copy

import numpy as np
import pytest

import crossgrad as cg
from support import MODES, TORCH, assert_close, ramp

X, W = TORCH.array(ramp(3)), TORCH.array(ramp(3, start=1.1, step=-0.4))


@pytest.mark.parametrize("mode", MODES)
def test_a_ufunc_has_its_operands_alone(mode):
    def vjp(args, out, cotangent):
        a, b = args
        return cotangent * b, cotangent * a

    def jvp(args, out, tangents):
        (a, b), (da, db) = args, tangents
        return da * b + a * db

    product = cg.wrap("torch", "numpy", vjp=vjp, jvp=jvp)(np.multiply)
    assert_close(
        TORCH.derivative(mode, product, X, W), TORCH.derivative(mode, TORCH.module.mul, X, W)
    )


@pytest.mark.parametrize("pack", [lambda g: g, lambda g: [g], lambda g: (g, None, None, None)])
def test_a_rule_may_leave_out_trailing_defaults(pack):
    def running_sum(x, axis=0, *rest, scale=2, label="", **options):
        return scale * np.cumsum(x, axis)

    def vjp(args, out, cotangent):
        _, axis, scale, _ = args
        return pack(scale * np.cumsum(cotangent[::-1], axis)[::-1])

    wrapped = cg.wrap("torch", "numpy", vjp=vjp)(running_sum)
    expected = TORCH.derivative("reverse", lambda x: 2 * x.cumsum(0), X)
    assert_close(TORCH.derivative("reverse", wrapped, X), expected)


def test_a_rule_may_not_leave_out_an_argument_that_was_passed():
    wrapped = cg.wrap("torch", "numpy", vjp=lambda args, out, cotangent: (cotangent,))(
        lambda x, w=1, scale=1: x * w
    )
    with pytest.raises(ValueError, match="has 1 entries"):
        TORCH.derivative("reverse", wrapped, X, W)


class Solver:
    def __init__(self):
        self.scale = 2
        self.wrapped = cg.wrap("torch", "numpy", vjp=self.vjp)(self.solve)

    def solve(self, x):
        return self.scale * x

    def vjp(self, args, out, cotangent):
        return (self.scale * cotangent,)


def test_rules_that_are_methods_follow_a_deep_copy():
    original, x = Solver(), TORCH.array(ramp(3))
    twin = copy.deepcopy(original)
    twin.scale = 5
    for solver, scale in (original, 2), (twin, 5):
        assert_close(solver.wrapped(x), scale * x)
        assert_close(TORCH.grad(solver.wrapped, x), np.full(3, scale))
