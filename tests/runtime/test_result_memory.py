"""A result keeps its value when the body later writes to the memory that it came from."""

import numpy as np
import pytest
import torch

import crossgrad as cg
from support import DRJIT, JAX, PUBLIC_ONLY, TF, TORCH, assert_close

VIEWS = {
    "itself": lambda kept: kept,
    "reshaped": lambda kept: kept.reshape(-1),
    "sliced": lambda kept: kept[:2],
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("source", [TORCH, JAX, TF, DRJIT], ids=str)
def test_a_reused_numpy_buffer(source, view):
    # Aligned, so that only the hazard can be the reason for a copy.
    kept = torch.zeros(2).numpy().view()
    double = cg.wrap(source.name, "numpy")(lambda x: VIEWS[view](np.multiply(x, 2, out=kept)))
    first = double(source.array([1.0, 2.0]))
    double(source.array([3.0, 4.0]))
    assert_close(source.numpy(first), np.float32([2, 4]))


@pytest.mark.parametrize("view", [*VIEWS, "detached"])
@pytest.mark.parametrize("source", [JAX, TF, DRJIT], ids=str)
def test_a_torch_weight(source, view):
    weight = torch.nn.Parameter(torch.tensor([1.0, 2.0]))
    take = VIEWS.get(view, torch.Tensor.detach)
    result = cg.wrap(source.name, "torch")(lambda x: take(weight))(source.array([0.0]))
    weight.data.mul_(10)
    assert_close(source.numpy(result), np.float32([1, 2]))


def test_a_view_of_a_temporary_is_shared():
    addresses = []

    def body(x):
        result = (x * 2).reshape(2, 1)
        addresses.append(result.data_ptr())
        return result

    result = cg.wrap("jax", "torch")(body)(JAX.array([1.0, 2.0]))
    assert_close(result, [[2], [4]])
    # Only a private count shows that the body has kept no alias. `copy=False` vouches for that.
    assert (addresses.pop() != JAX.pointer(result)) == PUBLIC_ONLY
    result = cg.wrap("jax", "torch", copy=False)(body)(JAX.array([1.0, 2.0]))
    assert addresses == [JAX.pointer(result)]


BORROWERS = {
    "buffer": lambda kept: np.frombuffer(kept.data, kept.dtype),
    "view of a buffer": lambda kept: np.frombuffer(kept.data, kept.dtype)[:],
    "window": lambda kept: np.lib.stride_tricks.as_strided(kept),
    "tensor": lambda kept: torch.from_numpy(kept).numpy(),
}


@pytest.mark.parametrize("borrow", BORROWERS)
def test_a_numpy_result_over_the_memory_of_another_object(borrow):
    kept = np.zeros(2, "float32")
    double = cg.wrap("torch", "numpy")(lambda x: BORROWERS[borrow](np.multiply(x, 2, out=kept)))
    results = [double(torch.tensor(values)) for values in ([1.0, 2.0], [3.0, 4.0])]
    assert_close(results, [[2, 4], [6, 8]])
