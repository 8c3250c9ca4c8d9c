"""A fused TensorFlow body under `jax.jit`, beside `jax2tf.call_tf`."""

import crossgrad as cg
from harness import Baseline, Figure, Row, require_equal, time_steps
from workloads import Direction, small

LEVEL = 0.95


def measure(settings):
    direction = Direction("jax.jit", "tf", small, settings.device)
    peer, peers_step = direction.peer()
    steps = {"own": direction.own_step(), "peer": peers_step}
    for route in "fused", "callback":
        steps[route] = direction.reverse_step(cg.wrap("jax", "tf", route=route)(direction.body))
    require_equal(steps)
    del steps["own"]
    times = time_steps(settings, steps)
    baselines = [
        Baseline(peer, times["peer"], LEVEL, peer=True),
        Baseline("callback", times["callback"], peer=True),
    ]
    return [Figure("µs", times["fused"], baselines)]


ROWS = [Row("fused/small/jax-tf", measure, devices=("cpu",))]
