"""Only the main thread runs pending calls, so any other must release buffers as it goes."""

from concurrent.futures import ThreadPoolExecutor

import torch
from torch.multiprocessing.reductions import StorageWeakRef

import crossgrad as cg


def test_a_compiled_loop_frees_its_results(fresh_dynamo):
    storages = []

    def double(x):
        storages.append(StorageWeakRef((out := 2 * x).untyped_storage()))
        return out

    outer = cg.wrap("torch", "torch", vjp=lambda args, out, cotangent: (2 * cotangent,))(double)
    step = torch.compile(lambda x: outer(x) + 1, backend="aot_eager", fullgraph=True)

    def most_alive():
        x, counts = torch.arange(64.0), []
        for _ in range(30):
            with torch.no_grad():
                assert torch.equal(step(x), 2 * x + 1)
            counts.append(sum(not storage.expired() for storage in storages))
        return max(counts)

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(most_alive).result() < 10
