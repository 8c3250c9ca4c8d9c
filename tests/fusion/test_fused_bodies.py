"""A fused torch body is what torch makes of it, or raises `FusionError`."""

import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from fused_bodies import (
    BODIES,
    WEIGHTS,
    X,
    clipped,
    fuse,
    orders_in_jax,
    orders_in_torch,
    sine_once,
)

import crossgrad as cg
from support import DEVICE, assert_close, assert_same, ramp


@pytest.mark.parametrize("name", BODIES)
def test_every_mode_and_order_is_torchs(name):
    orders = orders_in_jax(fuse(BODIES[name]))
    assert_close(jax.jit(lambda x: [f(x) for f in orders])(X), orders_in_torch(BODIES[name]))


def test_cond_is_the_branch_that_it_takes():
    def branches(x):
        # The second has no finite gradient here.
        return lambda y: y.cumsum(0) * x, lambda y: (y * x - 9).sqrt()

    orders = orders_in_jax(fuse(lambda x: torch.cond(x.sum() > 0, *branches(x), (x,))))
    expected = orders_in_torch(lambda x: branches(x)[0](x))
    assert_close(jax.jit(lambda x: [f(x) for f in orders])(X), expected)


@pytest.mark.parametrize("rule", [clipped, sine_once], ids=["clipped", "once_differentiable"])
def test_a_backward_pass_without_a_transpose_gives_only_the_gradient(rule):
    body = lambda x: rule(x) ** 3 * x.cumsum(0)
    _, gradient, jacobian, hessian = map(jax.jit, orders_in_jax(fuse(body)))
    x = torch.tensor(X, requires_grad=True)
    assert_close(gradient(X), torch.autograd.grad(body(x), x, torch.tensor(WEIGHTS))[0])
    for derivative in jacobian, hessian:
        with pytest.raises(NotImplementedError, match="autograd.Function"):
            derivative(X)


GENERATOR, COUNT, TRAINED = (
    np.random.default_rng(0),
    torch.zeros(()),
    torch.ones(4).requires_grad_(),
)


def branch(x):
    y = x + 1
    return y if y.sum() > 0 else -y  # here


def swallowed_branch(x):
    try:
        scale = 2.0 if x.sum() > 0 else 3.0  # here
    except Exception:
        scale = 1.0
    return x * scale


def mask(x):
    return x[x > 0].sum()  # here


def through_numpy(x):
    return torch.from_numpy(np.sin(x.detach().numpy()))  # here


def new_data(x):
    y = x * 1
    y.data = y.data * 2  # here
    return y * x


def numpy_draw(x):
    y = x + 1
    noise = GENERATOR.random()  # here
    return y + noise


def python_draw(x):
    return x + random.random()  # here


def torch_draw(x):
    return F.dropout(x, 0.5)  # here


def captured_write(x):
    return x * COUNT.add_(1)  # here


def captured_weight(x):
    return x * TRAINED  # here


def wide_product(x):
    return (x.long() + 70000) ** 2  # here


def subnormal(x):
    return (x.abs() * 1e-40).view(1, 4, 1).log()  # here


def without_a_rule(x):
    return torch.special.airy_ai(x)  # here


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (branch, "depends on the data.*torch.where"),
        (swallowed_branch, "depends on the data"),
        (mask, "aten.index.Tensor depends on the data"),
        (through_numpy, "numpy.. takes data out of torch"),
        (new_data, r"\.data"),
        (numpy_draw, "draws from Python or NumPy"),
        (python_draw, "draws from Python or NumPy"),
        (torch_draw, "draws.*wrap_module"),
        (captured_write, "aten.add_.*wrap_module"),
        (captured_weight, "trainable.*wrap_module"),
        (wide_product, "aten.pow.*jax_enable_x64"),
        # XLA keeps such numbers on a GPU.
        *[(subnormal, "subnormal")] * (DEVICE == "cpu"),
        (without_a_rule, "aten.special_airy_ai.*register_lowering"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_refusal_names_the_cause_the_line_and_a_remedy(body, words):
    states = GENERATOR.bit_generator.state, random.getstate(), torch.get_rng_state().tolist()
    with pytest.raises(cg.FusionError, match=words) as caught:
        jax.jit(fuse(body))(X)
    message = str(caught.value)
    assert message.startswith(f"{body.__name__} cannot be fused: ")
    assert 'route="callback"' in message and message.endswith("# here")
    assert (COUNT.item(), TRAINED.grad) == (0, None)
    assert states == (
        GENERATOR.bit_generator.state,
        random.getstate(),
        torch.get_rng_state().tolist(),
    )


def test_a_backward_operator_is_blamed_on_the_line_that_it_differentiates():
    def body(x):
        y = F.embedding_bag(x.argsort()[None], x[:, None], scale_grad_by_freq=True)  # here
        return y.sum()

    with pytest.raises(cg.FusionError, match=r"(?s)_embedding_bag_backward.*# here"):
        jax.jit(jax.grad(fuse(body)))(X)


def test_a_fault_of_the_body_keeps_its_own_type():
    def body(x):
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        fuse(body)(X)


def test_labels_of_32_bits():
    table, labels = ramp(5, 3), np.array([4, 0, 2], "int32")
    body = lambda table, labels: F.cross_entropy(F.embedding(labels, table).sin(), labels // 2)
    own = torch.tensor(table, requires_grad=True)
    loss = body(own, torch.tensor(labels).long())
    found = jax.jit(jax.value_and_grad(fuse(body)))(table, labels)
    assert_close(found, [loss.detach(), *torch.autograd.grad(loss, own)])


@pytest.mark.parametrize(
    ("body", "bad"),
    [
        (lambda x, i: x[i.long()], 4),
        (lambda x, i: x[i.long()], -5),
        (lambda x, i: F.embedding(i, x[:, None]), -1),
        (lambda x, i: x.gather(0, i.long()), 4),
        (lambda x, i: x.index_add(0, i, x[:2]), 4),
        (lambda x, i: x[torch.arange(4, device=i.device)[i.long()]], 7),
    ],
)
def test_an_index_that_torch_refuses_gives_nan_in_its_own_row(body, bad):
    rows = jax.jit(jax.vmap(fuse(body), (None, 0)))(X, np.array([[3, 1], [0, bad]], "int32"))
    assert_close(rows[0], body(torch.tensor(X), torch.tensor([3, 1])))
    assert np.isnan(rows[1]).all()


def test_ties_are_sorted_in_some_order():
    groups = np.random.default_rng(0).integers(0, 3, 500, "int32")
    order = np.asarray(fuse(torch.argsort)(groups))
    assert_same([np.sort(order), groups[order]], [np.arange(500, dtype="int32"), np.sort(groups)])


def test_a_row_is_put_where_a_mask_says():
    def body(x):
        table = x[:, None] * x
        table[x > 0] = torch.arange(4.0, device=x.device)
        return table

    assert_close(jax.jacrev(fuse(body))(X), torch.func.jacrev(body)(torch.tensor(X)))


def test_a_float64_result_needs_the_64_bit_mode():
    with pytest.raises(TypeError, match="jax_enable_x64"):
        fuse(lambda x: x.double())(X)


def test_a_cached_table_stays_a_real_tensor():
    table = functools.cache(lambda size, device: torch.arange(size, device=device).cos())
    holder = iter([table] * 99)  # Out of the body's reach.
    body = lambda x: x.cumsum(0) * next(holder)(len(x), x.device)
    assert_close(jax.jit(jax.jacrev(fuse(body)))(X), orders_in_torch(body)[2])
    assert type(table(4, torch.device(DEVICE))) is torch.Tensor


@pytest.mark.parametrize(("source", "target"), [("jax", "torch"), ("torch", "jax")])
def test_a_body_may_store_an_array_but_not_read_it_in_its_next_call(source, target):
    kept, x = {}, cg.convert(X, source, copy=True)

    def logs(x):
        kept["last"] = x * 2
        return x + kept["last"]

    def remembers(x):
        kept["sum"] = x + kept.get("sum", 0)
        return kept["sum"]

    fused = cg.wrap(source, target, route="fused")
    assert_close(fused(logs)(x), 3 * X)
    with pytest.raises(cg.FusionError, match="previous call has stored"):
        fused(remembers)(x)
    assert kept == {}


def test_python_runs_only_while_it_is_traced(capsys):
    def body(x):
        print("traced")
        return x.sin()

    fused = fuse(body)
    fused(X)
    assert "traced" in capsys.readouterr().out
    assert_close([fused(2 * X), jax.jit(fused)(3 * X)], [np.sin(2 * X), np.sin(3 * X)])
    assert capsys.readouterr().out == ""


def test_a_changed_option_is_never_stale():
    class Scaled:
        scale, shift = 2.0, torch.zeros(4, device=DEVICE)

        def __call__(self, x, options):
            return x * self.scale * options["by"][0] + self.shift

    body = Scaled()
    fused = fuse(body)
    for by, scale, shift in [(1, 2.0, 0), (-1, 2.0, 0), (-2, 2.0, 0), (-2, 3.0, 0), (-2, 3.0, 1)]:
        body.scale = scale
        if shift:
            body.shift += shift
        assert_close(fused(X, {"by": (by,)}), X * scale * by + shift)


def test_a_derivative_sees_the_options_of_its_own_call():
    options = {"power": 2}
    fused = fuse(lambda x: x ** options["power"])

    def loss(x):
        options["power"] = 2
        square = fused(x)
        options["power"] = 3
        cube = fused(x)
        options["power"] = 7
        return (square + 10 * cube) @ WEIGHTS

    assert_close(jax.jit(jax.grad(loss))(X), (2 * X + 30 * X**2) * WEIGHTS)
    assert options == {"power": 7}


def test_trees_and_other_leaves():
    fused = fuse(lambda pair, *, name: {name: (pair[0] * pair[1], pair[0].argmax()), "n": 3})
    result = jax.jit(lambda x: fused([x, 2.0], name="out")["out"])(X)
    assert_same(result, [2 * X, np.int32(2)])
    assert list(fused([X, X], name="z")) == ["z", "n"]


def test_other_pairs_and_callers_are_refused():
    with pytest.raises(cg.FusionError, match='works only between.*route="callback"'):
        cg.wrap("jax", "numpy", route="fused")(np.sin)(jnp.ones(2))
    with pytest.raises(cg.FusionError, match="works only between"):
        cg.grad(fuse(torch.sum))(jnp.ones(2))
    with pytest.raises(ValueError, match="route must be one of"):
        cg.wrap("jax", "torch", route="quick")
    with pytest.raises(ValueError, match="neither rules nor ordered"):
        cg.wrap("jax", "torch", route="fused", ordered=True)


def test_a_trace_tells_the_route():
    with cg.trace() as trace:
        for route in "auto", "callback", "fused":
            cg.wrap("jax", "torch", route=route)(lambda x: x.sin())(jnp.ones(2))
    outer = [e for e in trace.events if e.kind == "pass" and e.direction == "jax -> torch"]
    calls = [(e.route, e.why is None) for e in outer if e.phase == "call"]
    assert calls == [("callback", False), ("callback", True), ("fused", True)]
    assert "callback  XLA does not compile the body" in str(trace)
