"""`gradcheck` in each framework, on native functions."""

import numpy as np
import pytest

import crossgrad as cg
from support import DRJIT, FRAMEWORKS, JAX, MODES, TF, TORCH

each_framework = pytest.mark.parametrize("f", FRAMEWORKS, ids=str)
each_but_drjit = pytest.mark.parametrize("f", [f for f in FRAMEWORKS if f is not DRJIT], ids=str)
VALUES = [0.3, -1.1, 0.8]


def skew(f, x, factor):
    """The value of `x`, with `factor` times its derivative."""
    fixed = f.stop_gradient(x)
    return fixed + (x - fixed) * factor


def mix(f, x):
    return f.sin(x) * f.sum(x * x)


NOTICED = {"float64": 1.001, "float32": 1.05, "float16": 1.25, "bfloat16": 2.0}
"""A factor by which a derivative must not be wrong, for each dtype."""


@pytest.mark.parametrize(
    ("f", "dtype"),
    [(f, dtype) for f in FRAMEWORKS for dtype in NOTICED if dtype in f.dtypes],
    ids=str,
)
def test_each_dtype_passes_when_right_and_fails_when_wrong(f, dtype, x64):
    x = f.array(VALUES, dtype)
    report = cg.gradcheck(lambda x: mix(f, x), x)
    assert (report.framework, report.order, report.modes) == (f.name, 1, ("forward", "reverse"))
    for mode in MODES:
        with pytest.raises(cg.GradcheckError, match=f"{mode} mode gives"):
            cg.gradcheck(lambda x: mix(f, skew(f, x, NOTICED[dtype])), x, modes=(mode,))


@each_framework
@pytest.mark.parametrize("mode", MODES)
def test_large_inputs(f, mode):
    x = f.array(np.linspace(-2, 3, 2000), "float32")
    cg.gradcheck(lambda x: f.sin(x) * x, x, modes=(mode,))
    with pytest.raises(cg.GradcheckError, match=r"out at \[(\d+)\] .* args\[0\] at \[\1\]"):
        cg.gradcheck(lambda x: skew(f, f.sin(x) * x, 1.05), x, modes=(mode,))


@each_framework
def test_a_missing_derivative_fails(f):
    for mode in MODES:
        with pytest.raises(cg.GradcheckError, match=f"{mode} mode gives 0, but .* give 2"):
            cg.gradcheck(lambda x: f.stop_gradient(x * 2), f.array([1.0]), modes=(mode,))


@each_framework
def test_trees_with_other_leaves(f):
    def fn(tree, indices, label, scale):
        assert (label, scale, tree["none"]) == ("label", 2.0, None)
        x = tree["x"][0]
        y = f.take(x, indices) * tree["scalar"] * scale
        return {"y": y, "again": (y, x, tree["empty"]), "indices": indices, "label": label}

    tree = {
        "x": [f.array(VALUES)],
        "scalar": f.array(1.5),
        "unused": f.array([1.0]),
        "empty": f.array(np.zeros((0, 2)), "float32"),
        "none": None,
    }
    report = cg.gradcheck(fn, tree, f.array([2, 0, 2], "int32"), "label", 2.0)
    assert set(report.resolution) == {'args[0]["x"][0]', 'args[0]["scalar"]'}


@each_but_drjit
@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_complex_functions_need_not_be_holomorphic(f, dtype, x64):
    conj = f.module.math.conj if f is TF else f.math.conj
    z = f.array([1 + 2j, -0.5 + 0.25j], dtype)
    cg.gradcheck(lambda z: (f.sin(z) * conj(z), abs(z)), z)

    def conjugated_rule(z):
        fixed = f.stop_gradient(z)
        return fixed + conj(z - fixed)

    for mode in MODES:
        with pytest.raises(cg.GradcheckError, match=r"\(imaginary part\) is wrong: .* gives -1,"):
            cg.gradcheck(conjugated_rule, z, modes=(mode,))


def forget_tf_forward_traces():
    """Traces that earlier tests left can spoil TF's own nested accumulators: see its page."""
    from tensorflow.python.eager import forwardprop

    forwardprop._TRACE_COUNT.clear()
    forwardprop._jvp_function_cache.clear()


@each_but_drjit
@pytest.mark.parametrize("modes", [("forward",), ("reverse",), ("forward", "reverse")], ids=str)
def test_second_order(f, modes, x64):
    if f is TF:
        forget_tf_forward_traces()

    def wrongly_bent(x):
        offset = x - f.stop_gradient(x)
        return x * x + 0.001 * offset * offset

    x = f.array(VALUES[:2], "float64")
    cg.gradcheck(lambda x: mix(f, x), x, order=2, modes=modes)
    cg.gradcheck(wrongly_bent, x, modes=modes)
    with pytest.raises(cg.GradcheckError, match=f"at order 2, over {modes[0]} mode"):
        cg.gradcheck(wrongly_bent, x, order=2, modes=modes)


def test_drjit_has_no_second_order():
    with pytest.raises(NotImplementedError, match="order=1"):
        cg.gradcheck(DRJIT.sin, DRJIT.array(VALUES), order=2)


def test_drjit_arrays_that_are_not_tensors():
    dr, types = DRJIT.module, DRJIT.types
    point = types.Array3f([1, 2], [3, 4], [5, 6])
    report = cg.gradcheck(lambda p, s: (dr.normalize(p) * s, dr.norm(p)), point, types.Float(2))
    assert set(report.resolution) == {"args[0]", "args[1]"}


def test_torch_callers_arrays_and_gradients_are_left_alone():
    torch = TORCH.module
    x, weight = (torch.nn.Parameter(TORCH.array(VALUES)) for _ in range(2))
    counts = TORCH.array([1, 2, 3], "int64")
    x.grad = torch.ones_like(x)
    for context in torch.enable_grad, torch.no_grad, torch.inference_mode:
        with context():
            cg.gradcheck(lambda x, counts: x.sin_() * counts.add_(1) * weight, x, counts)
    assert torch.equal(x, TORCH.array(VALUES))
    assert (counts.tolist(), x.grad.tolist(), weight.grad) == ([1, 2, 3], [1, 1, 1], None)


def test_drjit_callers_arrays_and_gradients_are_left_alone():
    dr = DRJIT.module
    x, weight = DRJIT.types.Float(1, 2), DRJIT.types.Float(3, 4)
    dr.enable_grad(x, weight)
    dr.set_grad(x, 7)
    dr.set_grad(weight, 7)

    def fn(x):
        x *= x
        return x * weight, weight

    cg.gradcheck(fn, x)
    assert [list(value) for value in (x, dr.grad(x), dr.grad(weight))] == [[1, 2], [7, 7], [7, 7]]


def test_tf_variables_are_arguments():
    variable = TF.module.Variable(VALUES)
    assert "args[0]" in cg.gradcheck(TF.sin, variable).resolution
    np.testing.assert_array_equal(variable, np.float32(VALUES))


def test_a_mode_that_the_function_lacks_is_explained():
    jax = JAX.module
    double = jax.custom_vjp(lambda x: 2 * x)
    double.defvjp(lambda x: (2 * x, None), lambda _, cotangent: (2 * cotangent,))
    with pytest.raises(TypeError, match=r'modes=\("reverse",\) skips it'):
        cg.gradcheck(double, JAX.array(VALUES))
    assert cg.gradcheck(double, JAX.array(VALUES), modes=("reverse",)).modes == ("reverse",)


def test_jax_keys_pass_through():
    jax = JAX.module
    noisy = lambda key, x: x * jax.random.normal(key, x.shape)
    assert list(cg.gradcheck(noisy, jax.random.key(0), JAX.array(VALUES)).resolution) == ["args[1]"]


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (ValueError, "order must be 1 or 2", lambda x: cg.gradcheck(abs, x, order=3)),
        (ValueError, "modes must hold", lambda x: cg.gradcheck(abs, x, modes=("backward",))),
        (ValueError, "modes must hold", lambda x: cg.gradcheck(abs, x, modes=())),
        (TypeError, "no argument can have", lambda x: cg.gradcheck(abs, x.long())),
        (TypeError, "no argument can have", lambda x: cg.gradcheck(abs, 1.0)),
        (TypeError, "result holds no floating", lambda x: cg.gradcheck(lambda x: x > 0, x)),
        (TypeError, r"args\[1\] is from jax", lambda x: cg.gradcheck(max, x, JAX.array(1.0))),
        (TypeError, "too coarse", lambda x: cg.gradcheck(abs, TORCH.cast(x, "float8_e5m2"))),
        (cg.GradcheckError, "no result is finite", lambda x: cg.gradcheck(lambda x: x / 0, x)),
    ],
)
def test_bad_input(error, message, call):
    with pytest.raises(error, match=message):
        call(TORCH.array(VALUES))
