"""Calls on sharded JAX arrays, against one device. jax_jobs.py runs them on four."""

import itertools
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax import P
from jax.sharding import AxisType

import crossgrad as cg
from support import PUBLIC_ONLY, assert_close, ramp

X, W, SEED = ramp(8, 4, step=0.03), ramp(4, 6, start=-0.5, step=0.05), np.cos(ramp(8, 6))
RULE = "batch i, i j -> batch j"
# The specs of x and w on a mesh of 2 by 2, the shapes that the rule's body sees, what it gathers.
PLACEMENTS = {
    "rows": (P(("a", "b")), P(), (2, 4, 4, 6), []),
    "rows, with replicas": (P("b"), P(), (4, 4, 4, 6), []),
    "rows and columns": (P("a"), P(None, "b"), (4, 4, 4, 3), []),
    "the inner axis": (P("a", "b"), P("b"), (4, 4, 4, 6), ["args[0]", "args[1]"]),
}


def mesh_of(kind):
    return jax.make_mesh((2, 2), ("a", "b"), (kind, kind))


def place(values, mesh, spec):
    sharding = jax.NamedSharding(mesh, spec)
    return jax.make_array_from_callback(values.shape, sharding, lambda index: values[index])


def assert_shards(results, expected):
    for result, values in zip(jax.tree.leaves(results), jax.tree.leaves(expected), strict=True):
        assert result.sharding.num_devices == 4
        for shard in result.addressable_shards:
            assert_close(np.asarray(shard.data), np.asarray(values)[shard.index])


def native(x, w):
    return jnp.tanh(x @ w)


def wrapped(rule=None, **options):
    return cg.wrap("jax", "torch", sharding=rule, **options)(lambda x, w: torch.tanh(x @ w))


def step_of(f):
    def loss(x, w):
        y = f(x, w)
        return (jnp.sin(y) * SEED).sum(), y

    return jax.value_and_grad(loss, (0, 1), has_aux=True)


def crossed(trace):
    """The sizes of the arguments that the body saw, and the names of those that were gathered."""
    events = [e for e in trace.events if e.phase == "call" and e.receiver == "torch"]
    return {e.bytes // 4 for e in events}, sorted(
        {e.leaf for e in trace.events if e.kind == "gather"}
    )


def placements(kind, name):
    mesh, (*specs, shapes, gathered) = mesh_of(kind), PLACEMENTS[name]
    x, w = (place(values, mesh, spec) for values, spec in zip((X, W), specs))
    expected = step_of(native)(X, W)
    for rule, compiles in itertools.product((None, RULE), (True, False)):
        step = step_of(wrapped(rule))
        if compiles:
            step = jax.jit(step).lower(x, w).compile()
            assert bool(gathered or not rule) == ("all-gather" in step.as_text())
        for _ in range(3):
            with cg.trace() as trace, jax.set_mesh(mesh if kind is AxisType.Explicit else None):
                results = jax.block_until_ready(step(x, w))
            assert_shards(results, expected)
            assert not any(event.hit is False for event in trace.events)
        if rule:
            assert crossed(trace) == ({np.prod(shapes[:2]), np.prod(shapes[2:])}, gathered)
            assert results[0][1].addressable_shards[0].data.shape == (shapes[0], shapes[3])
        elif jax.process_index() == 0:
            assert "gathered on one device" in str(trace)
            assert sum(e.kind == "pass" and e.phase == "call" for e in trace.events) == 1
        assert results[1][0].sharding.is_equivalent_to(x.sharding, 2) or compiles


def scanned(f):
    return lambda x, w: jax.lax.scan(lambda x, _: (f(x, w)[:, :4], None), x, length=3)[0]


def gradient(f):
    return jax.grad(lambda x, w: jnp.sin(f(x, w)).sum(), (0, 1))


TRANSFORMS = {
    "jvp": lambda f: lambda x, w: jax.jvp(f, (x, w), (jnp.cos(x), w * w)),
    "second order": lambda f: gradient(lambda x, w: gradient(f)(x, w)[1]),
    "jacobian": lambda f: jax.jacrev(lambda x, w: jnp.sin(f(x, w)).sum(0), 1),
    "vmap": lambda f: gradient(lambda x, w: jax.vmap(f, (0, None))(x[:, None], w)),
    "vmap of grad": lambda f: lambda x, w: jax.vmap(gradient(f), (0, None))(x[:, None], w),
    "scan": lambda f: gradient(scanned(f)),
    "checkpoint": lambda f: gradient(jax.checkpoint(f)),
}


def transforms(kind, name, rule):
    mesh, transform = mesh_of(kind), TRANSFORMS[name]
    expected = jax.jit(transform(native))(X, W)
    x, w = place(X, mesh, P("a")), place(W, mesh, P())
    with jax.set_mesh(mesh):
        step = jax.jit(transform(wrapped(rule))).lower(x, w).compile()
        assert_shards([step(x, w), transform(wrapped(rule))(x, w)], [expected] * 2)
    assert not rule or "all-gather" not in step.as_text()


def dropout(rule):
    """Replicas must agree, and the backward pass must see the masks of the forward one."""
    mesh = mesh_of(AxisType.Auto)
    drop = cg.wrap("jax", "torch", sharding=rule)(lambda x: torch.nn.functional.dropout(x))
    x = place(np.ones((8, 32), np.float32), mesh, P("a"))
    step = jax.value_and_grad(lambda x: ((y := drop(x)).sum(), y), has_aux=True)
    for run in jax.jit(step), step:
        (_, y), dx = run(x)
        assert float(abs(y - dx).max()) == 0
        whole = np.asarray(jax.device_put(y, jax.NamedSharding(mesh, P())).addressable_data(0))
        assert_shards(y, whole)
        assert len({row.tobytes() for row in whole}) == 8


def turns(rule):
    """A checkpoint rewinds the generator and the state, which the shards of a process share."""
    x, rows = place(np.ones((8, 32), np.float32), mesh_of(AxisType.Auto), P(("a", "b"))), [0]

    @jax.checkpoint
    @cg.wrap("jax", "torch", sharding=rule)
    def drop(x):
        time.sleep(0.002)
        rows[0] += len(x)
        return torch.nn.functional.dropout(x)

    step, masks = jax.jit(jax.grad(lambda x: (drop(x) ** 2).sum())), set()
    for _ in range(4):
        torch.manual_seed(0)
        masks.add(tuple(np.asarray(s.data).tobytes() for s in step(x).addressable_shards))
    assert len(masks) == 1 and rows == [32 // jax.process_count()]


def failure(rule):
    """One shard's error must reach all devices, or the others would wait for ever."""
    mesh = mesh_of(AxisType.Auto)

    @cg.wrap("jax", "numpy", sharding=rule, out=lambda x: x)
    def root(x):
        if x.min() < 0:
            raise ArithmeticError("a negative entry")
        return np.sqrt(x)

    total, values = jax.jit(lambda x: root(x).sum()), np.arange(-1, 7, dtype=np.float32)
    cause = "a negative entry" if jax.process_index() == 0 else "in another process"
    with pytest.raises(Exception, match=cause):
        total(place(values, mesh, P(("a", "b")))).block_until_ready()
    assert_shards(total(place(values + 1, mesh, P(("a", "b")))), np.sqrt(values + 1).sum())


def order(rule):
    mesh, log = mesh_of(AxisType.Auto), []

    @cg.wrap("jax", "numpy", sharding=rule, ordered=True, out=lambda x, n: x)
    def note(x, n):
        log.append(n)
        return x

    step = jax.jit(lambda x: [note(x, n) for n in range(4)][:1])
    jax.block_until_ready(step(place(X, mesh, P("a"))))
    jax.effects_barrier()
    assert log == sorted([0, 1, 2, 3] * (2 if rule else 1)), log


def pullbacks():
    """A key is of use to one shard of one partition, in a program or outside."""
    mesh, f = mesh_of(AxisType.Auto), wrapped(RULE)
    x, w = place(X, mesh, P("a")), place(W, mesh, P())
    expected = jax.vjp(native, X, W)[1](SEED)
    pull = lambda pullback: pullback(place(SEED, mesh, P("a")))
    forward = lambda x, w: jax.vjp(f, x, w)[1]
    for first, second in (jax.jit(forward), pull), (forward, jax.jit(pull)):
        with cg.trace() as trace:
            assert_shards(second(first(x, w)), expected)
        assert not any(event.hit is False for event in trace.events)
    move = lambda y: place(np.asarray(y), mesh, P("b") if y.shape[0] == 8 else P())
    assert_shards(jax.jit(pull)(jax.tree.map(move, jax.jit(forward)(x, w))), expected)


def dtypes():
    mesh, same = mesh_of(AxisType.Auto), cg.wrap("jax", "torch")(lambda *x: [*map(torch.clone, x)])
    values = [X > 0.5, X.astype(jnp.bfloat16), X + 1j, np.arange(8, dtype="int8"), -abs(0 * X)]
    for result, given in zip(jax.jit(same)(*(place(x, mesh, P("a")) for x in values)), values):
        assert np.asarray(result).tobytes() == given.tobytes()


def other_meshes():
    expected, mesh = step_of(native)(X, W), mesh_of(AxisType.Auto)
    rows = jax.NamedSharding(mesh, P("a"))
    for f in wrapped(), wrapped(RULE):
        assert_shards(jax.jit(step_of(f), in_shardings=(rows, None))(X, W), expected)
        specs = {"in_specs": (P("a"), P()), "out_specs": P("a"), "axis_names": {"a"}}
        partial = jax.jit(step_of(jax.shard_map(f, mesh=mesh, **specs)))
        assert_shards(partial(place(X, mesh, P("a", "b")), W), expected)
        last = jax.devices()[-1]
        results = step_of(f)(*jax.device_put((X, W), last))
        assert {y.device for y in jax.tree.leaves(results)} == {last}
        assert_close(results, expected)


def under_a_mesh():
    """The arguments lie nowhere yet, and the body's own JAX code is no part of the mesh."""
    expected, inner = step_of(native)(X, W), cg.wrap("torch", "jax")(native)
    if PUBLIC_ONLY:  # JAX code cannot run on XLA's threads then.
        inner = lambda x, w: torch.tanh(x @ w)
    step, x, w = step_of(cg.wrap("jax", "torch")(lambda x, w: inner(x, w))), *jax.device_put((X, W))
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        assert_shards([step(x, w), jax.jit(step)(x, w)], [expected] * 2)
        with pytest.raises(NotImplementedError, match="no reduced or unreduced axes"):
            jax.jit(wrapped())(x, jax.reshard(w, P(reduced={"a"})))


def trees():
    mesh = mesh_of(AxisType.Auto)

    @cg.wrap("jax", "torch", sharding="*, ... i -> ... j, ...")
    def model(params, x, scale):
        y = torch.tanh(x @ params["w"] + params["b"]) * scale
        return {"y": y, "best": y.argmax(-1)}

    params, x = {"w": W, "b": W[0]}, place(X.reshape(2, 4, 4), mesh, P("a", "b"))
    y = np.tanh(X @ W + W[0]).reshape(2, 4, 6) * 3
    for run in model, jax.jit(model):
        results = run(scale=3.0, x=x, params=params)
        assert_shards([results["y"], results["best"]], [y, y.argmax(-1)])
        assert results["y"].addressable_shards[0].data.shape == (1, 2, 6)


def model():
    """Its statistics are those of the whole batch, and advance once."""
    torch.manual_seed(0)
    layers = torch.nn.Linear(4, 6), torch.nn.BatchNorm1d(6), torch.nn.Tanh()
    net = cg.wrap_module(torch.nn.Sequential(*layers), "jax")

    def loss(params, state, x):
        y, state = net.apply(params, state, x)
        return (y * SEED).sum(), state

    step, x = jax.jit(jax.grad(loss, has_aux=True)), np.sin(9 * X)
    spread = step(net.params, net.state, place(x, mesh_of(AxisType.Auto), P("a")))
    assert_shards(spread, step(net.params, net.state, x))
    weight = place(W.T, mesh_of(AxisType.Auto), P("a", "b"))
    assert_close(net.write_back({**net.params, "0.weight": weight}, net.state)[0].weight, W.T)


def misfits():
    x = place(X, mesh_of(AxisType.Auto), P("a"))
    for rule, body, message in [
        ("batch -> batch", torch.sin, r"args\[0\] has the shape \(8, 4\)"),
        ("batch i, i -> batch i", torch.sin, "2 terms for 1 arrays"),
        ("batch i -> batch j", lambda x: x[:1], "axis 0 of result has length 1"),
        ("batch i -> batch j", lambda x: (x, x.sum()), r"result\[1\] has the shape \(\)"),
    ]:
        f = cg.wrap("jax", "torch", sharding=rule)(body)
        for run in f, jax.jit(f):
            with pytest.raises(ValueError, match=message):
                run(x)
    for body, message in [
        (lambda x: (x, float(x.sum())), r"result\[1\] is .* for one shard"),
        (lambda x: x[:, : 1 + (x[0, 0] == X[0, 0])], r"result is 'float32\[4, 2\]' for one shard"),
        (lambda x: dict.fromkeys("pq" if x[0, 0] == X[0, 0] else "qp", x), "structure or order"),
    ]:
        with pytest.raises(ValueError, match=message):
            cg.wrap("jax", "torch", sharding="batch i -> batch j")(body)(x)


def cases(is_alone):
    """Each function with its arguments."""
    for kind in AxisType.Auto, AxisType.Explicit:
        names = PLACEMENTS if is_alone else ["rows, with replicas"]
        yield from ((placements, kind, name) for name in names)
        if is_alone:
            yield from ((transforms, kind, name, RULE) for name in TRANSFORMS)
            yield from ((transforms, kind, name, None) for name in ("vmap", "second order"))
    for rule in None, "batch * -> batch *":
        yield from ((case, rule) for case in (dropout, failure, order)[: 3 if is_alone else 2])
    yield turns, "batch * -> batch *"
    if is_alone:
        rest = pullbacks, dtypes, other_meshes, under_a_mesh, trees, model, misfits
        yield from ((case,) for case in rest)
