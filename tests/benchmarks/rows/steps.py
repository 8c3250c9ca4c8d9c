"""Reverse steps, eager and compiled: small beside the floor, a model beside the target's own."""

import dataclasses

import peers
from harness import Baseline, Figure, Row, added, require_equal, time_steps
from kits import NAMES, PAIRS, devices
from workloads import Direction, model, small

TIMES_FASTER = {  # on the CPU, on the GPU
    ("torch", "jax"): (10, 4),
    ("drjit", "jax"): (10, 4),
    ("jax.jit", "torch"): (3.5, 2),
    ("torch", "drjit"): (1.25, 1.25),
    ("drjit", "torch"): (1.5, 1.5),
    ("tf", "drjit"): (1.5, None),
    ("drjit", "tf"): (1.5, None),
    ("tf", "jax"): (30, None),
    ("jax", "tf"): (3, None),
    # jax2tf compiles the body into the caller's program, so that nothing crosses.
    ("jax.jit", "tf"): (None, None),
    ("tf.function", "jax"): (None, None),
}
OVER_FLOOR = 1.5
OVER_OWN = {"cpu": 1.15, "cuda": 1.05}
CLOSER_TO_OWN = {("jax.jit", "torch", "cpu"): 1.1}
STEPS_TO_A_WAIT = 8

COMPILED = [
    ("jax.jit", "torch"),
    ("jax.jit", "tf"),
    ("jax.jit", "drjit"),
    ("tf.function", "torch"),
    ("tf.function", "jax"),
    ("tf.xla", "torch"),
    ("torch.compile", "jax"),
]
MODELS_WITH_GOALS = [("torch", "jax"), ("jax.jit", "torch"), ("drjit", "torch"), ("drjit", "jax")]
MODELS = [*MODELS_WITH_GOALS, ("tf.function", "torch"), ("torch.compile", "jax")]
COMPILED_WITH_PEER = [("jax.jit", "torch"), ("jax.jit", "tf"), ("tf.function", "jax")]


def steps_of(direction, source, target):
    """The steps by side, once they are seen to agree, and the peer's label."""
    steps = {"own": direction.own_step(), "crossgrad": direction.reverse_step(direction.wrapped())}
    peer = direction.peer() if source in NAMES or (source, target) in COMPILED_WITH_PEER else None
    if peer:
        steps["peer"] = peer[1]
    require_equal(steps, direction.work.tolerance)
    return steps, peer and peer[0]


def small_step(settings, source, target):
    direction = Direction(source, target, small, settings.device)
    steps, peer = steps_of(direction, source, target)
    steps["empty"] = direction.reverse_step(direction.source.empty_function())
    times = time_steps(settings, steps)
    goal = TIMES_FASTER.get((source, target), (1, 1))[settings.device == "cuda"]
    baselines = [Baseline(peer, times["peer"], goal, peer=True)] if peer else []
    baselines.append(Baseline("floor", added(times["own"], times["empty"]), OVER_FLOOR))
    return [Figure("µs", times["crossgrad"], baselines)]


def beside_own(settings, steps, peer, goal):
    """A large step's figures. On a GPU, a wait after each step exposes the host's share of it."""

    def figure(steps, goal, detail=""):
        times = time_steps(settings, steps)
        baselines = [Baseline(peer, times["peer"], 1, peer=True)] if "peer" in times else []
        baselines.append(Baseline("target's own", times["own"], goal))
        return Figure("µs", times["crossgrad"], baselines, detail)

    figures = [figure(steps, goal)]
    if settings.device == "cuda":
        loops = {side: step.repeated(STEPS_TO_A_WAIT) for side, step in steps.items()}
        figures.append(figure(loops, None, f"{STEPS_TO_A_WAIT} steps to a wait"))
    return figures


def model_step(settings, source, target):
    steps, peer = steps_of(Direction(source, target, model, settings.device), source, target)
    goal = OVER_OWN[settings.device] if (source, target) in MODELS_WITH_GOALS else None
    goal = CLOSER_TO_OWN.get((source, target, settings.device), goal)
    figures = beside_own(settings, steps, peer, goal)
    if (source, target, settings.device) in CLOSER_TO_OWN:
        figures.append(copying_results(settings, steps["own"], goal))
    return figures


def copying_results(settings, own, goal):
    """The least that a bridge can do under XLA, which owns the buffers that the results go in."""
    buffers = own.read(own.run())

    def start():
        results = own.start()
        for buffer, result in zip(buffers, results, strict=True):
            buffer[...] = result.numpy(force=True)
        return results

    times = time_steps(settings, {"own": own, "copying": dataclasses.replace(own, start=start)})
    baselines = [Baseline("target's own", times["own"], goal)]
    return Figure("µs", times["copying"], baselines, "no checks")


ROWS = [
    Row(f"{group}/{'-'.join(pair)}", measure, pair, devices(*pair), packages=peers.packages(*pair))
    for group, measure, pairs in [
        ("small", small_step, PAIRS),
        ("compiled", small_step, COMPILED),
        ("model", model_step, MODELS),
    ]
    for pair in pairs
]
