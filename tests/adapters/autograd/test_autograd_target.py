"""autograd as a target, against autograd itself."""

import concurrent.futures
import threading

import autograd
import autograd.numpy as anp
import numpy as np
import pytest
import torch
from autograd.extend import defjvp, defvjp, primitive

import crossgrad as cg
from support import AUTOGRAD, MODES, TORCH, assert_close, assert_same, error_text, ramp

X = ramp(3, dtype="float64")
wrap = cg.wrap("torch", "autograd")


def solve(x):
    """These primitives have no forward rule."""
    matrix = anp.outer(x, x) + anp.diag(x)
    return anp.linalg.solve(matrix, anp.linalg.eigh(matrix)[0])


def force(x):
    return autograd.grad(lambda y: anp.sum(anp.sin(y[::-1] * x) * y[0] * y))(x * x)


def branch(x):
    return anp.where(x > 0.4, x * x[anp.argmax(x)], anp.floor(x) + x) if x[0] > 0 else x


def checkpointed(x):
    return autograd.checkpoint(lambda y: anp.cumsum(y) * y)(x)


@pytest.mark.parametrize("body", [solve, force, branch, checkpointed])
def test_bodies_at_first_and_second_order(body):
    x, wrapped = torch.tensor(X), wrap(body)
    for jacobian in torch.func.jacrev, torch.func.jacfwd:
        assert_close(jacobian(wrapped)(x), autograd.jacobian(body)(X))
    expected = autograd.jacobian(autograd.jacobian(body))(X)
    assert_close(torch.func.hessian(wrapped)(x), expected)


def test_custom_rules_are_honoured_and_no_primitive_runs_again():
    runs = []
    square = primitive(lambda x: runs.append(1) or x * x)
    defvjp(square, lambda out, x: lambda seed: 7 * x * seed)
    defjvp(square, lambda seed, out, x: 5 * x * seed)
    x, wrapped = torch.tensor(X), wrap(square)
    assert_close(TORCH.grad(wrapped, x), 7 * X)
    assert_close(TORCH.jvp(wrapped, [x], [x])[1], 5 * X * X)
    assert_close(torch.func.hessian(lambda x: wrapped(x).sum())(x), 7 * np.eye(3))
    assert len(runs) == 3


@pytest.mark.parametrize("mode", MODES)
def test_a_missing_derivative_names_the_function(mode):
    def opaque_step(x):
        return primitive(np.cbrt)(x)

    with pytest.raises(NotImplementedError, match="cbrt") as caught:
        TORCH.derivative(mode, wrap(opaque_step), torch.tensor(X))
    assert "opaque_step: autograd lacks" in error_text(caught.value)


@pytest.mark.parametrize("tracked", [False, True])
def test_scalars_integers_and_boxed_containers_in_a_result(tracked):
    @wrap
    def summary(x, indices):
        pair = autograd.tuple((anp.sum(x[indices]), x))
        return {"pair": pair, "top": anp.argmax(x), "count": 3}

    x = torch.tensor(X, requires_grad=tracked)
    found = summary(x, torch.tensor([2, 2, 0]))
    assert_close(found["pair"], [2 * X[2] + X[0], X])
    assert_same(found["top"], np.array(2))
    assert type(found["top"]) is torch.Tensor
    assert type(found["count"]) is int
    if tracked:
        assert_close(torch.autograd.grad(found["pair"][0], x)[0], [1, 0, 2])


@pytest.mark.parametrize("mode", MODES)
def test_a_body_that_widens_its_argument(mode):
    expected = TORCH.derivative(mode, lambda x: x * torch.tensor(X), TORCH.array(ramp(3)))
    assert_close(TORCH.derivative(mode, wrap(lambda x: x * X), TORCH.array(ramp(3))), expected)


def test_a_write_to_an_untracked_argument_stays_in_the_body():
    @wrap
    def scale(x, factors):
        factors *= 2
        return x * factors

    factors = torch.tensor(X)
    for _ in range(3):
        assert_close([TORCH.grad(lambda x: scale(x, factors), factors), factors], [2 * X, X])


def test_a_box_of_another_trace_is_an_error():
    kept = []

    @wrap
    def recurrence(x):
        kept.append(x)
        return x * kept[0]

    TORCH.grad(recurrence, torch.tensor(X))
    with pytest.raises(TypeError, match="recurrence: .*another autograd trace"):
        TORCH.grad(recurrence, torch.tensor(X))


def test_a_grad_in_a_body_is_not_confused_by_a_thread_that_leaves_first():
    entered, has_left = threading.Event(), threading.Event()
    waiting = threading.Event()

    def early(x):
        entered.set()
        assert waiting.wait(60)
        return 2 * x

    def late(x):
        waiting.set()
        assert has_left.wait(60)
        return force(x)

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        first = pool.submit(TORCH.grad, wrap(early), torch.tensor(X))
        first.add_done_callback(lambda _: has_left.set())
        assert entered.wait(60)
        found = TORCH.grad(wrap(late), torch.tensor(X))
    assert_close([first.result(), found], [[2, 2, 2], AUTOGRAD.grad(force, X)])


def test_rows_that_differ_in_a_python_number_are_an_error():
    batch = torch.tensor(ramp(2, 3))
    assert_close(torch.func.vmap(wrap(lambda x: (x, x.sum())))(batch), [batch, batch.sum(1)])
    with pytest.raises(ValueError, match="numbers as arrays"):
        torch.func.vmap(wrap(lambda x: (x, float(x.sum()))))(batch)


def test_a_long_body():
    def chain(x):
        for _ in range(5000):
            x = x + 1e-4 * x[::-1]
        return x

    assert_close(TORCH.grad(wrap(chain), torch.tensor(X)), AUTOGRAD.grad(chain, X))


def test_rules_belong_to_the_numpy_target():
    total = cg.wrap("torch", "autograd", vjp=lambda args, out, seed: (seed * args[0],))(np.sum)
    with pytest.raises(TypeError, match='sum: .*target="numpy"'):
        TORCH.grad(total, torch.tensor(X))


def test_crossgrads_own_tape():
    loss = cg.wrap(target="autograd")(lambda x: anp.sum(force(x)))
    assert_close(cg.grad(loss)(torch.tensor(X)), AUTOGRAD.grad(force, X))
    assert_close(cg.grad(loss)(X), AUTOGRAD.grad(force, X))
