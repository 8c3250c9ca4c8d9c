"""A JAX body inside a body that XLA runs on one of its own threads. A fault here is a hang."""

import threading

import numpy as np
import pytest

import crossgrad as cg
from support import PUBLIC_ONLY, assert_close, ramp, run_function

SIZE = 300


def bodies(jax, jnp):
    weight = jax.device_put(jnp.asarray(ramp(SIZE, SIZE, step=1e-6)), jax.devices()[0])

    def plain(x):
        noise = jax.random.normal(jax.random.fold_in(jax.random.key(3), 1), x.shape)
        return jax.nn.relu(x @ weight - 0.5) * jnp.asarray(2.0) + jnp.sin(x) * noise

    def looped(x):
        step = jax.checkpoint(lambda x, _: (jnp.tanh(x @ weight) + x, None))
        return jax.lax.scan(step, x, length=2)[0]

    return plain, jax.jit(looped)


def through_torch(body, seen):
    inner = cg.wrap("torch", "jax")(body)

    @cg.wrap("jax", "torch")
    def outer(x):
        seen.append(threading.current_thread() is not threading.main_thread())
        return inner(x)

    return outer


def main():
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_num_cpu_devices", 2)
    x, seen = jnp.sin(jnp.asarray(ramp(SIZE, SIZE))) / SIZE, []
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ["rows"])
    sharded = jax.shard_map(mesh=mesh, in_specs=jax.P("rows"), out_specs=jax.P("rows"))
    # Products side by side make XLA move on from its pool, whose threads they may all take.
    forked = lambda f: lambda x: sum(f(jnp.tanh(x @ x + n) @ x + n) for n in range(2))
    plain, looped = bodies(jax, jnp)
    twice = through_torch(jax.jit(through_torch(jnp.sin, [])), seen)
    for place, body, wrapped, steps in [
        (sharded, jnp.sin, twice, 3),
        (forked, plain, through_torch(plain, seen), 3),
        # More steps than a device queues, with nothing waiting in between.
        (forked, looped, through_torch(looped, seen), 40),
    ]:
        loss = lambda f, place=place: lambda x: (place(f)(x) * x).sum()
        expected = jax.jit(jax.grad(loss(body)))(x)
        compiled = jax.jit(jax.grad(loss(wrapped)))
        seen.clear()
        for gradient in [compiled(x) for _ in range(steps)]:
            assert_close(np.asarray(gradient), np.asarray(expected))
        print(sum(seen))


def test_jax_runs_inside_a_compiled_call():
    if PUBLIC_ONLY:
        with pytest.raises(AssertionError, match="Move the JAX code out of the body"):
            run_function(main)
    else:
        on_several_devices, *on_one = map(int, run_function(main).split())
        assert on_several_devices > 0 and len(on_one) == 2
