"""A fused torch body under `jax.jit`, beside the same body written in JAX."""

import dataclasses
import functools
import importlib
import time

import numpy as np

import crossgrad as cg
import fused_workloads as bodies
from harness import Baseline, Figure, Row, Step, alternate, require_equal, time_steps
from kits import kit
from memory import MB

GOAL, LOWERING_SECONDS = 1.1, 15


def trained(jax, body):
    return jax.value_and_grad(lambda inputs: (body(*inputs) ** 2).mean())


def dynamics(jax, energy, steps=1000):
    def run(inputs):
        def advance(state, _):
            speeds = state[1] - 1e-3 * jax.grad(energy)(state[0], *inputs[1:])
            return (state[0] + 1e-3 * speeds, speeds), None

        return jax.lax.scan(advance, (inputs[0], 0 * inputs[0]), length=steps)[0][0]

    return run


def through_dynamics(jax, energy):
    return trained(jax, lambda *inputs: dynamics(jax, energy, 100)(inputs))


PROGRAMS = {
    "small": (bodies.small, trained),
    "layers": (bodies.layers, trained),
    "small block": (bodies.small_block, trained),
    "large block": (bodies.large_block, trained),
    "dynamics": (bodies.energy, dynamics),
    "dynamics gradient": (bodies.energy, through_dynamics),
}


def measure(settings, name):
    jax, torch = kit("jax", settings.device).jax, kit("torch", settings.device).torch
    make, program = PROGRAMS[name]
    work = make(settings.device)
    inputs, body = jax.device_put(work.inputs), work.function(torch)
    sides = {"own": work.function(jax.numpy)}
    sides |= {route: cg.wrap("jax", "torch", route=route)(body) for route in ("fused", "callback")}
    jitted = {side: jax.jit(program(jax, function)) for side, function in sides.items()}

    def read(results):
        return [np.asarray(leaf) for leaf in jax.tree.leaves(results)]

    steps = {
        side: Step(functools.partial(function, inputs), jax.block_until_ready, read)
        for side, function in jitted.items()
    }
    require_equal(steps, 1e-4 if settings.device == "cpu" else 2e-2)  # TF32 keeps ten bits.

    def peak(side):
        plan = jitted[side].lower(inputs).compile().memory_analysis()
        return [
            (plan.argument_size_in_bytes + plan.output_size_in_bytes + plan.temp_size_in_bytes) / MB
        ] * 2

    times = time_steps(settings, steps)
    baselines = [
        Baseline("written in JAX", times["own"], GOAL),
        Baseline("callback", times["callback"], peer=True),
    ]
    memory = Baseline("written in JAX", peak("own"), GOAL)
    return [Figure("µs", times["fused"], baselines), Figure("MB", peak("fused"), [memory], "peak")]


def resnet():
    model = importlib.import_module("torchvision").models.resnet18()
    return model, np.zeros((2, 3, 224, 224), "float32"), lambda out: out


def gpt2(depth=12):
    transformers = importlib.import_module("transformers")
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=depth, use_cache=False))
    return model, np.zeros((2, 128), "int32"), lambda out: out.logits


def seconds_to_lower(jax, build):
    """Both passes of a model in training, traced and checked anew, without XLA's compilation."""
    model, x, output = build()
    net = cg.wrap_module(model.train(), "jax", route="fused")
    step = jax.value_and_grad(lambda p, state, x: output(net.apply(p, state, x)[0]).mean())
    start = time.perf_counter()
    jax.jit(step).lower(net.params, net.state, x)
    return time.perf_counter() - start


def measure_lowering(settings, build, doubled=None):
    jax = kit("jax", "cpu").jax
    first = [seconds_to_lower(jax, build)] * 2
    figures = [Figure("s", first, [Baseline("limit", [LOWERING_SECONDS] * 2, 1)], "first time")]
    if doubled is not None:
        timers = {b: functools.partial(seconds_to_lower, jax, b) for b in (build, doubled)}
        times = alternate(dataclasses.replace(settings, rounds=2), timers)
        half = Baseline("half as deep", times[build])
        figures.append(Figure("s", times[doubled], [half], "twice as deep"))
    return figures


ROWS = [Row(f"fused/{name}/jax-torch", measure, (name,)) for name in PROGRAMS]
# Each has a process of its own, since a second model would find its operators checked.
ROWS += [
    Row(f"lowering/{name}", measure_lowering, builds, ("cpu",), (("CROSSGRAD_BENCH_MODEL", name),))
    for name, builds in {"resnet18": (resnet,), "gpt2": (gpt2, functools.partial(gpt2, 24))}.items()
]
