"""`shard_map` and sharded arrays on several devices, in one process and in two."""

import functools
import multiprocessing
import socket

import jax
import jax.numpy as jnp
import numpy as np
import sharded_cases
import torch
from jax import P
from jax._src.lib import _jax

import crossgrad as cg
from support import assert_close, ramp

DEVICES, ROWS = 4, 8
X, W = ramp(ROWS, 3, step=0.05), ramp(3, 2, start=-0.5)


def layer(f, x, w):
    """The sum over the rows would show if the body saw more than its shard."""
    return f.tanh(x @ w) * x.sum()


def layer_rule(args, out, seed):
    x, w = args
    inner = seed * x.sum() / np.cosh(x @ w) ** 2
    return inner @ w.T + (seed * np.tanh(x @ w)).sum(), x.T @ inner


def bodies():
    yield cg.wrap("jax", "torch")(functools.partial(layer, torch))
    yield cg.wrap("jax", "numpy", vjp=layer_rule)(functools.partial(layer, np))


def place(values, mesh, spec):
    sharding = jax.NamedSharding(mesh, spec)
    return jax.make_array_from_callback(values.shape, sharding, lambda index: values[index])


def check_shards():
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ["data"])
    assert mesh.size == DEVICES
    whole = lambda x, w: sum(jnp.sin(layer(jnp, rows, w)).sum() for rows in jnp.split(x, DEVICES))
    value, (dx, dw) = jax.jit(jax.value_and_grad(whole, (0, 1)))(X, W)
    x, w = place(X, mesh, P("data")), place(W, mesh, P())
    for body in bodies():
        local = lambda x, w, body=body: jax.lax.psum(jnp.sin(body(x, w)).sum(), "data")
        loss = jax.shard_map(local, mesh=mesh, in_specs=(P("data"), P()), out_specs=P())
        step = jax.jit(jax.value_and_grad(loss, (0, 1)))
        for _ in range(3):
            results = jax.tree.leaves(step(x, w))
            for result, expected in zip(results, (value, dx, dw), strict=True):
                for shard in result.addressable_shards:
                    assert_close(shard.data, np.asarray(expected)[shard.index])
    return loss, x, w, dw


def check_cases(is_alone):
    for case, *arguments in sharded_cases.cases(is_alone):
        print(case.__name__, *arguments)
        case(*arguments)


def alone():
    jax.config.update("jax_num_cpu_devices", DEVICES)
    loss, x, w, dw = check_shards()
    assert_close(np.asarray(jax.grad(loss, 1)(x, w)), dw)
    check_cases(True)


def together(rank, address):
    jax.config.update("jax_num_cpu_devices", DEVICES // 2)
    # Left alone, gloo would listen on the address of this machine's name.
    _jax.make_gloo_tcp_collectives = functools.partial(
        _jax.make_gloo_tcp_collectives, hostname="127.0.0.1"
    )
    jax.distributed.initialize(
        address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    check_shards()
    check_cases(False)
    jax.distributed.shutdown()


if __name__ == "__main__":
    with socket.create_server(("127.0.0.1", 0)) as vacant:
        address = f"127.0.0.1:{vacant.getsockname()[1]}"
    # Forking saves the imports, and is sound before JAX has started its threads.
    start = functools.partial(multiprocessing.get_context("fork").Process, daemon=True)
    jobs = [start(target=alone), *(start(target=together, args=(n, address)) for n in range(2))]
    for job in jobs:
        job.start()
    for job in jobs:
        job.join(250)
    assert [job.exitcode for job in jobs] == [0, 0, 0]
