"""Calls that draw or share state run in program order, once each time they are reached."""

import itertools

import numpy as np
import pytest
from bodies import dropout, refused, wrap
from cells import COMPILED_PAIRS, XLA, directions, from_source, to_target

from support import JAX, NUMPY, TF, TORCH, assert_close, assert_same, ramp

GRAPHS = from_source(JAX, TF, XLA, pairs=COMPILED_PAIRS)
TO_TORCH = to_target(TORCH, pairs=GRAPHS)
FROM_JAX = from_source(JAX, pairs=TO_TORCH)
ONES = np.ones(64, "float32")


def in_function(source, fn, x):
    return (JAX if source is JAX else TF).compile(lambda x: fn(x))(x)


def in_branch(source, fn, x):
    cond = JAX.module.lax.cond if source is JAX else TF.module.cond
    return cond(source.sum(x * x) >= 0, lambda: fn(x), lambda: x)


def in_loop(source, fn, x, count=1):
    """Each iteration's call has the same argument."""
    if source is JAX:
        return JAX.module.lax.scan(lambda y, _: (y + fn(x), None), 0 * x, length=count)[0]
    step = lambda i, y: (i + 1, y + fn(x))
    return TF.module.while_loop(lambda i, _: i < count, step, (0, 0 * x))[1]


PLACES = [lambda source, fn, x: fn(x), in_function, in_branch, in_loop]


def late(source, x):
    """`x`, but only after some work, so that a compiler would rather start with something else."""
    matrix = source.reshape(x, (8, 8))
    return x + source.sum(source.sin(matrix @ matrix)) * 1e-12


def mailbox(source, target, kind="tensor", **options):
    """Two functions, of which one writes what the other reads."""
    box = {"tensor": target.array(0 * ONES), "number": 0.0}

    def put_tensor(x):
        box["tensor"][...] = x
        return x * 1

    def put_number(x):
        box["number"] = float(x[0])
        return x * 1

    put = wrap(source, target, **options)(put_tensor if kind == "tensor" else put_number)
    return put, wrap(source, target, **options)(lambda x: x + box[kind])


@directions(to_target(TORCH, NUMPY, pairs=GRAPHS))
@pytest.mark.parametrize("kind", ["tensor", "number"])
def test_a_reader_sees_what_was_written_before_it(source, target, kind):
    put, get = mailbox(source, target, kind)

    def step(x, zeros):
        seen = []
        for n, place in enumerate(PLACES):
            place(source, put, late(source, x + n))
            seen.append(PLACES[n - 1](source, get, zeros))
        return seen

    step = source.compile(step)
    for value in 1, 7:
        seen = step(source.array(value * ONES), source.array(0 * ONES))
        assert_close(seen, [(value + n) * ONES for n in range(4)])


@directions(TO_TORCH)
@pytest.mark.parametrize("place", PLACES, ids=["top", "function", "branch", "loop"])
def test_a_reader_that_is_traced_before_its_writer(source, target, place):
    put, get = mailbox(source, target)
    step = lambda x, zeros: (place(source, get, late(source, zeros)), put(x))[0]
    step = source.compile(step)
    for value in 1, 2, 3:
        seen = step(source.array(value * ONES), source.array(0 * ONES))
        assert_close(seen, (value - 1) * ONES)


@directions(FROM_JAX)
def test_a_reader_that_was_compiled_before_its_writer_was_known(source, target):
    put, get = mailbox(source, target)
    get, zeros = source.compile(get), source.array(0 * ONES)
    get(zeros)
    step = source.compile(lambda x, zeros: (put(late(source, x)), get(zeros))[1])
    for value in 1, 2:
        assert_close(step(source.array(value * ONES), zeros), value * ONES)


@directions(to_target(NUMPY, pairs=GRAPHS))
def test_ordered_declares_effects_that_cannot_be_seen(source, target):
    counter = itertools.count()
    stamp = wrap(source, target, ordered=True)(lambda x: 0 * x + np.float32(next(counter)))

    def step(x):
        first = stamp(late(source, x))
        in_function(source, stamp, x)
        return in_loop(source, stamp, x, 2) - 2 * first

    assert_close(source.compile(step)(source.array(ONES)), (2 + 3) * ONES)


@directions(TO_TORCH)
def test_a_call_with_no_results_runs_each_time_it_is_reached(source, target):
    counter = itertools.count()
    tick = wrap(source, target)(lambda x: (next(counter), None)[1])

    def step(x):
        for place in PLACES:
            place(source, lambda x: (tick(x), x)[1], x)
        in_loop(source, lambda x: (tick(x), x)[1], x, 3)
        return x

    step = source.compile(step)
    source.numpy(step(source.array(ONES)))
    before = next(counter)
    source.numpy(step(source.array(ONES)))
    assert next(counter) - before - 1 == 7


@directions(TO_TORCH)
def test_draws_follow_the_order_of_the_program(source, target):
    noisy = wrap(source, target)(lambda x: dropout(target, x))
    program = lambda x: [noisy(late(source, x)), noisy(x), in_branch(source, noisy, x)][::-1]
    TORCH.module.manual_seed(0)
    masks = [dropout(TORCH, TORCH.array(ONES)) for _ in range(3)]
    TORCH.module.manual_seed(0)
    assert_close(source.compile(program)(source.array(ONES)), masks[::-1])


def with_own_rule(fn):
    opaque = JAX.module.custom_vjp(lambda x: fn(x))
    opaque.defvjp(lambda x: JAX.module.vjp(fn, x), lambda pullback, seed: pullback(seed))
    return opaque


def in_while(fn):
    step = lambda carry: (carry[0] + 1, fn(carry[1]))
    return lambda x: JAX.module.lax.while_loop(lambda carry: carry[0] < 1, step, (0, x))[1]


INSIDE_SCAN = {
    "itself": lambda fn: fn,
    "jit": lambda fn: JAX.compile(fn),
    "custom_vjp": with_own_rule,
    "while_loop": in_while,
    "checkpoint": lambda fn: JAX.module.checkpoint(fn),
}


@directions(FROM_JAX)
@pytest.mark.parametrize("around", INSIDE_SCAN)
@pytest.mark.parametrize("remat", [False, True], ids=["plain", "checkpoint"])
def test_a_draw_stays_in_its_scan(source, target, around, remat):
    jax = JAX.module
    mask = INSIDE_SCAN[around](wrap(source, target)(lambda x: dropout(target, x)))
    masked = lambda x: jax.lax.map(lambda row: row * mask(jax.numpy.ones(64)), x)
    TORCH.module.manual_seed(0)
    masks = np.stack([TORCH.numpy(dropout(TORCH, TORCH.array(ONES))) for _ in range(3)])
    TORCH.module.manual_seed(0)
    x = source.array(ramp(3, 64))
    out, (gradient,) = source.derivative("reverse", jax.checkpoint(masked) if remat else masked, x)
    assert_close([out, gradient], [masks * x, masks * source.seeds(x)])


@directions(FROM_JAX)
def test_a_differentiated_scan_keeps_calls_that_nothing_reads(source, target):
    log = []
    note = wrap(source, target)(lambda x: log.append(float(x)))
    step = lambda y, n: (note(1.0 * np.float32(-1)), note(n), (2 * y, None))[2]
    loss = lambda x: JAX.module.lax.scan(step, x, source.array([0, 1]))[0]
    assert source.compile(JAX.module.grad(loss))(1.0) == 4
    assert log == [-1, 0, -1, 1]


@directions(FROM_JAX)
def test_derivatives_of_a_while_loop_run_it_once(source, target):
    jax, log, x = JAX.module, [], source.array(ramp(4))
    loop = in_while(wrap(source, target)(lambda x: log.append(1) or x.sin()))
    assert_close(jax.jvp(loop, (x,), (x,))[1], np.cos(x) * x)
    assert_close(source.grad(lambda x: x * jax.lax.stop_gradient(loop(x)), x), np.sin(x))
    assert_close(jax.linearize(loop, x)[1](x), np.cos(x) * x)
    assert len(log) == 3


@directions(FROM_JAX)
def test_a_batched_loop_whose_condition_has_effects(source, target):
    jax, log = JAX.module, []
    size = wrap(source, target)(lambda x: log.append(1) or x.abs())
    loop = lambda x: jax.lax.while_loop(lambda y: size(y) < 8, lambda y: 2 * y, x)
    assert_same(jax.vmap(loop)(source.array([1, 5, 9])), np.float32([8, 10, 9]))


@directions(FROM_JAX)
def test_pure_bodies_declare_no_effect(source, target):
    model = TORCH.module.nn.Sequential(TORCH.module.nn.BatchNorm1d(4), TORCH.module.nn.Dropout())
    model = model.to(TORCH.device).requires_grad_(False)

    def effects():
        loss = lambda x: wrap(source, target)(model)(x).sum()
        return JAX.module.make_jaxpr(JAX.module.grad(loss))(source.array(ramp(3, 4))).effects

    model.eval()
    assert not effects()
    model.train()
    assert effects()


@directions(FROM_JAX)
def test_the_next_call_works_after_an_ordered_one_has_raised(source, target):
    def body(x):
        if x[0] < 0:
            raise ValueError("negative")
        return dropout(target, x)

    step = source.compile(wrap(source, target)(body))
    for _ in range(2):
        assert set(source.numpy(step(source.array(ONES)))) == {0, 2}
        with refused(ValueError, "negative"):
            source.numpy(step(source.array(-ONES)))
    assert set(source.numpy(step(source.array(ONES)))) == {0, 2}
