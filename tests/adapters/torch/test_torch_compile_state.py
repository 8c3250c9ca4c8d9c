"""Python objects that a compiled function and a body share. Each program is also run eagerly."""

import collections
import dataclasses
import types

import jax
import numpy as np
import pytest
import torch

import crossgrad as cg
from support import assert_close, error_text, ramp

pytestmark = pytest.mark.usefixtures("fresh_dynamo", "quick_collections")
to_numpy = cg.wrap("torch", "numpy")
RATE = 1.0


@dataclasses.dataclass
class Options:
    rate: float = 1.0


class Slotted:
    __slots__ = ("rate",)


class Table(dict):
    pass


class Gate(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.child = torch.nn.Identity()

    @to_numpy
    def forward(self, x):
        return x * (2 if self.child.training else 3)


def outcomes(make, steps=3, **options):
    """What some steps give eagerly, and compiled. `make` returns a step and a view of the state."""
    found = []
    for compiler in (lambda fn: fn, lambda fn: torch.compile(fn, backend="eager", **options)):
        step, state = make()
        step = compiler(step)
        found.append(
            [(step(torch.tensor(ramp(3)), 2.0 + n).tolist(), state()) for n in range(steps)]
        )
    return found


def accessors(kind):
    """Functions that read and assign a rate that is kept in this way."""
    rate, options, slotted = 1.0, Options(), Slotted()
    holder = types.ModuleType("holder")
    table = {"dict": {"kept": []}, "subclass": Table(), "ordered": collections.OrderedDict()}
    rates, slotted.rate, holder.options = [1.0], 1.0, options
    outer = Options(Options())

    def set_cell(value):
        nonlocal rate
        rate = value

    def set_global(value):
        global RATE
        RATE = value

    def set_entry(value):
        entries["rate"] = value

    def set_item(value):
        rates[0] = value

    def set_through(value):
        outer.rate = options
        options.rate = value

    entries = table.get(kind)
    return {
        "dataclass": (lambda: options.rate, lambda value: setattr(options, "rate", value)),
        "slot": (lambda: slotted.rate, lambda value: setattr(slotted, "rate", value)),
        "cell": (lambda: rate, set_cell),
        "global": (lambda: RATE, set_global),
        "list": (lambda: rates[0], set_item),
        "new object": (lambda: outer.rate.rate, lambda x: setattr(outer, "rate", Options(x))),
        "other object": (lambda: outer.rate.rate, set_through),
    }.get(kind, (lambda: entries["rate"], set_entry))


KINDS = [
    "dataclass",
    "slot",
    "cell",
    "global",
    "list",
    "dict",
    "subclass",
    "ordered",
    "new object",
    "other object",
]


@pytest.mark.parametrize("kind", KINDS)
def test_each_call_sees_what_was_assigned_before_it(kind):
    def make():
        read, assign = accessors(kind)
        body = to_numpy(lambda x: x * read() + 1)

        def step(x, rate):
            for value in (rate, 5.0):
                assign(value)
                x = body(x)
            assign(-1.0)
            return x

        return step, read

    eager, compiled = outcomes(make, fullgraph=True)
    assert compiled == eager


def test_an_argument_is_current_and_what_changes_between_steps_stays_live():
    options, bias = Options(), Options(0.0)
    body = cg.wrap("torch", "jax")(lambda x, options, bias: x * x * options.rate + bias.rate)

    @torch.compile(fullgraph=True, backend="aot_eager")
    def step(x):
        options.rate = 3.0
        y = body(x, options, bias)
        options.rate = 5.0
        return body(y, options, bias)

    for bias.rate in (0.0, 1.0):
        x, seed = torch.tensor(ramp(3), requires_grad=True), torch.tensor([1.0, -2, 0.5])
        results = step(x), 5 * (3 * x * x + bias.rate) ** 2 + bias.rate
        assert_close(*([out, torch.autograd.grad(out, x, seed)[0]] for out in results))


def test_training_flags():
    def make():
        gate = Gate()

        def step(x, _):
            first = gate(x)
            gate.eval()
            second = gate(x + 1)
            gate.train()
            return first * second

        return step, lambda: gate.child.training

    eager, compiled = outcomes(make, fullgraph=True)
    assert compiled == eager


def test_a_tensor_that_the_body_does_not_read_may_be_assigned():
    gate = Gate()

    def step(x):
        gate.latest, gate.hook = x * 2, lambda: None
        return gate(x.detach()) + x

    x = torch.tensor(ramp(3), requires_grad=True)
    assert_close(torch.compile(step, fullgraph=True, backend="eager")(x), 3 * ramp(3))
    assert_close(gate.latest, 2 * ramp(3))


def test_a_constant_tensor_in_an_object_that_the_graph_makes():
    body = to_numpy(lambda x, slotted: x * slotted.rate.numpy())

    def step(x):
        slotted = Slotted()
        slotted.rate = torch.full((1,), 2.0)
        return body(x, slotted)

    compiled = torch.compile(step, fullgraph=True, backend="eager")
    assert_close(compiled(torch.tensor(ramp(3))), 2 * ramp(3))


def counter_program(use):
    def make():
        count, log = Options(0), []

        @to_numpy
        def advance(x, count):
            count.rate += 1
            log.append(1)
            return x * count.rate

        def step(x, _):
            if use == "reset":
                count.rate = 10
            x = x * count.rate if use == "before" else x
            y = advance(advance(x, count), count)
            return y * count.rate if use == "after" else y * len(log) if use == "log" else y

        return step, lambda: (count.rate, len(log))

    return make


@pytest.mark.parametrize("use", ["nowhere", "before"])
def test_a_bodys_own_state_stays_in_one_graph(use):
    eager, compiled = outcomes(counter_program(use), fullgraph=True)
    assert compiled == eager


@pytest.mark.parametrize("use", ["after", "reset", "log"])
def test_state_that_both_sides_use_breaks_the_graph(use):
    with pytest.raises(torch._dynamo.exc.Unsupported) as caught:
        outcomes(counter_program(use), fullgraph=True)
    assert "advance: the body changes" in error_text(caught.value)
    eager, compiled = outcomes(counter_program(use))
    assert compiled == eager


@pytest.mark.parametrize("fullgraph", [False, True])
def test_changes_to_a_container_argument_reach_the_caller(fullgraph):
    @to_numpy
    def noting(x, log, options):
        log.append(len(log))
        return x * options.pop("rate")

    def make():
        log = []

        def step(x, rate):
            options = {"rate": rate, "other": 1}
            return noting(x, log, options) * len(options) * len(log)

        return step, lambda: list(log)

    eager, compiled = outcomes(make, fullgraph=fullgraph)
    assert compiled == eager


def test_a_numpy_argument_that_the_body_fills():
    @cg.wrap("torch", "jax")
    def filling(x, total):
        total += 1
        return x * 2

    def make():
        total = np.zeros(2)
        return lambda x, _: filling(x, total), total.tolist

    eager, compiled = outcomes(make)
    assert compiled == eager


def test_a_change_that_the_trace_did_not_show_is_an_error():
    @to_numpy
    def reporting(x, report):
        if x.max() > 100:
            report["overflow"] = True
        return x

    fn = torch.compile(lambda x, report: reporting(x, report), backend="eager")
    fn(torch.ones(2), {})
    with pytest.raises(RuntimeError, match="reporting: the body changed"):
        fn(torch.full((2,), 1e3), {})


@dataclasses.dataclass(frozen=True)
class Mesh:
    position: object
    speed: object
    free: np.ndarray


jax.tree_util.register_pytree_node(
    Mesh,
    lambda mesh: ((mesh.speed, mesh.position), tuple(mesh.free.tolist())),
    lambda free, arrays: Mesh(arrays[1], arrays[0], np.array(free)),
)


def test_a_registered_dataclass_keeps_its_order_and_its_static_arrays():
    @cg.wrap("torch", "jax")
    @jax.jit
    def advance(mesh):
        pull = mesh.position[np.flatnonzero(mesh.free)]
        return Mesh(mesh.position + mesh.speed, mesh.speed * pull.sum(), mesh.free), pull

    def twice(mesh):
        mesh, pull = advance(advance(mesh)[0])
        return mesh, pull

    compiled = torch.compile(twice, fullgraph=True, backend="aot_eager")
    for free in [0, 1, 1], [0, 1, 1], [1, 0, 0]:
        x, found = torch.tensor(ramp(3), requires_grad=True), []
        for fn in compiled, twice:
            mesh, pull = fn(Mesh(x, x.cos(), np.array(free)))
            assert mesh.free.tolist() == free
            gradient = torch.autograd.grad(mesh.speed, x, torch.tensor([1.0, -2, 0.5]))
            found.append([mesh.position, mesh.speed, pull, gradient])
        assert_close(*found)


def wrapper(is_declared):
    return cg.wrap("torch", "numpy", out=cg.Spec((3,), "float32") if is_declared else None)


@pytest.mark.parametrize("is_declared", [False, True])
def test_what_nothing_reads_after_the_call_may_change_in_any_way(is_declared):
    @wrapper(is_declared)
    def scribbling(x, log, options):
        log.append(float(x.sum()))
        options.rate = x * options.rate
        return options.rate + len(log)

    def step(x, rate):
        log = [0]
        return scribbling(x * rate, log, Options(3.0))

    eager, compiled = outcomes(lambda: (step, list), fullgraph=True)
    assert compiled == eager


@pytest.mark.parametrize("holder", ["local", "closure", "attribute", "stack", "other list"])
@pytest.mark.parametrize("is_declared", [False, True])
def test_a_list_that_the_graph_makes_and_reads_again(holder, is_declared):
    noting = wrapper(is_declared)(lambda x, log: log.append(2) or x)

    def through_closure(x):
        log = []
        count = lambda: len(log)
        return noting(x, log) * count()

    def through_attribute(x):
        options = Options([])
        return noting(x, options.rate) * len(options.rate)

    step = {
        "local": lambda x: noting(x, log := []) * len(log),
        "closure": through_closure,
        "attribute": through_attribute,
        "stack": lambda x: x * len(((log := []), noting(x, log))[0]),
        "other list": lambda x: noting(x, (logs := [[]])[0]) * len(logs[0]),
    }[holder]
    compiled = torch.compile(step, backend="eager", fullgraph=not is_declared)
    assert_close(compiled(torch.tensor(ramp(3))), ramp(3))


READS = {
    "length": len,
    "presence": lambda state: "seen" in state,
    "default": lambda state: state.get("seen", 0),
    "values": lambda state: sum(state.values()),
    "other key": lambda state: state["rate"],
}


@pytest.mark.parametrize("read", READS)
def test_a_key_that_the_body_adds(read):
    def make():
        state, look = {"rate": 3}, READS[read]
        body = to_numpy(lambda x: x * state.setdefault("seen", 2))
        return lambda x, _: body(x) * look(state), lambda: dict(state)

    eager, compiled = outcomes(make, 2, fullgraph=read == "other key")
    assert compiled == eager


def test_a_cache_argument_that_misses_only_at_a_later_size():
    cache = {3: 3.0, 4: 4.0}
    body = to_numpy(lambda x, cache: x * cache.setdefault(len(x), float(len(x))))
    fn = torch.compile(lambda x: body(x, cache), backend="eager")
    for size in 3, 4, 5:
        assert_close(fn(torch.tensor(ramp(size))), size * ramp(size))
    assert list(cache) == [3, 4, 5]


ASSIGNED = {
    "function": (lambda x: lambda: 2, lambda value: value()),
    "functions": (lambda x: [lambda: 2], lambda value: value[0]()),
    "object with a function": (lambda x: Options(lambda: 2), lambda value: value.rate()),
    "set": (lambda x: {1, 2}, len),
    "tracked tensor": (lambda x: x * 2, len),
}


@pytest.mark.parametrize("kind", ASSIGNED)
@pytest.mark.parametrize("is_declared", [False, True])
def test_a_value_that_no_graph_can_pass_on_breaks_the_graph(kind, is_declared):
    (make, read), options = ASSIGNED[kind], Options()
    body = wrapper(is_declared)(lambda x: x * read(options.rate))

    def step(x):
        options.rate = make(x)
        return body(x.detach())

    x = torch.tensor(ramp(3), requires_grad=True)
    assert_close(torch.compile(step, backend="eager")(x), ramp(3) * read(make(x)))


@pytest.mark.parametrize("is_read", [False, True])
def test_a_dict_with_tensors_for_keys(is_read):
    seen = {}
    body = to_numpy((lambda x: x * len(seen)) if is_read else (lambda x: x * 1))

    def step(x):
        seen[x] = 1
        return body(x)

    compiled = torch.compile(step, backend="eager", fullgraph=not is_read)
    assert_close(compiled(torch.tensor(ramp(3))), ramp(3))


def test_a_declared_body_keeps_its_counts():
    def make():
        counts, options = {"calls": 0}, Options(0)

        @wrapper(True)
        def counting(x, counts):
            counts["calls"] += 1
            return x * counts["calls"]

        @wrapper(True)
        def advancing(x):
            options.rate += 1
            return x

        return lambda x, _: advancing(counting(x, counts)) * options.rate, lambda: dict(counts)

    eager, compiled = outcomes(make)
    assert compiled == eager
