"""Memory goes back to its owner while the main thread is blocked, also in a forked child."""

from concurrent.futures import ThreadPoolExecutor

import jax
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import crossgrad as cg
from support import JAX, assert_close, ramp, run_script

PRELUDE = """
    import os, threading, weakref
    import numpy as np
    import crossgrad as cg

    class Lender(cg.Arrays):
        profile = cg.Profile(["float64"])

        def owns(self, cls):
            return False

        def export(self, array, stream):
            raise NotImplementedError

        def load(self, buffer, stream):
            return np.from_dlpack(buffer)

    cg.register_adapter(cg.Adapter("borrower", ("borrower",), Lender(), cg.Target()))

    def is_released_while_joining():
        released, outcome = threading.Event(), []

        def work():
            array = np.ones(1000)
            weakref.finalize(array, released.set)
            borrowed = cg.convert(array, "borrower")
            del array
            assert not released.wait(0.1)
            del borrowed
            outcome.append(released.wait(20))

        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
        return outcome == [True]
"""


def test_buffers_are_released_while_the_main_thread_is_blocked():
    script = """
    assert is_released_while_joining()
    for _ in range(3):
        child = os.fork()
        if child == 0:
            raise SystemExit(0 if is_released_while_joining() else 1)
        assert os.waitpid(child, 0)[1] == 0
        assert is_released_while_joining()
    print("released")
    """
    assert "released" in run_script(PRELUDE + script)


class Doubler:
    """Doubles torch tensors, and knows how many of its results are alive."""

    def __init__(self):
        self.storages = []

    def double(self, x):
        out = 2 * x
        self.storages.append(StorageWeakRef(out.untyped_storage()))
        return out

    def most_alive(self, step):
        """Only the main thread runs pending calls, so another must release buffers as it goes."""

        def count_after_a_step(_):
            step()
            return sum(not storage.expired() for storage in self.storages)

        with ThreadPoolExecutor(1) as pool:
            return max(pool.map(count_after_a_step, range(30)))


def test_a_repeated_pullback_on_a_thread_frees_its_gradients():
    doubler, x = Doubler(), JAX.array(ramp(64))
    rule = lambda args, out, cotangent: (doubler.double(cotangent),)
    pullback = jax.vjp(cg.wrap("jax", "torch", vjp=rule)(lambda x: 2 * x), x)[1]
    assert doubler.most_alive(lambda: assert_close(pullback(x)[0], 2 * ramp(64))) < 10
    assert len(doubler.storages) == 30


def test_a_compiled_loop_on_a_thread_frees_its_results(fresh_dynamo):
    doubler, x = Doubler(), torch.arange(64.0)
    rule = lambda args, out, cotangent: (2 * cotangent,)
    wrapped = cg.wrap("torch", "torch", vjp=rule)(doubler.double)
    compiled = torch.compile(lambda x: wrapped(x) + 1, backend="aot_eager", fullgraph=True)

    def step():
        with torch.no_grad():
            assert torch.equal(compiled(x), 2 * x + 1)

    # With no GPU, torch 2.11 crashes once the first thread that compiled has ended.
    step()
    assert doubler.most_alive(step) < 10
    assert len(doubler.storages) >= 30
