"""Slices of tensors that have no memory. Their address is a small number, and not null."""

from support import run_script

SCRIPT = """
import pytest, torch
from torch._subclasses.fake_tensor import FakeTensorMode
import crossgrad as cg

square = cg.wrap("torch", "numpy", vjp=lambda args, out, seed: (2 * args[0] * seed,))(
    lambda x: x * x
)

# The gradient of `sgn` is a symbolic zero, which `cat` slices.
x = torch.tensor([1.0, -2.0, 3.0], requires_grad=True)
(torch.cat([x, square(x)]).sgn().sum() + square(x[1:]).sum()).backward()
assert x.grad.tolist() == [0, -4, 6]

freed = torch.ones(8)[2:]
freed.untyped_storage().resize_(0)
for array in freed, torch.ones(8, device="meta")[2:], FakeTensorMode().from_tensor(x.detach()[1:]):
    with pytest.raises(TypeError, match="no memory"):
        square(array)
with pytest.raises(TypeError, match="no memory"):
    torch.func.functionalize(lambda x: cg.convert(x[2:], "numpy").sum())(torch.ones(8))
"""


def test_they_are_zeros_or_an_error():
    run_script(SCRIPT)
