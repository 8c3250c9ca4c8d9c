"""The check of fused programs, and rules of the user's own."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from fused_bodies import fuse

import crossgrad as cg
from support import assert_close, ramp

SQUARE, NUMBERS = ramp(3, 3), itertools.count()
FAULTS = {
    "sign": lambda rule: lambda x: -rule(x, 0),
    "axis": lambda rule: lambda x: rule(x, 1),
    "one percent": lambda rule: lambda x: 1.01 * rule(x, 0),
}


def running_sum(x, axis):
    return jnp.cumsum(x, axis)


def running_sum_backwards(x, axis):
    return jax.lax.cumsum(x, axis, reverse=True)


def new_operators():
    """A running sum down the rows, and its backward operator."""
    name = f"crossgrad_tests::sum{next(NUMBERS)}"
    options = {"mutates_args": (), "schema": "(Tensor x) -> Tensor"}
    forward = torch.library.custom_op(name, lambda x: x.cumsum(0), **options)
    backward = torch.library.custom_op(
        f"{name}_back", lambda x: x.flip(0).cumsum(0).flip(0), **options
    )
    forward.register_fake(torch.empty_like)
    backward.register_fake(torch.empty_like)
    forward.register_autograd(lambda _, gradient: backward(gradient))
    cg.register_lowering(forward, lambda x: running_sum(x, 0))
    cg.register_lowering(backward, lambda x: running_sum_backwards(x, 0))
    return forward, backward


def gradient_through(operator, math=torch):
    # The operator's share of the result is too small to show at the ends.
    body = lambda x: (math.sin(x) + 1e-3 * operator(x * x) * x).sum()
    return jax.jit(jax.value_and_grad(fuse(body) if math is torch else body))(SQUARE)


def test_a_registered_operator_fuses():
    expected = gradient_through(lambda x: running_sum(x, 0), jnp)
    assert_close(gradient_through(new_operators()[0]), expected)


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("wrong", [0, 1], ids=["forward", "backward"])
def test_a_wrong_rule_is_named(fault, wrong):
    operators = new_operators()
    cg.register_lowering(
        operators[wrong], FAULTS[fault]([running_sum, running_sum_backwards][wrong])
    )
    name = operators[wrong]._name
    with pytest.raises(cg.FusionError, match=rf"(?s)rule for crossgrad_tests.{name}\..*1e-3 \* op"):
        gradient_through(operators[0])


def test_the_check_can_be_switched_off():
    forward, _ = new_operators()
    cg.register_lowering(forward, FAULTS["sign"](running_sum))
    assert cg.set_fusion_check(False)
    try:
        assert_close(fuse(lambda x: forward(x))(SQUARE), -SQUARE.cumsum(0))
    finally:
        cg.set_fusion_check(True)


def test_a_rule_of_the_wrong_shape_is_named():
    forward, _ = new_operators()
    cg.register_lowering(forward, lambda x: x[0])
    with pytest.raises(cg.FusionError, match=r"gives the shape \(3,\), not \(3, 3\)"):
        fuse(lambda x: forward(x))(SQUARE)


def test_a_write_that_no_operator_shows_is_noticed():
    def body(x):
        scale = torch.ones(3)
        scale.numpy()[1] = 5
        return x * scale.to(x.device)

    with pytest.raises(cg.FusionError, match="another result than a real run"):
        fuse(body)(SQUARE)


def test_a_sum_that_cancels_raises_no_alarm():
    body = lambda x: (x - x.mean(0)).sum(0) + x[0]
    rows = np.random.default_rng(0).standard_normal((64, 2)).astype("float32")
    assert_close(fuse(body)(rows), rows[0])


def test_what_is_no_operator_is_refused():
    with pytest.raises(TypeError, match="torch.ops.aten.sin"):
        cg.register_lowering(torch.sin, jnp.sin)
