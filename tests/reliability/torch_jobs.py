"""What each of two ranks does, on gloo and loopback. test_distributed.py has torchrun run this."""

import copy
import datetime
import faulthandler
import multiprocessing
import os
import pickle
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.nn.parallel import DistributedDataParallel

import crossgrad as cg
from support import assert_close, ramp

RANKS = 2


@cg.wrap("torch", "jax")
@jax.jit
def activation(x, gain):
    return jnp.cumsum(jnp.tanh(x * gain), 1)


@cg.wrap("torch", "numpy")
def augment(x):
    return np.flip(x) * 2


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.gain = torch.nn.Linear(3, 4), torch.nn.Parameter(torch.tensor(ramp(4)))
        self.last = cg.wrap_module(Head(jnp.asarray(ramp(4, 2, start=-0.5))), "torch")

    def forward(self, x):
        return self.last(activation(self.first(x), self.gain))


class Head(eqx.Module):
    weight: jax.Array

    def __call__(self, x):
        return jnp.sin(x @ self.weight)


def native(model, x):
    (weight,) = model.last.parameters()
    return ((model.first(x) * model.gain).tanh().cumsum(1) @ weight).sin()


def train(rank):
    model = Model()
    single = copy.deepcopy(pickle.loads(pickle.dumps(model)))
    parallel = DistributedDataParallel(model)
    for step in range(3):
        batch = torch.tensor(ramp(6, 3, start=step - 2.0, step=0.1))
        parallel(batch[rank::RANKS]).square().mean().backward()
        native(single, batch).square().mean().backward()
        assert_close(*([weight.grad for weight in each.parameters()] for each in (model, single)))
        with torch.no_grad():
            for weight in (*model.parameters(), *single.parameters()):
                weight -= 0.5 * weight.grad
                weight.grad = None
    assert_close(single(batch), native(single, batch))


class Noisy(eqx.Module):
    dropout: eqx.nn.Dropout

    def __call__(self, x, *, key):
        return self.dropout(x, key=key)


def draw_on_each_rank():
    import fsdp_jobs
    import keras
    from flax import nnx

    layer = keras.layers.Dropout(0.5, seed=0)
    layer.build((64,))
    for noisy in Noisy(eqx.nn.Dropout(0.5)), nnx.Dropout(0.5, rngs=nnx.Rngs(0)), layer:
        for spread in DistributedDataParallel, fsdp_jobs.sharded:
            model = torch.nn.Sequential(torch.nn.PReLU(), cg.wrap_module(noisy, "torch")).train()
            parallel, masks = spread(model), set()
            for _ in range(2):
                out = parallel(torch.ones(64))
                out.sum().backward()
                gathered = [torch.empty(64) for _ in range(RANKS)]
                torch.distributed.all_gather(gathered, out.detach())
                masks |= {tuple(mask.tolist()) for mask in gathered}
            assert len(masks) == 2 * RANKS, (type(noisy), spread)


class Rows(torch.utils.data.Dataset):
    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.transform(torch.tensor(ramp(3, start=index)))


def load(start_method, workers):
    # A forked worker inherits a runtime that has been in use.
    expected = torch.stack([Rows(augment)[index] for index in range(4)])
    assert_close(expected[1], ramp(3, start=1)[::-1] * 2)
    loader = torch.utils.data.DataLoader(
        Rows(augment), 2, num_workers=workers, multiprocessing_context=start_method, timeout=200
    )
    assert_close(torch.cat(list(loader)), expected)


def join(store, rank, ranks, *jobs):
    torch.distributed.init_process_group(
        "gloo", f"file://{store}{ranks}", datetime.timedelta(seconds=200), ranks, rank
    )
    for job in jobs:
        job()
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


def main(store, rank):
    # A spawned worker imports this file, and needs none of these.
    import dtensor_jobs
    import fsdp_jobs
    import torch._dynamo  # noqa: F401

    # A grid needs four ranks. Forking saves the imports, and is sound before JAX has its threads.
    context = multiprocessing.get_context("fork")
    grid = [
        context.Process(target=join, args=(store, n, 4, dtensor_jobs.on_a_grid), daemon=True)
        for n in (rank, rank + RANKS)
    ]
    for process in grid:
        process.start()
    for process in grid:
        process.join()
    assert [process.exitcode for process in grid] == [0, 0]
    load(*[("fork", 2), ("spawn", 1)][rank])
    jobs = lambda: train(rank), dtensor_jobs.on_a_line, fsdp_jobs.run, draw_on_each_rank
    join(store, rank, RANKS, *jobs)


if __name__ == "__main__":
    # The test's time limit ends torchrun alone.
    faulthandler.dump_traceback_later(260, exit=True)
    main(sys.argv[1], int(os.environ["RANK"]))
