"""autograd as a source, through the operators that its users call."""

import autograd
import autograd.numpy as anp
import numpy as np
import pytest
import torch
from autograd.test_util import check_grads

import crossgrad as cg
from support import AUTOGRAD, MODES, assert_close, ramp

X = ramp(3, dtype="float64")


@cg.wrap(target="torch")
def energy(x):
    return (x.cumsum(0) * x.sin()).sum()


def native_energy(x):
    return anp.sum(anp.cumsum(x) * anp.sin(x))


@pytest.mark.parametrize("operator", [autograd.grad, autograd.hessian, autograd.value_and_grad])
def test_operators(operator):
    assert_close(operator(energy)(X), operator(native_energy)(X))


def test_autograds_own_check():
    check_grads(lambda x: energy(x * x) * x, order=2)(X)


def test_containers_are_differentiated_whole():
    def loss(sin, params):
        (w, b), scale = params["layers"][0], params["scale"]
        return (sin(w @ b) * scale).sum()

    params = {"layers": [(ramp(2, 3, dtype="float64"), X)], "scale": 1.5}
    found = autograd.grad(cg.wrap("autograd", "torch")(loss), 1)(torch.sin, params)
    expected = autograd.grad(loss, 1)(anp.sin, params)
    assert_close([found["layers"], found["scale"]], [expected["layers"], expected["scale"]])


def test_each_level_keeps_its_own_argument():
    def mixed(product):
        return autograd.grad(lambda y: autograd.grad(lambda x: product(x, y))(3.0) * y)(2.0)

    assert mixed(cg.wrap("autograd", "torch")(lambda x, y: x * x * y * y)) == 72


def test_a_wider_cotangent_is_rounded():
    square = cg.wrap("autograd", "torch")(lambda x: x * x)
    assert_close(autograd.grad(lambda x: anp.sum(square(x) * X))(ramp(3)), 2 * X * X)


@pytest.mark.parametrize("mode", MODES)
def test_complex_derivatives_follow_autograds_convention(mode):
    def body(f, z):
        return z * z * f.conj(z) * (2 - 1j), f.imag(z * z)

    wrapped, z = cg.wrap("autograd", "torch")(body), X + 1j * X[::-1]
    expected = AUTOGRAD.derivative(mode, lambda z: body(anp, z), z)
    assert_close(AUTOGRAD.derivative(mode, lambda z: wrapped(torch, z), z), expected)


def test_a_box_that_does_not_cross_is_an_error():
    class Holder:
        gains = None

    def loss(x):
        holder = Holder()
        holder.gains = x
        return cg.wrap("autograd", "torch")(lambda x, holder: x.sum() * len(holder.gains))(
            x, holder
        )

    with pytest.raises(TypeError, match='"gains".*would be lost'):
        autograd.grad(loss)(X)


def test_a_captured_parameter_is_a_constant_and_says_so():
    weight = torch.nn.Parameter(torch.tensor(X))
    with pytest.warns(cg.ConstantWeightWarning):
        assert_close(autograd.grad(cg.wrap("autograd", "torch")(lambda x: x @ weight))(X), X)


def test_numpy_arrays_remain_numpys():
    with cg.trace() as trace:
        assert type(energy(X)) is np.ndarray
    assert "autograd" not in str(trace)
