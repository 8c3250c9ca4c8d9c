"""A fused JAX body in a `tf.function`, beside `jax2tf.convert`."""

import crossgrad as cg
import fused_workloads as bodies
import peers
from harness import Baseline, Figure, Row, require_equal, time_steps
from kits import kit
from workloads import normal

GOAL = 0.95
CALLERS = {"tf.function": "tf.function", "tf.xla": "jit_compile=True"}
BODIES = {"small": bodies.small, "layers": bodies.layers, "small block": bodies.small_block}


def measure(settings, name):
    jax, work = kit("jax", settings.device).jax, BODIES[name](settings.device)
    body = jax.jit(work.function(jax.numpy))
    cotangent = normal(1, *jax.eval_shape(body, *work.inputs).shape)
    label, convert = peers.find("tf", "jax")
    sides = {route: cg.wrap("tf", "jax", route=route)(body) for route in ("callback", "fused")}
    sides["peer"] = convert(body, work.inputs)

    def figure(caller):
        step = kit(caller, settings.device).reverse_step
        steps = {side: step(function, work.inputs, cotangent) for side, function in sides.items()}
        require_equal(steps)
        times = time_steps(settings, steps)
        baselines = [
            Baseline(label, times["peer"], GOAL, peer=True),
            Baseline("callback", times["callback"], peer=True),
        ]
        return Figure("µs", times["fused"], baselines, CALLERS[caller])

    return list(map(figure, CALLERS))


ROWS = [Row(f"fused/{name}/tf-jax", measure, (name,), ("cpu",)) for name in BODIES]
