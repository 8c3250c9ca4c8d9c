"""The small steps and `leaves` through bridges with no checks, against the same baselines."""

import bare
from harness import Baseline, Figure, Row, require_equal, time_steps
from rows.leaves import FEW, MANY, OVER_OWN, with_leaves
from rows.steps import TIMES_FASTER
from workloads import Direction, small


def steps_of(direction, bridge, device):
    steps = {
        "own": direction.own_step(),
        "bare": direction.reverse_step(bridge(direction.body, device)),
        "crossgrad": direction.reverse_step(direction.wrapped()),
    }
    require_equal(steps)
    return steps


def small_step(settings, *pair):
    direction = Direction(*pair, small, settings.device)
    steps = steps_of(direction, bare.BRIDGES[pair], settings.device)
    peer, steps["peer"] = direction.peer()
    del steps["own"]
    times = time_steps(settings, steps)
    goal = TIMES_FASTER[pair][settings.device == "cuda"]
    baselines = [
        Baseline(peer, times["peer"], goal, peer=True),
        Baseline("crossgrad itself", times["crossgrad"], peer=True),
    ]
    return [Figure("µs", times["bare"], baselines, "no checks")]


def leaves(settings):
    steps = {}
    for count in FEW, MANY:
        direction = Direction("torch", "jax", with_leaves(count), settings.device)
        sides = steps_of(direction, bare.torch_to_jax, "cpu")
        steps |= {(side, count): step for side, step in sides.items()}
    times = time_steps(settings, steps)

    def per_leaf(side):
        pairs = zip(times[side, FEW], times[side, MANY], strict=True)
        return [(many - few) / (MANY - FEW) for few, many in pairs]

    baselines = [
        Baseline("target's own", per_leaf("own"), OVER_OWN),
        Baseline("crossgrad itself", per_leaf("crossgrad"), peer=True),
    ]
    return [Figure("µs", per_leaf("bare"), baselines, "no checks")]


ROWS = [
    *(
        Row(f"unchecked/{source}-{target}", small_step, (source, target), devices)
        for source, target in bare.BRIDGES
        for devices in [("cpu", "cuda") if source == "torch" else ("cpu",)]
    ),
    Row("unchecked/torch-jax/leaves", leaves, devices=("cpu",)),
]
