"""Second and third derivatives, in any mix of modes, equal native ones."""

import functools

import pytest
from bodies import W, X, curve, dropout, native_curve, wrap, wrapped_curve
from cells import ALL_PAIRS, COMPILED_PAIRS, FIRST_ORDER, cells, directions, from_source

from support import DRJIT, JAX, PAIRS, TF, TORCH, assert_close, ramp

SECTION = "Higher orders"
NESTING = [pair for pair in ALL_PAIRS if pair[0] is not DRJIT]
CAPABLE = [pair for pair in PAIRS if DRJIT not in pair]
SECOND = ["reverse over reverse", "forward over reverse", "reverse over forward"]
SECOND += ["forward over forward"]
THIRD = ["reverse over reverse over reverse", "forward over reverse over forward"]


def differentiate(f, modes, fn):
    """Nests one derivative per mode. Each seed depends on `x`, and so is differentiated too."""

    def once(mode, fn):
        def derivative(x):
            if mode == "reverse":
                return (f.module.func.vjp if f is TORCH else f.vjp)(fn, x)[1](f.cos(x))[0]
            return (f.module.func.jvp if f is TORCH else f.jvp)(fn, (x,), (f.cos(x),))[1]

        return derivative

    for mode in reversed(modes.split(" over ")):
        fn = once(mode, fn)
    return fn


def run(f, modes, fn, compiler=lambda fn: fn):
    w = f.array(W)
    return compiler(differentiate(f, modes, lambda x: fn(x, w)))(f.array(X))


@functools.cache
def native(modes):
    return run(TORCH, modes, native_curve(TORCH))


@cells(
    SECTION,
    "Second, in any mix of modes",
    NESTING,
    modes=SECOND,
    limits=FIRST_ORDER,
    fused="on request",
)
def test_second_order(source, target, modes):
    assert_close(run(source, modes, wrapped_curve(source, target)), native(modes))


@cells(
    SECTION, "Third, in mixed modes", NESTING, modes=THIRD, limits=FIRST_ORDER, fused="on request"
)
def test_third_order(source, target, modes):
    assert_close(run(source, modes, wrapped_curve(source, target)), native(modes))


@cells(
    SECTION,
    "Second and third, compiled",
    from_source(JAX, TF),
    modes=[SECOND[1], THIRD[0]],
    limits=FIRST_ORDER,
    fused="on request",
)
def test_compiled_higher_orders(source, target, modes):
    assert_close(run(source, modes, wrapped_curve(source, target), source.compile), native(modes))


@directions(
    [pair for pair in COMPILED_PAIRS if str(pair[0]) == "xla" and pair[1] in (TORCH, JAX)],
    fused="on request",
)
def test_second_order_with_xla(source, target):
    actual = run(source, SECOND[0], wrapped_curve(source, target), source.compile)
    assert_close(actual, native(SECOND[0]))


@directions([pair for pair in CAPABLE if pair[1] is not TORCH], fused="on request")
def test_second_order_of_a_compiled_body(source, target):
    wrapped = wrap(source, target)(target.compile(lambda x, w: curve(target, x, w)))
    for modes in SECOND[:2]:
        assert_close(run(source, modes, wrapped), native(modes))


@directions(CAPABLE)
def test_second_order_through_nested_wraps(source, target):
    wrapped = wrap(source, target)(wrapped_curve(target, source))
    assert_close(run(source, SECOND[0], wrapped), native(SECOND[0]))


@directions(CAPABLE, fused="on request")
def test_second_order_of_a_linear_body_is_zero(source, target):
    wrapped = wrap(source, target)(lambda x, w: x * w)
    assert_close(run(source, SECOND[0], wrapped), run(TORCH, SECOND[0], lambda x, w: x * w))


@directions([pair for pair in CAPABLE if pair[1] is not JAX])
def test_second_derivatives_use_the_primals_mask(source, target):
    masks = []

    @wrap(source, target)
    def noisy_cube(x):
        masks.append(dropout(target, target.array(ramp(64, start=1, step=0))))
        return masks[-1] * x * x * x

    x = ramp(64, step=0.01)
    actual = differentiate(source, SECOND[0], noisy_cube)(source.array(x))
    (mask,) = map(TORCH.array, map(target.numpy, masks))
    assert_close(actual, differentiate(TORCH, SECOND[0], lambda x: mask * x**3)(TORCH.array(x)))


@directions(CAPABLE, fused="on request")
def test_complex_second_order(source, target):
    def body(f, z):
        return z * z * (f.module.math if f is TF else f.math).conj(z)

    z = source.array(X + 1j * W, "complex64")
    for modes in SECOND[:3]:
        expected = differentiate(source, modes, lambda z: body(source, z))(z)
        wrapped = wrap(source, target)(lambda z: body(target, z))
        assert_close(differentiate(source, modes, wrapped)(z), expected)


@directions(CAPABLE, fused="on request")
@pytest.mark.parametrize("modes", SECOND[:3])
def test_mixed_partial_derivatives(source, target, modes):
    """The outer derivative is for an input that the inner one does not track."""
    outer, inner = modes.split(" over ")

    def mixed(f, fn):
        slope = lambda w: differentiate(f, inner, lambda x: fn(x, w))(f.array(X))
        return differentiate(f, outer, slope)(f.array(W))

    assert_close(mixed(source, wrapped_curve(source, target)), mixed(TORCH, native_curve(TORCH)))


@directions(CAPABLE, fused="always")
def test_a_stopped_gradient_stays_stopped_at_second_order(source, target):
    body = lambda f, x, w: curve(f, x, w) * f.stop_gradient(x)
    actual = run(source, SECOND[0], wrap(source, target)(functools.partial(body, target)))
    assert_close(actual, run(TORCH, SECOND[0], functools.partial(body, TORCH)))
