"""`gradcheck` on wrapped functions."""

import numpy as np
import pytest

import crossgrad as cg
from support import DRJIT, FRAMEWORKS, JAX, MODES, PAIRS, TF, TORCH

VALUES = [0.3, -1.1]


def mix(f):
    return lambda x: f.sin(x) * f.sum(x * x)


@pytest.mark.parametrize(("source", "target"), PAIRS, ids=str)
def test_every_direction_passes(source, target):
    report = cg.gradcheck(cg.wrap(source.name, target.name)(mix(target)), source.array(VALUES))
    assert report.framework == source.name
    assert report.resolution["args[0]"] < 0.02


@pytest.mark.parametrize(("source", "target"), [(TORCH, JAX), (JAX, TF), (TF, TORCH)], ids=str)
def test_second_order_passes(source, target):
    fn, x = cg.wrap(source.name, target.name)(mix(target)), source.array(VALUES)
    assert cg.gradcheck(fn, x, order=2).comparisons > cg.gradcheck(fn, x).comparisons


@pytest.mark.parametrize("source", FRAMEWORKS, ids=str)
@pytest.mark.parametrize("wrong", MODES)
@pytest.mark.parametrize(("dtype", "factor"), [("float64", 1.001), ("float32", 1.05)])
def test_the_wrong_one_of_two_rules_is_named(source, wrong, dtype, factor, x64):
    def rule(mode, args, seed):
        return np.cos(args[0]) * seed * (factor if mode == wrong else 1)

    @cg.wrap(
        source.name,
        "numpy",
        vjp=lambda args, out, cotangent: (rule("reverse", args, cotangent),),
        jvp=lambda args, out, tangents: rule("forward", args, tangents[0]),
    )
    def sine(x):
        return np.sin(x)

    with pytest.raises(cg.GradcheckError, match=rf"gradcheck\(sine\).* {wrong} mode .* finite"):
        cg.gradcheck(sine, source.array(VALUES, dtype))


@pytest.mark.parametrize(("source", "middle"), [(DRJIT, None), (TORCH, DRJIT)], ids=str)
def test_captured_weights_collect_nothing(source, middle):
    weight = TORCH.module.nn.Parameter(TORCH.array([2.0, 3.0]))
    fn = cg.wrap((middle or source).name, "torch")(lambda x: x * weight)
    if middle:
        fn = cg.wrap(source.name, middle.name)(fn)
    x = source.array(VALUES)
    cg.gradcheck(fn, x)
    assert weight.grad is None
    if middle:
        fn(x.requires_grad_()).sum().backward()
    else:
        source.grad(fn, x)
    assert weight.grad.tolist() == pytest.approx(VALUES)
