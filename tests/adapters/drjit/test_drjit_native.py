"""The runtime reads Dr.Jit's tensors directly, wherever and in whatever state they are."""

import drjit as dr
import numpy as np
import pytest
import torch
from drjit.llvm import ad

import crossgrad as cg
from crossgrad._adapters.drjit.nodes import PublicNodes
from crossgrad._adapters.drjit.private import native
from support import PUBLIC_ONLY, assert_close, assert_same

VALUES = np.arange(1, 7).reshape(2, 3)
TYPES = {"float16": ad.TensorXf16, "float32": ad.TensorXf, "float64": ad.TensorXf64}


def test_the_supported_releases_have_the_cpp_api():
    assert (native is None) == PUBLIC_ONLY


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("nodes", [native or PublicNodes(), PublicNodes()], ids=["used", "public"])
def test_a_seed_crosses_a_branch(nodes, dtype):
    x, seed = (TYPES[dtype](values.astype(dtype)) for values in (VALUES, 7 - VALUES))
    dr.enable_grad(x)
    leaf = nodes.branch(x * x)
    assert nodes.derivative(x) is None
    nodes.seed(leaf, seed)
    nodes.enqueue([leaf], True)
    dr.traverse(dr.ADMode.Backward)
    gradient = nodes.derivative(x)
    assert type(gradient) is type(x)
    assert not dr.grad_enabled(gradient)
    assert_same(gradient.numpy(), (2 * VALUES * (7 - VALUES)).astype(dtype))
    nodes.clear([x])
    assert nodes.derivative(x) is None


def test_tensors_made_in_recycled_memory():
    x, nodes = ad.TensorXf(VALUES.astype("float32")), native or PublicNodes()
    dr.enable_grad(x)
    for size in range(8, 96, 8):
        litter = [bytearray(b"\xff" * size) for _ in range(200)]
        del litter
        total = sum([nodes.branch(x) for _ in range(20)])
        assert_same(total.numpy(), 20 * x.numpy())


def scattered():
    tensor = ad.TensorXf(VALUES.astype("float32")) + 0
    dr.scatter(tensor.array, 9, ad.UInt32(4))
    return tensor


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: dr.full(ad.TensorXf, 2, (2, 3)), np.full((2, 3), 2)),
        (lambda: ad.TensorXf(VALUES.astype("float32")) * 2, 2 * VALUES),
        (scattered, [[1, 2, 3], [4, 9, 6]]),
        (lambda: dr.zeros(ad.TensorXf, (0, 3)), np.zeros((0, 3))),
        (lambda: ad.TensorXf(dr.opaque(ad.Float, 5), ()), 5),
    ],
    ids=["literal", "unevaluated", "with a pending scatter", "empty", "0-d"],
)
def test_each_state_of_a_tensor_crosses(make, expected):
    assert_same(cg.convert(make(), "torch").numpy(), np.asarray(expected, "float32"))


def test_a_result_that_lives_inside_a_cpp_object():
    textures = []

    @cg.wrap("torch", "drjit")
    def stored(x):
        textures.append(ad.Texture2f(x * x, use_accel=False))
        return textures[-1].tensor()

    x = torch.tensor(VALUES[..., None], dtype=torch.float32, requires_grad=True)
    out = stored(x)
    out.backward(7 - x.detach())
    assert_close(out.detach().numpy()[..., 0], (VALUES**2).astype("float32"))
    assert_close(x.grad.numpy()[..., 0], (2 * VALUES * (7 - VALUES)).astype("float32"))
