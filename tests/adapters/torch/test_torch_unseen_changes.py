"""Changes to shared memory that torch's check of saved tensors does not see."""

import jax
import jax.numpy as jnp
import numpy as np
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


MOVES = [lambda s: s.resize_(2 * s.nbytes()), lambda s: s.share_memory_()]


@pytest.mark.parametrize("move", MOVES)
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("copy", [None, True])
def test_a_storage_that_moves_between_the_passes(move, compiled, copy):
    body = jax.jit(grow.__wrapped__) if compiled else grow.__wrapped__
    weight, seed = torch.nn.Parameter(torch.tensor(ramp(3))), torch.tensor([1.0, 0.0, -2.0])
    out = cg.wrap("torch", "jax", copy=copy)(body)(weight)
    move(weight.untyped_storage())
    expected = torch.autograd.grad((weight * weight).cumsum(0).exp(), weight, seed)
    assert_close(torch.autograd.grad(out, weight, seed), expected)


@pytest.mark.parametrize("cause", ["freed", "draws", "ordered", "transformed", "compiled"])
def test_a_moved_storage_that_no_second_run_makes_up_for(cause):
    @cg.wrap("torch", "jax", ordered=cause == "ordered")
    def scale(x):
        return x * x * (np.random.rand() if cause == "draws" else 2)

    weight = torch.nn.Parameter(torch.tensor(ramp(3)))
    if cause == "transformed":
        backward = torch.func.vjp(scale, weight)[1]
    elif cause == "compiled":
        backward = torch.compile(lambda x: scale(x), backend="aot_eager")(weight).backward
    else:
        backward = scale(weight).backward
    weight.untyped_storage().resize_(0 if cause == "freed" else 1024)
    with pytest.raises(RuntimeError, match=r"scale.*args\[0\] was freed or moved.*copy=True"):
        backward(torch.ones(3))
