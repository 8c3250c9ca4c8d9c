"""What torch's compiler may and may not do with a wrapped call in its graph."""

import functools
import random

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import crossgrad as cg
from support import DRJIT, assert_close, assert_released, held, ramp

pytestmark = pytest.mark.usefixtures("fresh_dynamo", "quick_collections")
to_jax = cg.wrap("torch", "jax")
SINE = to_jax(jnp.sin)


def leaf(*shape, **options):
    return torch.tensor(ramp(*shape, **options), requires_grad=True)


def compiled(fn, backend="aot_eager", **options):
    return torch.compile(fn, fullgraph=True, backend=backend, **options)


def step(fn, *leaves):
    out = fn(*leaves)
    seed = torch.tensor(ramp(*out.shape, start=-1))
    return [out, torch.autograd.grad(out, leaves, seed)]


def noise(runs):
    """A body that scales by fresh random numbers, which its rule finds again in the result."""

    def body(x):
        runs.append(np.random.uniform(1, 2, x.shape).astype("float32"))
        return x * runs[-1]

    return cg.wrap("torch", "numpy", vjp=lambda args, out, seed: (seed * out / args[0],))(body)


def test_inductor_neither_drops_merges_repeats_nor_overwrites():
    runs = []
    noisy = noise(runs)

    def model(x):
        inner = x.exp()
        noisy(inner)
        first, second = noisy(inner), noisy(inner)
        third = checkpoint(lambda y: noisy(y).sin(), (first + 2 * second) / 9, use_reentrant=False)
        return third * 2

    def native(x):
        return (x.exp() * scales[1] + 2 * x.exp() * scales[2]).mul(scales[3] / 9).sin() * 2

    fn = compiled(model, "inductor")
    step(fn, leaf(4))
    for _ in range(2):
        runs.clear()
        actual = step(fn, leaf(4))
        assert len(runs) == 4
        scales = [torch.tensor(run) for run in runs]
        assert_close(actual, step(native, leaf(4)))


def test_a_selective_checkpoint_does_not_repeat_the_call():
    runs = []
    noisy = noise(runs)
    selecting = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    region = lambda x: noisy(x).sin()
    fn = compiled(lambda x: checkpoint(region, x, use_reentrant=False, context_fn=selecting))
    step(fn, leaf(4))
    runs.clear()
    actual = step(fn, leaf(4))
    (scale,) = map(torch.tensor, runs)
    assert_close(actual, step(lambda x: (x * scale).sin(), leaf(4)))


def test_a_call_with_no_result_runs():
    seen = []
    log = cg.wrap("torch", "numpy")(lambda x: seen.append(x))
    fn = compiled(lambda x: (log(x + 1), x * 2)[1])
    fn(torch.zeros(2))
    seen.clear()
    assert_close([fn(torch.ones(2)), *seen], [[2, 2], [2, 2]])


def test_equal_graphs_of_other_bodies_are_not_served_from_a_cache():
    for body, native in [(jnp.sin, torch.sin), (lambda x: x[1:] * 3, lambda x: x[1:] * 3)]:
        torch._dynamo.reset()
        assert_close(step(compiled(to_jax(body), "inductor"), leaf(3)), step(native, leaf(3)))


WEIGHTS = ramp(5, 2)
SHAPES = {
    "captured weights fix one axis": lambda f, x, y: f.tanh(x @ f.asarray(WEIGHTS)),
    "two axes must agree": lambda f, x, y: f.sin(x * y),
    "sum": lambda f, x, y: f.concatenate([x, y, x[1:]]) ** 2,
    "product": lambda f, x, y: f.sin(x).reshape(-1),
}


@pytest.mark.parametrize("shapes", SHAPES)
@pytest.mark.parametrize("marked", [False, True], ids=["dynamic", "mark_dynamic"])
def test_one_graph_serves_every_batch_size(shapes, marked):
    body = to_jax(lambda x, y: SHAPES[shapes](jnp, x, y))
    counter = CompileCounterWithBackend("aot_eager")
    fn = compiled(lambda x, y: body(x, y) + y.sum(), counter, dynamic=None if marked else True)
    for rows in (3, 7):
        leaves = leaf(rows, 5, step=0.01), leaf(rows, 5, step=-0.02)
        for each in leaves if marked else ():
            torch._dynamo.mark_dynamic(each, 0)
        native = lambda x, y: SHAPES[shapes](torch, x, y) + y.sum()
        assert_close(step(fn, *leaves), step(native, *leaves))
    assert counter.frame_count == 1


def test_shapes_that_follow_no_rule_get_a_graph_each():
    body = to_jax(lambda x: (x[:4], x.shape[0] % 3))
    fn = compiled(lambda x: body(x), dynamic=True)
    for size in (3, 8, 7):
        out, remainder = fn(leaf(size))
        assert_close(out, ramp(size)[:4])
        assert remainder == size % 3


def test_residuals_go_with_the_graph():
    fn, x = compiled(lambda x: SINE(x * 2).sum()), leaf(3)
    before = held()
    with torch.no_grad():
        fn(x)
    assert_released(before, collect=False)
    losses = [fn(x) for _ in range(3)]
    assert held(collect=False)["nodes"] == before["nodes"] + 3
    losses[0].backward()
    del losses[1:]
    assert held(collect=False)["nodes"] == before["nodes"]
    with pytest.raises(RuntimeError, match="second time"):
        losses[0].backward()


def test_parameters_are_shared_and_results_never_alias_them():
    pointers = []
    body = cg.wrap("torch", "numpy")(lambda w: pointers.append(w.ctypes.data) or (w, w, w[::-1]))
    weight = torch.nn.Parameter(torch.tensor(ramp(3)), requires_grad=False)
    fn = compiled(lambda: body(weight))
    fn()
    first, second, flipped = fn()
    first.zero_()
    assert pointers[-1] == weight.data_ptr()
    assert_close([weight, second, flipped], [ramp(3), ramp(3), ramp(3)[::-1]])


def test_weights_that_a_nested_body_closes_over():
    weight = torch.nn.Parameter(torch.tensor(2.0))
    inner = cg.wrap("drjit", "torch")(lambda x: x * weight)
    outer = cg.wrap("torch", "drjit")(lambda x: inner(x * x))
    fn, x = compiled(lambda x: outer(x).sum()), torch.tensor([1.0, 2, 3])
    for total in (14, 28):
        fn(x).backward()
        assert weight.grad == total

    plain = cg.wrap("torch", "drjit")(DRJIT.sin)
    assert not compiled(lambda x: plain(x))(x).requires_grad


def forward_mode(fn, x):
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(x, x.cos())
        return torch.autograd.forward_ad.unpack_dual(fn(dual)).tangent


GRID = ramp(2, 3, 4).tolist()
TRANSFORMS = {
    "grad": lambda fn, x: torch.func.grad(lambda x: fn(x).sin().sum())(x),
    "jvp": lambda fn, x: torch.func.jvp(fn, (x,), (x.cos(),))[1],
    "vmap": lambda fn, x: torch.vmap(fn)(torch.stack([x, -x])),
    "duals": forward_mode,
    "hessian": lambda fn, x: torch.func.hessian(lambda x: fn(x).sin().sum())(x),
    "nested vmap": lambda fn, x: torch.vmap(torch.vmap(fn, 1))(x[:, None] * x.new_tensor(GRID)),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_inside_the_graph(name):
    body = to_jax(lambda x, scale: jnp.cumsum(jnp.sin(x * scale)))
    native = lambda x: (x * 0.5).sin().cumsum(0)
    fn = lambda x, scale: TRANSFORMS[name](lambda x: body(x, scale), x)
    x = torch.tensor(ramp(3))
    assert_close(compiled(fn, dynamic=name == "grad")(x, 0.5), TRANSFORMS[name](native, x))


def test_the_backward_pass_of_a_graph_that_takes_gradients():
    penalty = lambda fn: lambda x: torch.vmap(torch.func.grad(lambda x: fn(x).sin().sum()))(x)
    body = to_jax(jnp.cumsum)
    actual = step(compiled(penalty(lambda x: body(x)), "inductor"), leaf(2, 3))
    assert_close(actual, step(penalty(lambda x: x.cumsum(0)), leaf(2, 3)))


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_second_derivative_is_refused(backend):
    x = leaf(3)
    out = compiled(lambda x: SINE(x), backend)(x)
    (gradient,) = torch.autograd.grad(out.sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="second derivative|double backward"):
        (gradient * x).sum().backward()


def test_nested_batches_of_a_gradient_over_different_arguments():
    def table(fn):
        gradient = torch.func.grad(lambda x, w: fn(x, w).sin().sum())
        return torch.vmap(torch.vmap(gradient, (0, None)), (None, 0))

    body = to_jax(lambda x, w: jnp.cumsum(x * w))
    native = table(lambda x, w: (x * w).cumsum(0))
    arrays = torch.tensor(ramp(2, 3)), torch.tensor(ramp(4, 3, start=1))
    assert_close(compiled(table(lambda x, w: body(x, w)))(*arrays), native(*arrays))


def test_each_row_draws_from_the_bodys_own_generator():
    draw, twin = random.Random(0), random.Random(0)
    body = cg.wrap("torch", "numpy")(lambda x: x * draw.random())
    fn = compiled(torch.vmap(lambda x: body(x)))
    for _ in range(2):
        scales = np.array([[twin.random()], [twin.random()]])
        assert_close(fn(torch.tensor(ramp(2, 3))), ramp(2, 3) * scales)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_compiled_batch_inside_an_eager_checkpoint(is_reentrant):
    draw, twin = random.Random(0), random.Random(0)
    rule = lambda args, out, seed: (seed * out / args[0],)
    body = cg.wrap("torch", "numpy", vjp=rule)(lambda x: x * draw.random())
    fn, x = compiled(torch.vmap(lambda x: body(x).sin())), leaf(2, 3, start=1)
    out = checkpoint(fn, x, use_reentrant=is_reentrant)
    out.backward(torch.tensor(ramp(2, 3, start=-1)))
    scales = torch.tensor([[twin.random()], [twin.random()]])
    assert_close([out, (x.grad,)], step(lambda x: (x * scales).sin(), x))
    assert draw.random() == twin.random()
