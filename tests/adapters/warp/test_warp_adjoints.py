"""Kernels for which Warp generates a wrong adjoint are named, and similar ones still work."""

# ruff: noqa: UP018, RUF046  (Warp takes a bare literal for a constant.)

import numpy as np
import pytest
import warp as wp

import crossgrad as cg
from support import TORCH, assert_close, ramp

Floats = wp.array(dtype=float)
X, W = ramp(3), ramp(3, start=1.1, step=-0.4)
KERNELS = {}


def case(native, flaw=None):
    def register(function):
        KERNELS[function.__name__] = wp.kernel(function), native, flaw

    return register


@wp.func_native("return a * a;")
def square(a: float) -> float: ...


@wp.func_native("return a * a;", "adj_a += 2.0f * a * adj_ret;")
def square_with_adjoint(a: float) -> float: ...


@wp.func_native("out[0] = a * a;")
def store_square(a: float, out: Floats): ...


@wp.func
def twice_the_square(a: float):
    return 2.0 * square(a)


@wp.func
def total_of(x: Floats):
    total = float(0.0)
    for i in range(x.shape[0]):
        total += x[i]
    return total


@case(lambda x, w: x[0] ** 2 * 2, "native function square")
def native_in_a_function(x: Floats, w: Floats, out: Floats):
    out[0] = twice_the_square(x[0])


@case(lambda x, w: x[0] ** 2, "native function store_square")
def native_that_stores(x: Floats, w: Floats, out: Floats):
    store_square(x[0], out)


@case(lambda x, w: x[0] ** 2 * w[1] ** 2)
def native_with_adjoint_or_constant(x: Floats, w: Floats, out: Floats):
    out[0] = square_with_adjoint(x[0]) * square(w[1])


@case(lambda x, w: x.prod(), '"p" in a dynamic loop')
def product(x: Floats, w: Floats, out: Floats):
    p = float(1.0)
    for i in range(len(x)):
        p *= x[i]
    out[0] = p


@case(lambda x, w: x[0] ** 3, '"p" in a dynamic loop')
def product_in_a_while(x: Floats, w: Floats, out: Floats):
    p, i = float(1.0), int(0)
    while i < 3:
        p = p * x[0]
        i += 1
    wp.atomic_add(out, 0, p)


@case(lambda x, w: x[0] ** 17, '"p" in a dynamic loop')
def product_too_long_to_unroll(x: Floats, w: Floats, out: Floats):
    p = float(1.0)
    for _ in range(17):
        p *= x[0]
    out[0] = p


@case(lambda x, w: x.sum().sin(), '"total" in a dynamic loop')
def sine_of_a_sum(x: Floats, w: Floats, out: Floats):
    total = float(0.0)
    for i in range(x.shape[0]):
        total += x[i]
    out[0] = wp.sin(total)


@case(lambda x, w: x.mean(), '"count" in a dynamic loop')
def mean(x: Floats, w: Floats, out: Floats):
    total, count = float(0.0), int(0)
    for i in range(x.shape[0]):
        total += x[i]
        count += 1
    out[0] = total / float(count)


@case(lambda x, w: x.max(), '"best" in a dynamic loop')
def largest(x: Floats, w: Floats, out: Floats):
    best = int(0)
    for i in range(x.shape[0]):
        if x[i] > x[best]:
            best = i
    out[0] = x[best]


@case(lambda x, w: x[0], "leaves a dynamic loop")
def early_exit(x: Floats, w: Floats, out: Floats):
    total = float(0.0)
    for i in range(x.shape[0]):
        if i > 0:
            break
        total += x[i]
    out[0] = total


@case(lambda x, w: x.prod())
def unrolled_product(x: Floats, w: Floats, out: Floats):
    p, v = float(1.0), wp.vec3(x[0], x[1], x[2])
    for i in range(v.length):
        p *= v[i]
    out[0] = p


@case(lambda x, w: (x.sin() * x[0]).sum() * w[0] / 3)
def scaled_sum(x: Floats, w: Floats, out: Floats):
    total = wp.vec2()
    for i in range(x.shape[0]):
        term = wp.sin(x[i])
        term *= x[0]
        total += wp.vec2(term, 1.0)
    out[0] = total[0] * w[0] / 3.0


@case(lambda x, w: (x * x).sum())
def sum_in_a_while_that_counts_first(x: Floats, w: Floats, out: Floats):
    total, i = float(0.0), int(-1)
    while i < 2:
        i += 1
        total += x[i] * x[i]
    out[0] = total


@case(lambda x, w: x[0] ** 2 + x[1] ** 2, '"i" in a dynamic loop')
def sum_in_a_while(x: Floats, w: Floats, out: Floats):
    total, i = float(0.0), int(0)
    while i < 2:
        total += x[i] * x[i]
        i += 1
    out[0] = total


@case(lambda x, w: (x[0] * w[1] + x[1]) * w[2] + x[2])
def linear_recurrence(x: Floats, w: Floats, out: Floats):
    state = float(0.0)
    for i in range(x.shape[0]):
        state = state * w[i] + x[i]
    out[0] = state


@case(lambda x, w: x.sum().sin())
def sum_in_a_function(x: Floats, w: Floats, out: Floats):
    out[0] = wp.sin(total_of(x))


@case(lambda x, w: x[0] + w.prod())
def product_of_constants(x: Floats, w: Floats, out: Floats):
    p = float(1.0)
    for i in range(w.shape[0]):
        p *= w[i]
    out[0] = x[0] + p


@case(lambda x, w: x.sin().sum())
def stores_through_a_view(x: Floats, w: Floats, out: Floats):
    view = out[0:1]
    for i in range(x.shape[0]):
        view[0] += wp.sin(x[i])


def gradient_on_warps_tape(kernel):
    x, out = (wp.array(a, device="cpu", requires_grad=True) for a in (X, np.zeros(1, "float32")))
    with wp.Tape() as tape:
        wp.launch(kernel, 1, [x, wp.array(W, device="cpu"), out], device="cpu")
    tape.backward(out)
    return x.grad.numpy()


@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_is_refused_just_if_warps_gradient_is_wrong(name):
    kernel, native, flaw = KERNELS[name]

    @cg.wrap("torch", "warp")
    def body(x, w):
        wp.launch(kernel, 1, [x, w, out := wp.zeros(1, dtype=float, requires_grad=True)])
        return out

    x, w = TORCH.array(X), TORCH.array(W)
    expected = TORCH.numpy(TORCH.grad(lambda x: native(x, w), x))
    assert_close(body(x, w)[0], native(x, w))
    if flaw is None:
        assert_close(TORCH.grad(lambda x: body(x, w), x), expected)
    else:
        assert not np.allclose(gradient_on_warps_tape(kernel), expected, rtol=1e-3, atol=0)
        with pytest.raises(RuntimeError, match=f"body.*kernel {name}.*{flaw}"):
            TORCH.grad(lambda x: body(x, w), x)
