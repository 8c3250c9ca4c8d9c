"""Central differences that know their own error.

No single step suits every function: large ones bend, or cross the kinks of a ReLU, and small ones
drown in rounding. So differences are taken on a ladder of steps. How far neighbouring rungs
disagree bounds the error of each, whatever its cause.
"""

from __future__ import annotations

import dataclasses
import math

import numpy as np

from .._protocol import Values

LARGEST_STEP = 0.25
SAFETY = 4.0
"""The error allowed for, as a multiple of the error seen."""
CLEAR = 0.25
"""The relative error up to which a slope counts as measured."""
HIDDEN_MAGNITUDE = 32.0
"""The size assumed for the intermediate values of a function that shows none of its rounding."""


@dataclasses.dataclass(frozen=True)
class Precision:
    """What a dtype can resolve. Steps are relative to the size of the input."""

    epsilon: float
    tolerance: float
    smallest_step: float
    step_ratio: float
    """Not a whole number, or rounded values could fall on a straight line."""
    shortest_direction: float
    """Shorter tangents could underflow."""

    @property
    def usual_step(self) -> float:
        """The best step for a smooth function whose values and derivatives are near 1."""
        return math.cbrt(self.epsilon)

    def ladder(self, stretch: float) -> Values:
        """Rising steps, up to `stretch` times the usual largest."""
        span = np.log(LARGEST_STEP * stretch / self.smallest_step) / np.log(self.step_ratio)
        return self.smallest_step * self.step_ratio ** np.arange(int(span) + 2.0)


PRECISIONS = {
    "float64": Precision(2.0**-52, 1e-5, 1e-11, 5.3, 1e-30),
    "float32": Precision(2.0**-23, 1e-2, 4e-6, 2.3, 1e-15),
    "float16": Precision(2.0**-10, 5e-2, 2e-3, 1.9, 1e-3),
    "bfloat16": Precision(2.0**-7, 1e-1, 8e-3, 1.9, 1e-15),
}
PRECISIONS["complex128"] = PRECISIONS["float64"]
PRECISIONS["complex64"] = PRECISIONS["float32"]


class Slopes:
    """The derivatives of several quantities along one line, with a rung per row of the samples.

    `above` and `below` hold the values at `±steps`, or NaN outside the function's domain.
    `rounding` is the least error in each value, and `epsilon` that in a value of 1.
    """

    def __init__(
        self,
        steps: Values,
        centre: Values,
        above: Values,
        below: Values,
        rounding: Values,
        epsilon: Values,
    ) -> None:
        h = steps[:, None]
        slopes = (above - below) / (2 * h)
        bends = (above + below - 2 * centre) / (2 * h * h)
        # The slope misses a kink at the point itself, which the bend shows.
        residuals = np.maximum(
            abs(np.diff(slopes, axis=0)) * h[:-1], abs(np.diff(bends, axis=0)) * h[:-1] ** 2
        )
        noise = np.maximum.accumulate(residuals, axis=0)
        floor = np.maximum(rounding, _stair_height(above - centre, below - centre, epsilon))
        # The lowest rung's noise has been sampled too seldom to trust.
        bounds = _finite_or_infinite(SAFETY * noise + floor)[1:]
        self._steps, slopes, errors = steps[1:-1], slopes[1:-1], bounds / h[1:-1]
        clear = errors <= CLEAR * abs(slopes)

        # A step across many waves or kinks looks smooth too. So a rung is no surer than one below
        # it that saw more than rounding, nor, if it shows no clear slope, than the lowest.
        doubts = np.maximum.accumulate(np.where(bounds > SAFETY * bounds[1], errors, 0.0), axis=0)
        moves = ((above != centre) | (below != centre))[1:-1]
        doubts = np.maximum(doubts, np.where(moves & ~clear, errors[0], 0.0))
        lowest = np.fmax.accumulate(slopes - errors, axis=0)
        highest = np.fmin.accumulate(slopes + errors, axis=0)
        contradiction = np.fmax(lowest - slopes, slopes - highest)

        self._slopes, self._errors = slopes, np.maximum(errors, doubts)
        self._best = np.argmin(np.fmax(self._errors, contradiction), axis=0)
        # Low rungs miss a term that is computed in a narrower dtype. Where high ones contradict
        # them and are clear themselves, either may be right.
        self._rivals = clear & (contradiction > errors)
        self._errors = np.where(self._rivals, errors, self._errors)

    def _at_best(self, table: Values) -> Values:
        return np.take_along_axis(table, self._best[None], axis=0).ravel()

    @property
    def value(self) -> Values:
        return self._at_best(self._slopes)

    @property
    def error(self) -> Values:
        return self._at_best(self._errors)

    @property
    def step(self) -> Values:
        return np.take(self._steps, self._best)

    def excess(self, claimed: Values, tolerance: Values) -> Values:
        """How far off each `claimed` derivative is, as a multiple of what is allowed."""
        gaps = abs(claimed - self._slopes)
        allowed = tolerance * abs(self._slopes) + self._errors
        excess = _finite_or_infinite(np.where(gaps == 0, 0.0, gaps / allowed))
        rival = np.where(self._rivals, excess, np.inf).min(axis=0)
        return np.where(np.isfinite(self.error), np.minimum(self._at_best(excess), rival), 0.0)


def _stair_height(rises: Values, falls: Values, epsilon: Values) -> Values:
    """Where the smallest step changes nothing, rounding may be as big as the least change."""
    changes = abs(np.concatenate([rises, falls]))
    height = np.where(changes > 0, changes, np.inf).min(axis=0)
    height = np.where(np.isfinite(height), height, HIDDEN_MAGNITUDE * epsilon)
    return np.where((rises[0] == 0) | (falls[0] == 0), height, 0.0)


def _finite_or_infinite(values: Values) -> Values:
    return np.where(np.isnan(values), np.inf, values)
