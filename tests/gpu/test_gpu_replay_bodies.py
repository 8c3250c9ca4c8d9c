"""Bodies that a CUDA graph could serve wrongly: each gives the callback's answer, or an error."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.nn.functional import dropout, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

import crossgrad as cg
from support import TORCH, assert_close, held, ramp, run_script


def replayed(body):
    return cg.wrap("jax", "torch", route="replay")(body)


@pytest.mark.parametrize("rate", [0.0, 0.5])
def test_a_checkpoint_must_not_draw_again(rate):
    f = replayed(lambda x: checkpoint(lambda x: dropout(x, rate) * x, x, use_reentrant=False))
    x = jnp.ones(256)
    # A graph counts its draws from zero, so only from here would its first launch look right.
    torch.manual_seed(0)
    y, pullback = jax.vjp(f, x)
    if rate:
        with pytest.raises(cg.FusionError, match="checkpoint"):
            pullback(x)
    else:
        assert_close(pullback(x)[0], 2 * y)


def test_a_body_must_not_seed_its_generator():
    generator = torch.Generator("cuda").manual_seed(0)
    f = replayed(lambda x: x + torch.rand(8, device="cuda", generator=generator.manual_seed(0)))
    with pytest.raises(cg.FusionError, match="sets the state"):
        f(jnp.zeros(8))


def test_a_generator_in_the_closure_draws_as_the_callback_does():
    found = {}
    for route in "replay", "callback":
        generator = torch.Generator("cuda").manual_seed(5)
        body = lambda x, g=generator: x * torch.rand(8, device="cuda", generator=g)
        f = cg.wrap("jax", "torch", route=route)(body)
        step = jax.grad(lambda x, f=f: f(f(x)).sum())
        runs = [step] * 2 + [jax.jit(step)] * 3
        found[route] = [jax.device_get(run(jnp.ones(8))) for run in runs]
    assert_close(found["replay"], found["callback"])


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_attention_with_dropout(dtype):
    """In float32 it takes a kernel that keeps its seed on the host, except under capture."""
    found, x = {}, jnp.asarray(np.cos(ramp(2, 2, 16, 16)), dtype)
    for route in "replay", "callback":
        attend = lambda x: scaled_dot_product_attention(x, x, x, dropout_p=0.3)
        f = cg.wrap("jax", "torch", route=route)(attend)
        step = jax.grad(lambda x, f=f: jnp.sin(f(x) + f(-x / 2)).sum())
        torch.manual_seed(1)
        found[route] = [np.asarray(run(x)) for run in [step] * 2 + [jax.jit(step)] * 3]
    assert_close(found["replay"], found["callback"])


def test_a_graph_keeps_its_cublas_workspace():
    """`torch.compile` clears the workspaces whenever it records a graph of its own."""
    run_script("""
        import jax.numpy as jnp, torch, crossgrad as cg

        def body(x):
            return x @ x.T + torch.nn.functional.linear(x, x, x[:, 0].contiguous())

        f = cg.wrap("jax", "torch", route="replay")(body)
        xs = [jnp.full((32, 1 << 16), 1 / 256, dtype) for dtype in ("float32", "float16")]
        expected = [f(x).block_until_ready() for x in xs]
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
        bystanders = [torch.zeros(1 << 20, device="cuda") for _ in range(64)]
        assert all((f(x) == y).all() for x, y in zip(xs, expected))
        assert not any(x.any() for x in bystanders)
    """)


def test_a_weight_is_moved_within_its_memory():
    both = TORCH.array(ramp(2, 3, 3))
    weight, x = both[0].detach(), jnp.ones((3, 3))
    f = replayed(lambda x: x * weight)
    for view in both[0], both[1], both[1].T, both[1, :1]:
        weight.data = view
        assert_close(f(x), view.expand(3, 3))


def test_a_body_must_not_replace_the_memory_of_a_weight():
    total = torch.zeros(4, device="cuda")

    def body(x):
        total.data = total + x
        return total * 2

    with pytest.raises(cg.FusionError, match="copy_"):
        replayed(body)(jnp.ones(4))
    assert_close(total, np.zeros(4))


@pytest.mark.parametrize("zeros", [np.zeros, torch.zeros], ids=["numpy", "torch"])
def test_a_body_must_not_write_on_the_host(zeros):
    count = zeros(1)

    def body(x):
        count[0] += 1
        return x * float(count[0])

    with pytest.raises(cg.FusionError, match="on the host"):
        replayed(body)(jnp.ones(4))
    assert count[0] == 0


def test_a_model_reads_a_number_from_a_tensor_on_the_host():
    class Scaled(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x) * self.scale

    model, x = Scaled(3, 3).cuda(), jnp.ones((2, 3))
    model.scale = torch.tensor(1.0)
    net = cg.wrap_module(model, "jax", route="replay")
    first = net.apply(net.params, net.state, x)[0]
    model.scale.mul_(3)
    assert_close(net.apply(net.params, net.state, x)[0], 3 * first)


def test_an_option_has_an_attribute_beside_its_fields():
    @dataclasses.dataclass
    class Options:
        power: dataclasses.InitVar[int]

        def __post_init__(self, power):
            self.scale = 2.0**power

    f, x = replayed(lambda x, options: x * options.scale), jnp.ones(3)
    for power in 1, 2:
        assert_close(f(x, Options(power)), x * 2**power)


def test_a_failed_capture_leaves_nothing_in_a_cache():
    @functools.cache
    def table(size):
        return torch.arange(size, device="cuda") + 7.0

    with pytest.raises(cg.FusionError):
        replayed(lambda x: dropout(x) * table(4) * x.sum().item())(jnp.ones(4))
    assert_close(table(4), np.arange(4) + 7.0)


def test_graphs_go_with_an_object_that_holds_its_wrapped_method():
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.step = replayed(self.forward)

        def forward(self, x):
            return x.sin()

    held()
    before = cg.stats()["graphs"]
    jax.grad(lambda x: Layer().step(x).sum())(jnp.ones(4))
    held()
    assert cg.stats()["graphs"] == before
