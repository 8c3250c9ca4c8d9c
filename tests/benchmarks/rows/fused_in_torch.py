"""A fused JAX body under `torch.compile`, beside the same body written in torch."""

import crossgrad as cg
import fused_workloads as bodies
from harness import Baseline, Figure, Row, Step, require_equal, time_steps
from kits import kit

GOAL = 1.15
BODIES = {"small": bodies.small, "layers": bodies.layers, "small block": bodies.small_block}


def measure(settings, name):
    caller, jax = kit("torch", settings.device), kit("jax", settings.device).jax
    torch, work = caller.torch, BODIES[name](settings.device)
    inputs = [caller.array(values).requires_grad_() for values in work.inputs]
    body = work.function(jax.numpy)
    torch.compiler.reset()

    def step(function):
        compiled = torch.compile(lambda *arrays: (function(*arrays) ** 2).mean(), fullgraph=True)

        def run():
            loss = compiled(*inputs)
            return [loss, *torch.autograd.grad(loss, inputs)]

        return Step(run, caller.wait, lambda results: list(map(caller.numpy, results)))

    steps = {
        # Dynamo cannot read the import in the block. The compiled graph is the same.
        "own": step(torch.compiler.allow_in_graph(work.function(torch))),
        "fused": step(cg.wrap("torch", "jax", route="fused")(body)),
        "callback": step(cg.wrap("torch", "jax", route="callback")(jax.jit(body))),
    }
    require_equal(steps, 1e-4 if settings.device == "cpu" else 2e-2)  # TF32 keeps ten bits.
    times = time_steps(settings, steps)
    baselines = [
        Baseline("written in torch", times["own"], GOAL),
        Baseline("callback", times["callback"], peer=True),
    ]
    return [Figure("µs", times["fused"], baselines)]


ROWS = [Row(f"fused/{name}/torch-jax", measure, (name,)) for name in BODIES]
