"""`route="replay"` against the callback, and against the same mathematics in the caller."""

import concurrent.futures
import gc
import importlib.util
import threading

import cupy
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from replay_bodies import in_torch, wrapped

import crossgrad as cg
from crossgrad._runtime.replay import recording
from support import DRJIT, JAX, TORCH, assert_close, error_text, held, ramp
from support.drivers import Warp

HAS_WARP = importlib.util.find_spec("warp") is not None
WARP = pytest.param("warp", marks=pytest.mark.skipif(not HAS_WARP, reason="Warp is not installed"))
PAIRS = [(JAX, "torch"), (DRJIT, "torch"), (TORCH, "cupy"), (JAX, "cupy"), (DRJIT, "cupy")]
PAIRS += [pytest.param(source, "warp", marks=WARP.marks) for source in (TORCH, JAX)]
PAIRS += [pytest.param(Warp("cuda"), "torch", marks=WARP.marks)]
W = np.sin(ramp(4, 4, step=1.3)) / 2


def rows(step):
    return np.cos(ramp(3, 4, start=step, step=0.7))


def native(x, w, scale=0.5):
    return jnp.tanh((x[:, :, None] * w).sum(1)) * scale + x


def step_of(f):
    return jax.value_and_grad(lambda x, w: jnp.sin(f(x, w)).sum(), (0, 1))


def leaves(tree):
    return jax.tree.leaves(tree)


def replayed(body, source="jax", target="torch", **options):
    return cg.wrap(source, target, route="replay", **options)(body)


def phases(trace):
    return [event.phase for event in trace.events if event.kind == "pass"]


@pytest.mark.parametrize(("source", "target"), PAIRS, ids=str)
def test_it_equals_the_callback_over_inputs_and_scalars(source, target):
    ours, theirs = wrapped(source, target), wrapped(source, target, "callback")

    def run(f, step, scale):
        arrays = source.array(rows(step)), source.array(W + step / 9)
        return source.derivative("reverse", lambda x, w: f(x, w, scale), *arrays)

    for step, scale in enumerate([0.5, 0.5, 2.0, 0.5, 2.0]):
        with cg.trace() as trace:
            found = run(ours, step, scale)
        assert_close(found, run(theirs, step, scale))
        assert ("trace" in phases(trace)) == (step in (0, 2))
    assert {event.route for event in trace.events if event.kind == "pass"} == {"replay"}


@pytest.mark.parametrize("target", ["torch", "cupy", WARP])
def test_a_compiled_step(target):
    step, before = jax.jit(step_of(wrapped(JAX, target))), held()["residuals"]
    for n in range(6):
        assert_close(leaves(step(rows(n), W)), leaves(step_of(native)(rows(n), W)))
    waits = cg.stats()["cuda_waits"]
    jax.block_until_ready(step(rows(0), W))
    assert cg.stats()["cuda_waits"] == waits and cg.stats()["residuals"] == before


def test_a_compiled_step_does_not_take_the_gil(monkeypatch):
    """A run that holds the GIL begins by asking the source for its scope."""
    from crossgrad._adapters.jax.source import threads

    asked = []
    spy = type("Spy", (), {"is_xlas": property(lambda _: asked.append(1))})
    monkeypatch.setattr(threads, "_thread", spy())
    counts = {}
    for route in "replay", "callback":
        step = jax.jit(step_of(wrapped(JAX, "torch", route)))
        for n in range(4):
            asked.clear()
            jax.block_until_ready(step(rows(n), W))
        counts[route] = len(asked)
    assert counts == {"replay": 0, "callback": 2}


def rollout(f):
    return lambda x, w: jax.lax.scan(lambda x, _: (f(x, w) / 2, None), x, length=5)[0]


TRANSFORMS = {
    "scan": lambda f: step_of(rollout(f)),
    "unrolled": lambda f: step_of(lambda x, w: f(f(f(x, w) / 2, w / 2) / 2, w)),
    "jacobian": lambda f: jax.jacrev(f),
    "vmap": lambda f: step_of(lambda x, w: jax.vmap(f, (0, None))(jnp.stack([x, -x / 2]), w)),
    "checkpoint": lambda f: step_of(jax.checkpoint(f)),
    "jvp": lambda f: lambda x, w: jax.jvp(f, (x, w), (jnp.cos(x), w * w)),
    "hessian": lambda f: jax.hessian(lambda x, w: jnp.sin(f(x, w)).sum()),
}


@pytest.mark.parametrize("target", ["torch", "cupy", WARP])
@pytest.mark.parametrize("compiles", [True, False], ids=["jit", "eager"])
def test_transforms(target, compiles):
    """Most leave several calls outstanding, each of which must keep its own residuals."""
    for name in list(TRANSFORMS)[: None if target == "torch" else -2]:
        ours, theirs = TRANSFORMS[name](wrapped(JAX, target)), jax.jit(TRANSFORMS[name](native))
        ours = jax.jit(ours) if compiles else ours
        for n in range(3):
            arrays = jnp.asarray(rows(n)), jnp.asarray(W)
            print(name, n)
            assert_close(leaves(ours(*arrays)), leaves(theirs(*arrays)))


@pytest.mark.parametrize("target", ["cupy", WARP])
def test_torchs_own_transforms_and_the_tape(target):
    f, w = wrapped(TORCH, target), TORCH.array(W)
    twice = lambda f: lambda x, w: f(f(x, w).sin(), w)
    batched = lambda f: lambda x, w: torch.vmap(f, (0, None))(torch.stack([x, -x]), w)
    pairs = (torch.compile(twice(f), backend="aot_eager"), twice), (batched(f), batched)
    for n in range(3):
        x = TORCH.array(rows(n))
        for ours, transform in pairs:
            expected = TORCH.derivative("reverse", transform(in_torch), x, w)
            assert_close(TORCH.derivative("reverse", ours, x, w), expected)
        _, pullback = cg.vjp(lambda x: f(f(x, w), w), x)
        assert_close(pullback(x), TORCH.vjp(lambda x: in_torch(in_torch(x, w), w), x)[1](x))


@pytest.mark.skipif(not HAS_WARP, reason="Warp is not installed")
def test_a_warp_body_may_work_in_arrays_that_it_keeps():
    import warp as wp
    from warp_kernels import product, squash

    inner, out = (wp.zeros((3, 4), device="cuda", requires_grad=True) for _ in range(2))
    w = wp.array(W, device="cuda")

    def body(x):
        inner.zero_()
        wp.launch(product, (3, 4, 4), [x, w], [inner])
        wp.launch(squash, (3, 4), [x, inner, 0.5], [out])
        return out

    f = replayed(body, target="warp")
    step = step_of(rollout(lambda x, _: f(x)))
    for n, run in enumerate([step, *[jax.jit(step)] * 3]):
        w.assign(W * (n + 1) / 3)
        expected = step_of(rollout(native))(rows(n), W * (n + 1) / 3)
        assert_close(leaves(run(rows(n), W))[:2], leaves(expected)[:2])


def test_forward_mode_through_a_custom_function():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, seed):
            return 2 * ctx.saved_tensors[0] * seed

    f = replayed(Square.apply)
    for n in range(2):
        x, tangent = jnp.asarray(rows(n)), jnp.asarray(rows(7))
        assert_close(jax.jvp(f, (x,), (tangent,)), [x * x, 2 * x * tangent])


def test_an_entry_of_a_table_on_the_host_is_never_stale():
    table, x = np.ones(10_000), jnp.asarray(rows(0))
    f = replayed(lambda x: x * float(table[1234]))
    for value in 2, 3:
        table[1234] = value
        assert_close(f(x), x * value)


def test_pullbacks_are_taken_in_any_order_and_again():
    f, w, seed = wrapped(JAX, "torch"), jnp.asarray(W), jnp.asarray(rows(9))
    pullbacks = [jax.vjp(f, jnp.asarray(rows(n)), w)[1] for n in range(3)]
    for n in 1, 0, 2, 1, 1:
        assert_close(pullbacks[n](seed), jax.vjp(native, rows(n), w)[1](seed))
        f(seed, w)


@pytest.mark.parametrize("compiles", [True, False], ids=["jit", "eager"])
def test_weights_are_read_in_place(compiles):
    weight = TORCH.array(W)
    f = replayed(lambda x: in_torch(x, weight))
    step = step_of(lambda x, _: f(x))
    step = jax.jit(step) if compiles else step
    for n in range(5):
        # The update is still queued when the step begins.
        torch.cuda._sleep(4_000_000)
        weight.mul_(-0.9)
        found = step(jnp.asarray(rows(n)), jnp.zeros(()))
        assert_close(leaves(found)[:2], leaves(step_of(native)(rows(n), W * (-0.9) ** (n + 1)))[:2])
    # A pass that is new now belongs to a run that was captured before the updates.
    x, now = jnp.asarray(rows(0)), weight.cpu().numpy()
    assert_close(jax.jvp(f, (x,), (x,)), jax.jvp(lambda x: native(x, now), (x,), (x,)))


def test_an_eager_call_follows_what_the_body_closes_over():
    class Layer:
        def __init__(self):
            self.w, self.scale, self.shift, self.steps = TORCH.array(W), 0.5, torch.tensor(1.0), 0

        def run(self, x):
            return in_torch(x, self.w, self.scale) + self.shift

    layer, x = Layer(), jnp.asarray(rows(0))
    f = replayed(layer.run)
    edits = [
        lambda: None,
        lambda: setattr(layer, "scale", 3.0),
        lambda: setattr(layer, "w", layer.w * 2),
        lambda: setattr(layer.w, "data", -layer.w),
        lambda: layer.shift.add_(1),
    ]
    for edit in edits:
        edit()
        assert_close(f(x), layer.run(TORCH.array(rows(0))))
    layer.steps += 1
    with cg.trace() as trace:
        f(x)
    assert phases(trace) == ["call"]


def test_a_weight_that_changes_between_the_passes_raises():
    weight = TORCH.array(W)
    out, pullback = jax.vjp(replayed(lambda x: in_torch(x, weight)), jnp.asarray(rows(0)))
    weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        pullback(out)


@pytest.mark.parametrize("compiles", [True, False], ids=["jit", "eager"])
def test_dropout_draws_as_the_callback_does(compiles):
    masks = {}
    for route in "replay", "callback":
        drop = cg.wrap("jax", "torch", route=route)(lambda x: torch.nn.functional.dropout(x))
        step = jax.value_and_grad(lambda x, f=drop: ((y := f(f(x))).sum(), y), has_aux=True)
        step = jax.jit(step) if compiles else step
        torch.manual_seed(3)
        masks[route] = []
        for _ in range(4):
            (_, y), dx = step(jnp.ones(256))
            assert_close(dx, y)
            masks[route].append(np.asarray(y).tobytes())
    assert masks["replay"] == masks["callback"] and len(set(masks["replay"])) == 4


@pytest.mark.parametrize("target", ["torch", "cupy"])
def test_state_advances_once_a_call(target):
    total = cg.convert(TORCH.array(np.zeros(4, "float32")), target, copy=True)

    def accumulate(x):
        total.__iadd__(x)
        return total * 2

    f = replayed(accumulate, target=target)
    for n, run in enumerate([f, f, *[jax.jit(f)] * 3], 1):
        assert_close(run(jnp.ones(4)), np.full(4, 2.0 * n))


def test_a_frozen_model_in_training_has_calls_of_two_shapes_outstanding():
    found, x = {}, jnp.asarray(rows(0))
    for route in "replay", "callback":
        norm = torch.nn.BatchNorm1d(4).cuda().requires_grad_(False)
        f = cg.wrap("jax", "torch", route=route)(norm)
        gradient = jax.grad(lambda x, f=f: jnp.sin(f(x)).sum() + jnp.sin(f(x[:2] * 3)).sum())
        found[route] = [gradient(x), gradient(2 * x), *norm.buffers()]
    assert_close(found["replay"], found["callback"])


def test_a_wrapped_model_trains():
    torch.manual_seed(0)
    layers = torch.nn.Linear(4, 6), torch.nn.BatchNorm1d(6), torch.nn.Tanh(), torch.nn.Linear(6, 3)
    model, found = torch.nn.Sequential(*layers).cuda(), {}
    for route in "replay", "callback":
        net = cg.wrap_module(model, "jax", route=route)

        def loss(params, state, x, net=net):
            y, state = net.apply(params, state, x)
            return jnp.sin(y).sum(), state

        params, state, gradient = net.params, net.state, jax.grad(loss, has_aux=True)
        for n, step in enumerate([gradient] * 2 + [jax.jit(gradient)] * 3):
            with cg.trace() as trace:
                slopes, state = step(params, state, jnp.asarray(rows(n)))
            params = jax.tree.map(lambda w, g: w - 0.01 * g, params, slopes)
            assert n in (0, 2) or "trace" not in phases(trace)
        found[route] = leaves([params, state, step(params, state, jnp.asarray(rows(0)))])
    assert_close(found["replay"], found["callback"])


def test_a_triton_kernel():
    from triton_kernels import Cube

    cube = replayed(Cube.apply)
    step = jax.jit(jax.value_and_grad(lambda x: jnp.sin(cube(x)).sum()))
    for n in range(4):
        x = rows(n)
        assert_close(step(x), jax.value_and_grad(lambda x: jnp.sin(x**3).sum())(x))


@pytest.mark.parametrize("target", ["cupy", WARP])
def test_side_streams_and_two_threads(target):
    f, barrier = wrapped(TORCH, target), threading.Barrier(2)
    inputs = [[TORCH.array(a) for a in (rows(n), W)] for n in range(2)]
    expected = [TORCH.derivative("reverse", in_torch, *arrays) for arrays in inputs]
    TORCH.derivative("reverse", f, *inputs[0])

    def work(n):
        found = []
        with torch.cuda.stream(torch.cuda.Stream()):
            barrier.wait()
            for step in range(40):
                torch.cuda._sleep(200_000 * ((step + n) % 3))
                x, w = (array + 0 for array in inputs[n])
                found.append(TORCH.derivative("reverse", f, x, w))
                x.fill_(9)
            torch.cuda.current_stream().synchronize()
        return found

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        for found, wanted in zip(pool.map(work, range(2)), expected):
            assert_close(found, [wanted] * 40)


def test_two_threads_capture_and_launch_one_program():
    step = jax.jit(step_of(rollout(wrapped(JAX, "torch"))))
    expected = [leaves(step_of(rollout(native))(rows(n), W)) for n in range(2)]
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        found = list(pool.map(lambda n: leaves(step(rows(n % 2), W)), range(20)))
    assert_close(found, expected * 10)


def on_another_stream(x):
    with torch.cuda.stream(torch.cuda.default_stream()):
        return x * 2


def read_in_warp(x):
    return x if x.numpy().sum() > 0 else None


REFUSED = {
    "item": ("torch", lambda x: x * x.sum().item(), r"(?s)waits for the GPU.*\.item\(\)"),
    "branch": ("torch", lambda x: x if x.sum() > 0 else -x, "branching"),
    "mask": ("torch", lambda x: x[x > -9].view(3, 4), "waits for the GPU"),
    "synchronize": ("torch", lambda x: torch.cuda.synchronize() or x * 2, "waits for the GPU"),
    "host draw": ("torch", lambda x: x * torch.rand(()), "draws random numbers on the host"),
    "numpy draw": ("torch", lambda x: x * np.random.rand(), "draws random numbers on the host"),
    "other stream": ("torch", on_another_stream, "another stream"),
    "cupy branch": ("cupy", lambda x: x if x.sum() > 0 else -x, "branching"),
    "cupy draw": ("cupy", lambda x: x * cupy.random.rand(3, 4, dtype="f"), "route=.replay"),
    "warp read": ("warp", read_in_warp, "route=.replay"),
    "numpy": ("numpy", lambda x: x * 2, "only torch, CuPy and Warp"),
}


@pytest.mark.parametrize("name", [name for name in REFUSED if HAS_WARP or "warp" not in name])
def test_what_cannot_be_captured_raises_and_the_next_call_works(name):
    target, body, message = REFUSED[name]
    x = abs(jnp.asarray(rows(0)))
    with pytest.raises(cg.FusionError, match=message):
        replayed(body, target=target)(x)
    with pytest.raises(Exception) as raised:
        jax.jit(replayed(body, target=target, out=lambda x: x))(x).block_until_ready()
    assert "FusionError" in error_text(raised.value)
    f = wrapped(JAX, "torch" if target == "numpy" else target)
    assert_close(leaves(step_of(f)(x, jnp.asarray(W))), leaves(step_of(native)(x, W)))
    assert torch.rand(4, device="cuda").unique().numel() == 4


def test_a_trainable_weight_is_refused_where_it_would_collect_a_gradient():
    weight = torch.nn.Parameter(TORCH.array(W))
    with pytest.raises(RuntimeError, match="FusionError.*wrap_module"):
        replayed(lambda x: x @ weight, "drjit")(DRJIT.array(rows(0)))


def test_graph_memory_is_counted_bounded_and_released(monkeypatch):
    monkeypatch.setattr(recording, "MOST_SIGNATURES", 3)
    before, f, x, w = held(), wrapped(JAX, "torch"), jnp.asarray(rows(0)), jnp.asarray(W)
    first, pullback = jax.vjp(f, x, w)
    sizes = []
    for n in range(1, 12):
        assert_close(f(x, w, float(n)), native(x, w, n))
        held(collect=False)
        sizes.append(cg.stats()["graph_bytes"])
    assert cg.stats()["graphs"] == 4 and 0 < sizes[4] == sizes[-1]
    assert_close(pullback(first), jax.vjp(native, x, w)[1](first))
    del f, first, pullback
    gc.collect()
    assert held() == before and cg.stats()["graph_bytes"] == 0


def test_a_number_that_keeps_changing_draws_a_warning():
    f, x, w = wrapped(JAX, "torch"), jnp.asarray(rows(0)), jnp.asarray(W)
    with pytest.warns(RuntimeWarning, match="captured anew on each call"):
        for n in range(10):
            f(x, w, n / 10)
