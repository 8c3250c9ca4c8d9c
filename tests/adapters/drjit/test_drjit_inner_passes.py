"""A Dr.Jit body that takes a gradient of its own."""

import drjit as dr

import crossgrad as cg
from support import TORCH, assert_close, ramp


def test_its_gradient_is_not_added_to_the_callers():
    def body(x):
        dr.backward(x * x)
        return x * dr.sum(x)

    x = TORCH.array(ramp(3))
    expected = TORCH.derivative("reverse", lambda x: x * x.sum(), x)
    assert_close(TORCH.derivative("reverse", cg.wrap("torch", "drjit")(body), x), expected)
