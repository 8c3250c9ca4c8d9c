"""Ordinary bodies that a second run could trip over: with iterators, timers, state and set-up."""

import functools
import gc
import logging
import os
import threading
import time
import weakref

import numpy as np
import pytest
from bodies import dropout, refused, wrap
from cells import COMPILED_PAIRS, directions, from_source, to_target
from test_recomputation import JAX_TO_TORCH, KINDS, ONES, Checkpoint, by_jax, kind

import crossgrad as cg
from support import DEVICE, JAX, NUMPY, TF, TORCH, assert_close, ramp

__all__ = ["kind"]

X, SEED = 1 + ramp(64) ** 2, ramp(64)
GRAPHS_TO_TORCH = to_target(TORCH, pairs=from_source(JAX, TF, pairs=COMPILED_PAIRS))
CALLS = []


def test_a_small_result_with_a_gradient_may_not_differ():
    kind = Checkpoint(*KINDS["torch"][:3])
    drifting = kind.wrap(lambda x: (x * x, x.sum() * (time.perf_counter_ns() % 100003)))
    with refused(RuntimeError, "another result"):
        kind.step(kind.region(lambda x: drifting(x)[1] * x))(X, SEED)


class Counting:
    def __call__(self, x):
        CALLS.append(1)
        return x * x * len(CALLS)


def test_a_global_that_only_a_method_names_is_rewound(kind):
    CALLS.clear()
    out, gradient = kind.step(kind.region(kind.wrap(Counting())))(X, SEED)
    assert_close([out, gradient], [X * X, 2 * X * SEED])
    assert len(CALLS) == 1


def test_a_numpy_body_that_updates_its_state_in_place(kind):
    total = np.zeros(64, "float32")

    def grow(x):
        np.add(total, 1, out=total)
        return x * total

    vjp = lambda args, out, seed: (seed * out / args[0],)
    grow = cg.wrap(kind.source.name, "numpy", vjp=vjp)(grow)
    step = kind.step(kind.region(lambda x: grow(grow(x))))
    for scale in 1 * 2, 3 * 4:
        assert_close(step(X, SEED), [scale * X, scale * SEED])


@directions(JAX_TO_TORCH)
class TestCapturedTensors:
    def pullback_across_an_edit(self, source, target, size):
        weight = TORCH.array(np.full(size, 2, "float32"))
        scaled = wrap(source, target)(lambda x: x * x * weight[0])
        _, pullback = source.vjp(by_jax(scaled), source.array(X))
        weight.add_(1)
        return pullback

    def test_a_small_one_may_be_edited_before_the_backward_pass(self, source, target):
        pullback = self.pullback_across_an_edit(source, target, 4)
        for _ in range(2):
            assert_close(pullback(source.array(SEED))[0], 4 * X * SEED)

    def test_a_large_one_may_not(self, source, target):
        with refused(RuntimeError, "changed in place", "ordered=True"):
            self.pullback_across_an_edit(source, target, 1 << 13)(source.array(SEED))

    def test_a_stateful_model_that_was_traced_in_evaluation(self, source, target):
        def model():
            TORCH.module.manual_seed(0)
            nn = TORCH.module.nn
            layers = nn.utils.spectral_norm(nn.Linear(8, 8)), nn.BatchNorm1d(8)
            return nn.Sequential(*layers).to(DEVICE).requires_grad_(False).eval()

        ours, twin = model(), model()
        twice = wrap(source, target)(ours)
        step = Checkpoint(source, by_jax, True).step(by_jax(lambda x: twice(twice(x))))
        x, seed = np.sin(7 * ramp(8, 8)), ramp(8, 8)
        for is_training in False, True, True:
            ours.train(is_training), twin.train(is_training)
            native = Checkpoint(TORCH, None, False).step(lambda x: twin(twin(x)))
            assert_close(step(x, seed), native(x, seed))
            assert_close(list(ours.buffers()), list(twin.buffers()))

    def test_a_used_ticket_lets_go_of_large_ones(self, source, target):
        box = {}
        scaled = wrap(source, target)(lambda x: x * x * box["table"][0])
        step = Checkpoint(source, by_jax, True).step(by_jax(scaled))
        for _ in range(2):
            box["table"] = TORCH.array(np.ones(1 << 19, "float32"))
            step(X, SEED)
        table = weakref.ref(box.pop("table"))
        gc.collect()
        assert table() is None


@pytest.mark.parametrize("name", [name for name in ("jax", "tf") if name in KINDS])
def test_a_recomputation_has_the_autocast_of_its_first_run(name):
    kind, weight = Checkpoint(*KINDS[name][:3]), TORCH.array(np.sin(9 * ramp(64, 64)))
    body = lambda x: (x @ weight).float()
    region, source = kind.region(kind.wrap(body)), kind.source
    with TORCH.module.autocast(DEVICE):
        out, pullback = source.vjp(lambda x: region(x) ** 2, source.array(X))
        native = body(x := TORCH.array(X).requires_grad_()) ** 2
    native.backward(TORCH.array(SEED))
    assert_close([out, pullback(source.array(SEED))[0]], [native.detach(), x.grad])


@directions(JAX_TO_TORCH)
@pytest.mark.parametrize("how", ["eager", "jit", "vmap"])
def test_a_linearized_while_loop_runs_once(source, target, how):
    jax, log = JAX.module, []
    noisy = wrap(source, target)(
        lambda x: log.append(1) or x * x * (1 + dropout(target, x * 0 + 1))
    )

    def slopes(x, count):
        step = lambda carry: (carry[0] + 1, noisy(carry[1]))
        loop = lambda x: jax.lax.while_loop(lambda carry: carry[0] < count, step, (0, x))[1]
        out, slope = jax.linearize(loop, x)
        return out, slope(x), jax.vmap(slope)(jax.numpy.stack([x * SEED, x]))[0]

    x, count = source.array(X), 2
    if how == "vmap":
        x, slopes = source.array(np.stack([X, 2 * X])), jax.vmap(slopes, (0, None))
    out, *found = (jax.jit(slopes) if how == "jit" else slopes)(x, count)
    assert_close(found, [4 * out, 4 * out * SEED])
    assert len(log) == count * (1 + (how == "vmap"))


@directions(JAX_TO_TORCH)
def test_a_linearized_while_loop_has_higher_derivatives(source, target):
    jax, log = JAX.module, []
    square = wrap(source, target)(lambda x: log.append(1) or x * x)
    step = lambda carry: (carry[0] + 1, square(carry[1]))
    loop = lambda x: jax.lax.while_loop(lambda carry: carry[0] < 2, step, (0, x))[1]
    slope = lambda x: jax.linearize(loop, x)[1](source.array(SEED))
    along = lambda fn: lambda x: jax.jvp(fn, (x,), (x,))[1]
    x = source.array(X)
    assert_close([along(slope)(x), along(along(slope))(x)], [n * X**3 * SEED for n in (12, 36)])
    assert_close(jax.linearize(slope, x)[1](x), 12 * X**3 * SEED)
    assert len(log) == 6


class Reporter:
    def __init__(self, folder):
        self.folder, self.is_ready, self.calls = folder, False, 0
        self.thread = threading.Thread(target=int)

    def set_up(self):
        if self.is_ready:
            return
        os.mkdir(self.folder)
        self.logger = logging.getLogger(self.folder)
        self.logger.addHandler(logging.NullHandler())
        self.thread.start()
        self.is_ready = True

    def __call__(self, x):
        self.set_up()
        self.calls += 1
        return x * self.calls


@directions(GRAPHS_TO_TORCH)
class TestSetUpBehindAFlag:
    def test_it_happens_once(self, source, target, tmp_path):
        reporter = Reporter(str(tmp_path / "logs"))
        step = source.compile(wrap(source, target)(reporter))
        assert_close([step(source.array(X)), step(source.array(X))], [X, 2 * X])
        assert len(reporter.logger.handlers) == 1

    def test_in_a_closure(self, source, target, tmp_path):
        is_done = False

        def body(x):
            nonlocal is_done
            if not is_done:
                (tmp_path / "logs").mkdir()
                is_done = True
            return dropout(target, x)

        assert set(source.numpy(source.compile(wrap(source, target)(body))(ONES))) == {0, 2}

    @pytest.mark.parametrize("form", ["none", "absent", "cached"])
    def test_other_forms(self, source, target, tmp_path, form):
        state = {"log": None}

        def none(x):
            if state["log"] is None:
                state["log"] = open(tmp_path / "log", "x")  # noqa: SIM115
            state["log"].flush()
            return x * x

        def absent(x):
            if "folder" not in state:
                state["folder"] = tmp_path / str(x.ndim)
                state["folder"].mkdir()
            return x * x

        make = functools.cache(lambda: (tmp_path / "logs").mkdir())
        body = {"none": none, "absent": absent, "cached": lambda x: make() or x * x}[form]
        assert_close(source.compile(wrap(source, target)(body))(source.array(X)), X * X)
        if state["log"]:
            state["log"].close()

    @pytest.mark.parametrize("body", ["result", "data", "elsewhere", "tensor", "seed"])
    def test_a_first_call_that_differs_is_left_to_the_real_run(self, source, target, body):
        torch = TORCH.module

        class First:
            is_first, scale = True, 1.0

            def __init__(self):
                self.weight = TORCH.array(1)

            def result(self, x):
                if self.is_first:
                    self.is_first, x = False, 2 * x
                return x * 1

            def data(self, x):
                if self.is_first:
                    self.is_first, self.scale = False, float(x[0])
                return x * self.scale

            def elsewhere(self, x):
                scale = 1 + self.is_first
                if self.is_first:
                    self.is_first = False
                return x * scale

            def tensor(self, x):
                if self.is_first:
                    self.weight.add_(1)
                    self.is_first = False
                return x * self.weight

            def seed(self, x):
                if self.is_first:
                    np.random.seed(3)
                    self.is_first = False
                return x * np.random.rand() + torch.zeros_like(x)

        expected = getattr(First(), body)(TORCH.array(2 * X))
        np.random.seed(4)
        step = source.compile(wrap(source, target)(getattr(First(), body)))
        assert_close(step(source.array(2 * X)), expected)


@pytest.mark.parametrize("name", [name for name in ("torch", "tf") if name in KINDS])
def test_a_recomputation_does_not_fail_at_a_set_up(name, tmp_path):
    kind, calls = Checkpoint(*KINDS[name][:3]), []

    def body(x):
        if not calls:
            (tmp_path / "logs").mkdir()
        calls.append(1)
        return x * x

    assert_close(kind.step(kind.region(kind.wrap(body)))(X, SEED), [X * X, 2 * X * SEED])
    assert calls == [1]


def test_every_draw_of_numpys_global_generator_is_seen():
    target = cg._runtime.registry.resolve(NUMPY.name, "target").adapter.target
    np.random.seed(0)
    states = []
    for draw in np.random.randn, np.random.randn, np.random.rand, np.random.randn:
        states.append((target.random_state(), draw, draw()))
    assert len({state for state, *_ in states}) == len(states)
    for state, draw, number in states:
        target.set_random_state(state)
        assert target.random_state() == state and draw() == number
