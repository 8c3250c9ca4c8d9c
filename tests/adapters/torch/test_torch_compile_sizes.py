"""Result shapes under `torch.compile`, at sizes that no trace has seen."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import crossgrad as cg
from support import DRJIT, assert_close, ramp

pytestmark = pytest.mark.usefixtures("fresh_dynamo", "quick_collections")


def counting(fn, backend="eager", **options):
    counter = CompileCounterWithBackend(backend)
    return torch.compile(fn, fullgraph=True, backend=counter, **options), counter


# Each body, and the graphs that it needs when it can only be sampled.
BODIES = {
    "crop": (lambda f, x: x[:200], 2),
    "pad": (lambda f, x: f.pad(x, (0, max(100 - len(x), 0))), 2),
    "window": (lambda f, x: (x[9:] * x[:-9])[::3], 1),
    "blocks": (lambda f, x: f.pad(x, (0, -len(x) % 256)), 2),
    "parity": (lambda f, x: x[1:] if len(x) % 2 else x, 2),
}


@pytest.mark.parametrize("name", BODIES)
def test_a_guess_never_outlives_the_sizes_that_it_is_right_for(name):
    body, graphs = BODIES[name]
    wrapped = cg.wrap("torch", "numpy")(lambda x: body(np, x))
    fn, counter = counting(lambda x: wrapped(x) * 2, dynamic=True)
    for size in (20, 30, 300, 302, 24, 401):
        assert_close(fn(torch.tensor(ramp(size))), 2 * body(np, ramp(size)))
    assert counter.frame_count <= graphs


@pytest.mark.parametrize("dynamic", [None, True])
def test_symbolic_sizes_give_one_graph_for_a_crop_and_its_gradient(dynamic):
    body = lambda x: (x * x)[:, :40:3].reshape(-1)
    wrapped = cg.wrap("torch", "jax")(jax.jit(body))
    fn, counter = counting(lambda x: wrapped(x).sin(), "aot_eager", dynamic=dynamic)
    for shape in (2, 7), (3, 11), (4, 90):
        x = torch.tensor(ramp(*shape, step=0.002), requires_grad=True)
        results = fn(x), body(x).sin()
        seed = torch.tensor(ramp(len(results[1]), start=-1))
        assert_close(*([out, torch.autograd.grad(out, x, seed)[0]] for out in results))
    assert counter.frame_count == (1 if dynamic else 2)


def test_symbolic_sizes_are_checked_too():
    """JAX takes a symbolic size to differ from every number."""
    wrapped = cg.wrap("torch", "jax")(lambda x: x[:2] if x.shape[0] == 7 else x)
    fn, _ = counting(lambda x: wrapped(x), dynamic=True)
    assert [len(fn(torch.ones(size))) for size in (5, 7, 9)] == [5, 2, 9]


def test_one_graph_serves_a_drjit_body():
    wrapped = cg.wrap("torch", "drjit")(DRJIT.sin)
    fn, counter = counting(lambda x: wrapped(x), dynamic=True)
    for size in (3, 8, 500):
        assert_close(fn(torch.tensor(ramp(size))), np.sin(ramp(size)))
    assert counter.frame_count == 1


@pytest.mark.parametrize(
    "values", [(900, 800, 700, 5, 9, 40, 0, -3), (100.0, 90.0, 80.0, 4.5)], ids=["int", "float"]
)
def test_a_number_that_only_later_sets_a_size(values):
    wrapped = cg.wrap("torch", "numpy")(lambda x, limit: x[: int(limit)])
    fn, _ = counting(lambda x, limit: wrapped(x, limit))
    for limit in values:
        assert_close(fn(torch.tensor(ramp(12)), limit), ramp(12)[: int(limit)])


def test_known_sizes_and_a_step_count_cost_no_further_runs():
    runs = itertools.count()
    wrapped = cg.wrap("torch", "numpy")(lambda x, step: (next(runs), x + step)[1])
    fn, counter = counting(lambda x, step: wrapped(x, step), dynamic=True)
    for step in range(300, 380):
        fn(torch.ones(3 + step % 2), step)
    before = next(runs)
    for step in range(380, 400):
        assert_close(fn(torch.ones(3 + step % 2), step), np.full(3 + step % 2, step + 1))
    assert (next(runs) - before - 1, counter.frame_count) == (20, 1)


def test_an_error_at_a_new_size_is_the_bodys_own():
    wrapped = cg.wrap("torch", "jax")(lambda x: jnp.reshape(x, (-1, 2)))
    fn, _ = counting(lambda x: wrapped(x), dynamic=True)
    assert [fn(torch.ones(size)).shape for size in (4, 10)] == [(2, 2), (5, 2)]
    with pytest.raises(TypeError, match="reshape"):
        fn(torch.ones(7))
