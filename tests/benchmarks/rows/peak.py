"""The peak memory of a model step, inputs included, beside the target's own."""

import concurrent.futures
import multiprocessing

from harness import Baseline, Figure, Row, require_equal
from memory import ENVIRONMENT, MB, device_peak, host_growth, reset_device_peak
from rows.steps import MODELS_WITH_GOALS
from workloads import Direction, model

OVER_OWN = 1.1


def step_of(side, direction):
    return direction.own_step() if side == "own" else direction.reverse_step(direction.wrapped())


def on_device(side, source, target):
    """The peak of the first steps, and that of later ones. JAX's part covers all of them."""
    step, peaks = step_of(side, Direction(source, target, model, "cuda")), []
    for _ in range(2):
        for _ in range(3):
            step.run()
        peaks.append(device_peak())
        reset_device_peak()
    return peaks


def in_new_processes(sides, source, target):
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(2, context, max_tasks_per_child=1) as pool:
        runs = {side: pool.submit(on_device, side, source, target) for side in sides}
        return {side: run.result() for side, run in runs.items()}


def measure(settings, source, target):
    direction = Direction(source, target, model, settings.device)
    steps = {side: step_of(side, direction) for side in ("own", "crossgrad")}
    require_equal(steps, direction.work.tolerance)
    given = sum(array.nbytes for array in (*direction.work.inputs, direction.work.cotangent)) / MB
    # The output and the gradients are as large as what is given.
    forced = given if source == "jax.jit" else 0

    def figure(ours, own, goal=OVER_OWN, detail=""):
        baselines = [Baseline("target's own", own, None if forced else goal)]
        if forced:
            baselines.append(Baseline("own + XLA's results", [mb + forced for mb in own], goal))
        return Figure("MB", ours, baselines, detail)

    if settings.device == "cuda":
        peaks = in_new_processes(steps, source, target)
        (first, later), (own_first, own_later) = peaks["crossgrad"], peaks["own"]
        return [figure([later], [own_later]), figure([first], [own_first], None, "first steps")]
    peaks = {side: [] for side in steps}
    for side in [*steps] * 3:
        peaks[side].append(given + host_growth(steps[side].run))
    return [figure(peaks["crossgrad"], peaks["own"])]


ROWS = [
    Row(f"memory/{'-'.join(pair)}", measure, pair, environment=ENVIRONMENT)
    for pair in MODELS_WITH_GOALS
]
