"""What a trial or a traced function changes is kept whole, seen by the right call, or reported."""

import configparser
import functools
import os
import queue
import threading
import types

import numpy as np
import pytest
from bodies import wrap
from cells import COMPILED_PAIRS, RULE_PAIRS, XLA, directions, from_source, to_target
from test_recomputation import KINDS, ONES, Checkpoint, by_jax, kind

import crossgrad as cg
from crossgrad._runtime import tickets
from support import (
    DEVICE,
    DRJIT,
    JAX,
    NUMPY,
    PAIRS,
    PUBLIC_ONLY,
    TF,
    TORCH,
    assert_close,
    ramp,
    run_script,
)

__all__ = ["kind"]

pytestmark = [
    pytest.mark.usefixtures("quick_collections"),
    pytest.mark.filterwarnings("error::RuntimeWarning"),
]
X = ramp(3, start=1)
TRACING = from_source(JAX, TF, pairs=COMPILED_PAIRS)
TO_TORCH, TO_NUMPY = to_target(TORCH, pairs=TRACING), to_target(NUMPY, pairs=TRACING)
FROM_JAX = from_source(JAX, pairs=PAIRS)


def steps(source, fn, count=2):
    program = source.compile(lambda x: fn(x))
    return [source.numpy(program(source.array(X))) for _ in range(count)]


class Doubling:
    def __call__(self, net):
        net.gain = 2.0


@directions(TO_TORCH)
class TestSetUpIsAllOrNothing:
    @pytest.mark.parametrize("work", ["eval", "hook", "layer", "callable", "cached", "text"])
    def test_its_flag_does_not_outlast_its_work(self, source, target, work):
        nn = TORCH.module.nn

        def body():
            net, state = nn.Sequential(nn.Dropout(1.0).train(work == "eval")), {"is_ready": False}
            net.gain, settings = 1.0, functools.cache(lambda: types.SimpleNamespace(shift=0.0))
            prepare = {
                "eval": lambda net: net.eval(),
                "hook": lambda net: net.register_forward_hook(lambda _, x, y: 2 * y),
                "layer": lambda net: net.append(nn.Tanh()),
                "callable": Doubling(),
                "text": lambda net: setattr(net, "gain", 5.0),
                "cached": lambda net: setattr(settings(), "shift", 3.0),
            }[work]

            def run(x):
                if not state["is_ready"]:
                    prepare(net)
                    state["is_ready"] = True
                net.gain += 1
                return net(x) * net.gain + settings().shift

            return run

        twin = body()
        expected = [twin(TORCH.array(X)) for _ in range(2)]
        assert_close(steps(source, wrap(source, target)(body())), expected)

    def test_it_stays_beside_a_log(self, source, target, tmp_path):
        state = {"is_ready": False, "log": []}

        def body(x):
            if not state["is_ready"]:
                (tmp_path / "logs").mkdir()
                state["is_ready"] = True
            state["log"].append(1)
            return x * len(state["log"])

        assert_close(steps(source, wrap(source, target)(body)), [X, 2 * X])


def self_preparing(prepare):
    nn = TORCH.module.nn

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.net, self.is_ready = nn.Sequential(nn.Dropout(0.0)), False
            self.finish = abs

        def double(self, _, x, y):
            return 2 * y

        def forward(self, x):
            if not self.is_ready:
                prepare(self)
                self.finish = abs
                self.is_ready = True
            return self.finish(self.net(x)) * (3 if self.net.training else 5)

    return Model()


class TestSetUpOfAWrappedModel:
    @pytest.mark.parametrize("is_compiled", [False, True])
    @pytest.mark.parametrize("work", ["eval", "all", "hook"])
    def test_the_original_gets_both_the_flag_and_the_work(self, work, is_compiled):
        prepare, gain = {
            "eval": (lambda model: model.net.eval(), 5),
            "all": (lambda model: model.eval(), 5),
            "hook": (lambda model: model.net.register_forward_hook(lambda _, x, y: 2 * y), 6),
        }[work]
        model = cg.wrap_module(original := self_preparing(prepare), "jax")
        apply = JAX.compile(model.apply) if is_compiled else model.apply
        for _ in range(3):
            assert_close(apply(model.params, model.state, JAX.array(X))[0], gain * X)
        assert_close(original(TORCH.array(X)), gain * X)
        original.train()
        assert_close(apply(model.params, model.state, JAX.array(X))[0], original(TORCH.array(X)))

    @pytest.mark.parametrize("work", ["layer", "weights", "function", "method"])
    def test_work_that_cannot_reach_the_original_is_refused(self, work):
        torch = TORCH.module
        prepare = {
            "layer": lambda model: model.net.append(torch.nn.Tanh()),
            "weights": lambda model: model.net.append(torch.nn.PReLU(device=DEVICE)),
            "function": lambda model: None,
            "method": lambda model: model.net.register_forward_hook(model.double),
        }[work]
        original, twin = self_preparing(prepare), self_preparing(prepare)
        original.finish = twin.finish = torch.neg if work == "function" else abs
        model = cg.wrap_module(original, "jax")
        with pytest.raises(ValueError, match="set up .* once before wrap_module"):
            model.apply(model.params, model.state, JAX.array(X))
        assert_close(original(TORCH.array(X)), twin(TORCH.array(X)))
        model = cg.wrap_module(original, "jax")
        assert_close(model.apply(model.params, model.state, JAX.array(X))[0], twin(TORCH.array(X)))


def assigning(fn, write):
    """Weighs a call at 2 and a call at 5 differently."""

    def step(x):
        write(2.0)
        first = fn(x)
        write(5.0)
        return first + 10 * fn(x)

    return step


@directions(TO_NUMPY)
@pytest.mark.parametrize("place", ["cache", "bounded", "parser", "environment", "dtype"])
def test_each_call_sees_its_own_setting(source, target, place, monkeypatch, request):
    torch, parser = TORCH.module, configparser.ConfigParser()
    cached = functools.lru_cache(4 if place == "bounded" else None)(lambda name: {})
    parser["run"] = {}
    monkeypatch.setenv("CROSSGRAD_TEST_GAIN", "1")
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    read, write = {
        "parser": (
            lambda: parser["run"].getfloat("gain"),
            lambda x: parser.set("run", "gain", str(x)),
        ),
        "environment": (
            lambda: float(os.environ["CROSSGRAD_TEST_GAIN"]),
            lambda x: os.environ.update(CROSSGRAD_TEST_GAIN=str(x)),
        ),
        "dtype": (
            lambda: 2 if torch.get_default_dtype() == torch.float64 else 5,
            lambda x: torch.set_default_dtype(torch.float64 if x == 2 else torch.float32),
        ),
    }.get(place, (lambda: cached("run")["gain"], lambda x: cached("run").update(gain=x)))
    step = assigning(wrap(source, target)(lambda x: x * read()), write)
    assert_close(steps(source, step), [52 * X] * 2)


def assert_step_and_gradient(step):
    program = JAX.compile(JAX.module.value_and_grad(lambda x: (step(x) * X).sum()))
    for _ in range(2):
        assert_close(program(JAX.array(X)), (52 * X @ X, 52 * X))


@directions(to_target(TF, pairs=FROM_JAX))
@pytest.mark.parametrize("library", ["tf", "keras"])
def test_each_call_sees_its_own_value_of_a_variable(source, target, library):
    import keras

    gain = (keras if library == "keras" else TF.module).Variable(1.0, trainable=False)
    scaled = wrap(source, target)(lambda x: x * gain)
    assert_step_and_gradient(assigning(scaled, gain.assign))
    follow = source.compile(lambda x: scaled(x) + scaled(x))
    for value in 3.0, 4.0:
        gain.assign(value)
        assert_close(follow(source.array(X)), 2 * value * X)


@directions(to_target(DRJIT, pairs=FROM_JAX))
def test_each_call_sees_its_own_value_of_a_drjit_array(source, target):
    gain = DRJIT.array(np.ones(1, "float32"))
    scaled = wrap(source, target)(lambda x: x * gain)
    assert_step_and_gradient(assigning(scaled, functools.partial(gain.array.__setitem__, 0)))


@pytest.mark.skipif(DEVICE != "cpu", reason="Warp is tested on the host")
def test_each_call_sees_its_own_value_of_a_warp_array():
    wp = pytest.importorskip("warp")
    gains = wp.ones(3, dtype=wp.float32, device="cpu")
    read = cg.wrap("jax", "warp", out=lambda x: x)(lambda x: wp.clone(gains))
    assert_close(steps(JAX, assigning(lambda x: x * read(x), gains.fill_)), [52 * X] * 2)


@directions(to_target(DRJIT, pairs=FROM_JAX))
def test_an_edit_of_a_scene_between_two_calls_is_refused(source, target):
    mi = pytest.importorskip("mitsuba")
    mi.set_variant("llvm_ad_rgb" if DEVICE == "cpu" else "cuda_ad_rgb")
    params = mi.traverse(mi.load_dict({"type": "dielectric"}))
    scaled = wrap(source, target)(lambda x: x * params["eta"])
    with pytest.raises(Exception, match=r"\('params'\) that the compiled function edits"):
        steps(source, assigning(scaled, lambda eta: params.update({"eta": eta})))


@directions(to_target(TORCH, DRJIT, pairs=FROM_JAX))
def test_an_edit_of_a_large_array_is_refused(source, target):
    table = target.array(np.ones(2000, "float32"))
    scaled = wrap(source, target)(lambda x: x * table[0])
    with pytest.raises(Exception, match=r"\('table'\) that the compiled function edits"):
        steps(source, assigning(scaled, functools.partial(table.__setitem__, 0)))


@directions(TO_TORCH)
def test_the_write_of_another_calls_trial_is_no_edit(source, target):
    table = TORCH.array(np.ones(2000, "float32"))
    read = wrap(source, target)(lambda x: x * table[0])
    grow = wrap(source, target)(lambda x: x * table.add_(float(x[0] * 0 + 1))[0])
    assert_close(steps(source, lambda x: grow(read(x))), [2 * X, 6 * X])


@directions(from_source(TF, pairs=TO_NUMPY))
class TestVariablesOfTheGraph:
    def scaled(self, source, target):
        gain = TF.module.Variable(1.0, trainable=False)
        return wrap(source, target)(lambda x: x * gain.numpy()), gain

    def test_each_call_sees_its_own_value(self, source, target):
        scaled, gain = self.scaled(source, target)
        assert_close(steps(source, assigning(scaled, gain.assign), 20), [52 * X] * 20)

    def test_a_count_at_the_end_of_the_step_comes_last(self, source, target):
        scaled, gain = self.scaled(source, target)
        found = steps(source, lambda x: (scaled(scaled(x)), gain.assign_add(1.0))[0], 20)
        assert_close(found, [n * n * X for n in range(1, 21)])

    @pytest.mark.skipif(PUBLIC_ONLY, reason="XLA needs private entry points")
    @pytest.mark.parametrize("is_first", [False, True])
    def test_an_assignment_under_xla_is_refused(self, source, target, is_first):
        scaled, gain = self.scaled(source, target)
        step = assigning(scaled, gain.assign) if is_first else lambda x: gain.assign(scaled(x)[0])
        with pytest.raises(RuntimeError, match="each would wait for the other"):
            TF.compile(lambda x: XLA.compile(step)(x)).get_concrete_function(TF.array(X))


@pytest.mark.skipif(PUBLIC_ONLY or DEVICE != "cpu", reason="XLA, from TensorFlow")
@pytest.mark.skipif(os.environ.get("CROSSGRAD_TEST_OPERATORS") != "all", reason="slow")
def test_an_audit_does_not_wait_for_a_variable_that_xla_assigns():
    run_script(
        """
        import crossgrad as cg, tensorflow as tf
        model = {"steps": tf.Variable(0.0), "gain": tf.Variable(2.0)}
        scaled = cg.wrap("tf", "numpy")(lambda x: x * model["gain"].numpy())
        step = tf.function(lambda x: model["steps"].assign_add(scaled(x)), jit_compile=True)
        assert [float(step(tf.constant(3.0))) for _ in range(2)] == [6, 12]
        """
    )


@directions(from_source(JAX, TORCH, pairs=RULE_PAIRS))
@pytest.mark.parametrize("store", ["key", "stack"])
def test_each_rows_rule_sees_what_its_own_row_saved(source, target, store):
    saved, stack, math = {}, [], target.math

    def body(x):
        saved["slope"] = math.cos(x)
        stack.append(saved["slope"])
        return math.sin(x)[::-1]

    def vjp(args, out, seed):
        return (seed[::-1] * (saved["slope"] if store == "key" else stack.pop()),)

    vmap, rows = source.module.vmap, ramp(2, 2, 3)
    batched = vmap(vmap(wrap(source, target, vjp=vjp)(body)))
    gradient = source.grad(lambda x: batched(x) * source.array(X), source.array(rows))
    assert_close(gradient, X[::-1] * np.cos(rows))


@directions(from_source(JAX, pairs=RULE_PAIRS))
def test_each_rows_forward_rule_does_too(source, target):
    saved, jax, rows = {}, JAX.module, ramp(4, 3)
    body = lambda x: saved.update(slope=target.math.cos(x)) or target.math.sin(x)
    sine = wrap(source, target, jvp=lambda args, out, dx: dx[0] * saved["slope"])(body)
    x = source.array(rows)
    assert_close(jax.jvp(jax.vmap(sine), (x,), (x,))[1], rows * np.cos(rows))


def filled(kind):
    waiting = kind()
    for n in 3.0, 1.0, 4.0, 2.0, 5.0:
        waiting.put(n)
    return waiting


@directions(TO_NUMPY)
@pytest.mark.parametrize("stream", ["sobol", "spawn", "seeds", "queue", "priority"])
def test_a_trial_does_not_advance_a_stream(source, target, stream):
    make, take = {
        "sobol": (lambda: TORCH.module.quasirandom.SobolEngine(1), lambda s: s.draw(3)[2, 0]),
        "spawn": (lambda: np.random.default_rng(0), lambda s: s.spawn(1)[0].random()),
        "seeds": (lambda: np.random.SeedSequence(0), lambda s: s.spawn(1)[0].pool[0] % 97),
        "queue": (lambda: filled(queue.Queue), lambda s: s.get()),
        "priority": (lambda: filled(queue.PriorityQueue), lambda s: s.get()),
    }[stream]
    ours, twin = make(), make()
    found = steps(source, wrap(source, target)(lambda x: x * float(take(ours))))
    assert_close(found, [X * float(take(twin)) for _ in range(2)])


def test_a_queue_keeps_what_another_thread_adds_during_a_trial():
    waiting = filled(queue.Queue)

    def body(x):
        first = waiting.get()
        (producer := threading.Thread(target=waiting.put, args=(9.0,))).start()
        producer.join()
        return x * first

    JAX.compile(wrap(JAX, NUMPY)(body)).trace(JAX.array(X))
    assert (list(waiting.queue), waiting.unfinished_tasks) == ([3, 1, 4, 2, 5, 9], 6)


def test_an_item_that_another_thread_takes_from_a_trial_is_reported():
    waiting = queue.Queue()

    def body(x):
        waiting.put(x)
        (consumer := threading.Thread(target=waiting.get)).start()
        consumer.join()
        return x

    with pytest.warns(RuntimeWarning, match="queue.* out= and ordered=True"):
        JAX.compile(wrap(JAX, NUMPY)(body)).trace(JAX.array(X))


@directions(to_target(TF, pairs=FROM_JAX))
@pytest.mark.parametrize("is_dense", [False, True])
def test_a_trial_leaves_nothing_in_a_hash_table(source, target, is_dense):
    tf, lookup = TF.module, TF.module.lookup.experimental
    table = (
        lookup.DenseHashTable(tf.int64, tf.float32, 0.0, -1, -2)
        if is_dense
        else lookup.MutableHashTable(tf.int64, tf.float32, 0.0)
    )

    def body(x):
        key = tf.constant([1], tf.int64)
        table.insert(key, table.lookup(key) + float(x[0]))
        return x * table.lookup(key)

    assert_close(steps(source, wrap(source, target)(body)), [X, 2 * X])


@directions(from_source(TORCH, pairs=to_target(TF, pairs=PAIRS)))
@pytest.mark.parametrize("name", ["torch", "reentrant"])
@pytest.mark.parametrize("library", ["tf", "keras"])
def test_a_checkpoint_keeps_the_draws_of_tensorflow(source, target, name, library):
    import keras
    import tensorflow as tf

    layer = keras.layers.Dropout(0.5)
    body = {"tf": lambda x: tf.nn.dropout(x, 0.5), "keras": lambda x: layer(x, training=True)}
    noisy, kind = wrap(source, target)(body[library]), Checkpoint(*KINDS[name][:3])
    out, gradient = kind.step(kind.region(lambda x: noisy(x) * x))(ONES, ramp(64))
    assert set(out) == {0, 2}
    assert_close(gradient, 2 * out * ramp(64))


def test_a_checkpoint_keeps_a_draw_that_fills_a_cache(kind):
    features = functools.cache(lambda: np.random.rand())
    noisy = kind.wrap(lambda x: x * x * (features() + np.random.rand()))
    out, gradient = kind.step(kind.region(noisy))(ONES, ramp(64))
    assert_close(gradient, 2 * out * ramp(64))


def test_a_checkpoint_keeps_a_small_tensor_that_it_may_not_read(monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setattr(tickets, "_is_on_host", lambda array: False)
    weight = TORCH.array(X)
    _, pullback = JAX.vjp(by_jax(wrap(JAX, TORCH)(lambda x: x * x * weight)), JAX.array(X))
    weight.mul_(3)
    for _ in range(2):
        assert_close(pullback(JAX.array(X))[0], 2 * X**3)
