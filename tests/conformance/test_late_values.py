"""A call, its rules and each row of a batch see the values that an eager call would have seen."""

import types

import numpy as np
import pytest
from cells import ALL_PAIRS, COMPILED_PAIRS, RULE_PAIRS, directions, from_source, to_target

import crossgrad as cg
from support import DRJIT, JAX, NUMPY, RULE_TARGETS, TF, TORCH, assert_close, ramp

pytestmark = pytest.mark.usefixtures("quick_collections")
X = ramp(3)
TRACING = [pair for pair in COMPILED_PAIRS if pair[0] is not TORCH]
BATCHING = from_source(JAX, TORCH)


@directions(TRACING)
def test_values_that_the_traced_program_changes_between_its_calls(source, target):
    options, settings, small = {}, types.SimpleNamespace(), np.zeros(1)
    live = {"offset": 0.0}
    rate = None

    @cg.wrap(source.name, target.name)
    def advance(x, given, history):
        factor = given["dt"] + settings.gain * rate + len(history) + float(small[0])
        return x * factor + live["offset"]

    def rollout(x):
        nonlocal rate
        history = []
        for step in 1.0, 2.0, 3.0:
            options["dt"], settings.gain, rate, small[0] = step, 0.5 * step, -step, 0.25 * step
            history.append(step)
            x = advance(x, options, history)
        return x

    program, x = source.compile(rollout), source.array(X)
    for live["offset"] in 0.0, 1.5, -2.0:
        assert_close(program(x), rollout(x))


@directions([pair for pair in TRACING if pair[1] in (TORCH, NUMPY)])
def test_each_program_keeps_the_option_that_it_sets(source, target):
    config = {"scale": 2.0}
    scaled = cg.wrap(source.name, target.name)(lambda x: x * config["scale"])

    def program(scale):
        def step(x):
            config["scale"] = scale
            return scaled(x)

        return source.compile(step)

    programs, x = {scale: program(scale) for scale in (2.0, 3.0, 5.0)}, source.array(X)
    for scale in 2.0, 3.0, 2.0, 5.0, 3.0, 2.0:
        assert_close(programs[scale](x), scale * X)
    config["scale"] = -1.0
    assert_close(programs[3.0](x), 3 * X)


@directions([pair for pair in TRACING if pair[1] in (TORCH, NUMPY)])
def test_an_option_that_changes_between_steps_stays_live_beside_a_new_trace(source, target):
    config = {"scale": 2.0}
    scaled = cg.wrap(source.name, target.name)(lambda x: x * config["scale"])
    step = source.compile(lambda x: scaled(x))
    for config["scale"], size in (2.0, 3), (4.0, 2), (4.0, 3), (2.0, 2), (7.0, 3):
        assert_close(step(source.array(X[:size])), config["scale"] * X[:size])


@directions(to_target(TORCH, pairs=TRACING))
def test_a_step_that_sets_the_mode_keeps_it_and_one_that_does_not_follows(source, target):
    model = TORCH.module.nn.Dropout(1.0)
    wrapped, x = cg.wrap(source.name, "torch")(model), source.array(X)

    @source.compile
    def train(x):
        model.train()
        return wrapped(x)

    follow = source.compile(lambda x: wrapped(x))
    for training in True, False, True:
        model.train(training)
        assert_close(follow(x), X * (not training))
        assert_close(train(x), 0 * X)


@directions([pair for pair in TRACING if pair[1] in (TORCH, NUMPY)])
def test_an_argument_that_the_program_makes_starts_each_step_afresh(source, target):
    @cg.wrap(source.name, target.name)
    def accumulate(x, history, log):
        history.terms.append(x * 2)
        log.append(len(history.terms))
        return sum(history.terms)

    def twice(x):
        history = types.SimpleNamespace(terms=[])
        return accumulate(accumulate(x, history, log), history, log)

    step, log = source.compile(twice), []
    for _ in range(2):
        assert_close(step(source.array(X)), 6 * X)
    assert log == [1, 2, 1, 2]


def test_a_rule_sees_a_numpy_argument_that_is_edited_after_its_call():
    scale = cg.wrap("torch", "numpy", vjp=lambda args, out, seed: (seed * args[1], None))(
        np.multiply
    )
    factors = np.empty(5000, "float32")

    def twice(x):
        for factors[:] in 2, 3:
            x = scale(x, factors)
        return x

    assert_close(TORCH.grad(twice, TORCH.array(np.ones(5000, "float32"))), np.full(5000, 6))


def test_a_second_derivative_of_a_jax_body_sees_the_closure_of_its_call():
    factor, x = None, TORCH.array(X).requires_grad_()
    cube, total = cg.wrap("torch", "jax")(lambda x: factor * x**3), 0
    for factor in 2.0, 3.0:  # noqa: B007
        total = total + cube(x).sum()
    (slope,) = TORCH.module.autograd.grad(total, x, create_graph=True)
    assert_close(TORCH.module.autograd.grad(slope, x, x)[0], 30 * X * X)


@directions(from_source(JAX, pairs=TRACING))
def test_an_option_is_fixed_in_a_trace_that_jax_does_not_announce(source, target):
    options = {"phase": 0.0}
    shift = cg.wrap("jax", target.name)(lambda x, given: x * x + given["phase"])

    @JAX.module.checkpoint
    def twice(x):
        for options["phase"] in 1.0, 2.0:
            x = shift(x, options)
        return x

    for _ in range(2):
        assert_close(twice(JAX.array(X)), (X * X + 1) ** 2 + 2)
        options["phase"] = 0.0


@directions(BATCHING)
def test_each_row_sees_the_state_that_the_last_one_left(source, target):
    state = {"total": target.array(0 * X)}

    def running(x):
        state["total"] = state["total"] * 0.5 + x
        return state["total"] * 1

    rows = ramp(2, 3)
    found = vmap(source, cg.wrap(source.name, target.name)(running))(source.array(rows))
    assert_close([found, state["total"]], [[rows[0], rows[0] / 2 + rows[1]], rows[0] / 2 + rows[1]])


@directions(RULE_PAIRS)
def test_rules_see_the_options_of_their_own_call(source, target):
    options, counts, gain = {}, {"calls": 0}, 0.0

    def body(x, given):
        counts["calls"] += 1
        return x * (given["dt"] + gain)

    def vjp(args, out, cotangent):
        counts["calls"] += 1
        return cotangent * (args[1]["dt"] + gain), None

    advance = cg.wrap(source.name, target.name, vjp=vjp)(body)

    def rollout(x):
        nonlocal gain
        for options["dt"], gain in (2.0, 0.5), (3.0, -1.0), (5.0, 2.0):  # noqa: B007
            x = advance(x, options)
        return x

    assert_close(source.grad(rollout, source.array(X)), np.full(3, 2.5 * 2 * 7))
    assert counts["calls"] == 6


def vmap(source, fn):
    return source.module.vmap(fn)


@directions(BATCHING)
def test_each_row_keeps_what_the_body_wrote_to_its_one_buffer(source, target):
    if target is JAX:
        return_buffer = target.sin
    elif target is TF:
        work = TF.module.Variable(X, trainable=False)
        return_buffer = lambda x: _assign(work, x)
    elif target is DRJIT:
        work = DRJIT.array(X)

        def return_buffer(x):
            work[:] = target.sin(x)
            return work
    else:
        work = target.array(X)
        return_buffer = lambda x: target.math.sin(x, out=work)
    rows = ramp(4, 3)
    wrapped = vmap(source, cg.wrap(source.name, target.name)(return_buffer))
    for _ in range(2):
        assert_close(wrapped(source.array(rows)), np.sin(rows))


def _assign(variable, x):
    variable.assign(TF.sin(x))
    return variable


@directions(from_source(JAX, pairs=RULE_PAIRS))
def test_each_row_keeps_what_a_rule_wrote_to_its_one_buffer(source, target):
    work = target.array(X)

    def vjp(args, out, cotangent):
        return target.math.multiply(cotangent[::-1], 3 * args[0] ** 2, out=work)

    cube = cg.wrap("jax", target.name, vjp=vjp)(lambda x: (x**3)[::-1])
    jax, rows = JAX.module, ramp(2, 3)
    assert_close(jax.jacrev(cube)(JAX.array(X)), np.diag(3 * X**2)[::-1])
    assert_close(jax.vmap(jax.grad(lambda x: cube(x).sum()))(JAX.array(rows)), 3 * rows**2)


@directions(from_source(JAX, pairs=ALL_PAIRS))
def test_each_row_keeps_its_own_numbers_and_keys(source, target):
    def body(x):
        first = float(target.numpy(x)[0])
        entries = [("double", x * 2), ("half", x * 0.5), ("first", first), ("size", 3)]
        return dict(entries if first < 1 else entries[::-1])

    rows = ramp(4, 3)
    found = vmap(source, cg.wrap("jax", target.name)(body))(source.array(rows))
    assert_close([found[key] for key in ("double", "half")], [2 * rows, rows / 2])
    assert_close([found["first"], found["size"]], [rows[:, 0], [3] * 4])


@directions([(JAX, target) for target in RULE_TARGETS])
def test_rows_with_different_strings_are_an_error(source, target):
    label = cg.wrap("jax", target.name)(lambda x: (x, "low" if x[0] < 1 else "high"))
    with pytest.raises(ValueError, match=r"<lambda>: result\[1\] differs between the rows"):
        vmap(source, lambda x: label(x)[0])(source.array(ramp(4, 3)))
