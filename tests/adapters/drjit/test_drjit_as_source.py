"""What is particular to Dr.Jit as the caller."""

import gc
import weakref

import drjit as dr
import numpy as np
import pytest
import torch

import crossgrad as cg
from crossgrad._adapters.drjit.arrays import _through_the_host
from support import DRJIT, JAX, TORCH, assert_close, assert_same, error_text, ramp

T = DRJIT.types
square = cg.wrap("drjit", "torch")(lambda x: x * x)


def tracked(array):
    dr.enable_grad(array)
    return array


def test_a_broadcast_component_gets_the_sum_of_its_lanes():
    x = tracked(T.Array3f([1, 2], [3, 4], 5))
    dr.backward(square(x) * T.TensorXf(ramp(3, 2, start=1, step=1)))
    assert type(x.grad) is T.Array3f
    assert_close([x.grad.x, x.grad.y, x.grad.z], [np.array(v) for v in ([2, 8], [18, 32], [110])])


def test_one_tracked_component():
    x = T.Array2f(tracked(T.Float(1, 2)), T.Float(3, 4))
    y = cg.wrap("drjit", "torch")(lambda x: x[0] * x[1])(x)
    dr.forward(x.x)
    assert_close(y.grad, np.array([3, 4]))


def test_complex_arrays_cross_as_their_two_parts():
    z = tracked(T.Complex2f([1, 3], [2, 4]))
    dr.backward(cg.wrap("drjit", "torch")(lambda z: z[0] * z[1])(z))
    assert_close([z.grad.real, z.grad.imag], [np.array([2, 4]), np.array([1, 3])])


@pytest.mark.parametrize(
    "array",
    [
        dr.scalar.Array3f(1, 2, 3),
        dr.scalar.Matrix3f(ramp(3, 3)),
        dr.scalar.ArrayXi(1, 2),
        dr.scalar.Array3b(True, False, True),
    ],
    ids=lambda array: type(array).__name__,
)
def test_the_scalar_backend(array):
    assert_same(cg.wrap("drjit", "torch")(lambda x: x.clone())(array), np.array(array))


@pytest.mark.parametrize("shape", [(), (2, 3), (3, 0)])
@pytest.mark.parametrize("dtype", ["float32", "int32", "bool"])
def test_the_copy_that_moves_a_result_between_backends(shape, dtype):
    values = np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype)
    tensor = cg.convert(values, "drjit")
    assert_same(_through_the_host(tensor, type(tensor)), values)


BOTH_BACKENDS = dr.has_backend(dr.JitBackend.CUDA) and dr.has_backend(dr.JitBackend.LLVM)


@pytest.mark.skipif(not BOTH_BACKENDS, reason="needs Dr.Jit's CUDA and LLVM backends")
def test_results_keep_the_backend_of_the_arguments():
    for types, elsewhere in ((dr.cuda.ad, "cpu"), (dr.llvm.ad, "cuda")):
        x = tracked(types.Float(2, 3))
        y = cg.wrap("drjit", "torch")(lambda x, device: x.to(device) ** 2)(x, elsewhere)
        assert type(y) is types.TensorXf
        dr.backward(y * types.TensorXf([1, -2]))
        assert_close([y, x.grad], [np.array([4, 9]), np.array([4, -12])])
    with pytest.raises(ValueError, match="different Dr.Jit backends"):
        cg.wrap("drjit", "torch")(torch.add)(x, tracked(dr.cuda.ad.Float(2, 3)))


@pytest.mark.parametrize(
    "make",
    [
        lambda: T.Matrix2f(ramp(2, 2, 3)),
        lambda: T.Complex2f([1, 3], [2, 4]),
        lambda: T.ArrayXf(ramp(1, 2)),
        lambda: T.TensorXf(ramp(2, 3)),
        lambda: dr.scalar.Matrix3f(ramp(3, 3)),
        lambda: dr.scalar.TensorXf(ramp(2, 3)),
    ],
)
def test_crossgrad_s_own_tape_returns_gradients_in_their_type(make):
    x = make()
    gradient = cg.grad(cg.wrap(target="torch")(lambda x: (x * x).sum()))(x)
    assert type(gradient) is type(x)
    assert_close(gradient, 2 * np.array(x))


def test_a_ragged_array_is_named():
    with pytest.raises(Exception, match=r"args\[0\].*ragged"):
        square(T.Array2f([1, 2], [1, 2, 3]))


def test_an_argument_passed_twice():
    x = tracked(T.Float(2, 3))
    dr.backward(cg.wrap("drjit", "torch")(lambda a, b: a * a * b)(x, x))
    assert_close(x.grad, np.array([12, 27]))


def test_an_unused_result_is_not_differentiated():
    x = tracked(T.Float(0, 4))
    _, doubled = cg.wrap("drjit", "torch")(lambda x: (x.sqrt(), 2 * x))(x)
    dr.backward(doubled)
    assert_close(x.grad, np.array([2, 2]))


def test_both_modes_again_and_again_on_one_graph():
    x = tracked(T.Float(1, 2))
    y = cg.wrap("drjit", "torch")(lambda x: x.flip(0) * x * x)(x)
    for scale in (1, 2):
        dr.set_grad(y, T.TensorXf([scale, 0]))
        assert_close(dr.backward_to(x, flags=dr.ADFlag.ClearVertices), scale * np.array([4, 1]))
        dr.set_grad(x, T.Float(scale, 0))
        assert_close(dr.forward_to(y, flags=dr.ADFlag.ClearVertices), scale * np.array([4, 4]))


def test_a_captured_parameter_collects_with_no_tracked_argument():
    weight = torch.nn.Parameter(TORCH.array(2.0))
    scaled = cg.wrap("drjit", "torch")(lambda x: x * weight)
    for total in (6, 12):
        dr.backward(dr.sum(scaled(T.Float(1, 2, 3))))
        assert weight.grad.item() == total
    assert not dr.grad_enabled(square(T.Float(1, 2, 3)))


def test_suspended_gradients_record_nothing():
    weight = torch.nn.Parameter(TORCH.array(2.0))
    graphs = []

    @cg.wrap("drjit", "torch")
    def scaled(x, y):
        graphs.append((x.requires_grad, y.requires_grad, (x * weight).requires_grad))
        return x * y * weight

    x, y = tracked(T.Float(1, 2)), tracked(T.Float(3, 4))
    with dr.suspend_grad():
        out = scaled(x, y)
    assert not dr.grad_enabled(out)
    with dr.suspend_grad(x):
        dr.backward(scaled(x, y))
    assert graphs == [(False, False, False), (False, True, True)]
    assert_close([x.grad, y.grad], [np.zeros(2), np.array([2, 4])])


def test_a_dropped_graph_frees_the_body_s_intermediates():
    class Token:
        pass

    tokens = []

    @cg.wrap("drjit", "torch")
    def body(x):
        out = x * x
        out.grad_fn.metadata["token"] = token = Token()
        tokens.append(weakref.ref(token))
        return out, out + 1

    results = body(tracked(T.Float(1, 2)))
    assert tokens[0]() is not None
    del results
    gc.collect()
    cg.stats()
    assert tokens[0]() is None


WRITES = {
    "scatter": lambda y: dr.scatter(y.array, 9, T.UInt(1)),
    "scatter_add": lambda y: dr.scatter_add(y.array, 9, T.UInt(1)),
    "item": lambda y: y.__setitem__(1, 9),
}


@pytest.mark.parametrize("write", WRITES)
def test_writing_to_a_result_leaves_the_target_s_array_alone(write):
    constant = JAX.array(ramp(4))
    for result in (cg.wrap("drjit", "jax")(lambda x: constant)(T.Float(1)), None):
        result = cg.convert(constant, "drjit") if result is None else result
        gc.collect(0)
        WRITES[write](result)
        assert DRJIT.numpy(result)[1] >= 9
        assert_same(constant, ramp(4))


def test_a_handle_that_outlives_the_result_is_protected_too():
    constant = JAX.array(ramp(4))
    flat = T.Float(cg.convert(constant, "drjit").array)
    for _ in range(20):
        cg.convert(constant, "drjit")
    dr.scatter(flat, 9, T.UInt(1))
    assert flat[1] == 9
    assert_same(constant, ramp(4))


def test_scattering_into_an_argument_before_the_backward_pass():
    x = tracked(T.Float(ramp(3)) * 2)
    original = T.Float(x)
    for _ in range(2):
        y = square(x)
    dr.scatter(x, 9, T.UInt(1))
    dr.eval(x)
    dr.backward(y)
    assert_close(original.grad, 4 * ramp(3))


def repeat(limit, body, state, **options):
    def step(left, value):
        return left - 1, body(value)

    return dr.while_loop((limit, state), lambda left, _: left > 0, step, **options)[1]


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("mode", ["reverse", "forward"])
def test_an_evaluated_loop(mode, compress):
    def run(fn):
        x = tracked(T.Float(ramp(4) + 1))
        y = repeat(T.UInt(0, 1, 2, 3), fn, T.Float(x), mode="evaluated", compress=compress)
        if mode == "reverse":
            dr.backward(y * T.Float(1, -2, 3, 0.5))
            return y, x.grad
        dr.forward(x)
        return y, y.grad

    assert_close(run(lambda x: T.Float(square(x).array)), run(lambda x: x * x))


def test_lanes_that_left_an_evaluated_loop_still_hold_their_values():
    seen = []

    @cg.wrap("drjit", "torch")
    def scaled(v):
        seen.append(TORCH.numpy(v))
        return v[0] * v[1] * v[2]

    x = tracked(T.Float(ramp(3)))
    start = T.Array3f(x, 2 * x, 3)

    def step(total):
        return total + scaled(start).array

    total = repeat(T.UInt(0, 1, 2), step, dr.zeros(T.Float, 3), mode="evaluated")
    assert_same(seen, [DRJIT.numpy(dr.detach(start))] * 2)
    dr.backward(total)
    assert_close(x.grad, 12 * ramp(3) * [0, 1, 2])


def flat_square(x):
    return T.Float(square(x).array)


def conditional(x):
    return dr.if_stmt((x,), x > 1, flat_square, lambda x: -x)


def call(x):
    return dr.switch(T.UInt(1, 0, 0), [flat_square, lambda x: -x], x)


def loop(x):
    return repeat(T.UInt(0, 1, 1), flat_square, T.Float(x))


@pytest.mark.parametrize(
    ("construct", "flag", "first"),
    [
        (conditional, dr.JitFlag.SymbolicConditionals, -1),
        (call, dr.JitFlag.SymbolicCalls, -1),
        (loop, dr.JitFlag.SymbolicLoops, 1),
    ],
    ids=["conditional", "call", "loop"],
)
def test_symbolic_code_is_refused_and_the_remedy_works(construct, flag, first):
    x = tracked(T.Float(1, 2, 3))
    with pytest.raises(RuntimeError) as raised:
        construct(x)
    assert "evaluated mode" in error_text(raised.value)
    assert flag.name in error_text(raised.value)
    with dr.scoped_set_flag(flag, False):
        y = construct(x)
    dr.backward(y)
    assert_close([y, x.grad], [np.array([first, 4, 9]), np.array([first, 4, 6])])
