"""Only the main thread runs pending calls, so any other must release buffers as it goes."""

from concurrent.futures import ThreadPoolExecutor

import jax
from torch.multiprocessing.reductions import StorageWeakRef

import crossgrad as cg
from support import JAX, assert_close, ramp


def test_a_repeated_pullback_frees_its_gradients():
    storages = []

    def rule(args, out, cotangent):
        gradient = 2 * cotangent
        storages.append(StorageWeakRef(gradient.untyped_storage()))
        return (gradient,)

    def most_alive():
        x, counts = JAX.array(ramp(64)), []
        pullback = jax.vjp(cg.wrap("jax", "torch", vjp=rule)(lambda x: 2 * x), x)[1]
        for _ in range(30):
            assert_close(pullback(x)[0], 2 * ramp(64))
            counts.append(sum(not storage.expired() for storage in storages))
        return max(counts)

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(most_alive).result() < 10
