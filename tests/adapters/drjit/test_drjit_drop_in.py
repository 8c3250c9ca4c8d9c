"""The same programs on `drjit.wrap` and on `cg.wrap`: equal types, values and derivatives."""

import drjit as dr
import numpy as np
import pytest
import torch
from torch.autograd import forward_ad

import crossgrad as cg
import support
from support import DRJIT, FRAMEWORKS, JAX, TF, TORCH, assert_close, dlpack

T = DRJIT.types
HAS_TF = hasattr(T.Float, "tf") and TF in FRAMEWORKS
TARGETS = [TORCH, JAX, *([TF] if HAS_TF else [])]


def ramp(*shape, **options):
    """Aligned, since `drjit.wrap` makes TensorFlow abort otherwise."""
    return dlpack.aligned(support.ramp(*shape, **options))


def agree(program):
    """Runs `program(wrap)` with each decorator. It returns a list of arrays."""
    expected, actual = program(dr.wrap), program(cg.wrap)
    assert [type(array) for array in actual] == [type(array) for array in expected]
    assert_close(actual, expected)


def seed(array):
    return type(array)(ramp(*array.shape, start=1.0, step=-0.37, dtype=array.numpy().dtype))


def differentiate(mode, fn, *xs):
    dr.enable_grad(xs)
    out = fn(*xs)
    if mode == "reverse":
        dr.set_grad(out, seed(out))
        return [out, *dr.backward_to(xs)]
    for x in xs:
        dr.set_grad(x, seed(x))
    return [out, dr.forward_to(out)]


ARRAYS = {
    "Float": lambda: T.Float(ramp(4)),
    "Float16": lambda: T.Float16(ramp(4, dtype="float16")),
    "Array3f": lambda: T.Array3f(ramp(3, 4)),
    "ArrayXf": lambda: T.ArrayXf(ramp(2, 4)),
    "Matrix2f": lambda: T.Matrix2f(ramp(2, 2, 4)),
    "Quaternion4f": lambda: T.Quaternion4f(ramp(4, 2)),
    "TensorXf": lambda: T.TensorXf(ramp(2, 3)),
}


@pytest.mark.parametrize("mode", ["reverse", "forward"])
@pytest.mark.parametrize("kind", ARRAYS)
@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_flat_and_nested_arguments(target, kind, mode):
    def body(x):
        return x * x * x[0]

    agree(lambda wrap: differentiate(mode, wrap("drjit", target.name)(body), ARRAYS[kind]()))


@pytest.mark.parametrize("mode", ["reverse", "forward"])
def test_double_precision_and_modules_as_names(mode):
    def program(wrap):
        cube = wrap(source=dr, target=torch)(lambda x: x.flip(0) * x**2)
        return differentiate(mode, cube, T.Float64(ramp(4, dtype="float64") + 2.0**-40))

    agree(program)


@pytest.mark.parametrize("mode", ["reverse", "forward"])
def test_integers_masks_scalars_and_objects_beside_floats(mode):
    class Options:
        shift = 0.5

    def body(x, index, mask, options, *, scale):
        return torch.where(mask, x[index] * x, x + options.shift) * scale

    def program(wrap):
        fn = wrap("drjit", "torch")(body)
        index, mask = T.Int(2, 0, 1), T.Bool(True, False, True)
        return differentiate(
            mode, lambda x: fn(x, index, mask, Options(), scale=3.0), T.Float(ramp(3))
        )

    agree(program)


class Pair:
    DRJIT_STRUCT = {"left": T.Float, "right": T.Array2f}  # noqa: RUF012


@pytest.mark.parametrize("mode", ["reverse", "forward"])
def test_structs_in_and_out(mode):
    def body(tree):
        out = Pair()
        out.left = tree["pair"][0].left * tree["pair"][0].right[1]
        out.right = tree["pair"][0].right * 2
        return out

    def program(wrap):
        def fn(left, right):
            pair = Pair()
            pair.left, pair.right = left, right
            out = wrap("drjit", "torch")(body)({"pair": [pair]})
            assert type(out) is Pair
            return out.right * out.left[None, :]

        return differentiate(mode, fn, T.Float(ramp(3)), T.Array2f(ramp(2, 3)))

    agree(program)


def test_scalar_backend_and_untracked_types():
    def program(wrap):
        double = wrap("drjit", "torch")(lambda x: x * 2)
        plain = dr.detached_t(T.Float)
        return [double(plain(1, 2)), double(dr.scalar.TensorXf([[1, 2]])), double(T.Int(4, 5))]

    agree(program)


@dr.syntax
def sum_of_sines(counts, x):
    left, angle, total = T.Int(counts.array), x.array, dr.zeros(T.Float, len(x))
    while dr.hint(left > 0, max_iterations=-1):
        total += dr.sin(angle * T.Float(left))
        left -= 1
    return total


@pytest.mark.parametrize("mode", ["reverse", "forward"])
def test_torch_calls_a_symbolic_loop(mode):
    def program(wrap):
        fn, counts = wrap("torch", "drjit")(sum_of_sines), TORCH.array([0, 1, 3], "int32")
        x = TORCH.array(ramp(3)).requires_grad_()
        if mode == "forward":
            with forward_ad.dual_level():
                dual = forward_ad.make_dual(x, TORCH.array([1, -2, 3]))
                return list(forward_ad.unpack_dual(fn(counts, dual)))
        out = fn(counts, x)
        out.backward(TORCH.array([1, -2, 3]))
        return [out, x.grad]

    agree(program)


@pytest.mark.parametrize("source", [TORCH, *([TF] if HAS_TF else [])], ids=str)
def test_results_of_every_kind_become_tensors(source):
    def body(x):
        flat = x.array
        return 3 * flat, T.Array3f(flat, 2 * flat, flat * flat), x * x

    def program(wrap):
        outs, pullback = source.vjp(wrap(source.name, "drjit")(body), source.array(ramp(4)))
        return [*outs, *pullback(tuple(source.array(ramp(*out.shape)) for out in outs))]

    agree(program)


def test_a_captured_parameter_collects():
    def program(wrap):
        weight = torch.nn.Parameter(TORCH.array([2.0, 3.0]))
        x = T.Float(4, 5)
        found = differentiate("reverse", wrap("drjit", "torch")(lambda x: x * weight), x)
        return [*found, weight.grad]

    agree(program)


@pytest.mark.parametrize("wrap", [dr.wrap, cg.wrap], ids=["drjit", "crossgrad"])
def test_exceptions_arrive_as_the_cause_of_a_runtime_error(wrap):
    def body(x):
        raise KeyError("absent")

    with pytest.raises(RuntimeError) as raised:
        wrap("drjit", "torch")(body)(T.Float(np.ones(2, "float32")))
    assert type(raised.value.__cause__) is KeyError
