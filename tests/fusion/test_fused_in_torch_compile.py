"""Fused JAX bodies under `torch.compile`."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax_bodies_for_torch import (
    RUNS_ALL,
    assert_as_jax,
    assert_halves,
    branched,
    flipped,
    fuse,
    halved,
    mixed,
    on_request,
    placed,
    recurrent,
    scanned,
    slow,
    tensor,
)
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import crossgrad as cg
from support import DEVICE

pytestmark = pytest.mark.usefixtures("fresh_dynamo", "quick_collections")
RATE = 2.0


class Options:
    def __init__(self, **values):
        vars(self).update(values)


def compiled(function, backend="aot_eager", fullgraph=True, **options):
    return torch.compile(lambda *a: function(*a), backend=backend, fullgraph=fullgraph, **options)


def recorded(graphs):
    """A backend that adds the names of each graph's operators to a list."""

    def record(graph, _):
        graphs.append([str(node.target) for node in graph.graph.nodes if callable(node.target)])
        return graph

    return aot_autograd(fw_compiler=record, partition_fn=min_cut_rematerialization_partition)


@pytest.mark.parametrize("body", [flipped, recurrent, *on_request(scanned, branched)])
def test_the_derivative_is_jaxs(body):
    step = compiled(fuse(body))
    for sign in 1, -1:
        x = (sign * tensor(2, 3).abs()).detach().requires_grad_()
        assert_as_jax(step, body, x, tensor(3, 3))


def test_a_loop_runs_as_long_as_the_data_says():
    assert_halves(compiled(fuse(halved)))


@pytest.mark.filterwarnings("ignore:.*boxed")
def test_the_graphs_hold_only_torchs_operators_and_one_forward_pass():
    graphs, table = [], np.cos(np.arange(9, dtype="float32")).reshape(3, 3)
    body = lambda x, w: jnp.tanh(jnp.tanh(2 * x @ w) @ table)
    assert_as_jax(compiled(fuse(body), recorded(graphs)), body, tensor(2, 3), tensor(3, 3))
    forward, backward = graphs
    assert not [name for name in forward + backward if not name.startswith(("aten.", "prims."))]
    assert (forward + backward).count("aten.mm.default") == 5


@slow
@pytest.mark.parametrize("body", [flipped, scanned, branched, recurrent])
def test_inductor(body):
    assert_as_jax(compiled(fuse(body), "inductor"), body, tensor(2, 3), tensor(3, 3))


@slow
def test_a_loop_in_inductor():
    assert_halves(compiled(fuse(halved), "inductor"))


@pytest.mark.parametrize("dynamic", [True, *on_request(None)])
def test_shapes_and_numbers_may_change(dynamic):
    function = fuse(lambda x, scale, *, power: x.reshape(-1)[power:] ** power * scale / len(x))
    step = compiled(lambda x, scale, n: function(x, scale, power=n), dynamic=dynamic)
    for rows, scale, power in (2, 1.5, 2), (3, 1.5, 2), (3, 2.5, 3), (4, 3.5, 3), (2, 1.5, 2):
        x = tensor(rows, 3, requires_grad=False)
        assert_close(step(x, scale, power), x.reshape(-1)[power:] ** power * scale / rows)


def test_trees():
    @dataclasses.dataclass
    class Pair:
        left: object
        right: object

    @fuse
    def body(pair, *, extra):
        return {"z": Pair(pair.left * extra["w"][0], "label"), "a": [pair.right + 1, None]}

    x, y = tensor(3), tensor(2)
    found = compiled(lambda x, y: body(Pair(x, y), extra={"w": [x.cos()]}))(x, y)
    assert list(found) == ["z", "a"] and found["z"].right == "label" and found["a"][1] is None
    assert_close([found["z"].left, found["a"][0]], [x * x.cos(), y + 1])


class Scaled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.rate, self.steps = torch.nn.Parameter(tensor(3)), 2.0, 0

    @fuse
    def product(self, x, weight):
        return x * weight * self.rate * (1 if self.training else -1)

    def forward(self, x):
        return self.product(x, self.weight)


def test_a_method_follows_its_module_and_is_not_traced_again_for_a_step():
    model, x, graphs = Scaled(), tensor(3, requires_grad=False), []
    step = compiled(model, lambda graph, _: graphs.append(graph) or graph)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        assert_close(y := step(x), 2 * x * model.weight)
        y.sum().backward()
        optimizer.step()
        model.steps += 1
    assert len(graphs) == 1
    model.rate = 3.0
    assert_close(step(x), 3 * x * model.weight)
    model.eval()
    assert_close(step(x), -3 * x * model.weight)


def test_nothing_that_the_body_reads_is_stale(monkeypatch):
    options, table, factor = Options(flag=False), np.ones(5000, "float32"), 1.0
    rates = {}

    def body(x):
        return x * factor * RATE * table[4321] * rates.get("extra", 1) * (5 if options.flag else 1)

    step, x = compiled(fuse(body), "eager"), tensor(3)
    assert_close(step(x), body(x))
    factor = 3.0
    assert_close(step(x), body(x))
    for change in (
        lambda: setattr(options, "flag", True),
        lambda: table.put(4321, 7),
        lambda: rates.update(extra=11),
        lambda: monkeypatch.setitem(globals(), "RATE", 13.0),
    ):
        change()
        assert_close(step(x), body(x))


def test_jaxs_settings_belong_to_the_signature():
    step, x = compiled(fuse(lambda x: x + jnp.ones(3, float)), "eager"), tensor(3)
    assert step(x).dtype == torch.float32
    with jax.enable_x64(True):
        assert step(x).dtype == torch.float64


def test_a_numpy_argument_is_never_stale():
    step, x, table = compiled(fuse(lambda x, t: x * t), "eager"), tensor(3), np.ones(3, "float32")
    for _ in range(2):
        table += 1
        assert_close(step(x, table), x * placed(table))


def test_the_body_sees_what_the_compiled_function_has_assigned():
    options = Options(rate=0.0)
    function = fuse(lambda x: x * options.rate)

    def twice(x, rate):
        options.rate = rate
        first = function(x)
        options.rate = 2 * rate
        return first + function(x)

    step, x = compiled(twice, "eager"), tensor(3)
    for rate in 1.0, 1.0, 2.0, 5.0:
        assert_close(step(x, rate), 3 * rate * x)


def test_a_tensor_of_the_graph_never_becomes_a_constant():
    options = Options(shift=None)
    function = fuse(lambda x: x + options.shift.numpy())

    def shifted(x):
        options.shift = x.detach() * 2
        return function(x)

    with pytest.raises(Exception, match="no argument of its own"):
        compiled(shifted)(tensor(3))


@pytest.mark.parametrize("fullgraph", [True, False])
def test_a_refusal_is_no_graph_break(fullgraph):
    step = compiled(fuse(lambda x: x if x.sum() > 0 else -x), fullgraph=fullgraph)
    with pytest.raises(cg.FusionError, match=r"(?s)cannot be fused.*x.sum\(\) > 0"):
        step(tensor(3))


def under_autocast(f, x, w):
    with torch.autocast(DEVICE, enabled=f is not OWN):
        return f(x, w)


AROUND = {
    "vmap of grad": lambda f, x, w: torch.vmap(torch.func.grad(lambda x: f(x, w).sum()))(x),
    "jvp": lambda f, x, w: torch.func.jvp(f, (x, w), (x.cos(), w.cos()))[1],
    "checkpoint": lambda f, x, w: checkpoint(lambda x: f(x, w), x, use_reentrant=False),
    "autocast": under_autocast,
}
OWN = mixed(torch)


@pytest.mark.parametrize("name", AROUND if RUNS_ALL else ["checkpoint"])
def test_transform_inside(name):
    x, w, function = tensor(2, 3), tensor(3, 3), fuse(mixed(jnp))
    results = compiled(AROUND[name])(function, x, w), AROUND[name](OWN, x, w)
    found, expected = ([y, *torch.autograd.grad(y, (x, w), y.detach().cos())] for y in results)
    assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_a_tensor_that_the_graph_edits_never_becomes_a_constant():
    scale = torch.ones(1)
    function = fuse(lambda x: x * scale.item())
    with pytest.raises(cg.FusionError, match="edits a tensor in its reach"):
        compiled(lambda x: (scale.mul_(2), function(x)))(tensor(3))
