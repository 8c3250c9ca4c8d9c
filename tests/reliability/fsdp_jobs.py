"""Wrapped calls under `fully_shard`, against one process. Each rank of torch_jobs.py runs these."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from dtensor_jobs import ROWS, body, gathering, native, placed, wave, whole
from flax import nnx
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint

import crossgrad as cg
from support import PUBLIC_ONLY, assert_close


class Layer(torch.nn.Module):
    def __init__(self, function, is_checkpointed=False):
        super().__init__()
        self.weight, self.function = torch.nn.Parameter(wave(3, 3)), function
        self.is_checkpointed = is_checkpointed

    def forward(self, x):
        if self.is_checkpointed:
            return checkpoint(self.function, x, self.weight, use_reentrant=False)
        return self.function(x, self.weight)


class Dense(nnx.Module):
    def __init__(self):
        self.weight = nnx.Param(jnp.asarray(wave(3, 3).numpy()))

    def __call__(self, x):
        return body(x, self.weight[...])


def sharded(model, **options):
    mesh = init_device_mesh("cpu", (torch.distributed.get_world_size(),))
    for unit in (*model, model) if isinstance(model, torch.nn.Sequential) else (model,):
        fully_shard(unit, mesh=mesh, **options)
    return model


def train(model, single):
    rank, ranks = torch.distributed.get_rank(), torch.distributed.get_world_size()
    optimizers = [torch.optim.SGD(each.parameters(), 0.1, 0.9) for each in (model, single)]
    for step in range(2):
        batch, seed = wave(4, 3) + step, wave(4, 3)
        model(batch[rank::ranks]).backward(seed[rank::ranks] * ranks)
        single(batch).backward(seed)
        assert_close(*([whole(w.grad) for w in each.parameters()] for each in (model, single)))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_close(*([*map(whole, each.state_dict().values())] for each in (model, single)))
    with torch.no_grad():
        assert_close(model(batch), single(batch))


def run():
    layers = [
        Layer(gathering),
        Layer(cg.wrap("torch", "jax")(body)),
        Layer(gathering, is_checkpointed=True),
        Layer(cg.wrap("torch", "jax", route="fused")(body)),
        Layer(cg.wrap("torch", "jax", ordered=True)(body)),
        Layer(torch.compile(lambda x, w: gathering(x, w), backend="aot_eager", fullgraph=True)),
        cg.wrap_module(Dense(), "torch"),
    ]
    singles = torch.nn.Sequential(*(Layer(native) for _ in layers))
    train(sharded(torch.nn.Sequential(*layers)), singles)
    for options in {}, {"reshard_after_forward": True}:
        net, single = sharded(cg.wrap_module(Dense(), "torch"), **options), Layer(native)
        train(net, single)
        net.load_state_dict(net.state_dict())
        net.unshard()
        assert_close(net.write_back().weight[...], single.weight)
    for job in memory, mixed_precision, draws, state, ungathered:
        job()


def memory():
    model = sharded(torch.nn.Sequential(Layer(gathering), cg.wrap_module(Dense(), "torch")))
    gc.collect()
    before = cg.stats()["nodes"]
    with cg.trace() as trace:
        result = model(wave(4, 3))
    assert cg.stats()["nodes"] == before + (2 if PUBLIC_ONLY else 0)
    assert sum("fully_shard" in (event.copied or "") for event in trace.events) == 2
    result.sum().backward()


def mixed_precision():
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    layers = Layer(gathering), cg.wrap_module(Dense(), "torch")
    model = sharded(torch.nn.Sequential(*layers), mp_policy=policy)
    x, seed, w = wave(4, 3).bfloat16(), wave(4, 3).bfloat16(), wave(3, 3).bfloat16()
    model(x).backward(seed)
    x, seed, w = cg.convert((x, seed, w), "jax")
    expected = jax.vjp(lambda v, w: body(body(x, v), w), w, w)[1](seed)
    for weight, gradient in zip(model.parameters(), expected, strict=True):
        assert weight.grad.dtype == torch.float32
        assert_close(whole(weight.grad).bfloat16(), gradient)


def draws():
    """The backward pass sees the draws of the forward pass."""
    noisy = cg.wrap("torch", "jax")(lambda x, w: w * np.random.rand(3, 3).astype(np.float32))
    model = sharded(torch.nn.Sequential(Layer(noisy)))
    np.random.seed(0)
    model(wave(1)).backward(wave(3, 3))
    expected = np.random.RandomState(0).rand(2, 3, 3)
    assert_close(whole(model[0].weight.grad), wave(3, 3).numpy() * expected[0])
    assert (np.random.rand(3, 3) == expected[1]).all()


def ungathered():
    """Outside its unit's forward pass a weight is a DTensor, and a batch would pass for shared."""
    model = sharded(Layer(gathering))
    assert_close(whole(model.forward(wave(4, 3))), native(wave(4, 3), wave(3, 3)))
    with pytest.raises(RuntimeError, match=r"args\[0\] differs.*fully_shard has not gathered"):
        model.forward(wave(4, 3) + torch.distributed.get_rank())


class Counting(Dense):
    def __init__(self):
        super().__init__()
        self.total = nnx.BatchStat(jnp.zeros(3))

    def __call__(self, x):
        self.total[...] += x.sum(0)
        return super().__call__(x)


def state():
    """It advances once, though the body runs twice, and also beside a DTensor."""
    nets = [cg.wrap_module(Counting(), "torch") for _ in range(2)]
    model, single = sharded(torch.nn.Sequential(nets[0])), Layer(native)
    model(wave(4, 3)).backward(wave(4, 3))
    x = placed(wave(4, 3), model[0].weight.device_mesh, [ROWS])
    nets[1](x).full_tensor().backward(wave(4, 3))
    single(wave(4, 3)).backward(wave(4, 3))
    for net in nets:
        assert_close([net.total, whole(net.weight.grad)], [wave(4, 3).sum(0), single.weight.grad])
