"""A checkpoint replays a call on the GPU, and checks it there. The conformance suite has more."""

import time

import jax
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import crossgrad as cg
from support import JAX, TORCH, assert_close, error_text, held, ramp

SHAPE = 300, 70


def in_torch(fn):
    x = TORCH.array(ramp(*SHAPE, start=1, step=0))
    return TORCH.derivative("reverse", lambda x: checkpoint(fn, x, use_reentrant=False), x)


def in_jax(fn):
    def step(x, seed):
        out, pullback = jax.vjp(jax.checkpoint(fn), x)
        return out, pullback(seed)

    x = JAX.array(ramp(*SHAPE, start=1, step=0))
    return jax.block_until_ready(jax.jit(step)(x, JAX.seeds(x)))


@pytest.mark.parametrize("own", [False, True], ids=["global", "own"])
def test_a_cuda_generator_is_replayed(own):
    generator = torch.Generator("cuda") if own else None
    noisy = lambda x: x * torch.rand(x.shape, generator=generator, device=x.device)
    out, (gradient,) = in_jax(cg.wrap("jax", "torch")(noisy))
    assert_close(gradient, out * JAX.seeds(out))


@pytest.mark.parametrize(
    ("source", "target", "run"), [("torch", "jax", in_torch), ("jax", "torch", in_jax)]
)
def test_a_second_run_that_differs_is_an_error(source, target, run):
    # The result is strided, and so is its sample.
    drifting = cg.wrap(source, target)(lambda x: (x * x * (time.perf_counter_ns() % 1000003)).T)
    with pytest.raises(Exception) as caught:
        run(lambda x: drifting(x).T)
    assert "another result" in error_text(caught.value)


def test_ordered_calls_in_steps_that_nothing_waits_for():
    cell = torch.zeros((), device="cuda")
    put = cg.wrap("jax", "torch")(lambda x: cell.copy_(x.mean()) * 1)
    get = cg.wrap("jax", "torch")(lambda y: y + cell)
    step = jax.jit(lambda x, y: (put(x @ x), get(y))[1])
    ones = JAX.array(ramp(1024, 1024, start=1, step=0))
    seen = [step(n * ones, JAX.array(0)) for n in range(5)]
    assert [float(value) for value in seen] == [1024 * n * n for n in range(5)]


def test_searching_for_keys_spares_those_on_the_gpu():
    forward, x = jax.jit(cg.wrap("jax", "torch")(torch.sin)), JAX.array(ramp(8))
    pullbacks = [jax.block_until_ready(jax.vjp(forward, x))[1] for _ in range(6)]
    held()
    with cg.trace() as trace:
        for pullback in pullbacks:
            assert_close(pullback(x)[0], JAX.cos(x) * x)
    assert "recompute" not in str(trace)
