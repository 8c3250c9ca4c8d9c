"""Compares a problem's derivatives with finite differences, and with each other."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from .._protocol import Values
from . import vectors
from .differences import HIDDEN_MAGNITUDE
from .layout import Vector
from .line import Line
from .mismatch import DIFFERENCES, Mismatch
from .problem import Problem

MOST_SUSPECTS = 512
"""The most elements of one result that get a whole ladder of steps, per direction."""
BEYOND_DOUBT = 10
"""A derivative that is off by less than this many times its tolerance is tried again nearby."""
CONFIRMATIONS = 3
ADJOINT_SHARPNESS = 5
"""The two modes must agree this much more closely than either does with differences."""


class Claim(NamedTuple):
    """What one mode gives for a cotangent's product with a directional derivative."""

    mode: str
    cotangent: Vector
    value: float


class Comparison:
    """One problem's check. `run` raises at the first mismatch."""

    def __init__(
        self, problem: Problem, modes: tuple[str, ...], random: np.random.Generator
    ) -> None:
        self.problem, self.modes, self.random = problem, modes, random
        self.count = 0
        self.resolution: dict[str, float] = {}

    def run(self) -> None:
        problem = self.problem
        cotangents = vectors.cotangents(problem, self.random) if "reverse" in self.modes else []
        directions = vectors.directions(problem, self.random, cotangents)
        pulled, spreads = np.zeros((2, len(directions), len(cotangents)))
        for column, cotangent in enumerate(cotangents):
            gradient = problem.vjp(cotangent.dense(problem.outputs.size))
            pulled[:, column] = [direction.dot(gradient) for direction in directions]
            spreads[:, column] = [direction.spread(gradient) for direction in directions]

        disagreements = []
        for direction, values, spread in zip(directions, pulled, spreads, strict=True):
            claims = [Claim("reverse", *pair) for pair in zip(cotangents, values, strict=True)]
            tangent = problem.jvp(direction) if "forward" in self.modes else None
            self._against_differences(Line(problem, direction), claims, tangent)
            if tangent is not None:
                largest = spreads.max(initial=0.0)
                disagreements += self._between_modes(direction, claims, tangent, spread, largest)
        # Only differences can tell which mode is wrong, so they have had their turn first.
        if disagreements:
            raise disagreements[0].error()

    def _against_differences(self, line: Line, claims: list[Claim], tangent: Values | None) -> None:
        """Lets one difference settle what it can, and takes the rest to a ladder of steps."""
        difference = line.difference(line.usual_step)
        suspects = [] if tangent is None else self._suspect_elements(line, tangent, difference)
        tolerances = line.tolerances([claim.cotangent for claim in claims])
        for claim, tolerance in zip(claims, tolerances, strict=True):
            if not _close(claim.value, claim.cotangent.dot(difference), tolerance):
                suspects.append(claim)
            elif claim.value:
                size = claim.cotangent.spread(self.problem.value)
                self._resolved(line, tolerance + line.rounding * size / abs(claim.value))
        self.count += len(claims)
        if suspects:
            self._settle(line, suspects)

    def _suspect_elements(self, line: Line, tangent: Values, difference: Values) -> list[Claim]:
        suspects = []
        for leaf in self.problem.outputs.leaves:
            tolerance = max(line.precision.tolerance, leaf.precision.tolerance)
            claimed, seen = tangent[leaf.span], difference[leaf.span]
            close = _close(claimed, seen, tolerance)
            if claimed[close].any():
                sizes = abs(self.problem.value[leaf.span] / claimed)[close]
                self._resolved(line, tolerance + line.rounding * np.nanmin(sizes))
            places = np.flatnonzero(~close)
            if len(places) > MOST_SUSPECTS:
                # The worst may all be kinks, so half of them are drawn at random.
                ranked = places[np.argsort(abs(claimed - seen)[places])]
                half = MOST_SUSPECTS // 2
                drawn = self.random.choice(ranked[:-half], half, replace=False)
                places = np.concatenate([ranked[-half:], drawn])
            for place in leaf.span.start + places:
                suspects.append(Claim("forward", vectors.unit(leaf, int(place)), tangent[place]))
            self.count += int(close.sum()) + len(places)
        return suspects

    def _settle(self, line: Line, suspects: list[Claim]) -> None:
        cotangents = [claim.cotangent for claim in suspects]
        claimed = np.array([claim.value for claim in suspects])
        slopes, tolerances = line.slopes(cotangents), line.tolerances(cotangents)
        excess = slopes.excess(claimed, tolerances)
        refuted = excess > BEYOND_DOUBT
        if not refuted.any():
            refuted = self._confirm(line, suspects, excess > 1, np.sign(claimed - slopes.value))
        if refuted.any():
            row = int(np.argmax(np.where(refuted, excess, 0.0)))
            sides, values = (suspects[row].mode, DIFFERENCES), (claimed[row], slopes.value[row])
            where = (line.direction, cotangents[row], slopes.step[row])
            raise Mismatch(self.problem, sides, values, *where).error()
        # Smaller derivatives may be zeros that were rounded.
        sizable = abs(claimed) > HIDDEN_MAGNITUDE * line.precision.epsilon / line.stretch
        if sizable.any():
            self._resolved(line, (tolerances + slopes.error / abs(claimed))[sizable].min())

    def _confirm(self, line: Line, claims: list[Claim], doubted: Values, signs: Values) -> Values:
        """Which doubted claims err the same way nearby, as wrong rules do and kinks do not."""
        doubted, direction = doubted.copy(), line.direction
        for _ in range(CONFIRMATIONS):
            rows = np.flatnonzero(doubted)
            if not rows.size:
                break
            problem = self.problem.nearby(direction, self.random)
            if np.isnan(problem.value).all():
                continue
            cotangents = [claims[row].cotangent for row in rows]
            claimed = _restated(problem, direction, [claims[row] for row in rows])
            slopes = Line(problem, direction).slopes(cotangents)
            wrong = slopes.excess(claimed, line.tolerances(cotangents)) > 1
            doubted[rows] = wrong & (np.sign(claimed - slopes.value) == signs[rows])
        return doubted

    def _between_modes(
        self,
        direction: Vector,
        claims: list[Claim],
        tangent: Values,
        spreads: Values,
        largest: float,
    ) -> list[Mismatch]:
        """Tests the adjoint identity `<u, J v> = <Jᵀ u, v>`, which needs no step."""
        leaves = self.problem.inputs.leaves + self.problem.outputs.leaves
        coarsest = max((leaf.precision for leaf in leaves), key=lambda each: each.epsilon)
        self.count += len(claims)
        for (_, cotangent, reverse), spread in zip(claims, spreads, strict=True):
            forward = cotangent.dot(tangent)
            size = max(spread + cotangent.spread(tangent), abs(forward) + abs(reverse))
            # A derivative that cancels to zero is left with the rounding of its terms.
            terms = max(1.0, largest, cotangent.spread(self.problem.value))
            allowed = size * coarsest.tolerance / ADJOINT_SHARPNESS
            if abs(forward - reverse) > allowed + HIDDEN_MAGNITUDE * coarsest.epsilon * terms:
                sides = ("forward", "reverse")
                return [Mismatch(self.problem, sides, (forward, reverse), direction, cotangent)]
        return []

    def _resolved(self, line: Line, resolution: float) -> None:
        path = line.direction.leaf.path
        self.resolution[path] = min(float(resolution), self.resolution.get(path, np.inf))


def _restated(problem: Problem, direction: Vector, claims: list[Claim]) -> Values:
    """The values that the claims have in another problem."""
    tangent = functools.cache(lambda: problem.jvp(direction))
    return np.array(
        [
            cotangent.dot(tangent())
            if mode == "forward"
            else direction.dot(problem.vjp(cotangent.dense(problem.outputs.size)))
            for mode, cotangent, _ in claims
        ]
    )


def _close(claimed: Values | float, seen: Values | float, tolerance: float) -> Values:
    close: Values = np.isfinite(seen) & (np.abs(claimed - seen) <= tolerance * np.abs(seen))
    return close
