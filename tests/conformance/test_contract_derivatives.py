"""Eager derivatives equal the source's own, and come from one run of the body."""

import functools

import numpy as np
import pytest
from bodies import W, X, curve, dropout, native_curve, with_custom_rule, wrap, wrapped_curve
from cells import ALL_PAIRS, Limit, cells, directions, from_source, to_target

from support import DRJIT, JAX, MODES, PAIRS, TF, TORCH, assert_close, assert_same, ramp

EAGER = "Eager calls"


@cells(EAGER, "Values, and {mode} mode", mode=MODES, fused="always")
def test_derivatives_equal_native_ones(source, target, mode):
    def layer(f, matrix, x):
        hidden = f.sin(f.matvec(matrix, x))
        return hidden, x * f.sum(hidden * hidden)

    wrapped = wrap(source, target)(functools.partial(layer, target))
    # The second call takes the cached plan, and shares where the first one copied.
    for start in (0.3, -0.8):
        primals = source.array(ramp(2, 3, start=start)), source.array(X)
        expected = source.derivative(mode, functools.partial(layer, source), *primals)
        assert_close(source.derivative(mode, wrapped, *primals), expected)
        assert_close(wrapped(*primals), expected[0])


def torch_backward(fn, x, w):
    fn(x.requires_grad_(), w).backward(w)
    return x.grad


def torch_gradient_hook(fn, x, w):
    seen = []
    hidden = 2 * x.requires_grad_()
    hidden.register_hook(seen.append)
    (fn(hidden, w) * w).sum().backward()
    return seen


def jax_value_and_grad(fn, x, w):
    return JAX.module.value_and_grad(lambda x, w: (fn(x, w) * w).sum(), (0, 1))(x, w)


def tf_variable_gradient(fn, x, w):
    x = TF.module.Variable(x)
    with TF.module.GradientTape() as tape:
        loss = fn(x, w) * w
    return tape.gradient(loss, x)


def tf_sparse_cotangent(fn, x, w):
    return TF.grad(lambda x: TF.module.gather(fn(x, w), [2, 0, 2]), x)


def drjit_backward(fn, x, w):
    DRJIT.module.enable_grad(x)
    DRJIT.module.backward(fn(x, w) * w)
    return x.grad


def drjit_forward(fn, x, w):
    DRJIT.module.enable_grad(x)
    out = fn(x * w, w)
    DRJIT.module.forward(x)
    return out.grad


def drjit_forward_to(fn, x, w):
    DRJIT.module.enable_grad(x)
    x.grad = w
    return DRJIT.module.forward_to(fn(x, w))


MEANS = {
    TORCH: [torch_backward, torch_gradient_hook],
    JAX: [jax_value_and_grad],
    TF: [tf_variable_gradient, tf_sparse_cotangent],
    DRJIT: [drjit_backward, drjit_forward, drjit_forward_to],
}


@directions(ALL_PAIRS, fused="on request")
def test_the_sources_other_means(source, target):
    for means in MEANS[source]:
        actual = means(wrapped_curve(source, target), source.array(X), source.array(W))
        assert_close(actual, means(native_curve(source), source.array(X), source.array(W)))


def check_curve(source, fn, modes=MODES):
    for mode in modes:
        for scale in (1, -2):
            primals = source.array(scale * X), source.array(W)
            expected = source.derivative(mode, native_curve(source), *primals)
            assert_close(source.derivative(mode, fn, *primals), expected)
    assert_close(fn(*primals), expected[0])


@cells(EAGER, "Compiled bodies", to_target(JAX, TF, TORCH, pairs=PAIRS), fused="on request")
def test_compiled_bodies(source, target):
    if target is TORCH:
        target.module.compiler.reset()
    check_curve(source, wrap(source, target)(target.compile(lambda x, w: curve(target, x, w))))


@cells(EAGER, "Compiled bodies", to_target(TF), fused="on request")
def test_xla_bodies_with_control_flow(source, target):
    def body(x, w):
        step = lambda count, total: (count + 1, total + curve(TF, x, w) / 2)
        start = 0, TF.module.zeros_like(x)
        return TF.module.while_loop(lambda count, _: count < 2, step, start, maximum_iterations=2)[
            1
        ]

    check_curve(source, wrap(source, target)(TF.compile(body, jit_compile=True)))


@directions(from_source(TORCH, pairs=to_target(JAX, TF)), fused="on request")
def test_compiled_bodies_see_each_calls_other_arguments(source, target):
    def body(tree, scale, power, w):
        ((key, x),) = tree.items()
        return {key: x**power * scale * w * len(key)}, tree

    options = {"static_argnames": "power"} if target is JAX else {}
    wrapped = wrap(source, target)(target.compile(body, **options))
    cases = [
        ("a", 2.0, 1, W),
        ("a", 3.0, 1, W),
        ("a", 3.0, 2, W),
        ("a", 3.0, 2, X),
        ("bb", 3.0, 2, X),
    ]
    for key, scale, power, w in cases:
        call = lambda x: wrapped({key: x}, scale, power, target.array(w))[0][key]  # noqa: B023
        expected = power * X ** (power - 1) * scale * w * len(key)
        assert_close(source.grad(call, source.array(X)), expected)


@directions(to_target(TF))
@pytest.mark.parametrize("compiled", [False, True])
def test_a_backward_pass_sees_the_variables_that_its_call_saw(source, target, compiled):
    weight = TF.module.Variable(W)
    body = lambda x: x * x * weight
    wrapped = wrap(source, target)(TF.compile(body) if compiled else body)
    for factor in (1, 2):
        _, pullback = source.vjp(wrapped, source.array(X))
        weight.assign(2 * weight)
        assert_close(pullback(source.array([1, 1, 1])), [2 * X * W * factor])


@cells(EAGER, "Nested wraps, there and back")
def test_nested_wraps(source, target):
    inner = wrapped_curve(target, source)
    check_curve(source, wrap(source, target)(lambda x, w: 2 * inner(x, w) - curve(target, x, w)))


@directions(fused="on request")
def test_each_backward_pass_uses_its_own_cotangent(source, target):
    matrix = source.array([[1, 2], [3, 4], [5, 6]])
    product = wrap(source, target)(target.matvec)
    _, pullback = source.vjp(lambda x: product(matrix, x), source.array([1, 1]))
    seed, other = source.array([1, 0, -2]), source.array([0, 1, 0])
    found = [pullback(cotangent)[0] for cotangent in (seed, seed, other, seed)]
    assert_close(found, [[-9, -10], [-9, -10], [3, 4], [-9, -10]])
    assert_close(seed, [1, 0, -2])


@directions(fused="on request")
def test_calls_in_flight_keep_their_own_residuals(source, target):
    def chain(fn):
        return lambda x, w: fn(fn(x, w), x) + fn(w, w)

    primals = source.array(X), source.array(W)
    for mode in MODES:
        expected = source.derivative(mode, chain(native_curve(source)), *primals)
        actual = source.derivative(mode, chain(wrapped_curve(source, target)), *primals)
        assert_close(actual, expected)


NO_COMPLEX = Limit(
    "Dr.Jit has no tensors of this dtype.",
    "TypeError.*complex64",
    lambda target, **_: target is DRJIT,
)


@cells(
    EAGER,
    "Complex derivatives",
    from_source(TORCH, JAX, TF, pairs=PAIRS),
    limits=[NO_COMPLEX],
    fused="on request",
)
def test_complex_derivatives_follow_the_callers_convention(source, target):
    def parts(f):
        return f.module.math if f is TF else f.math

    def modulus(z):
        return parts(target).real(z * parts(target).conj(z))

    def mixed(f, z, x):
        return z * z * parts(f).conj(z) * f.cast(x, "complex64") * (2 - 1j), parts(f).imag(z) * x

    gradient = source.grad(wrap(source, target)(modulus), source.array(1 + 2j, "complex64"))
    assert_close(gradient, 2 - 4j if source is JAX else 2 + 4j)

    primals = source.array(X + 1j * W, "complex64"), source.array(W)
    wrapped = wrap(source, target)(functools.partial(mixed, target))
    for mode in MODES:
        expected = source.derivative(mode, functools.partial(mixed, source), *primals)
        assert_close(source.derivative(mode, wrapped, *primals), expected)


@cells(EAGER, "The target's custom derivative rules", mode=MODES, fused="always")
def test_custom_rules_of_the_target_are_honoured(source, target, mode):
    body = with_custom_rule(target, lambda x: x * x, lambda seed: 7 * seed)
    x = source.array(X)
    out, derivative = source.derivative(mode, wrap(source, target)(body), x)
    assert_close(out, X * X)
    assert_close(derivative if mode == "forward" else derivative[0], 7 * source.seeds(x))


@directions()
def test_no_gradient_is_computed_for_an_untracked_input(source, target):
    asked = []
    watched = with_custom_rule(target, lambda w: w * 1, lambda seed: asked.append(1) or seed)
    wrapped = wrap(source, target)(lambda x, w: x * watched(w))
    w = source.array(W)
    assert_close(source.grad(lambda x: wrapped(x, w), source.array(X)), W)
    assert not asked


@directions(fused="on request")
@pytest.mark.parametrize("mode", MODES)
def test_outputs_that_depend_on_no_input(source, target, mode):
    def body(f, x, unused):
        return 3 * x, f.array(W), f.stop_gradient(x)

    primals = source.array(X), source.array(W)
    expected = source.derivative(mode, functools.partial(body, source), *primals)
    wrapped = wrap(source, target)(functools.partial(body, target))
    assert_close(source.derivative(mode, wrapped, *primals), expected)


@directions(fused="on request")
def test_a_body_that_returns_its_argument(source, target):
    once, twice = wrap(source, target)(lambda x: x), wrap(source, target)(lambda x: (x, x))
    for _ in range(2):
        assert_close(source.grad(once, source.array(X)), [1, 1, 1])
        assert_close(source.grad(lambda x: sum(twice(x)), source.array(X)), [2, 2, 2])
        x, w = source.array(X), source.array(W)
        assert_close(source.jvp(twice, [x], [w]), [[X, X], [W, W]])


@cells(EAGER, "One run a call, with its random draws", mode=MODES)
def test_derivatives_use_the_primals_mask(source, target, mode):
    runs = []
    wrapped = wrap(source, target)(lambda x: runs.append(1) or dropout(target, x))
    x, masks = source.array(np.ones(64, "float32")), []
    for step in (1, 2):
        out, derivative = source.derivative(mode, wrapped, x)
        assert_same(derivative if mode == "forward" else derivative[0], out * source.seeds(x))
        assert len(runs) == step
        masks.append(source.numpy(out).tolist())
    assert masks[0] != masks[1]


@directions(to_target(TORCH))
def test_batch_norm_advances_once_a_step(source, target):
    norm, native = (TORCH.module.nn.BatchNorm1d(3).to(TORCH.device) for _ in range(2))
    wrapped = wrap(source, target)(norm)
    for step, mode in enumerate(["reverse", "forward", "reverse"]):
        batch = ramp(4, 3, start=step) ** 2
        expected = TORCH.derivative(mode, native, TORCH.array(batch))
        assert_close(source.derivative(mode, wrapped, source.array(batch)), expected)
    assert norm.num_batches_tracked == 3
    assert_close([norm.running_mean, norm.running_var], [native.running_mean, native.running_var])


def test_drjit_collects_the_gradient_of_a_captured_parameter():
    weight = TORCH.module.nn.Parameter(TORCH.array(2))
    wrapped = wrap(DRJIT, TORCH)(lambda x: x * weight)
    for expected in (6, 12):
        DRJIT.module.backward(DRJIT.sum(wrapped(DRJIT.array([1, 2, 3]))))
        assert_close(weight.grad, expected)


@directions(from_source(JAX, TF, pairs=to_target(TORCH)))
def test_captured_parameters_are_constants_to_jax_and_tf(source, target):
    weight = TORCH.module.nn.Parameter(TORCH.array(W))
    assert_close(source.grad(wrap(source, target)(lambda x: x * weight), source.array(X)), W)
    assert weight.grad is None


def test_a_captured_parameter_collects_through_nested_wraps():
    weight = TORCH.module.nn.Parameter(TORCH.array(2))
    wrapped = wrap(TORCH, DRJIT)(wrap(DRJIT, TORCH)(lambda x: x * weight))
    wrapped(TORCH.array([1, 2, 3]).requires_grad_()).sum().backward()
    assert_close(weight.grad, 6)
    wrapped(TORCH.array([1, 2, 3])).sum().backward()
    assert_close(weight.grad, 12)


def test_forward_mode_leaves_captured_parameters_alone():
    weight = TORCH.module.nn.Parameter(TORCH.array(W))
    wrapped = wrap(DRJIT, TORCH)(lambda x: x * weight)
    assert_close(DRJIT.jvp(wrapped, [DRJIT.array(X)], [DRJIT.array(X)]), [X * W, X * W])
    assert weight.grad is None
