"""What `torch.compile` and `torch.vmap` add to the small step of a jitted JAX body.

A bridge with no checks is held to each goal too, against its own step without the transform.
"""

import bare_transforms as bare
import crossgrad as cg
from harness import Baseline, Figure, Row, require_equal, time_steps
from kits import kit
from workloads import Direction, normal, small

ROWS_OF_BATCH = 256


def figures(settings, steps, label, goal):
    require_equal(steps)
    times = time_steps(settings, steps)
    plain = Baseline(label, times["", False], goal)
    unchecked = [
        Baseline(label, times["no checks", False], goal),
        Baseline(f"crossgrad, {label}", plain.samples),
    ]
    return [
        Figure("µs", times["", True], [plain]),
        Figure("µs", times["no checks", True], unchecked, "no checks"),
    ]


def compiled(settings):
    direction = Direction("torch", "jax", small, settings.device)
    torch, body, wrapped = direction.source.torch, direction.body, direction.wrapped()
    operators = bare.compilable(body)
    torch.compiler.reset()
    functions = {
        ("", False): wrapped,
        ("", True): torch.compile(lambda x: wrapped(x), fullgraph=True),
        ("no checks", False): bare.eager(body),
        ("no checks", True): torch.compile(lambda x: operators(x), fullgraph=True),
    }
    steps = {key: direction.reverse_step(fn) for key, fn in functions.items()}
    return figures(settings, steps, "no torch.compile", 1.5)


def mapped(settings):
    caller, jax = kit("torch", settings.device), kit("jax", settings.device).jax
    vmap, wrap = caller.torch.vmap, cg.wrap("torch", "jax")
    body = jax.jit(small(settings.device).function(jax.numpy))
    whole = jax.jit(jax.vmap(body))
    functions = {
        ("", False): wrap(whole),
        ("", True): vmap(wrap(body)),
        ("no checks", False): bare.eager(whole),
        ("no checks", True): vmap(bare.mappable(bare.eager(whole))),
    }
    x, seed = normal(0, ROWS_OF_BATCH, 4), normal(1, ROWS_OF_BATCH, 4)
    steps = {key: caller.reverse_step(fn, [x], seed) for key, fn in functions.items()}
    return figures(settings, steps, "jax.vmap inside", 1.3)


ROWS = [
    Row("transforms/torch.compile-jax", compiled, devices=("cpu",)),
    Row("transforms/torch.vmap-jax", mapped, devices=("cpu",)),
]
