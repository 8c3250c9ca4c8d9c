"""Finite differences of a problem along one direction."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from .._protocol.driver import Values
from .differences import SAFETY, Slopes
from .layout import Probe
from .problem import Problem


class Line:
    """Samples a problem's results on both sides of its point."""

    def __init__(self, problem: Problem, direction: Probe) -> None:
        self.problem, self.direction = problem, direction
        self.precision = direction.leaf.precision
        # Tiny inputs are often added to ordinary ones, so their steps go on up to ordinary sizes.
        self.reach = 1 / min(float(abs(direction.weights).max()) or 1.0, 1.0)

    @property
    def usual_step(self) -> float:
        return self.precision.usual_step * self.reach

    @property
    def rounding(self) -> float:
        """The error that the usual step allows for, in the derivative of a value of 1."""
        return SAFETY * self.precision.epsilon / self.usual_step

    def difference(self, step: float) -> Values:
        moved = self.problem.moved
        rise: Values = moved(self.direction, step) - moved(self.direction, -step)
        return rise / (2 * step)

    def tolerances(self, cotangents: Sequence[Probe]) -> Values:
        least = self.precision.tolerance
        return np.array([max(least, probe.leaf.precision.tolerance) for probe in cotangents])

    def slopes(self, cotangents: Sequence[Probe]) -> Slopes:
        """The derivative of each cotangent's product with the results."""
        observe = _observer(cotangents)
        steps = self.precision.ladder(self.reach)
        above, below = np.full((2, len(steps), len(cotangents)), np.nan)
        for rung, step in enumerate(steps):
            above[rung] = observe(self.problem.moved(self.direction, step))
            below[rung] = observe(self.problem.moved(self.direction, -step))
            if np.isnan(above[rung] + below[rung]).all():
                break
        value = self.problem.value
        epsilon = np.array([probe.leaf.precision.epsilon for probe in cotangents])
        epsilon = np.maximum(epsilon, self.precision.epsilon)
        rounding = epsilon * np.array([probe.spread(value) for probe in cotangents])
        return Slopes(steps, observe(value), above, below, rounding, epsilon)


def _observer(cotangents: Sequence[Probe]) -> Callable[[Values], Values]:
    """A function that takes every cotangent's product with a vector; most pick one element."""
    places = np.array([probe.start for probe in cotangents])
    weights = np.array([probe.weights[0] for probe in cotangents])
    wide = [(row, probe) for row, probe in enumerate(cotangents) if len(probe.weights) > 1]

    def observe(vector: Values) -> Values:
        products: Values = weights * vector[places]
        for row, probe in wide:
            products[row] = probe.dot(vector)
        return products

    return observe
