"""A Dr.Jit body whose own pass crosses the graph, and leaves derivatives on it."""

import inspect

import drjit as dr
import pytest

import crossgrad as cg
from support import MODES, TORCH, assert_close, ramp

UNSEEN_BACKWARD = inspect.unwrap(dr.backward)
"""As after an early `from drjit import backward`."""


def backward_inside(x):
    square = x * x
    dr.backward(dr.sum(square * square), flags=dr.ADFlag.ClearNone)
    return square * x


def clearing_inside(x):
    square = x * x
    dr.backward(dr.sum(square * square), flags=dr.ADFlag.ClearVertices)
    return square * x


def forward_inside(x):
    cube = x * x * x
    dr.set_grad(x, 1)
    dr.forward_to(cube, flags=dr.ADFlag.ClearVertices)
    return cube


def removing_edges(x):
    square = x * x
    dr.backward(dr.sum(square * square))
    dr.clear_grad(x)
    return square * x


def filling_an_intermediate(x):
    square = x * x
    dr.backward_from(dr.sum(square), dr.ADFlag.ClearEdges)
    dr.forward_from(x)
    return square * x


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "body",
    [backward_inside, clearing_inside, forward_inside, removing_edges, filling_an_intermediate],
)
def test_they_are_not_added_to_the_callers(body, mode):
    x = TORCH.array(ramp(3))
    expected = TORCH.derivative(mode, lambda x: x**3, x)
    assert_close(TORCH.derivative(mode, cg.wrap("torch", "drjit")(body), x), expected)


@pytest.mark.parametrize("mode", MODES)
def test_a_result_that_the_bodys_pass_cut_off_is_an_error(mode):
    @cg.wrap("torch", "drjit")
    def body(x):
        square = x * x
        UNSEEN_BACKWARD(dr.sum(square * square))
        return square

    with pytest.raises(RuntimeError, match="body.*ClearVertices"):
        TORCH.derivative(mode, body, TORCH.array(ramp(3)))


def test_a_bodys_own_gradient_is_not_added_to_the_callers():
    def body(x):
        dr.backward(x * x)
        return x * dr.sum(x)

    x = TORCH.array(ramp(3))
    expected = TORCH.derivative("reverse", lambda x: x * x.sum(), x)
    assert_close(TORCH.derivative("reverse", cg.wrap("torch", "drjit")(body), x), expected)
