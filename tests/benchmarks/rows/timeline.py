"""When the GPU works and when it idles in a large step, as torch's profiler sees every stream."""

import itertools
import json
import tempfile

from harness import Baseline, Figure, Row
from rows.resnet import resnet_steps
from rows.steps import MODELS_WITH_GOALS
from workloads import Direction, model

WORK = ("kernel", "gpu_memcpy", "gpu_memset")
PARTS = ("before the first kernel", "from first to last kernel", "after the last kernel")


def parts_of(step, count):
    """For each part, its microseconds in each of `count` steps."""
    import torch

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(count + 3):
            step.run()
            torch.cuda._sleep(1)  # Marks where the next step starts.
        torch.cuda.synchronize()
    with tempfile.NamedTemporaryFile("r", suffix=".json") as file:
        profile.export_chrome_trace(file.name)
        with open(file.name) as written:
            work = [e for e in json.load(written)["traceEvents"] if e.get("cat") in WORK]
    marks = sorted(event["ts"] for event in work if "spin_kernel" in event["name"])
    steps = []
    for start, end in itertools.pairwise(marks[-count - 1 :]):
        inside = [event for event in work if start < event["ts"] < end]
        first, last = min(e["ts"] for e in inside), max(e["ts"] + e["dur"] for e in inside)
        steps.append((first - start, last - first, end - last))
    return [list(part) for part in zip(*steps, strict=True)]


def figures(settings, own, ours):
    for step in [own, ours] * 3:
        step.run()
    own, ours = (parts_of(step, settings.rounds) for step in (own, ours))
    return [
        Figure("µs", samples, [Baseline("target's own", baseline)], part)
        for part, samples, baseline in zip(PARTS, ours, own, strict=True)
    ]


def of_model(settings, source, target):
    direction = Direction(source, target, model, settings.device)
    return figures(settings, direction.own_step(), direction.reverse_step(direction.wrapped()))


def of_resnet(settings):
    steps = resnet_steps(settings.device)
    return figures(settings, steps["own"], steps["crossgrad"])


# The profiler slows whatever follows it in its process.
APART = (("CROSSGRAD_BENCHMARK", "timeline"),)
ROWS = [
    *(Row(f"timeline/{'-'.join(p)}", of_model, p, ("cuda",), APART) for p in MODELS_WITH_GOALS),
    Row("timeline/resnet", of_resnet, (), ("cuda",), APART),
]
