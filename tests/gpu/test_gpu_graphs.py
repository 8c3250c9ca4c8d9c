"""A wrapped call in a CUDA graph replays, or is refused while the capture is still sound."""

import gc
import time

import cupy
import pytest
import torch

import crossgrad as cg
from support import TORCH, assert_close, ramp, run_script


def capture(step):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
        step()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step()
    return graph, results


@pytest.mark.parametrize("copy", [False, True])
@pytest.mark.parametrize("target", ["cupy", "torch"])
def test_a_step_replays(target, copy):
    rule = lambda args, _, seed: (3 * args[0] * args[0] * seed,)
    cube = cg.wrap("torch", target, vjp=rule, copy=copy or None)(lambda x: x * x * x)
    x, seed = TORCH.array(ramp(4, 3)), TORCH.array(ramp(3, 4, start=2))

    def step():
        out, pullback = TORCH.vjp(cube, x.T)
        return out.detach() + 1, pullback(seed)[0]

    graph, results = capture(step)
    gc.collect()
    cupy.get_default_memory_pool().free_all_blocks()
    bystanders = [cg.convert(torch.full_like(x, -1), "cupy", copy=True) * 1 for _ in range(16)]
    for k in range(1, 4):
        values = ramp(4, 3, start=k)
        x.copy_(torch.tensor(values))
        graph.replay()
        assert_close(results, [values.T**3 + 1, 3 * values.T**2 * ramp(3, 4, start=2)])
    assert all((array == -1).all() for array in bystanders)


def test_the_memory_of_a_graph_goes_with_it():
    x = TORCH.array(ramp(1024))
    square = cg.wrap("torch", "cupy")(lambda x: (x + 1) * x)

    def allocated():
        for _ in range(3):
            gc.collect()
            torch.cuda.synchronize()
            time.sleep(0.05)
            found = cg.stats()["cuda_allocated"]
        return found

    before = allocated()
    graph, _ = capture(lambda: square(x).sum())
    assert allocated() >= before + 2 * x.nbytes
    del graph, _
    assert allocated() == before


@pytest.mark.parametrize("target", ["jax", "drjit", "numpy"])
def test_other_targets_are_refused_and_the_capture_survives(target):
    x, double = TORCH.array(ramp(4)), cg.wrap("torch", target)(lambda x: 2 * x)
    earlier = [double(x), cg.convert(x, target)]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        earlier.clear()
        for call in (double, lambda x: cg.convert(x, target)):
            with pytest.raises(RuntimeError, match="CUDA graph"):
                call(x)
        time.sleep(0.02)
        cg.stats()
        out = x + 1
    x.fill_(5)
    graph.replay()
    assert_close([out, double(x)], [[6] * 4, [10] * 4])


def test_xla_command_buffers_run_the_body_at_each_step():
    flags = "--xla_gpu_enable_command_buffer=FUSION,CUBLAS,CUSTOM_CALL"
    script = """
        import jax, jax.numpy as jnp, numpy as np
        import crossgrad as cg

        for target in ("torch", "cupy"):
            runs = []

            @cg.wrap("jax", target, vjp=lambda args, _, seed: (2 * args[0] * seed,))
            def square(x):
                runs.append(1)
                return x * x

            step = jax.jit(jax.grad(lambda x: jnp.sin(square(jnp.cos(x))).sum()))
            native = jax.grad(lambda x: jnp.sin(jnp.cos(x) ** 2).sum())
            step(jnp.zeros(8))
            runs.clear()
            for k in range(5):
                x = jnp.arange(8.0) + k
                np.testing.assert_allclose(step(x), native(x), atol=1e-6)
            assert len(runs) == 5

        import torch
        assert cg.set_residual_budget(0) == max(4 << 30, torch.cuda.mem_get_info()[1] // 2)
    """
    run_script(script, env={"XLA_FLAGS": f"{flags} --xla_gpu_graph_min_graph_size=1"})


def fused_step():
    import jax.numpy as jnp

    def body(x, w):
        return jnp.cumsum(jnp.tanh((x[:, :, None] * w).sum(1)), 1) * jnp.arange(1.0, 4.0)

    def native(x, w):
        return torch.tanh((x[:, :, None] * w).sum(1)).cumsum(1) * torch.arange(1, 4, device="cuda")

    return cg.wrap("torch", "jax", route="fused")(body), native, cg.wrap("torch", "jax")(body)


def test_a_fused_jax_body_is_captured_with_its_caller():
    fused, native, _ = fused_step()
    x, w, seed = (TORCH.array(ramp(*shape, step=0.03)) for shape in [(4, 2), (2, 3), (4, 3)])

    def step(f=fused):
        out, pullback = TORCH.vjp(f, x, w)
        return out.detach(), *pullback(seed)

    graph, results = capture(step)
    for _ in range(3):
        x.mul_(-0.8)
        graph.replay()
        assert_close(results, step(native))


@pytest.mark.parametrize("route", ["fused", "callback"])
def test_a_jax_body_works_under_reduce_overhead(route):
    fused, native, called_back = fused_step()
    f = fused if route == "fused" else called_back
    compiled = torch.compile(lambda x, w: f(x.sin(), w).cos(), mode="reduce-overhead")
    for n in range(5):
        torch.compiler.cudagraph_mark_step_begin()
        x, w = TORCH.array(ramp(4, 2, start=n / 9)), TORCH.array(ramp(2, 3, start=-0.4))
        expected = TORCH.derivative("reverse", lambda x, w: native(x.sin(), w).cos(), x, w)
        assert_close(TORCH.derivative("reverse", compiled, x, w), expected)
    if route == "fused":
        with torch.profiler.profile() as profile:
            TORCH.derivative("reverse", compiled, x, w)
        assert sum("GraphLaunch" in event.name for event in profile.events()) == 2
