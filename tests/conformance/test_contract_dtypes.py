"""Dtypes are kept wherever both sides have them, and refused otherwise."""

import warnings

import bodies
import numpy as np
import pytest
from bodies import W, X, refused, wrap
from cells import ALL_PAIRS, Limit, cells, directions, from_source, to_target

import crossgrad as cg
from support import CUPY, DRJIT, JAX, MODES, PAIRS, TORCH, assert_close, assert_same, error_text
from support.drivers import FLOAT8, INTEGERS, numpy_dtype

DTYPES = "Dtypes"
GROUPS = {
    "bool, 8-, 32- and 64-bit integers": ["bool", *(name for name in INTEGERS if "16" not in name)],
    "float16, float32, float64": ["float16", "float32", "float64"],
    "16-bit integers": ["int16", "uint16"],
    "complex64, complex128": ["complex64", "complex128"],
    "bfloat16": ["bfloat16"],
    "float8 (e4m3fn, e5m2)": FLOAT8,
}


def lacks(framework, reason):
    def applies(source, target, group):
        return framework in (source, target) and GROUPS[group][0] not in framework.dtypes

    return Limit(reason, f"TypeError.*echo.*dtype.*{framework}", applies)


LACKING = [
    Limit(
        "torch cannot compute with float8.",
        r"FusionError.*float8.*wider type",
        lambda source, group, **_: (
            bodies.ROUTE == "fused" and source is TORCH and "float8" in group
        ),
    ),
    lacks(DRJIT, "Dr.Jit has no tensors of this dtype."),
    lacks(CUPY, "CuPy has no arrays of this dtype."),
]


def extremes(dtype):
    """Values that a detour through another dtype would change."""
    if dtype in INTEGERS:
        return np.array([np.iinfo(dtype).min, 1, np.iinfo(dtype).max], dtype)
    values = np.array([0, 1 + 2**-40, -1 / 3])
    return (values * (1 - 2j) if "complex" in dtype else values).astype(numpy_dtype(dtype))


@cells(DTYPES, "{group}", ALL_PAIRS, group=GROUPS, limits=LACKING, fused="on request")
def test_dtypes_are_kept(source, target, group, x64):
    if group[0] not in (*source.dtypes, *target.dtypes):
        pytest.skip("Neither side can make such an array.")
    for dtype in group:
        values = extremes(dtype)

        @wrap(source, target)
        def echo(x, values=values):
            # A traced body has no values to look at, so it hands them back.
            if x is not None and bodies.ROUTE == "fused":
                return [x, target.array(values)]
            if x is not None:
                assert_same(target.numpy(x), values)
            return [target.array(values)]

        # Where the source lacks the dtype, it is the result that must be refused.
        for out in echo(source.array(values) if dtype in source.dtypes else None):
            assert_same(source.numpy(out), values)


@directions(fused="on request")
@pytest.mark.parametrize("mode", MODES)
def test_a_mask_beside_data_of_each_precision(source, target, mode, x64):
    keep = np.array([True, False, True])
    mask = source.array(keep)
    wrapped = wrap(source, target)(lambda x, mask: target.where(mask, x + x, x - x))
    for dtype in ("float16", "bfloat16", "float64"):
        if dtype in source.dtypes and dtype in target.dtypes:
            x = source.array(X, dtype)
            out, derivative = source.derivative(mode, lambda x: wrapped(x, mask), x)
            doubled = lambda array: source.numpy(array + array) * keep
            assert_same(out, doubled(x))
            assert_same(
                derivative if mode == "forward" else derivative[0], doubled(source.seeds(x))
            )


@directions(fused="on request")
@pytest.mark.parametrize("mode", MODES)
def test_integers_travel_beside_tracked_floats(source, target, mode):
    indices = source.array([2, 0, 2], "int32")
    wrapped = wrap(source, target)(lambda x, at: (at + at, target.take(x, at), x > 0.4))

    def call(x):
        doubled, taken, mask = wrapped(x, indices)
        assert_same([doubled, mask], [np.int32([4, 0, 4]), X > 0.4])
        return taken

    x = source.array(X)
    expected = source.derivative(mode, lambda x: source.take(x, indices), x)
    assert_close(source.derivative(mode, call, x), expected)


@directions(fused="on request")
def test_a_gradient_has_its_inputs_dtype(source, target):
    narrow = wrap(source, target)(lambda x: target.cast(2 * x, "float16"))
    assert_same(source.grad(narrow, source.array(X)), np.float32([2, 2, 2]))


WITH_JAX = [pair for pair in ALL_PAIRS if JAX in pair]


@directions(WITH_JAX)
@pytest.mark.parametrize(
    "value", [np.float64(1 + 2**-40), np.int64(2**40), np.uint64(2**32)], ids=str
)
def test_64_bit_data_is_never_rounded_in_silence(source, target, value):
    values = np.array([value])
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            if source is JAX:
                out = wrap(source, target)(lambda x: target.array(values))(JAX.array(X))
            else:
                out = wrap(source, target)(lambda x: x)(source.array(values))
    except Exception as error:
        assert "jax_enable_x64" in error_text(error)
    else:
        assert_same(out, values)


@directions(from_source(JAX))
@pytest.mark.parametrize("value", [1 + 2**-40, 2**40])
def test_64_bit_numpy_arguments_are_never_rounded_in_silence(source, target, value):
    with pytest.warns(match=r"args\[0\].*jax_enable_x64"):
        wrap(source, target)(lambda x: x)(np.array([value]))


@directions(to_target(JAX), fused="on request")
def test_int64_labels_that_fit_just_work(source, target):
    labels = source.array([2, 0, 2], "int64")
    pick = wrap(source, target)(lambda x, labels: x[labels] * labels)
    assert_close(source.grad(lambda x: pick(x, labels), source.array(X)), [0, 0, 4])


@directions(from_source(JAX), fused="on request")
def test_int64_results_that_fit_just_work(source, target):
    out = wrap(source, target)(lambda x: target.array([2, -1], "int64"))(JAX.array(X))
    assert_same(out, np.int32([2, -1]))


@directions(to_target(JAX), fused="on request")
def test_64_bit_mode_is_read_on_each_call(source, target):
    wrapped = wrap(source, target)(JAX.compile(lambda x: x * x))
    x = source.array(W, "float64")
    with JAX.module.enable_x64(True):
        out, pullback = source.vjp(wrapped, x)
    # The backward pass sees the setting that its call saw.
    assert_same(pullback(source.array([1, 1, 1], "float64")), [2 * W.astype("float64")])
    assert_same(out, W.astype("float64") ** 2)
    error, leaf = (cg.FusionError, "float64") if bodies.ROUTE == "fused" else (TypeError, "args[0]")
    with refused(error, "jax_enable_x64", leaf):
        wrapped(x)


@directions(from_source(TORCH, pairs=PAIRS))
def test_a_dtype_that_only_torch_has(source, target):
    @wrap(source, target)
    def body(tree):
        return tree

    halves = TORCH.array([1, 2], "float16").view(TORCH.module.complex32)
    with refused(TypeError, "body", 'args[0]["z"]'):
        body({"z": halves})
