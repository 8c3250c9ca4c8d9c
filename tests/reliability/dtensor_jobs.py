"""Wrapped calls on DTensors, against one process. Each rank of torch_jobs.py runs these."""

import autograd.numpy as anp
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, parallel
from torch.distributed.tensor.debug import CommDebugMode

import crossgrad as cg
from support import assert_close, ramp

RULE = "batch i, i j -> batch j"
ROWS, COLUMNS, WHOLE = Shard(0), Shard(1), Replicate()


def body(x, w):
    return jnp.sin(x @ w)


def native(x, w):
    return torch.sin(x @ w)


gathering = cg.wrap("torch", "jax")(jax.jit(body))
splitting = cg.wrap("torch", "jax", sharding=RULE)(jax.jit(body))


def wave(*shape):
    return torch.tensor(ramp(*shape, step=0.7)).sin()


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def placed(x, mesh, placements):
    """A tracked copy of `x`, which is a plain tensor without placements."""
    if placements is None:
        return x.clone().requires_grad_()
    if placements == [Partial()]:
        share = (0.25, 0.75)[mesh.get_local_rank()]
        return DTensor.from_local(x * share, mesh, placements).requires_grad_()
    return distribute_tensor(x.clone(), mesh, placements, src_data_rank=None).requires_grad_()


def compare(layer, mesh, of_x, of_w, of_result, gathered=(), rows=5, reference=native):
    values, seed = [wave(rows, 4), wave(4, 3)], wave(rows, 3)
    singles = [value.clone().requires_grad_() for value in values]
    given = [placed(value, mesh, each) for value, each in zip(values, (of_x, of_w))]
    cotangent = placed(seed, mesh, of_result).detach()
    with cg.trace() as trace, CommDebugMode() as mode:
        result = layer(*given)
        gradients = torch.autograd.grad(result, given, cotangent)
    assert list(result.placements) == of_result and result.device_mesh == mesh
    assert [event.leaf for event in trace.events if event.kind == "gather"] == list(gathered)
    for x, gradient in zip(given, gradients):
        assert type(gradient) is type(x)
        if isinstance(x, DTensor) and Partial() not in x.placements:
            assert gradient.placements == x.placements
    expected = reference(*singles)
    assert_close(
        [whole(x) for x in (result, *gradients)],
        [expected, *torch.autograd.grad(expected, singles, seed)],
    )
    return sum(n for kind, n in mode.get_comm_counts().items() if "gather" in str(kind))


def on_a_line():
    mesh = init_device_mesh("cpu", (2,))
    assert compare(gathering, mesh, [ROWS], [WHOLE], [WHOLE], ["args[0]"]) == 1
    for rows in 4, 5, 1:  # Even, uneven and empty shards.
        assert compare(splitting, mesh, [ROWS], [WHOLE], [ROWS], rows=rows) == 0
    assert compare(splitting, mesh, [WHOLE], [COLUMNS], [COLUMNS]) == 0
    assert compare(splitting, mesh, [ROWS], None, [ROWS]) == 0
    compare(splitting, mesh, None, [COLUMNS], [COLUMNS])
    compare(splitting, mesh, [COLUMNS], [ROWS], [WHOLE], ["args[0]", "args[1]"])
    compare(splitting, mesh, [ROWS], [COLUMNS], [ROWS], ["args[1]"])
    compare(splitting, mesh, [Partial()], [WHOLE], [WHOLE], ["args[0]"])
    fused = cg.wrap("torch", "jax", route="fused", sharding=RULE)(body)
    assert compare(fused, mesh, [ROWS], [WHOLE], [ROWS]) == 0
    compare(
        torch.compile(lambda x, w: splitting(x * 1, w), backend="aot_eager"),
        mesh,
        [ROWS],
        [WHOLE],
        [ROWS],
    )
    for job in (
        second_derivatives,
        edits,
        other_results,
        draws,
        constant_shard,
        nested_weights,
        captured_weights,
        tensor_parallel,
        refusals,
    ):
        job(mesh)


def on_a_grid():
    mesh = init_device_mesh("cpu", (2, 2))
    assert compare(splitting, mesh, [ROWS, WHOLE], [WHOLE, COLUMNS], [ROWS, COLUMNS]) == 0
    assert compare(splitting, mesh, [ROWS, ROWS], [WHOLE, WHOLE], [ROWS, ROWS]) == 0
    compare(splitting, mesh, [ROWS, COLUMNS], None, [ROWS, WHOLE], ["args[0]"])
    compare(gathering, mesh, [ROWS, COLUMNS], [WHOLE, WHOLE], [WHOLE, WHOLE], ["args[0]"])


def second_derivatives(mesh):
    def curvature(layer, x, w):
        slopes = torch.autograd.grad(
            (whole(layer(x, w)) * wave(5, 3)).sum(), (x, w), create_graph=True
        )
        penalty = sum((whole(slope).square() * wave(*slope.shape)).sum() for slope in slopes)
        return [whole(each) for each in torch.autograd.grad(penalty, (x, w))]

    expected = curvature(native, placed(wave(5, 4), mesh, None), placed(wave(4, 3), mesh, None))
    for layer in splitting, gathering:
        x, w = placed(wave(5, 4), mesh, [ROWS]), placed(wave(4, 3), mesh, [WHOLE])
        assert_close(curvature(layer, x, w), expected)


def edits(mesh):
    eager = cg.wrap("torch", "jax", sharding=RULE)(body)
    for is_result in False, True:
        x, w = placed(wave(4, 4), mesh, [ROWS]).detach(), placed(wave(4, 3), mesh, [WHOLE])
        result = eager(x, w)
        (result if is_result else x).mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            result.sum().backward()


def other_results(mesh):
    @cg.wrap("torch", "jax", sharding="batch class -> batch, batch class")
    def classify(x, scale):
        return {"label": x.argmax(1), "name": "a", "scaled": x * scale}

    x = placed(wave(5, 4), mesh, [ROWS])
    with torch.no_grad():
        result = classify(x, torch.tensor(2.0))
    assert result["label"].full_tensor().tolist() == wave(5, 4).argmax(1).tolist()
    assert result["scaled"].placements == (ROWS,) and not result["scaled"].requires_grad


def draws(mesh):
    noisy = cg.wrap("torch", "numpy")(lambda x: x + np.random.normal(size=x.shape))
    x = placed(wave(5, 4), mesh, [ROWS]).detach()
    np.random.seed(0)
    assert_close(
        noisy(x).to_local(), wave(5, 4).numpy() + np.random.RandomState(0).normal(size=(5, 4))
    )
    np.random.seed(mesh.get_rank())
    with pytest.raises(RuntimeError, match="result is replicated, but differs.*same seed"):
        noisy(x)


def constant_shard(mesh):
    """A rank whose result has no derivative must not leave the other waiting for its gradient."""

    @cg.wrap("torch", "autograd", sharding=RULE)
    def layer(x, w):
        return anp.sin(x @ w) if len(x) else np.zeros((0, 3), np.float32)

    compare(layer, mesh, [ROWS], [WHOLE], [ROWS], rows=1)


def nested_weights(mesh):
    torch.manual_seed(0)
    linear, single = torch.nn.Linear(3, 3), torch.nn.Linear(3, 3)
    single.load_state_dict(linear.state_dict())
    inner = cg.wrap("jax", "torch")(linear)

    @cg.wrap("torch", "jax", sharding=RULE)
    def outer(x, w):
        return inner(body(x, w))

    x, w = placed(wave(5, 4), mesh, [ROWS]), wave(4, 3)
    outer(w=w, x=x).full_tensor().backward(wave(5, 3))
    single(native(wave(5, 4), w)).backward(wave(5, 3))
    assert_close(*([weight.grad for weight in each.parameters()] for each in (linear, single)))


def captured_weights(mesh):
    """Weights in a tuple cannot be passed on, so nothing would sum their gradient."""
    weights = (torch.nn.Parameter(wave(4, 3)),)
    inner = cg.wrap("drjit", "torch")(lambda x: x @ weights[0])
    outer = cg.wrap("torch", "drjit", sharding="batch i -> batch j")(lambda x: inner(x))
    with pytest.raises(NotImplementedError, match="closes over trainable weights.*one shard"):
        outer(placed(wave(4, 4), mesh, [ROWS]))


class Block(torch.nn.Module):
    def __init__(self, activation):
        super().__init__()
        torch.manual_seed(0)
        self.up, self.down = torch.nn.Linear(3, 4), torch.nn.Linear(4, 3)
        self.activation = activation

    def forward(self, x):
        return self.activation(self.down(self.activation(self.up(x))))


def tensor_parallel(mesh):
    single = Block(torch.tanh)
    single(wave(5, 3)).backward(wave(5, 3))
    for is_local in True, False:
        block = Block(cg.wrap("torch", "jax", sharding="... -> ...")(jnp.tanh))
        plan = {
            "up": parallel.ColwiseParallel(use_local_output=is_local),
            "down": parallel.RowwiseParallel(),
        }
        result = parallel.parallelize_module(block, mesh, plan)(wave(5, 3))
        result.backward(wave(5, 3))
        assert_close(
            [result, *(whole(weight.grad) for weight in block.parameters())],
            [single(wave(5, 3)), *(weight.grad for weight in single.parameters())],
        )


def refusals(mesh):
    x, w = placed(wave(5, 4), mesh, [ROWS]), wave(4, 3)
    with pytest.raises(TypeError, match=r"tree.*DTensor.*full_tensor"):
        cg.convert(x, "jax")
    with pytest.raises(ValueError, match=r"body: args\[1\] is on .* one mesh"):
        splitting(x, placed(w, init_device_mesh("cpu", (1, 2)), [WHOLE, WHOLE]))
    with pytest.raises(ValueError, match=r"body: sharding=.* args\[1\] has the shape"):
        splitting(x, w[:, 0])
    with pytest.raises(NotImplementedError, match=r"body: args\[0\] is a DTensor.*torch.func"):
        torch.func.grad(lambda w: splitting(x, w).sum())(w)
    with pytest.raises(Exception, match="body: an argument is a DTensor"):
        torch.compile(lambda x: splitting(x, w), backend="eager", fullgraph=True)(x)
