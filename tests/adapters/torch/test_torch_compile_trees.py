"""What a wrapped call may take and return under `torch.compile(fullgraph=True)`."""

import collections
import dataclasses
import enum
import functools
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import crossgrad as cg
from support import assert_close, error_text, ramp, run_script

pytestmark = pytest.mark.usefixtures("fresh_dynamo", "quick_collections")
to_jax = cg.wrap("torch", "jax")
Pair = collections.namedtuple("Pair", "left right")


def leaf(*shape):
    return torch.tensor(ramp(*shape), requires_grad=True)


def compile_counting(fn, **options):
    counter = CompileCounterWithBackend("aot_eager")
    return torch.compile(fn, fullgraph=True, backend=counter, **options), counter


def check(fn, *args, compiled=None):
    """The compiled value and gradient of `fn(x, *args)` equal the eager ones."""
    x, seed = leaf(3), torch.tensor([1.0, -2.0, 0.5])
    results = []
    for each in (compiled or compile_counting(fn)[0], fn):
        out = each(x, *args)
        results.append([out, torch.autograd.grad(out, x, seed)[0]])
    assert_close(*results)


@dataclasses.dataclass
class State:
    x: object
    label: str = "state"


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: object


@jax.tree_util.register_pytree_node_class
class Registered:
    def __init__(self, x):
        self.x = x

    def tree_flatten(self):
        return [self.x], None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(*children)


class Plain:
    def __init__(self, scale):
        self.scale = scale

    def times(self, x):
        return x * self.scale


class Mode(enum.Enum):
    FAST = 2


CONTAINERS = {
    "nested": (lambda x: {"b": [(x, None)], 3: "text"}, lambda tree: tree["b"][0][0]),
    "namedtuple": (lambda x: Pair(x, 1), lambda tree: tree.left),
    "OrderedDict": (lambda x: collections.OrderedDict(z=x, a=1), lambda tree: tree["z"]),
    "defaultdict": (lambda x: collections.defaultdict(list, {"z": x}), lambda tree: tree["z"]),
    "dataclass": (State, lambda tree: tree.x),
    "frozen": (Frozen, lambda tree: tree.x),
    "registered": (Registered, lambda tree: tree.x),
}


@pytest.mark.parametrize("kind", CONTAINERS)
def test_containers_cross_both_ways(kind):
    pack, unpack = CONTAINERS[kind]
    body = to_jax(lambda tree: pack(jnp.cumsum(jnp.sin(unpack(tree)))))
    check(lambda x: unpack(body(pack(x.cos()))))

    compiled, counter = compile_counting(lambda tree: body(tree=tree))
    for _ in range(2):
        out = compiled(pack(leaf(3)))
        assert type(out) is type(pack(0))
        assert_close(unpack(out), np.cumsum(np.sin(ramp(3))))
    assert counter.frame_count == 1


def scaler(scale):
    return lambda x: x * scale


LEAVES = {
    "string": (lambda x, s: x * len(s), "ab", "abc"),
    "enum": (lambda x, mode: x * getattr(mode, "value", 5), Mode.FAST, None),
    "slice": (lambda x, at: x * x[at].sum(), slice(0, 1), slice(1, None)),
    "object": (lambda x, plain: x * plain.scale, Plain(2), Plain(3)),
    "dataclass": (lambda x, state: x * state.x, State(2), State(3)),
    "closure": (lambda x, fn: fn(x), scaler(2), scaler(3)),
    "method": (lambda x, fn: fn(x), Plain(2).times, Plain(3).times),
    "partial": (lambda x, fn: fn(x), *(functools.partial(jnp.multiply, n) for n in (2, 3))),
    "jax function": (lambda x, fn: fn(x), jnp.sin, jax.nn.softplus),
    "jax array": (lambda x, w: x * w, jnp.arange(3.0), jnp.ones(3)),
    "numpy array": (lambda x, w: x * w.copy()[::-1], ramp(3), ramp(3, start=2)),
}


@pytest.mark.parametrize("kind", LEAVES)
def test_another_leaf_never_meets_a_stale_graph(kind):
    body, *values = LEAVES[kind]
    wrapped = to_jax(body)
    fn = lambda x, value: wrapped(x, value)
    compiled, counter = compile_counting(fn)
    for value in values * 2:
        check(fn, value, compiled=compiled)
    assert counter.frame_count <= 2


def test_objects_made_inside_the_graph():
    body = to_jax(lambda x, plain, state: x * plain.scale + state.x)
    check(lambda x: body(x, Plain(3), State(2)))


@pytest.mark.parametrize("values", [[2, 3, 4, 5, 6], [0.5, 0.25, 1 + 2**-40, -3.0]], ids=str)
def test_numbers_that_change_do_not_recompile(values):
    seen = []
    body = to_jax(lambda x, number: seen.append(number) or jnp.sin(x * number))
    compiled, counter = compile_counting(lambda x, number: body(x, number))
    for number in values:
        assert_close(compiled(leaf(3), number), np.sin(ramp(3) * number))
        assert (seen[-1], type(seen[-1])) == (number, type(number))
    assert counter.frame_count == 2


def test_numbers_that_set_the_result():
    body = to_jax(lambda x, n, scale: (jnp.tile(x, n), jnp.zeros(int(4 * scale))))
    compiled, _ = compile_counting(lambda *args: body(*args))
    for n, scale in [(2, 1.0), (3, 2.0), (5, 2.0), (4, 3.0)]:
        assert_close(compiled(leaf(3), n, scale), [np.tile(ramp(3), n), np.zeros(int(4 * scale))])


class Layer(torch.nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.scale, self.weight = scale, torch.nn.Parameter(torch.tensor(ramp(3)))

    @cg.wrap(target="jax")
    def kernel(self, x, weight):
        return jnp.cumsum(x * weight) * self.scale

    def forward(self, x):
        return self.kernel(x, self.weight)


def test_methods_see_their_own_instance_and_let_it_go():
    for scale in (2, 3):
        layer = Layer(scale)
        torch.compile(layer, fullgraph=True, backend="aot_eager")(leaf(3)).sum().backward()
        assert_close(layer.weight.grad, scale * ramp(3) * [3, 2, 1])
    reference = weakref.ref(layer)
    del layer
    torch._dynamo.reset()
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("holder", [torch.nn.Module, lambda: Plain(1)], ids=["module", "object"])
def test_a_wrapper_as_an_attribute_of_an_instance(holder):
    owner = holder()
    owner.kernel = to_jax(jnp.cumsum)
    check(lambda x: owner.kernel(x))


def test_the_wrapper_itself_compiles():
    for body in (jnp.sin, jnp.cumsum):
        check(to_jax(body))


def test_a_result_leaf_that_changes_is_an_error():
    steps = iter(range(100))

    @to_jax
    def counted(x):
        return x, next(steps)

    with pytest.raises(ValueError, match="counted: .* leaf other than an array"):
        compile_counting(lambda x: counted(x))[0](leaf(3))


def test_what_cannot_be_traced_runs_outside_the_graph_or_says_why():
    @to_jax
    def above_half(x):
        if x.max() != x[2] or x[2] < 0.6 or x[2] > 0.7:
            raise ValueError("made-up data")
        return x[x > 0.4]

    def step(x):
        loss = (above_half(x * 1) * 2).sum()
        loss.backward()
        return loss

    x = leaf(3)
    assert_close(torch.compile(step, backend="aot_eager")(x), 2 * ramp(3)[1:].sum())
    assert_close(x.grad, [0, 2, 2])
    with pytest.raises(torch._dynamo.exc.Unsupported) as caught:
        compile_counting(lambda x: above_half(x))[0](x)
    assert all(word in error_text(caught.value) for word in ("above_half", "made-up data", "out="))


def test_wrapping_before_torch_is_imported():
    run_script("""
        import crossgrad as cg

        @cg.wrap(target="numpy", vjp=lambda args, out, cotangent: (3 * cotangent,))
        def triple(x):
            return 3 * x

        import torch

        torch._dynamo.config.error_on_recompile = True
        step = torch.compile(lambda x: triple(x).sum(), fullgraph=True, backend="aot_eager")
        x = torch.ones(2, requires_grad=True)
        step(x).backward()
        import wave
        step(x).backward()
        assert x.grad.tolist() == [6, 6]
    """)
