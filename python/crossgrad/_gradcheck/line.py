"""Finite differences of a problem along one direction."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from .._protocol import Values
from .differences import SAFETY, Slopes
from .layout import Vector
from .problem import Problem


class Line:
    """Samples a problem's results on both sides of its point."""

    def __init__(self, problem: Problem, direction: Vector) -> None:
        self.problem, self.direction = problem, direction
        self.precision = direction.leaf.precision
        # Tiny inputs are often added to ordinary ones, so their steps go on up to ordinary sizes.
        self.stretch = 1 / min(float(abs(direction.weights).max()) or 1.0, 1.0)

    @property
    def usual_step(self) -> float:
        return self.precision.usual_step * self.stretch

    @property
    def rounding(self) -> float:
        """The error that the usual step allows for, in the derivative of a value of 1."""
        return SAFETY * self.precision.epsilon / self.usual_step

    def difference(self, step: float) -> Values:
        moved = self.problem.moved
        rise: Values = moved(self.direction, step) - moved(self.direction, -step)
        return rise / (2 * step)

    def tolerances(self, cotangents: Sequence[Vector]) -> Values:
        least = self.precision.tolerance
        return np.array([max(least, vector.leaf.precision.tolerance) for vector in cotangents])

    def slopes(self, cotangents: Sequence[Vector]) -> Slopes:
        """The derivative of each cotangent's product with the results."""
        observe = _observer(cotangents)
        steps = self.precision.ladder(self.stretch)
        above, below = np.full((2, len(steps), len(cotangents)), np.nan)
        for rung, step in enumerate(steps):
            above[rung] = observe(self.problem.moved(self.direction, step))
            below[rung] = observe(self.problem.moved(self.direction, -step))
            if np.isnan(above[rung] + below[rung]).all():
                break
        value = self.problem.value
        epsilon = np.array([vector.leaf.precision.epsilon for vector in cotangents])
        epsilon = np.maximum(epsilon, self.precision.epsilon)
        rounding = epsilon * np.array([vector.spread(value) for vector in cotangents])
        return Slopes(steps, observe(value), above, below, rounding, epsilon)


def _observer(cotangents: Sequence[Vector]) -> Callable[[Values], Values]:
    """A function that takes every cotangent's product with the results; most pick one element."""
    places = np.array([vector.start for vector in cotangents])
    weights = np.array([vector.weights[0] for vector in cotangents])
    wide = [(row, vector) for row, vector in enumerate(cotangents) if len(vector.weights) > 1]

    def observe(values: Values) -> Values:
        products: Values = weights * values[places]
        for row, vector in wide:
            products[row] = vector.dot(values)
        return products

    return observe
