"""Changes to shared memory that torch's check of saved tensors does not see."""

import jax.numpy as jnp
import pytest
import torch
from torch.autograd import graph

import crossgrad as cg
from support import assert_close, ramp

HOOKS = [
    graph.allow_mutation_on_saved_tensors,
    lambda: graph.saved_tensors_hooks(torch.clone, lambda saved: saved),
]


@cg.wrap("torch", "jax")
def grow(x):
    return jnp.exp(jnp.cumsum(x * x))


@pytest.mark.parametrize("hooks", HOOKS)
@pytest.mark.parametrize("edited", [None, "input", "output"])
def test_an_edit_under_saved_tensor_hooks(hooks, edited):
    leaf, seed = torch.tensor(ramp(3), requires_grad=True), torch.tensor([1.0, 0.0, -2.0])
    expected = torch.autograd.grad((leaf * leaf).cumsum(0).exp(), leaf, seed)
    with hooks():
        x = leaf * 1
        out = grow(x)
        if edited is None:
            assert_close(torch.autograd.grad(out, leaf, seed), expected)
            return
        (x if edited == "input" else out).add_(10)
        with pytest.raises(RuntimeError, match="grow.*modified by an inplace operation"):
            out.backward(seed)


@pytest.mark.parametrize("move", [lambda s: s.resize_(2 * s.nbytes()), lambda s: s.share_memory_()])
def test_a_storage_that_moves_between_the_passes(move):
    weight = torch.nn.Parameter(torch.tensor(ramp(3)))
    shared, copied = grow(weight), cg.wrap("torch", "jax", copy=True)(grow.__wrapped__)(weight)
    move(weight.untyped_storage())
    with pytest.raises(RuntimeError, match=r"grow.*args\[0\] was freed or moved"):
        shared.sum().backward()
    expected = torch.autograd.grad((weight * weight).cumsum(0).exp().sum(), weight)
    assert_close(torch.autograd.grad(copied.sum(), weight), expected)
