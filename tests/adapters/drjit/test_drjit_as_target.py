"""What is particular to Dr.Jit as the callee."""

import concurrent.futures

import drjit as dr
import numpy as np
import pytest
import torch
from torch.autograd import forward_ad

import crossgrad as cg
from support import DRJIT, JAX, TORCH, assert_close, assert_same, error_text, ramp

T = DRJIT.types
in_drjit = cg.wrap("torch", "drjit")
in_torch = cg.wrap("drjit", "torch")


def tracked(array):
    dr.enable_grad(array)
    return array


def leaf(values):
    return TORCH.array(values).requires_grad_()


def multiply(x):
    x *= x
    return x


def scatter(x):
    dr.scatter(x.array, 9, T.UInt(1))
    return x


def assign(x):
    x[1] = 9
    return x


def take_apart(x):
    return T.Float(x) * 2


@pytest.mark.parametrize("track", [False, True])
@pytest.mark.parametrize(
    ("body", "value", "gradient"),
    [
        (multiply, [4, 9], [4, 6]),
        (scatter, [2, 9], [1, 0]),
        (assign, [2, 9], [1, 0]),
        (take_apart, [4, 6], [2, 2]),
    ],
)
def test_a_body_that_changes_its_argument(body, value, gradient, track):
    x = TORCH.array([2, 3]).requires_grad_(track)
    y = in_drjit(body)(x)
    assert_close([y, x], [np.array(value), np.array([2, 3])])
    if track:
        y.sum().backward()
        assert_close(x.grad, np.array(gradient))


def test_a_pending_scatter_reads_the_argument_before_the_call_returns():
    total = dr.zeros(T.Float, 3)
    x = TORCH.array(ramp(3))
    in_drjit(lambda x: dr.scatter_add(total, x.array, T.UInt(2, 1, 0)))(x)
    x.zero_()
    assert_same(total, ramp(3)[::-1])


def test_an_output_that_is_a_step_towards_another():
    @cg.wrap("jax", "drjit")
    def body(x):
        y = x * x
        return y, y * x, y, x

    def native(x):
        return x * x, x * x * x, x * x, x

    for mode in ("reverse", "forward"):
        x = JAX.array(ramp(3))
        assert_close(JAX.derivative(mode, body, x), JAX.derivative(mode, native, x))


def test_a_backward_pass_after_a_forward_one_ignores_dead_ends():
    kept = []

    @in_drjit
    def body(x):
        kept.append(x * 100)
        return x * x

    x = leaf([2, 3])
    with forward_ad.dual_level():
        y, tangent = forward_ad.unpack_dual(body(forward_ad.make_dual(x, TORCH.array([1, -1]))))
    assert_close(tangent, np.array([4, -6]))
    for seed in ([1, 2], [-3, 0]):
        found = torch.autograd.grad(y, x, TORCH.array(seed), retain_graph=True)
        assert_close(found[0], np.array([4, 6]) * seed)


def loop_with_state(x):
    def step(left, x, total):
        return left - 1, x, total + x * x

    start = (T.UInt(1, 2), T.Float(x), dr.zeros(T.Float, 2))
    return dr.while_loop(start, lambda left, *_: left > 0, step, max_iterations=-1)[2]


def loop_with_gather(x):
    def step(left, total):
        return left - 1, total + dr.gather(T.Float, x, T.UInt(0, 1)) ** 2

    start = (T.UInt(1, 2), dr.zeros(T.Float, 2))
    return dr.while_loop(start, lambda left, _: left > 0, step, max_iterations=-1)[1]


def conditional_with_arguments(x):
    return dr.if_stmt((x,), x < 2.5, lambda x: x * x, lambda x: 2 * x * x)


def conditional_with_closure(x):
    return dr.if_stmt((), x < 2.5, lambda: x * x, lambda: 2 * x * x)


def call_with_gather(x):
    def squared(index):
        return dr.gather(T.Float, x, index) ** 2

    return dr.switch(T.UInt(0, 1), [squared, lambda index: 2 * squared(index)], T.UInt(0, 1))


@pytest.mark.parametrize("order", ["bbf", "ffb"])
@pytest.mark.parametrize(
    "construct",
    [
        loop_with_state,
        loop_with_gather,
        conditional_with_arguments,
        conditional_with_closure,
        call_with_gather,
    ],
)
def test_symbolic_code_in_both_modes_again_and_again(construct, order):
    import jax

    body, x = cg.wrap("jax", "drjit")(lambda x: construct(x.array)), JAX.array([2, 3])
    if construct is conditional_with_closure and dr.__version__.startswith("1.3"):
        with pytest.raises(RuntimeError) as raised:
            jax.linearize(body, x)
        assert "mixes symbolic" in error_text(raised.value)
        return
    _, push = jax.linearize(body, x)
    passes = {"f": push, "b": lambda seed: jax.linear_transpose(push, x)(seed)[0]}
    for mode, seed in zip(order, ([1, 2], [-3, 0], [5, 1])):
        assert_close(passes[mode](JAX.array(seed)), np.array([4, 12]) * seed)


def test_a_pass_that_raised_leaves_nothing_for_the_next():
    failures = [ZeroDivisionError()]

    class Flaky(dr.CustomOp):
        def eval(self, x):
            return x

        def backward(self):
            if failures:
                raise failures.pop()
            self.set_grad_in("x", self.grad_out())

    x = leaf([2, 3])
    y = in_drjit(lambda x: dr.custom(Flaky, x.array * 2) * 5)(x)
    with pytest.raises(ZeroDivisionError):
        y.sum().backward(retain_graph=True)
    y.sum().backward()
    assert_close(x.grad, np.array([10, 10]))


@pytest.mark.parametrize("source", [TORCH, JAX], ids=str)
@pytest.mark.parametrize("mode", ["reverse", "forward"])
def test_captured_variables_are_constants_and_keep_their_graph(source, mode):
    parameter = tracked(T.Float(2, 3))
    weight = parameter * parameter
    dr.set_grad(weight, T.Float(7, 7))
    body = cg.wrap(source.name, "drjit")(lambda x: (x.array * weight, weight))
    x, constant = source.array([1, 5]), source.array([4, 9])
    assert_close(
        source.derivative(mode, body, x),
        source.derivative(mode, lambda x: (x * constant, 0 * x + constant), x),
    )
    assert_close(dr.backward_to(parameter), np.array([28, 42]))


def test_a_call_inside_suspended_gradients_is_differentiated():
    x = leaf([2, 3])
    with dr.suspend_grad():
        in_drjit(lambda x: x * x)(x).sum().backward()
    assert_close(x.grad, np.array([4, 6]))


def test_a_pass_that_drjit_would_postpone_is_an_error():
    y = in_drjit(lambda x: x * x)(leaf([2, 3]))
    on_this_thread = torch.autograd.set_multithreading_enabled(False)
    with on_this_thread, dr.isolate_grad(), pytest.raises(RuntimeError, match="isolate_grad"):
        y.sum().backward()


@pytest.mark.parametrize("mode", ["reverse", "forward"])
def test_there_and_back_inside_a_larger_graph(mode):
    inner = in_drjit(lambda x: dr.sin(x) * x)
    middle = in_torch(lambda x: inner(x.flip(0)) * x)

    def native(x):
        flipped = DRJIT.take(x, DRJIT.array([2, 1, 0], "int32"))
        return dr.sin(flipped) * flipped * x

    def around(fn):
        return DRJIT.derivative(mode, lambda x: fn(fn(x * x) + x) * x, DRJIT.array(ramp(3)))

    assert_close(around(middle), around(native))


def test_an_outer_forward_pass_that_enters_through_a_closure_is_an_error():
    x = tracked(T.TensorXf([2, 3]))
    weight = x * x
    inner = in_drjit(lambda x: dr.sin(x * weight))
    y = in_torch(inner)(x)
    with pytest.raises(RuntimeError) as raised:
        dr.forward(x)
    assert "closes over" in error_text(raised.value)
    del y


@pytest.mark.parametrize("track", [False, True])
def test_a_torch_parameter_collects_through_a_drjit_body(track):
    weight = torch.nn.Parameter(TORCH.array([2, 3]))
    scaled = in_torch(lambda x: x * weight)
    x = TORCH.array([4, 5]).requires_grad_(track)
    in_drjit(lambda x: scaled(T.TensorXf([1, 10])) * x)(x).sum().backward()
    assert_close(weight.grad, np.array([4, 50]))


def test_a_torch_parameter_is_a_constant_for_jax_through_a_drjit_body():
    weight = torch.nn.Parameter(TORCH.array([2, 3]))
    body = cg.wrap("jax", "drjit")(in_torch(lambda x: x * weight))
    assert_close(JAX.grad(lambda x: body(x).sum(), JAX.array([4, 5])), np.array([2, 3]))
    assert weight.grad is None


def test_a_pass_on_another_thread_sees_the_flags_of_its_call():
    seen = []

    def rule(args, out, cotangent):
        seen.append(dr.flag(dr.JitFlag.SymbolicLoops))
        return (2 * cotangent,)

    x = leaf([2, 3])
    with dr.scoped_set_flag(dr.JitFlag.SymbolicLoops, False):
        y = cg.wrap("torch", "drjit", vjp=rule)(lambda x: 2 * x)(x)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(y.sum().backward).result()
        assert pool.submit(dr.flag, dr.JitFlag.SymbolicLoops).result()
    assert seen == [False]


def test_an_older_thread_can_differentiate_a_newer_graph():
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: T.Float(1, 2) + 1).result()
        x = leaf([2, 3])
        y = in_drjit(lambda x: dr.sin(x) * x)(x)
        pool.submit(y.sum().backward).result()
    assert_close(x.grad, np.cos([2, 3]) * [2, 3] + np.sin([2, 3]))


@pytest.mark.parametrize("shape", [(3,), (3, 2), (3, 0)], ids=str)
def test_batches_are_looped(shape):
    import jax

    body = cg.wrap("jax", "drjit")(lambda x: x * x if len(x.array) else x)
    x = JAX.array(ramp(*shape))
    for mode in ("reverse", "forward"):
        expected = JAX.derivative(mode, lambda x: x * x, x)
        assert_close(JAX.derivative(mode, jax.vmap(body), x), expected)


def test_second_derivatives_are_an_error():
    x = leaf([2, 3])
    with pytest.raises(NotImplementedError):
        (first,) = torch.autograd.grad(in_drjit(lambda x: x * x * x)(x).sum(), x, create_graph=True)
        first.sum().backward()
