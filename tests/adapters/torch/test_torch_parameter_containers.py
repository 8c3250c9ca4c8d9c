"""`nn.ParameterDict` and `nn.ParameterList` are containers."""

import jax
import jax.numpy as jnp
import pytest
import torch
from torch import nn

import crossgrad as cg
from support import assert_close, ramp

SEED = torch.tensor([1.0, -2.0])


def layer(weights, x):
    assert list(weights) == ["w", "rest", "label"] and weights["label"] == "text"
    scale, shift = weights.rest
    return (weights["w"] @ x) * scale + shift * weights.rest[-1]


@pytest.mark.usefixtures("fresh_dynamo")
@pytest.mark.parametrize("compiled", [False, True])
def test_each_parameter_gets_its_gradient(compiled):
    weights, x = nn.ParameterDict(), torch.tensor(ramp(3))
    weights["w"] = torch.tensor(ramp(2, 3))
    weights["rest"] = nn.ParameterList([torch.tensor(ramp(2, start=n)) for n in (1, 2)])
    weights["label"] = "text"
    wrapped = cg.wrap("torch", "jax")(layer)
    step = lambda x: wrapped(weights, x)
    step = torch.compile(step, backend="aot_eager", fullgraph=True) if compiled else step
    leaves = list(weights.parameters())
    expected = torch.autograd.grad(layer(weights, x), leaves, SEED)
    assert_close(torch.autograd.grad(step(x), leaves, SEED), expected)


def test_a_returned_one_stays_in_the_graph():
    weights = nn.ParameterList([torch.tensor([2.0, 3.0])])
    (echo,) = cg.wrap("torch", "jax")(lambda weights: weights)(weights)
    assert_close(torch.autograd.grad(echo, weights[0], SEED), [SEED])


def test_a_torch_body_gets_its_own_untouched():
    weights = nn.ParameterList([torch.tensor([2.0, 3.0])])
    body = cg.wrap("jax", "torch")(lambda given, x: x @ given[0] if given is weights else None)
    assert_close(jax.grad(lambda x: body(weights, x))(jnp.ones(2)), [2, 3])
