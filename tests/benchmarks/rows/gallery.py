"""The programs of docs/gallery, beside the native twins that tests/zoo holds them to."""

import pathlib
import runpy

from harness import Baseline, Figure, Row, Step, require_equal, time_steps

TWINS = pathlib.Path(__file__).parents[2] / "zoo" / "twins.py"
OURS = "crossgrad"
# torch's idle threads would spin, and so take the cores from the other framework's.
ENVIRONMENT = ("OMP_WAIT_POLICY", "passive"), ("TQDM_DISABLE", "1")
IN_32_BITS = ["mjx_policy", "warp_policy", "lora_optax", "mitsuba_textures"]
IN_64_BITS = ["neural_ode", "numpyro_decoder", "pymc_decoder"]


def measure(settings, name):
    twins = runpy.run_path(str(TWINS))[name]()
    steps = {label: Step(step, lambda _: None, list) for label, step in twins.items()}
    require_equal(steps)
    times = time_steps(settings, steps)
    natives = [Baseline(label, times[label]) for label in steps if not label.startswith(OURS)]
    return [
        Figure("µs", times[label], natives, label.partition(", ")[2])
        for label in steps
        if label.startswith(OURS)
    ]


def row(name):
    environment = *ENVIRONMENT, ("JAX_ENABLE_X64", str(name in IN_64_BITS))
    return Row(f"gallery/{name}", measure, (name,), ("cpu",), environment)


ROWS = [row(name) for name in IN_32_BITS + IN_64_BITS]
