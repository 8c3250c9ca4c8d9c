"""What a benchmark row is, and how it is timed.

To add rows, put a module in rows/ that defines `ROWS`. Importing it must import no framework.
"""

import dataclasses
import gc
import random
import statistics
import time
from collections.abc import Callable

import numpy as np


@dataclasses.dataclass(frozen=True)
class Settings:
    device: str
    rounds: int
    seconds: float
    """The least time that each side runs in each round."""


@dataclasses.dataclass
class Baseline:
    """What a figure is held against: one sample per round, and a goal for the ratio.

    The ratio is crossgrad over the baseline, at most `goal`. For a `peer` it is the other way up,
    at least `goal`.
    """

    label: str
    samples: list[float]
    goal: float | None = None
    peer: bool = False


@dataclasses.dataclass
class Figure:
    """crossgrad's samples, one per round. `detail` tells the figures of one row apart."""

    unit: str
    samples: list[float]
    baselines: list[Baseline]
    detail: str = ""


@dataclasses.dataclass(frozen=True)
class Row:
    """`name` is "group/source-target". `measure(settings, *arguments)` returns a list of figures.

    Rows with equal `environment` and `packages` share a process. `packages` are requirements
    that go in a side folder, ahead of the installed ones.
    """

    name: str
    measure: Callable[..., list[Figure]]
    arguments: tuple = ()
    devices: tuple[str, ...] = ("cpu", "cuda")
    environment: tuple[tuple[str, str], ...] = ()
    packages: tuple[str, ...] = ()


@dataclasses.dataclass
class Step:
    """`start` queues the work. `wait` and `read`, which gives NumPy arrays, take its result."""

    start: Callable[[], object]
    wait: Callable[[object], object]
    read: Callable[[object], list[np.ndarray]]

    def run(self):
        result = self.start()
        self.wait(result)
        return result

    def repeated(self, count):
        """So many steps to one wait, as in a training loop that seldom reads a loss."""

        def start():
            for _ in range(count - 1):
                self.start()
            return self.start()

        return dataclasses.replace(self, start=start)


def require_equal(steps, tolerance=1e-4):
    """Holds each step's results to the first's, on a first call and on a warm one."""
    (first, reference), *_ = steps.items()
    expected = reference.read(reference.run())
    for label, step in [*steps.items()] * 2:
        for got, want in zip(step.read(step.run()), expected, strict=True):
            limit = tolerance * abs(want).max()
            message = f"{label} differs from {first}"
            np.testing.assert_allclose(
                got, want, rtol=0, atol=limit, equal_nan=False, err_msg=message, strict=True
            )


def alternate(settings, measures):
    """One sample of each measure per round, in a new order each time."""
    labels, shuffler = list(measures), random.Random(0)
    samples = {label: [] for label in labels}
    for _ in range(settings.rounds):
        for label in shuffler.sample(labels, len(labels)):
            samples[label].append(measures[label]())
    return samples


def time_steps(settings, steps):
    """Microseconds per step, for each label and round. The collector stays on, as for users."""
    gc.collect()
    timers = {label: _timer(step.run, settings.seconds) for label, step in steps.items()}
    return alternate(settings, timers)


def _timer(run, seconds):
    def timed(count):
        start = time.perf_counter()
        for _ in range(count):
            run()
        return (time.perf_counter() - start) / count

    count = max(2, round(seconds / statistics.median(timed(1) for _ in range(5))))

    def measure():
        # The other side's worker threads spin for a while before they sleep.
        timed(count // 2)
        return timed(count) * 1e6

    return measure


def added(*series):
    return [sum(values) for values in zip(*series, strict=True)]
