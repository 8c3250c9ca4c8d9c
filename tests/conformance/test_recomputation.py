"""A checkpoint's second run of a body repeats the first, and leaves no trace."""

import contextlib
import itertools
import time

import numpy as np
import pytest
from bodies import dropout, refused, wrap
from cells import XLA, directions, from_source, to_target

import crossgrad as cg
from support import DEVICE, JAX, PAIRS, TF, TORCH, assert_close, held, ramp

ONES = np.ones(64, "float32")
JAX_TO_TORCH = from_source(JAX, pairs=to_target(TORCH))
TORCH_TO_JAX = from_source(TORCH, pairs=to_target(JAX))


def by_torch(**options):
    def region(fn):
        from torch.utils.checkpoint import checkpoint

        return lambda x: checkpoint(fn, x, **options)

    return region


def composable(fn):
    from torch.distributed._composable import checkpoint

    block = TORCH.module.nn.Module()
    block.forward = fn
    return checkpoint(block)


def by_a_library(fn):
    torch = TORCH.module

    class CheckpointedBlock(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return fn(x)

        @staticmethod
        def backward(ctx, seed):
            with torch.enable_grad():
                x = ctx.saved_tensors[0].detach().requires_grad_()
                return torch.autograd.grad(fn(x), x, seed)

    return CheckpointedBlock.apply


def by_jax(fn):
    return JAX.module.checkpoint(lambda x: fn(x))


def by_tf(fn):
    return TF.module.recompute_grad(lambda x: fn(x))


# The source, what makes a region, whether the step is compiled, and whether jax_remat3 is on.
KINDS = {
    "torch": (TORCH, by_torch(use_reentrant=False), False, False),
    "reentrant": (TORCH, by_torch(use_reentrant=True), False, False),
    "composable": (TORCH, composable, False, False),
    "library": (TORCH, by_a_library, False, False),
    "jax": (JAX, by_jax, False, False),
    "jit": (JAX, by_jax, True, False),
    "remat3": (JAX, by_jax, True, True),
}
if DEVICE == "cpu":
    KINDS["tf"] = TF, by_tf, False, False
    KINDS["graph"] = TF, by_tf, True, False
    KINDS["xla"] = XLA, by_tf, True, False


@contextlib.contextmanager
def remat3(is_on):
    before = JAX.module.config.jax_remat3
    JAX.module.config.update("jax_remat3", is_on)
    try:
        yield
    finally:
        JAX.module.config.update("jax_remat3", before)


class Checkpoint:
    def __init__(self, source, region, compiles):
        self.source, self.region, self.compiles = source, region, compiles
        self.target = JAX if source is TORCH else TORCH
        self.wrap = wrap(source, self.target)

    def step(self, fn):
        """Maps an argument and a cotangent to the result and the gradient."""
        source = self.source

        def step(x, seed):
            if source is TORCH:
                (out := fn(x.requires_grad_())).backward(seed)
                return out, x.grad
            out, pullback = source.vjp(fn, x)
            return out, pullback(seed)[0]

        step = source.compile(step) if self.compiles else step
        return lambda x, seed: [*map(source.numpy, step(source.array(x), source.array(seed)))]


@pytest.fixture(params=KINDS)
def kind(request):
    *parts, is_remat3 = KINDS[request.param]
    with remat3(is_remat3):
        yield Checkpoint(*parts)


def test_draws_and_state_are_replayed(kind):
    target, generator, log = kind.target, np.random.default_rng(0), []

    @kind.wrap
    def noisy(x):
        log.append(len(log))
        return dropout(target, x) * target.array(1 + generator.random(64), "float32") * len(log)

    inner = kind.region(noisy)
    step = kind.step(kind.region(lambda x: noisy(inner(x))))
    reference = np.random.default_rng(0)
    for count in 2, 4:
        out, gradient = step(ONES, ramp(64))
        assert_close(gradient, out * ramp(64))
        scale = 4 * count * (count - 1) * (1 + reference.random(64)) * (1 + reference.random(64))
        assert_close(out[out != 0], scale[out != 0].astype("float32"))
        assert log == list(range(count))


def test_a_run_that_cannot_be_repeated_is_an_error(kind):
    drifting = kind.wrap(lambda x: x * x * (time.perf_counter_ns() % 1000003))
    with refused(RuntimeError, "checkpointing", "another result"):
        kind.step(kind.region(drifting))(ramp(64), ONES)


@directions(JAX_TO_TORCH)
@pytest.mark.parametrize("is_remat3", [False, True], ids=["remat2", "remat3"])
class TestInJax:
    @pytest.fixture(autouse=True)
    def implementation(self, is_remat3):
        with remat3(is_remat3):
            yield

    def test_only_one_block_is_held(self, source, target):
        jax, log = JAX.module, []
        noisy = wrap(source, target)(
            lambda x: log.append(1) or x * (1 + dropout(target, 0 * x + 1))
        )
        scan = lambda fn, n: lambda x: jax.lax.scan(lambda y, _: (fn(y), None), x, length=n)[0]
        blocks = source.compile(scan(by_jax(scan(noisy, 3)), 4))
        before = held(False)["residuals"]
        out, pullback = source.vjp(blocks, source.array(ONES))
        assert held(False)["residuals"] <= before
        assert_close(pullback(source.array(ramp(64)))[0], out * ramp(64))
        assert held(False)["residuals"] <= before + 4
        assert len(log) == 12

    def test_what_cannot_be_replayed_is_kept(self, source, target):
        counter, total = itertools.count(1), TORCH.array(0)
        drifting = wrap(source, target, ordered=True)(lambda x: x * next(counter))
        growing = wrap(source, target)(lambda x: x * total.add_(1).clone())
        out, gradient = Checkpoint(source, by_jax, True).step(
            by_jax(lambda x: growing(growing(drifting(x))))
        )(ONES, ramp(64))
        assert_close([gradient, total], [out * ramp(64), np.float32(2)])

    @pytest.mark.parametrize("is_tracked", [False, True], ids=["constant", "stopped"])
    def test_a_while_loop(self, source, target, is_tracked):
        lax, log = JAX.module.lax, []
        noisy = wrap(source, target)(lambda x: log.append(1) or dropout(target, x))

        def masked(x):
            start = x if is_tracked else source.array(ONES)
            mask = lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, noisy(c[1])), (0, start))
            return x * lax.stop_gradient(mask[1])

        out, gradient = Checkpoint(source, by_jax, True).step(by_jax(masked))(ONES, ramp(64))
        assert_close(gradient, out * ramp(64))
        assert len(log) == 2

    def test_a_rule_of_the_users(self, source, target):
        noisy = wrap(source, target)(lambda x: dropout(target, x))
        ruled = JAX.module.custom_jvp(lambda x: noisy(x))
        ruled.defjvp(lambda xs, ts: JAX.module.jvp(noisy, xs, ts))
        out, gradient = Checkpoint(source, by_jax, True).step(by_jax(ruled))(ONES, ramp(64))
        assert_close(gradient, out * ramp(64))

    def test_batches_and_second_derivatives(self, source, target):
        jax = JAX.module
        cube = by_jax(wrap(source, target)(lambda x: dropout(target, x) * x * x))

        def row(x):
            (out, slope), (_, curvature) = jax.jvp(
                lambda x: (lambda y, pull: (y, pull(1 + 0 * y)[0]))(*jax.vjp(cube, x)), (x,), (x,)
            )
            return out, slope, curvature

        out, slope, curvature = source.compile(jax.vmap(row))(source.array(np.stack([ONES] * 2)))
        assert_close([slope, curvature], [3 * out, 6 * out])
        assert out[0].tolist() != out[1].tolist()


@directions(TORCH_TO_JAX)
def test_a_transform_inside_a_torch_checkpoint(source, target):
    noisy = wrap(source, target)(lambda x: dropout(target, x))
    rows = lambda x: TORCH.module.vmap(noisy)(x.view(2, 32)).flatten() * x
    out, (gradient,) = source.derivative("reverse", KINDS["torch"][1](rows), source.array(ONES))
    assert_close(gradient, 2 * out * source.seeds(out))


@directions(TORCH_TO_JAX)
@pytest.mark.parametrize("mode", ["reverse", "forward"])
def test_a_torch_body_nested_in_a_torch_checkpoint(source, target, mode):
    inner = wrap(target, source)(lambda x: x.cumsum(0).sin())
    middle, x = wrap(source, target)(lambda x: inner(x)), source.array(ramp(4))
    # Older versions of torch have no forward mode for a checkpoint's own arguments.
    outer = lambda x: KINDS["torch"][1](lambda _: middle(x))(None)
    expected = source.derivative(mode, lambda x: x.cumsum(0).sin(), x)
    assert_close(source.derivative(mode, outer, x), expected)


@pytest.mark.parametrize("name", ["torch", "reentrant", "composable"])
def test_a_wrapped_models_state_advances_once(name):
    from flax import nnx

    def train(region):
        rngs = nnx.Rngs(0)
        model = nnx.Sequential(nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
        model = cg.wrap_module(model, "torch").train()
        step = Checkpoint(TORCH, None, False).step(region(lambda x: model(model(x))))
        return [step(np.sin(ramp(8, 8)), ramp(8, 8)) for _ in range(2)], list(model.buffers())

    assert_close(train(KINDS[name][1]), train(lambda fn: fn))


@directions(from_source(TF, pairs=to_target(TORCH, pairs=PAIRS)))
def test_draws_in_a_compiled_function_that_tf_recomputes_are_refused(source, target):
    noisy = XLA.compile(wrap(source, target)(lambda x: dropout(target, x)))
    with refused(NotImplementedError, "recompute_grad"):
        source.grad(by_tf(noisy), source.array(ONES))


@directions(TORCH_TO_JAX)
@pytest.mark.usefixtures("fresh_dynamo")
def test_a_compiled_function_inside_a_torch_checkpoint(source, target):
    noisy = wrap(source, target)(lambda x: dropout(target, x))
    region = KINDS["torch"][1](source.compile(lambda x: noisy(x) * x))
    out, (gradient,) = source.derivative("reverse", region, source.array(ONES))
    assert_close(gradient, 2 * out * source.seeds(out))
