"""Finding a compiled call's shapes sees the real call's circumstances, and leaves no trace."""

import functools
import itertools
import random
import weakref

import numpy as np
import pytest
from cells import COMPILED_PAIRS, directions, from_source, to_target

import crossgrad as cg
from support import DRJIT, JAX, PUBLIC_ONLY, TF, TORCH, assert_close, error_text, ramp, run_script

pytestmark = pytest.mark.usefixtures("fresh_dynamo", "quick_collections")
X = ramp(4)
TRACING = from_source(*{source for source, _ in COMPILED_PAIRS} - {TORCH}, pairs=COMPILED_PAIRS)
FROM_JAX = from_source(JAX, pairs=COMPILED_PAIRS)
SHARED = {}


def compiled(source, fn):
    return source.compile(lambda *arrays: fn(*arrays))


class Slotted:
    __slots__ = ("first",)


def caches(name):
    """Ways for a body to keep the first value that it is given."""
    entries, items, slotted, cell = {}, [], Slotted(), None

    class Holder:
        first = None

    holder, weak = Holder(), weakref.WeakKeyDictionary()

    def in_attribute(x, owner=holder):
        if owner.first is None:
            owner.first = x
        return owner.first

    def in_list(x):
        items.append(x)
        return items[0]

    def in_slot(x):
        slotted.first = getattr(slotted, "first", x)
        return slotted.first

    def in_cell(x):
        nonlocal cell
        cell = x if cell is None else cell
        return cell

    return [
        in_attribute,
        functools.partial(in_attribute, owner=type("Class", (), {"first": None})),
        in_list,
        in_slot,
        in_cell,
        lambda x: entries.setdefault("first", x),
        lambda x: weak.setdefault(holder, x),
        lambda x: SHARED.setdefault(name, x),
    ]


@directions(COMPILED_PAIRS)
def test_a_body_caches_its_first_real_argument(source, target):
    keepers = caches(f"{source}{target}")
    wrapped = cg.wrap(source.name, target.name)(lambda x: [x * keep(x + 1) for keep in keepers])
    step = compiled(source, wrapped)
    for x in X, 2 * X:
        assert_close(step(source.array(x)), [x * (X + 1)] * len(keepers))
    SHARED.clear()


@pytest.mark.parametrize("size", [2, 1 << 18])
@directions(FROM_JAX)
def test_captured_arrays_and_generators_advance_once_a_step(source, target, size):
    total, generators = np.zeros(size), [np.random.default_rng(5), random.Random(5)]
    twins = [np.random.default_rng(5), random.Random(5)]

    def body(x):
        total[0] += 1
        return x * float(total[0] + generators[0].random() + generators[1].random())

    step = compiled(source, cg.wrap(source.name, target.name)(body))
    for count in 1, 2:
        assert_close(step(source.array(X)), X * (count + twins[0].random() + twins[1].random()))


@directions(TRACING)
def test_a_constant_argument_decides_a_shape(source, target):
    def repeated(x, counts):
        return x[: int(target.numpy(counts).max())] * 2

    wrapped, counts = cg.wrap(source.name, target.name)(repeated), np.array([1, 3], "int32")
    assert_close(source.compile(lambda x: wrapped(x, counts))(source.array(X)), 2 * X[:3])


@directions(to_target(TORCH, JAX, TF, pairs=FROM_JAX))
def test_a_body_that_can_be_traced_is_never_given_invented_values(source, target):
    if target is TORCH and PUBLIC_ONLY:
        raise NotImplementedError("Fake tensors are private and missing or switched off.")
    real = itertools.count()

    def body(x):
        try:
            values = target.numpy(x)
        except Exception:
            return x * 2
        assert values.tolist() == X.tolist()
        next(real)
        return x * 2

    assert_close(compiled(source, cg.wrap(source.name, target.name)(body))(source.array(X)), 2 * X)
    assert next(real) == 1


def test_a_torch_body_that_refuses_most_matrices_needs_no_out():
    import torch

    matrix = np.array([[4.0, 1.0], [1.0, 3.0]], "float32")
    factor = cg.wrap("jax", "torch")(lambda a: torch.linalg.cholesky(a - 2 * torch.eye(2).to(a)))
    if not PUBLIC_ONLY:
        expected = np.linalg.cholesky(matrix - 2 * np.eye(2))
        assert_close(JAX.compile(factor)(JAX.array(matrix)), expected)


@directions([*to_target(TORCH, pairs=COMPILED_PAIRS), (DRJIT, TORCH)])
def test_a_torch_body_takes_its_own_gradient_in_every_call(source, target):
    import torch

    def force(x):
        x = x if x.requires_grad else x.requires_grad_()
        return torch.autograd.grad((x.sin() * x.flip(0)).sum(), x, create_graph=True)[0]

    wrapped, x = cg.wrap(source.name, "torch")(force), source.array(X)
    value, (gradient,) = TORCH.derivative("reverse", force, TORCH.array(X))
    for fn in wrapped, compiled(source, wrapped):
        assert_close(fn(x), value)
        assert_close(source.derivative("reverse", fn, x)[1][0], gradient)


@directions(FROM_JAX)
def test_an_object_that_the_body_fills_has_no_value_while_tracing(source, target):
    class Cache:
        def __init__(self, keys):
            self.keys = keys

    report = {"size": "stale"}

    @cg.wrap(source.name, target.name)
    def model(x):
        report["size"] = x.shape[0]
        return {"y": x * 2, "cache": Cache(x + 1), "report": report}

    x = source.array(X)
    assert_close(source.compile(lambda x: model(x)["y"])(x), 2 * X)
    report["size"] = "stale"
    for name, read in (
        ("cache", lambda cache: cache.keys),
        ("report", lambda report: report["size"]),
    ):
        with pytest.raises(TypeError) as caught:
            source.compile(lambda x: read(model(x)[name]))(x)  # noqa: B023
        assert f'model: result["{name}"]' in error_text(caught.value)


@pytest.mark.parametrize("rebinds", [False, True])
def test_a_torch_layer_initialises_itself_from_the_first_real_batch(rebinds):
    import torch

    scale, is_ready = torch.nn.Parameter(TORCH.array(X * 0), False), TORCH.array(0, "int32")

    def layer(x):
        if not is_ready.item():
            scale.data = x.clone() if rebinds else scale.data.copy_(x)
            is_ready.fill_(1)
        return scale * x

    step = JAX.compile(cg.wrap("jax", "torch")(layer))
    assert_close([step(JAX.array(X)), step(JAX.array(X + 1)), scale], [X * X, X * (X + 1), X])


@pytest.mark.filterwarnings("ignore::crossgrad.ConstantWeightWarning")
def test_a_lazy_torch_module_is_built_by_the_first_real_call():
    import torch

    def result(prepare):
        torch.manual_seed(0)
        layer = torch.nn.LazyLinear(3, device=TORCH.device)
        return prepare(cg.wrap("jax", "torch")(layer))(JAX.array(X))

    assert_close(result(JAX.compile), result(lambda fn: fn))


@pytest.mark.filterwarnings("ignore::crossgrad.ConstantWeightWarning")
@directions(to_target(TF, pairs=FROM_JAX))
def test_a_keras_layer_that_a_trace_builds_stays_built(source, target):
    import keras

    plain, traced = keras.layers.Dense(3), keras.layers.Dense(3)
    for body in (lambda x: plain(x[None])), TF.compile(lambda x: traced(x[None])):
        wrapped = cg.wrap(source.name, "tf")(body)
        assert_close(compiled(source, wrapped)(source.array(X)), wrapped(source.array(X)))


def test_torch_bodies_are_traced_on_threads_that_end():
    script = """
        import threading, jax, torch, crossgrad as cg

        def step():
            sine = jax.jit(cg.wrap("jax", "torch")(lambda x: x.sin()))
            print(float(sine(0.0)))

        for _ in range(3):
            thread = threading.Thread(target=step)
            thread.start()
            thread.join()
        step()
    """
    assert run_script(script).split() == ["0.0"] * 4
