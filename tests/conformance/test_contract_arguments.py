"""Any nesting of arguments and results crosses, and the wrapper looks like the function."""

import collections
import dataclasses
import inspect

import pytest
from bodies import W, X, scaling_rules, wrap
from cells import ALL_PAIRS, cells, directions, from_source, to_target

import crossgrad as cg
from support import (
    DRJIT,
    FRAMEWORKS,
    JAX,
    MODES,
    PAIRS,
    TF,
    TORCH,
    assert_close,
    assert_same,
    ramp,
    run_script,
)

EAGER = "Eager calls"
Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Frozen:
    value: object
    label: str = "label"


class Box:
    def __init__(self, value):
        self.value = value


@cells(EAGER, "Nested arguments, keywords and methods", mode=MODES, fused="on request")
def test_trees_keep_their_structure(source, target, mode):
    token = object()

    class Model:
        @wrap(source, target)
        def apply(self, tree, *, scale):
            assert self is model
            assert list(tree) == ["w", "b", "rest"]
            (pair, frozen), (text, nothing, same, unused) = tree["b"], tree["rest"]
            assert (type(tree["b"]), type(tree["rest"])) == (list, tuple)
            assert (text, nothing, same, frozen.label) == ("text", None, token, "mine")
            assert target.owns(unused)
            total = tree["w"] * scale + 5 * pair.left + pair.right * frozen.value
            return {"z": Pair(total, [token, 7]), "a": Frozen(tree["w"] * pair.left, text)}

    def call(w, left, value, unused):
        inner = [Pair(left, 11), Frozen(value, "mine")]
        out = model.apply({"w": w, "b": inner, "rest": ("text", None, token, unused)}, scale=2)
        assert list(out) == ["z", "a"]
        assert (out["z"].right, out["a"].label) == ([token, 7], "text")
        return out["z"].left, out["a"].value

    def native(w, left, value, unused):
        return 2 * w + 5 * left + 11 * value, w * left

    model = Model()
    primals = [source.array(values) for values in (X, W, X * W, -X)]
    assert_close(source.derivative(mode, call, *primals), source.derivative(mode, native, *primals))


@directions(fused="on request")
def test_keywords_in_any_order(source, target):
    @wrap(source, target)
    def combine(a, b, offset=1):
        return 2 * a + 5 * b + offset

    one, zero = source.array([1]), source.array([0])
    for call in (
        lambda a, b: combine(b=b, a=a),
        lambda a, b: combine(a=a, b=b),
        lambda a, b: combine(a, offset=1, b=b),
    ):
        out, pullback = source.vjp(call, source.array([3]), source.array([4]))
        assert_close([out, pullback(one)], [[27], ([2], [5])])
        assert_close(source.jvp(call, [source.array([3]), source.array([4])], [zero, one])[1], [5])


@directions(fused="on request")
def test_other_results_arrive_in_forward_mode(source, target):
    def call(x):
        number, text, tripled = wrap(source, target)(lambda x: (4, "four", 3 * x))(x)
        assert (number, text) == (4, "four")
        return tripled

    assert_close(source.jvp(call, [source.array(X)], [source.array(W)]), [3 * X, 3 * W])


@directions(ALL_PAIRS, fused="on request")
def test_shapes_statics_and_result_trees_change_between_calls(source, target):
    @wrap(source, target)
    def scale(x, factor):
        return [x * factor] if factor == 1 else {"y": x * factor, "factor": factor}

    for shape, factor in [((3,), 2), ((2, 3), 2), ((3,), 3), ((3,), 3.0)]:
        out = scale(source.array(ramp(*shape)), factor)
        assert_close(out["y"], ramp(*shape) * factor)
        assert out["factor"] is factor
    assert_close(scale(source.array(X), 1), [X])


@directions(ALL_PAIRS, fused="on request")
def test_calls_with_no_array_on_one_side(source, target):
    assert wrap(source, target)(lambda x: None)(source.array(X)) is None
    made = wrap(source, target)(lambda size: target.array(ramp(size)))(3)
    assert source.owns(made)
    assert_same(made, X)


def register_box(f):
    """A new container type that only `f` knows."""
    cls = type("Registered", (Box,), {})
    flatten, rebuild = lambda box: ([box.value], None), lambda children: cls(*children)
    if f is JAX:
        f.module.tree_util.register_pytree_node(cls, flatten, lambda _, parts: rebuild(parts))
    elif f is TORCH:
        f.module.utils._pytree.register_pytree_node(cls, flatten, lambda parts, _: rebuild(parts))
    elif f is TF:
        cls.__tf_flatten__ = lambda box: (None, (box.value,))
        cls.__tf_unflatten__ = classmethod(lambda cls, _, parts: cls(*parts))
    else:
        cls.__init__ = lambda box, value=None: Box.__init__(box, value)
        cls.DRJIT_STRUCT = {"value": DRJIT.types.TensorXf}
    return cls


@cells(EAGER, "Either side's registered containers", side=["source", "target"], fused="on request")
def test_registered_containers(source, target, side):
    cls = register_box(source if side == "source" else target)
    square = wrap(source, target)(lambda box: cls(box.value * box.value))

    def call(x):
        out = square(cls(x))
        assert type(out) is cls
        return out.value

    assert_close(source.grad(call, source.array(X)), 2 * X)


@directions()
def test_dict_subclasses_keep_their_type(source, target):
    double = wrap(source, target)(lambda tree: tree)
    ordered = collections.OrderedDict(b=source.array(X), a=source.array(W))
    default = collections.defaultdict(list, {2: source.array(X), "mixed keys": None})
    out = double([ordered, default])
    assert [(type(part), list(part)) for part in out] == [
        (collections.OrderedDict, ["b", "a"]),
        (collections.defaultdict, [2, "mixed keys"]),
    ]
    assert out[1].default_factory is list
    assert_same([out[0]["a"], out[1][2]], [W, X])


@directions(from_source(TORCH, pairs=PAIRS), fused="on request")
def test_a_parameter_beside_a_plain_tensor(source, target):
    w, b = TORCH.module.nn.Parameter(TORCH.array(W)), TORCH.array(X).requires_grad_()
    wrap(source, target)(lambda p: p["w"] * p["w"] + 3 * p["b"])({"w": w, "b": b}).sum().backward()
    assert_close([w.grad, b.grad], [2 * W, [3, 3, 3]])


@directions(from_source(TF, pairs=PAIRS), fused="on request")
def test_tf_and_keras_variables_are_arrays(source, target):
    variables = [TF.module.Variable(W), TF.module.keras.Variable(X)]
    with TF.module.GradientTape() as tape:
        out = wrap(source, target)(lambda w, x: w * x)(*variables)
    assert_close(tape.gradient(out, variables), [X, W])


@directions(from_source(DRJIT, pairs=PAIRS))
def test_drjit_arrays_cross_as_tensors(source, target):
    dr, types = DRJIT.module, DRJIT.types
    flat, nested = types.Float(1, 2), types.Array3f([1, 2], [3, 4], [5, 6])
    dr.enable_grad(flat, nested)

    @wrap(source, target)
    def body(flat, nested):
        assert (tuple(flat.shape), tuple(nested.shape)) == ((2,), (3, 2))
        return target.matvec(nested, flat)

    dr.backward(body(flat, nested) * DRJIT.array([1, 0, -2]))
    assert (type(flat.grad), type(nested.grad)) == (types.Float, types.Array3f)
    assert_close([flat.grad, nested.grad], [[-9, -10], [[1, 2], [0, 0], [-2, -4]]])


@directions(to_target(DRJIT))
def test_a_drjit_body_returns_flat_and_nested_arrays(source, target):
    @wrap(source, target)
    def body(x):
        x = x.array
        return {"flat": 3 * x, "nested": DRJIT.types.Array3f(x, 2 * x, 3 * x)}

    def total(x):
        out = body(x)
        assert (tuple(out["flat"].shape), tuple(out["nested"].shape)) == ((2,), (3, 2))
        return source.sum(out["flat"]) + source.sum(out["nested"])

    x = source.array([1, 2])
    assert_close(source.grad(total, x), [9, 9])
    assert_close(source.jvp(total, [x], [source.array([1, -3])]), [27, -18])


@directions(fused="on request")
def test_the_targets_own_arrays_pass_untouched(source, target):
    w = target.array(W)

    @wrap(source, target)
    def body(x, given):
        assert given is w
        return x * given

    assert_close(source.grad(lambda x: body(x, w), source.array(X)), W)


@directions(from_source(JAX, TF, pairs=PAIRS), fused="on request")
def test_numpy_arrays_count_as_arrays_of_jax_and_tf(source, target):
    @wrap(source, target)
    def body(x, w):
        assert target.owns(w)
        return x * w

    assert_close(source.grad(lambda x: body(x, W), source.array(X)), W)


def test_the_wrapper_looks_like_the_function():
    def simulate(state, dt: float = 0.1, *, steps=3):
        """Advances the state."""

    wrapped = cg.wrap(source="torch", target="jax")(simulate)
    for name in ("__name__", "__qualname__", "__doc__", "__module__"):
        assert getattr(wrapped, name) == getattr(simulate, name)
    assert inspect.signature(wrapped) == inspect.signature(simulate)
    assert inspect.getfullargspec(wrapped) == inspect.getfullargspec(simulate)


def test_class_and_static_methods():
    class Model:
        factor = 3

        @classmethod
        @cg.wrap("torch", "jax")
        def scaled(cls, x):
            return cls.factor * x

        @staticmethod
        @cg.wrap("torch", "jax")
        def squared(x):
            return x * x

    x = TORCH.array(X)
    assert_close([Model.scaled(x), Model().scaled(x), Model().squared(x)], [3 * X, 3 * X, X * X])


@directions(ALL_PAIRS)
def test_frameworks_go_by_name_or_module(source, target):
    def body(x):
        assert target.owns(x)
        return 2 * x

    for decorate in (
        cg.wrap(source.module, target.module),
        cg.wrap(target=target.module_name, source=source.module_name),
    ):
        assert_close(source.numpy(decorate(body)(source.array(X))), 2 * X)


@pytest.mark.parametrize("target", dict.fromkeys(target for _, target in ALL_PAIRS), ids=str)
def test_each_call_infers_its_source(target):
    triple = cg.wrap(target=target.name, **scaling_rules(target, 3))(lambda tree: 3 * tree)
    for source in FRAMEWORKS:
        assert source.owns(triple(source.array(X)))
        assert_close(source.grad(triple, source.array(X)), [3, 3, 3])


@pytest.mark.parametrize("f", FRAMEWORKS, ids=str)
def test_equal_frameworks_give_the_function_itself(f):
    assert cg.wrap(f.name, f.module)(f.sin) == f.sin
    assert cg.wrap(f.module_name, f.name)(ramp) is ramp


def test_importing_crossgrad_imports_no_framework():
    script = """
        import sys
        import crossgrad
        print(*sys.modules)
    """
    modules = set(run_script(script).split())
    assert "crossgrad._core" in modules
    assert not modules & {"torch", "jax", "tensorflow", "drjit", "numpy", "cupy", "warp", "keras"}
    assert not modules & {"autograd", "pytensor"}


def test_a_user_dict_is_a_container():
    double = wrap(TORCH, JAX)(lambda batch: collections.UserDict(y=2 * batch["x"]))
    result = double(collections.UserDict(x=TORCH.array(X)))
    assert type(result) is collections.UserDict and TORCH.owns(result["y"])
    assert_close(result["y"], 2 * X)
