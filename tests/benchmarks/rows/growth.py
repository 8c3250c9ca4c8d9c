"""How the backward pass of a plain JAX body grows with the leaves that it returns unchanged."""

import dataclasses

import bare_transforms as bare
import crossgrad as cg
from harness import Baseline, Figure, Row, require_equal, time_steps
from kits import kit
from workloads import normal

FEW, MANY = 2_000, 20_000
GOAL = 12
MAX_ROUNDS = 5


def backward_step(caller, fn, count):
    leaves = [caller.array(row).requires_grad_() for row in normal(0, count, 16)]
    seeds, outputs = [caller.array(row) for row in normal(1, count, 16)], fn(*leaves)
    step = caller.step(lambda: caller.torch.autograd.grad(outputs, leaves, seeds, True))
    return dataclasses.replace(step, read=lambda found: [caller.numpy(caller.torch.stack(found))])


def measure(settings):
    caller = kit("torch", settings.device)
    sides = {"": cg.wrap("torch", "jax")(lambda *leaves: leaves), "no checks": bare.passing_on()}
    steps = {}
    for count in FEW, MANY:
        found = {(side, count): backward_step(caller, fn, count) for side, fn in sides.items()}
        require_equal(found)
        steps |= found
    rounds = min(settings.rounds, MAX_ROUNDS)
    times = time_steps(dataclasses.replace(settings, rounds=rounds), steps)
    return [
        Figure("µs", times[side, MANY], [Baseline(f"{FEW:,} leaves", times[side, FEW], GOAL)], side)
        for side in sides
    ]


ROWS = [Row("growth/torch-jax", measure, devices=("cpu",))]
