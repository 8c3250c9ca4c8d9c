"""A launch-bound step on the replay route, beside the target's own CUDA graph of the same work."""

import itertools

import numpy as np

from harness import Baseline, Figure, Row, Step, require_equal, time_steps

GOAL, DEPTH = 1.15, 100
RANDOM = np.random.default_rng(0)
X, W = RANDOM.normal(size=(32, 64)).astype("f"), RANDOM.normal(0, 0.1, (64, 64)).astype("f")
PARTICLES = RANDOM.normal(size=4096).astype("f")


def figure(settings, steps):
    require_equal(steps)
    times = time_steps(settings, steps)
    ours, own = times["crossgrad"], times["own graph"]
    callback = Baseline("callback", times["callback"], peer=True)
    return [Figure("µs", ours, [Baseline("target's own graph", own, GOAL), callback])]


def measure_chain(settings):
    import jax
    import torch

    import crossgrad as cg

    def chain(x, w):
        for _ in range(DEPTH):
            x = torch.tanh(x @ w) * 0.5 + x * 0.5
        return x

    leaves = [torch.tensor(values, device="cuda", requires_grad=True) for values in (X, W)]
    run, graph = lambda: torch.autograd.grad(chain(*leaves).sum(), leaves), torch.cuda.CUDAGraph()
    with torch.cuda.stream(side := torch.cuda.Stream()):
        run()
    with torch.cuda.graph(graph, stream=side):
        gradients = run()
    read = lambda _: [gradient.cpu().numpy() for gradient in gradients]
    steps = {"own graph": Step(graph.replay, lambda _: torch.cuda.synchronize(), read)}
    arrays = jax.device_put((X, W))
    for name, route in ("crossgrad", "replay"), ("callback", "callback"):
        f = cg.wrap("jax", "torch", route=route)(chain)
        step = jax.jit(jax.grad(lambda x, w, f=f: f(x, w).sum(), (0, 1)))
        read = lambda found: [*map(np.asarray, found)]
        steps[name] = Step(lambda step=step: step(*arrays), jax.block_until_ready, read)
    return figure(settings, steps)


def measure_warp(settings):
    import torch
    import warp as wp

    import crossgrad as cg

    @wp.kernel
    def advance(x: wp.array(dtype=float), out: wp.array(dtype=float)):
        i = wp.tid()
        out[i] = x[i] + 0.01 * wp.sin(x[i])

    def simulate(x):
        for _ in range(DEPTH):
            x, earlier = wp.empty_like(x), x
            wp.launch(advance, len(x), [earlier], [x])
        return x

    wp.init()
    states = [wp.array(PARTICLES, device="cuda", requires_grad=True) for _ in range(DEPTH + 1)]
    ones = wp.ones_like(states[0], requires_grad=False)

    def own():
        with wp.Tape() as tape:
            for earlier, later in itertools.pairwise(states):
                wp.launch(advance, len(later), [earlier], [later])
        for state in states:
            state.grad.zero_()
        tape.backward(grads={states[-1]: ones})

    own()
    with wp.ScopedCapture() as whole:
        own()
    start, read = lambda: wp.capture_launch(whole.graph), lambda _: [states[0].grad.numpy()]
    steps = {"own graph": Step(start, lambda _: wp.synchronize_device(), read)}
    x = torch.tensor(PARTICLES, device="cuda", requires_grad=True)
    seed = torch.ones_like(x)
    for name, route in ("crossgrad", "replay"), ("callback", "callback"):
        f = cg.wrap("torch", "warp", route=route)(simulate)
        start = lambda f=f: torch.autograd.grad(f(x), x, seed)
        steps[name] = Step(
            start, lambda _: torch.cuda.synchronize(), lambda g: [g[0].cpu().numpy()]
        )
    return figure(settings, steps)


ROWS = [
    Row("replay/jax.jit-torch", measure_chain, devices=("cuda",)),
    Row("replay/torch-warp", measure_warp, devices=("cuda",)),
]
