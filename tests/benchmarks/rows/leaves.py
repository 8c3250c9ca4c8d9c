"""What each further input adds to a step, from 10 to 1,000 inputs."""

from harness import Baseline, Figure, Row, require_equal, time_steps
from workloads import Direction, Workload, normal

FEW, MANY = 10, 1000
BUDGET = 10.0
OVER_OWN = 2.5


def with_leaves(count):
    def function(math):
        return lambda *leaves: math.sin(sum(leaves) / count)

    return lambda _: Workload(function, [normal(seed, 16) for seed in range(count)], normal(0, 16))


def measure(settings):
    steps = {}
    for count in FEW, MANY:
        direction = Direction("torch", "jax", with_leaves(count), settings.device)
        peer, steps["peer", count] = direction.peer()
        steps["crossgrad", count] = direction.reverse_step(direction.wrapped())
        steps["own", count] = direction.own_step()
        require_equal({side: steps[side, count] for side in ("own", "peer", "crossgrad")})
    times = time_steps(settings, steps)

    def per_leaf(side):
        pairs = zip(times[side, FEW], times[side, MANY], strict=True)
        return [(many - few) / (MANY - FEW) for few, many in pairs]

    baselines = [
        Baseline(peer, per_leaf("peer"), 1, peer=True),
        Baseline("target's own", per_leaf("own"), OVER_OWN),
        Baseline("budget", [BUDGET] * settings.rounds, 1),
    ]
    return [Figure("µs", per_leaf("crossgrad"), baselines, "per leaf")]


ROWS = [Row("leaves/torch-jax", measure, devices=("cpu",))]
