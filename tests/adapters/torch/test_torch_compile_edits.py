"""Captured tensors that a compiled function edits in place. Each program is also run eagerly."""

import os

import numpy as np
import pytest
import torch

import crossgrad as cg

pytestmark = pytest.mark.usefixtures("fresh_dynamo", "quick_collections")


class Model(torch.nn.Module):
    def __init__(self, step):
        super().__init__()
        self.register_buffer("scale", torch.tensor([1.0, 2.0]))
        self.weight = torch.nn.Parameter(torch.tensor([3.0, 4.0]))
        self.table, self.alias = np.array([5, 6], "float32"), self.scale.numpy()
        self.norm, self.step = torch.nn.BatchNorm1d(2), step

    @cg.wrap("torch", "numpy")
    def read(self, x):
        mean = self.norm.running_mean.numpy()
        return x * self.alias + self.weight.detach().numpy() * self.table + mean

    @cg.wrap("torch", "numpy")
    def write(self, x):
        self.alias += 1
        return x * self.alias

    def forward(self, x):
        return self.step(self, x)


def before(model, x):
    model.scale.mul_(2)
    return model.read(x)


def around(model, x):
    first = model.read(3 * x)
    model.scale.add_(x)
    second = model.read(first)
    model.scale[0] = second[1] / 64
    return first + second


def through_data(model, x):
    model.weight.data.mul_(2)
    return model.read(x)


def rebound(model, x):
    model.weight.data = model.weight.data + x
    return model.read(x)


def in_numpy(model, x):
    first = model.read(x)
    model.table[0] += 1
    return first + 2 * model.read(x)


def by_a_layer(model, x):
    model.norm(torch.stack([x, 3 * x]))
    return model.read(x)


def by_both(model, x):
    model.scale.mul_(2)
    return model.write(x)


def assert_as_eager(step, **options):
    eager, compiled, x = Model(step), Model(step), torch.tensor([0.5, 1.5])
    compiled.compile(**options)
    for _ in range(3):
        torch.testing.assert_close(compiled(x), eager(x))
    torch.testing.assert_close(compiled.state_dict(), eager.state_dict())


@pytest.mark.parametrize("step", [before, around, through_data, rebound, in_numpy, by_a_layer])
def test_the_body_sees_the_value_at_its_call(step):
    assert_as_eager(step, backend="aot_eager", fullgraph=True)


@pytest.mark.skipif(os.environ.get("CROSSGRAD_TEST_OPERATORS") != "all", reason="Inductor is slow.")
def test_a_later_edit_is_not_moved_before_the_call():
    assert_as_eager(around, backend="inductor", fullgraph=True)


def test_another_tensor_is_followed():
    state = {"scale": torch.ones(1)}
    read = cg.wrap("torch", "numpy")(lambda x: x * state["scale"].item())

    @torch.compile(backend="aot_eager", fullgraph=True)
    def step(x):
        state["scale"].mul_(2)
        return read(x)

    assert step(torch.ones(())) == 2
    state["scale"] = torch.full((1,), 5.0)
    assert step(torch.ones(())) == 10


def test_a_tensor_that_both_write_is_a_graph_break():
    assert_as_eager(by_both, backend="aot_eager")
    torch.compiler.reset()
    with pytest.raises(Exception, match="both write to one tensor"):
        assert_as_eager(by_both, backend="aot_eager", fullgraph=True)
