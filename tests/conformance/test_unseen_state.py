"""State that a comparison of objects before and after a trial or a trace would miss."""

import contextvars
import itertools
import random
import threading
import types
import warnings

import numpy as np
import pytest
from bodies import dropout, wrap
from cells import COMPILED_PAIRS, RULE_PAIRS, XLA, directions, from_source, to_target

from crossgrad._runtime import audit, late
from support import DEVICE, JAX, NUMPY, PUBLIC_ONLY, TF, TORCH, assert_close, ramp

pytestmark = [
    pytest.mark.usefixtures("quick_collections"),
    pytest.mark.filterwarnings("error::RuntimeWarning"),
]
X = ramp(3, start=1)
TRACING = from_source(JAX, TF, XLA, pairs=COMPILED_PAIRS)
REORDERING = from_source(JAX, XLA, pairs=TRACING)
SOURCES = to_target(NUMPY, pairs=TRACING)
TO_TORCH = to_target(TORCH, pairs=TRACING)
AUTOGRAPH = [("autograph", NUMPY)] * (DEVICE == "cpu")
scale = 2.0


def stepper(source, fn):
    program = source.compile(lambda x: fn(x))
    return lambda x=X: source.numpy(program(source.array(x)))


def is_marked(target, x):
    return target.numpy(x)[0] == -77


@directions(REORDERING)
@pytest.mark.parametrize("effect", ["draws", "changes"])
def test_an_effect_on_a_branch_that_the_trial_missed_is_reported(source, target, effect):
    log = []
    # The driver's first use writes to it, which would be an effect.
    is_marked(target, target.array(X))

    def noisy(x):
        return dropout(target, x) if is_marked(target, x) else x * 2

    def logging(x):
        if is_marked(target, x):
            log.append(1)
        return x * 2

    wrapped = wrap(source, target)(noisy if effect == "draws" else logging)
    if PUBLIC_ONLY and (target, effect) == (TF, "draws"):
        # No run could show TF's draw, so the body's code is enough to have it ordered.
        assert JAX.module.make_jaxpr(wrapped)(JAX.array(X)).effects
        return
    step = stepper(source, wrapped)
    for _ in range(4):
        assert_close(step(), 2 * X)
    with pytest.warns(RuntimeWarning, match=f"{effect} .* ordered=True"):
        step(-77 + 0 * X)
    step(-77 + 0 * X)


@directions(from_source(JAX, pairs=to_target(NUMPY, TORCH, TF, pairs=TRACING)))
def test_a_write_to_an_array_on_such_a_branch_is_reported(source, target):
    total = TF.module.Variable(X, trainable=False) if target is TF else target.array(X)

    def body(x):
        if is_marked(target, x):
            total.assign(x) if target is TF else total.__setitem__(..., x)
        return x * 2

    step = stepper(source, wrap(source, target)(body))
    step()
    with pytest.warns(RuntimeWarning, match="changes an array"):
        step(-77 + 0 * X)


def test_a_generator_on_such_a_branch_is_reported_and_keeps_its_place():
    rng, twin = np.random.default_rng(0), np.random.default_rng(0)
    step = stepper(JAX, wrap(JAX, NUMPY)(lambda x: x * rng.random() if x[0] == -77 else x))
    step()
    with pytest.warns(RuntimeWarning, match="draws"):
        assert_close(step(-77 + 0 * X), np.full(3, -77 * twin.random()))
    assert rng.random() == twin.random()


@directions(to_target(TORCH, pairs=REORDERING))
def test_a_model_that_was_traced_in_evaluation_is_watched_once_it_trains(source, target):
    model = TORCH.module.nn.Dropout().eval()
    plain, declared = (
        stepper(source, wrap(source, target, ordered=o)(model)) for o in (False, True)
    )
    for step in [plain, declared] * 5:
        assert_close(step(), X)
    model.train()
    declared()
    with pytest.warns(RuntimeWarning, match="draws"):
        plain()


def test_a_pure_body_is_seldom_watched(monkeypatch):
    watched, watching = [], audit.Audit._watching
    monkeypatch.setattr(audit.Audit, "_watching", lambda *a: watched.append(1) or watching(*a))
    options = {"rate": 0}
    step = stepper(JAX, wrap(JAX, NUMPY)(lambda x: x * options["rate"] if x[0] else x))
    for options["rate"] in range(100):
        assert_close(step(), X * options["rate"])
    assert len(watched) == 7


def test_the_draws_of_another_thread_are_not_the_bodys():
    started, done = threading.Semaphore(0), threading.Semaphore(0)
    signal, wait = (lambda: started.release()), (lambda: done.acquire())

    def load():
        started.acquire()
        random.random()
        done.release()

    def body(x):
        if x[0] == -77:
            signal()
            wait()
        return x

    step, loader = stepper(JAX, wrap(JAX, NUMPY)(body)), threading.Thread(target=load)
    loader.start()
    assert_close(step(-77 + 0 * X), -77 + 0 * X)
    loader.join()


def autocast(enabled=True):
    return TORCH.module.autocast(TORCH.device, TORCH.module.bfloat16, enabled=enabled)


def product_in(source):
    weight = TORCH.array(ramp(3, 3, step=0.013))
    body = lambda x: (weight @ x[:, None])[:, 0].float()
    return wrap(source, TORCH)(body), lambda: TORCH.numpy(body(TORCH.array(X)))


@directions(TO_TORCH)
@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize("inside", [False, True])
def test_a_step_has_the_precision_of_an_eager_call_or_warns(source, target, first, inside):
    product, native = product_in(source)
    if inside:
        product, native = autocast()(product), autocast()(native)
    step = stepper(source, product)
    with autocast(first):
        for _ in range(5):
            assert_close(step(), native())
    with autocast(not first), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        is_right = np.array_equal(step(), native())
    assert is_right != any("torch.autocast around this step" in str(w.message) for w in caught)
    assert is_right or not inside or first


@directions(from_source(TF, pairs=TO_TORCH))
def test_a_trace_inside_autocast_whose_first_step_is_outside(source, target):
    product, _ = product_in(source)
    with autocast():
        step = TF.compile(lambda x: product(x)).get_concrete_function(TF.array(X))
    with pytest.warns(RuntimeWarning, match="autocast"):
        step(TF.array(X))


@directions(TRACING)
def test_a_context_variable_is_an_option(source, target):
    gain, shift = contextvars.ContextVar("gain", default=1.0), contextvars.ContextVar("shift")
    affine = wrap(source, target)(lambda x: x * gain.get() + shift.get(0.0))

    def twice(x):
        token = shift.set(10.0)
        x = affine(x)
        shift.reset(token)
        return affine(x)

    step = stepper(source, twice)
    assert_close(step(), X + 10)
    for value in 2.0, 3.0:
        gain.set(value)
        assert_close(step(), value * (value * X + 10))


@directions(SOURCES)
def test_a_context_variable_is_state(source, target):
    count, log = contextvars.ContextVar("count"), contextvars.ContextVar("log")
    log.set([])

    def body(x):
        count.set(count.get(0) + 1)
        log.get().append(1)
        return x * count.get()

    step = stepper(source, wrap(source, target)(body))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_close(step(), X)
    assert log.get() == [1]
    assert (count.get(0) == 1) != any("variable 'count'" in str(w.message) for w in caught)


@directions(RULE_PAIRS)
@pytest.mark.parametrize("place", ["far", "context", "array"])
def test_a_rule_sees_the_option_of_its_call_wherever_it_lies(source, target, place):
    far = [[{"gain": 1.0} for _ in range(2000)] for _ in range(3)]
    variable, array = contextvars.ContextVar("gain"), np.array([None, 1.0])
    read, write = {
        "far": (lambda: far[-1][-1]["gain"], lambda x: far[-1][-1].update(gain=x)),
        "context": (variable.get, variable.set),
        "array": (lambda: array[1], lambda x: array.__setitem__(1, x)),
    }[place]
    scaled = wrap(source, target, vjp=lambda _, y, seed: (seed * read(),))(lambda x: x * read())

    def rollout(x):
        for gain in 2.0, 3.0:
            write(gain)
            x = scaled(x)
        return x

    assert_close(source.grad(rollout, source.array(X)), np.full(3, 6))


def default_by_key(options):
    if "scale" not in options:
        options["scale"] = 2.0


def set_scale(options, value):
    options["scale"] = value


@directions(SOURCES + AUTOGRAPH)
@pytest.mark.parametrize("kind", ["key", "setdefault", "attribute", "cell", "helper"])
def test_an_option_that_is_set_only_if_it_is_unset_stays_live(source, target, kind):
    compile_, source = (
        (TF.module.function, TF) if source == "autograph" else (source.compile, source)
    )
    options, settings, factor = {}, types.SimpleNamespace(scale=None), None
    scaled = wrap(source, target)(lambda x: x * (options.get("scale") or settings.scale or factor))

    def step(x):
        nonlocal factor
        if kind == "key":
            options["scale"] = options.get("scale", 2.0)
        elif kind == "setdefault":
            options.setdefault("scale", 2.0)
        elif kind == "attribute" and settings.scale is None:
            settings.scale = 2.0
        elif kind == "cell" and factor is None:
            factor = 2.0
        elif kind == "helper":
            default_by_key(options)
        return scaled(x)

    program = compile_(step)
    assert_close(program(source.array(X)), 2 * X)
    if kind == "attribute":
        settings.scale = 5.0
    elif kind == "cell":
        factor = 5.0
    else:
        options["scale"] = 5.0
    assert_close(program(source.array(X)), 5 * X)


@directions(SOURCES)
def test_an_option_that_may_be_a_default_is_kept_with_a_warning(source, target):
    options = {}
    scaled = wrap(source, target)(lambda x: x * options["scale"])
    steps = {n: stepper(source, lambda x, n=n: set_scale(options, n) or scaled(x)) for n in (2, 3)}
    for n in 2, 3, 2:
        assert_close(steps[n](), n * X)
    options["scale"] = 5
    with pytest.warns(RuntimeWarning, match="gave to 'scale'"):
        assert_close(steps[2](), 2 * X)


@directions(SOURCES + AUTOGRAPH)
def test_an_option_that_is_assigned_the_value_that_it_has_is_fixed(source, target, monkeypatch):
    compile_, source = (
        (TF.module.function, TF) if source == "autograph" else (source.compile, source)
    )
    options, settings = {"inner": {"a": 1.0}, "low": 0.5}, types.SimpleNamespace(b=1.0, c=1.0)
    factor, model = 1.0, TORCH.module.nn.Identity()

    @wrap(source, target)
    def total(x):
        fixed = options["inner"]["a"] + settings.b + factor + scale + model.training
        return x * fixed + options["low"] + settings.c

    def step(x):
        global scale
        nonlocal factor
        options["inner"]["a"] = settings.b = factor = 1.0
        scale = 2.0
        model.train()
        options["low"] = min(options["low"], 100)
        if factor < 0:
            settings.c = 1.0
        return total(x)

    program = compile_(step)
    assert_close(program(source.array(X)), 6 * X + 1.5)
    options["inner"]["a"] = settings.b = factor = options["low"] = settings.c = 7.0
    monkeypatch.setitem(globals(), "scale", 7.0)
    model.eval()
    assert_close(program(source.array(X)), 6 * X + 14)


@directions(from_source(TF, pairs=SOURCES))
def test_a_trace_that_is_not_announced_keeps_each_calls_options(source, target, monkeypatch):
    monkeypatch.setattr(late, "trace_begins", lambda: None)
    crop = wrap(source, target)(lambda x, options: x[: options["length"]])

    def step(x):
        options = {"length": 2}
        first = crop(x, options)
        options["length"] = 1
        return first, crop(x, options)

    program = TF.compile(step, input_signature=[TF.module.TensorSpec([None])])
    assert_close(program(TF.array(X)), [X[:2], X[:1]])


@directions(to_target(NUMPY, TORCH, pairs=COMPILED_PAIRS))
def test_a_trial_leaves_nothing_in_an_array_of_objects(source, target):
    table = np.array([[0, None], [{}, None]])

    def body(x):
        table[0, 0] += 1
        table[1, 0][len(table[1, 0])] = None
        return x * table[0, 0]

    step = stepper(source, wrap(source, target)(body))
    for count in 1, 2:
        assert_close(step(), count * X)
        assert table.tolist() == [[count, None], [dict.fromkeys(range(count)), None]]


class Local(threading.local):
    gain, count = 1.0, 0


@directions(TO_TORCH)
def test_thread_local_options_and_state_are_the_callers(source, target):
    local = Local()

    @wrap(source, target)
    def counted(x):
        local.count += 1
        return x * local.gain + local.shift + local.count

    def twice(x):
        for local.shift in 10.0, 20.0:
            x = counted(x)
        return x

    step = stepper(source, twice)
    assert_close(step(), X + 33)
    local.gain = 2.0
    assert_close(step(), 2 * (2 * X + 13) + 24)
    assert local.count == 4


@directions(to_target(NUMPY, pairs=COMPILED_PAIRS))
def test_a_body_that_takes_from_an_iterator_is_told_what_to_declare(source, target):
    items = itertools.count()
    body = lambda x: x + np.float32(next(items))
    assert_close(stepper(source, wrap(source, target, out=lambda x: x, ordered=True)(body))(), X)
    with pytest.warns(RuntimeWarning, match="iterator.* out= and ordered=True"):
        stepper(source, wrap(source, target)(body))()


def refilling(buffer, fn):
    def twice(x):
        for buffer[:] in 2, 3:
            x = fn(x)
        return x

    return twice


@directions(SOURCES)
def test_a_large_array_that_the_traced_function_refills_is_reported(source, target):
    buffer = np.ones(5000, "float32")
    with pytest.warns(RuntimeWarning, match="large array"):
        stepper(source, refilling(buffer, wrap(source, target)(lambda x: x * buffer[:3])))()


@directions(RULE_PAIRS)
def test_a_large_array_that_is_refilled_before_a_rule_reads_it_is_reported(source, target):
    buffer, x = np.ones(5000, "float32"), source.array(X)
    body = lambda x: x * float(buffer[0])
    blind = wrap(source, target, vjp=lambda args, y, seed: (seed * y / args[0],))(body)
    assert_close(source.grad(refilling(buffer, blind), x), np.full(3, 6))
    reading = wrap(source, target, vjp=lambda args, y, seed: (body(seed),))(body)
    with pytest.warns(RuntimeWarning, match="large array"):
        source.grad(refilling(buffer, reading), x)
