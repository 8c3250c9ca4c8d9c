"""Narrows a failed comparison down to one entry of the Jacobian, and words it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import numpy as np

from . import vectors
from .layout import Vector
from .line import Line
from .problem import Problem
from .report import GradcheckError

DIFFERENCES = "differences"
_GIVES = {
    "forward": "forward mode gives",
    "reverse": "reverse mode gives",
    DIFFERENCES: "finite differences give",
}


@dataclasses.dataclass
class Mismatch:
    """Two sides' values for `<cotangent, J direction>`. `step` suited the finite differences."""

    problem: Problem
    sides: tuple[str, str]
    values: tuple[float, float]
    direction: Vector
    cotangent: Vector
    step: float = 0.0

    def error(self) -> GradcheckError:
        direction, cotangent, values = self.direction, self.cotangent, self.values
        if len(direction.weights) > 1 or len(cotangent.weights) > 1:
            direction = _bisect(direction, lambda part: self._gap(part, cotangent))
            cotangent = _bisect(cotangent, lambda part: self._gap(direction, part))
            direction = vectors.axis(self.problem, direction.leaf, direction.start)
            cotangent = vectors.unit(cotangent.leaf, cotangent.start)
            entry = self._mismatch_in_entry(direction, cotangent)
            if entry is None:
                return self._error_along_direction(direction, cotangent)
            values = entry
        length = direction.weights[0] * cotangent.weights[0]
        return GradcheckError(
            f"{self.problem.name}: the derivative of {_element(cotangent)} with respect to "
            f"{_element(direction)} is wrong: {self._both(values[0] / length, values[1] / length)}"
        )

    def _error_along_direction(self, direction: Vector, cotangent: Vector) -> GradcheckError:
        return GradcheckError(
            f"{self.problem.name}: the derivative of {cotangent.leaf.path} with respect to "
            f"{direction.leaf.path} is wrong along a random direction: {self._both(*self.values)}. "
            "No single entry is wrong by more than its rounding; the search ended at "
            f"{_element(cotangent)} and {_element(direction)}"
        )

    def _both(self, first: float, second: float) -> str:
        return f"{_GIVES[self.sides[0]]} {first:.7g}, but {_GIVES[self.sides[1]]} {second:.7g}"

    def _measure(self, side: str, direction: Vector, cotangent: Vector) -> float:
        if side == "forward":
            return cotangent.dot(self.problem.jvp(direction))
        if side == "reverse":
            return direction.dot(self.problem.vjp(cotangent.dense(self.problem.outputs.size)))
        return cotangent.dot(Line(self.problem, direction).difference(self.step))

    def _gap(self, direction: Vector, cotangent: Vector) -> float:
        first, second = (self._measure(side, direction, cotangent) for side in self.sides)
        return first - second

    def _mismatch_in_entry(
        self, direction: Vector, cotangent: Vector
    ) -> tuple[float, float] | None:
        line = Line(self.problem, direction)
        tolerances = line.tolerances([cotangent])
        claimed = self._measure(self.sides[0], direction, cotangent)
        if self.sides[1] == DIFFERENCES:
            slopes = line.slopes([cotangent])
            other, wrong = slopes.value[0], slopes.excess(np.array([claimed]), tolerances)[0] > 1
        else:
            other = self._measure(self.sides[1], direction, cotangent)
            wrong = not abs(claimed - other) <= tolerances[0] * abs(other)
        return (claimed, other) if wrong else None


def _bisect(vector: Vector, gap: Callable[[Vector], float]) -> Vector:
    """Follows the half with the larger gap down to one element. Gaps add, so one half tells."""
    whole = gap(vector)
    while len(vector.weights) > 1:
        first, second = vector.halves()
        part = gap(first)
        if not np.isfinite(part) or abs(part) >= abs(whole - part):
            vector, whole = first, part
        else:
            vector, whole = second, whole - part
    return vector


def _element(vector: Vector) -> str:
    return vector.leaf.element(vector.start)
