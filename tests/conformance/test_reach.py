"""What lies in a body's reach is kept as the user left it, whether the body uses it or not."""

import array
import collections
import functools
import types
import warnings
import weakref

import numpy as np
import pytest

import crossgrad as cg
from support import JAX, TORCH, assert_close, ramp

jax, torch = JAX.module, TORCH.module
X = ramp(3, start=1)
settings = types.ModuleType("settings")


class Layer:
    def __init__(self, size):
        self.weight, self.total, self.calls = np.ones(size, "f"), np.zeros(size, "f"), 0

    def forward(self, x):
        return x * self.weight

    def vjp(self, args, out, cotangent):
        self.calls += 1
        self.total += cotangent * args[0]
        return (cotangent * self.weight,)


@pytest.mark.parametrize("size", [3, 3000])
@pytest.mark.parametrize("rebinds", [False, True])
def test_a_rule_accumulates_once_from_the_latest_value(size, rebinds):
    layer = Layer(size)
    fn = cg.wrap("torch", "numpy", vjp=layer.vjp)(layer.forward)
    x = TORCH.array(ramp(size)).requires_grad_()
    for step in (1, 2):
        layer.total += 5
        loss = (fn(x) + fn(2 * x) + fn(4 * x)).sum()
        if rebinds:
            layer.total = np.zeros(size, "f")
        else:
            layer.total[:] = 0
        loss.backward()
        assert_close(layer.total, 7 * ramp(size))
        assert layer.calls == 3 * step


@pytest.mark.parametrize("kind", ["class", "instance", "module"])
def test_a_rule_sees_the_data_of_classes_and_modules_as_its_call_did(kind):
    class Options:
        gain = 2.0

    settings.gain, options = 2.0, Options()
    read = {
        "class": lambda: Options.gain,
        "instance": lambda: options.gain,
        "module": lambda: settings.gain,
    }[kind]
    fn = cg.wrap("torch", "numpy", vjp=lambda _, y, c: (c * read(),))(lambda x: x * read())
    x = TORCH.array(X).requires_grad_()
    y = fn(x)
    Options.gain = settings.gain = 5.0
    y.backward(TORCH.array(X))
    assert_close(x.grad, 2 * X)


def test_a_trial_forgets_only_its_own_entries_in_a_cache():
    @functools.lru_cache(maxsize=2)
    def weight(name):
        return TORCH.array([1, 1, 1])

    weight("trained").mul_(3)
    step = jax.jit(cg.wrap("jax", "torch")(lambda x: x * weight("trained") + weight("new")))
    step.trace(JAX.array(X))
    assert weight.cache_info().currsize == 1
    assert_close(step(JAX.array(X)), 3 * X + 1)


def test_a_trial_keeps_orders_and_typed_arrays():
    jobs, recent = {"a": 1.0, "b": 2.0}, collections.OrderedDict(a=1, b=2)
    counts = array.array("f", [0])

    def body(x):
        recent.move_to_end(next(iter(recent)))
        counts[0] += 1
        return x * jobs.pop(next(iter(jobs)))

    assert_close(jax.jit(cg.wrap("jax", "numpy")(body))(JAX.array(X)), X)
    assert (list(jobs), list(recent), counts[0]) == (["b"], ["b", "a"], 1)


@pytest.mark.parametrize("size", [1 << 19, (1 << 24) + 1])
def test_a_large_buffer_is_written_once_by_any_means(size):
    buffer = np.zeros(size, "f")

    def body(x):
        memoryview(buffer)[0] += 1
        return x * buffer[0]

    assert_close(jax.jit(cg.wrap("jax", "numpy")(body))(JAX.array(X)), X)
    assert buffer.flags.writeable


def test_sparse_tensors_and_dead_proxies_may_be_in_reach():
    held = [TORCH.array(np.eye(3, dtype="f")).to_sparse(), weakref.proxy(Layer(1))]
    fn = cg.wrap("jax", "torch")(lambda x: (held[0] @ x[:, None])[:, 0])
    assert_close(jax.jit(fn)(JAX.array(X)), X)


def test_eval_in_a_step_fixes_only_its_own_model():
    teacher, student = torch.nn.Dropout(), torch.nn.Dropout()
    fn = cg.wrap("jax", "torch")(lambda x: student(teacher(x)))

    @jax.jit
    def step(x):
        teacher.eval()
        return fn(x)

    ones = JAX.array(np.ones(64))
    assert not step(ones).all()
    student.eval()
    teacher.train()
    assert_close(step(ones), ones)


def test_a_traced_function_that_resets_state_or_seeds_is_warned():
    state = {"count": 0}

    @cg.wrap("jax", "torch")
    def noisy(x):
        state["count"] += 1
        return x + torch.rand(())

    def resetting(x):
        state["count"] = 10
        return noisy(x)

    def seeding(x):
        torch.manual_seed(0)
        return noisy(x)

    for step, message in (resetting, "changes 'count'"), (seeding, "sets a seed"):
        with pytest.warns(RuntimeWarning, match=message):
            jax.jit(step).trace(JAX.array(X))


def test_weights_that_the_body_does_not_use_draw_no_warning():
    class Trainer:
        def __init__(self):
            self.model, self.gain = torch.nn.Linear(3, 3), 2.0

        def augment(self, x):
            return x * self.gain

    model = torch.nn.Linear(3, 3, bias=False)
    functional = lambda w, x: torch.func.functional_call(model, {"weight": w}, (x,))
    with warnings.catch_warnings():
        warnings.simplefilter("error", cg.ConstantWeightWarning)
        assert_close(cg.wrap("jax", "torch")(Trainer().augment)(JAX.array(X)), 2 * X)
        assert_close(cg.wrap("jax", "torch")(functional)(JAX.array(np.eye(3)), JAX.array(X)), X)


def test_each_row_draws_anew_from_a_numpy_generator():
    generator = np.random.default_rng(0)
    fn = cg.wrap("jax", "torch")(lambda x: x * generator.random())
    assert_close(jax.vmap(fn)(JAX.array(X)), X * np.random.default_rng(0).random(3).astype("f"))


def test_a_declared_body_that_counts_keeps_its_loop():
    count = [0]

    @cg.wrap("jax", "numpy", out=lambda x: x)
    def body(x):
        count[0] += 1
        return x

    @jax.jit
    def step(x):
        jax.lax.scan(lambda y, _: (body(y), None), x, length=3)
        return x

    step(JAX.array(X)).block_until_ready()
    assert count == [3]


def test_a_checkpoint_sees_a_constant_as_it_was_before_an_edit():
    weight = TORCH.array(X)
    fn = jax.checkpoint(cg.wrap("jax", "torch")(lambda x: x * weight))
    _, pullback = jax.vjp(fn, JAX.array(0 * X))
    weight.mul_(3)
    assert_close(pullback(JAX.array(X))[0], X * X)
