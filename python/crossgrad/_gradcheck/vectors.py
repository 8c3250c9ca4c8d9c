"""Chooses the directions and cotangents along which derivatives are compared."""

from __future__ import annotations

import numpy as np

from .._protocol import Values
from .differences import Precision
from .layout import Leaf, Vector
from .problem import Problem

WHOLE_JACOBIAN = 64
"""With at most this many real inputs and outputs, every entry is compared."""
COTANGENTS_PER_LEAF = 2
DIRECTIONS_PER_LEAF = 3


def _is_small(problem: Problem) -> bool:
    return max(problem.inputs.size, problem.outputs.size) <= WHOLE_JACOBIAN


def unit(leaf: Leaf, place: int) -> Vector:
    return Vector(leaf, place, np.ones(1))


def axis(problem: Problem, leaf: Leaf, place: int) -> Vector:
    """The direction of one input element, as long as that element to within a power of two."""
    size = abs(problem.point[place])
    shortest = leaf.precision.shortest_direction
    length = 2.0 ** np.floor(np.log2(max(size, shortest))) if size else 1.0
    return Vector(leaf, place, np.array([length]))


def cotangents(problem: Problem, random: np.random.Generator) -> list[Vector]:
    vectors = []
    for leaf in problem.outputs.leaves:
        if _is_small(problem) or leaf.size <= COTANGENTS_PER_LEAF:
            vectors += [unit(leaf, place) for place in range(leaf.span.start, leaf.span.stop)]
            continue
        for _ in range(COTANGENTS_PER_LEAF):
            weights = _signs(random, leaf.size) * _magnitudes(random, leaf.size)
            vectors.append(Vector(leaf, leaf.span.start, weights))
    return vectors


def directions(
    problem: Problem, random: np.random.Generator, cotangents: list[Vector]
) -> list[Vector]:
    """Directions in each input leaf. With `cotangents`, reverse mode may help to choose them."""
    # In a sum of many terms, a random direction's effect is lost in rounding. Uphill it is not.
    uphill = problem.point
    if cotangents and not _is_small(problem):
        combined = np.zeros(problem.outputs.size)
        for cotangent in cotangents:
            combined[cotangent.span] = cotangent.weights
        uphill = problem.vjp(combined)

    vectors = []
    for leaf in problem.inputs.leaves:
        if _is_small(problem) or leaf.size <= DIRECTIONS_PER_LEAF:
            places = leaf.span.start + np.flatnonzero(np.isfinite(problem.point[leaf.span]))
            vectors += [axis(problem, leaf, int(place)) for place in places]
            continue
        scales = _scales(problem.point[leaf.span], leaf.precision)
        for signs in _signs(random, leaf.size), 1.0, np.where(uphill[leaf.span] < 0, -1.0, 1.0):
            weights = signs * scales * _magnitudes(random, leaf.size)
            vectors.append(Vector(leaf, leaf.span.start, weights))
    return vectors


def _scales(values: Values, precision: Precision) -> Values:
    """How far each element moves: like its neighbours, but never so as to leap over zero."""
    finite = np.isfinite(values)
    sizes = np.where(finite, abs(values), 0.0)
    typical = np.median(sizes[sizes > 0]) if sizes.any() else 1.0
    longest = sizes * max(1.0, 1e-3 / precision.smallest_step)
    scales = np.where(sizes > 0, np.clip(typical, sizes, longest), typical)
    return np.where(finite, np.maximum(scales, precision.shortest_direction), 0.0)


def _signs(random: np.random.Generator, size: int) -> Values:
    return random.integers(2, size=size) * 2.0 - 1.0


def _magnitudes(random: np.random.Generator, size: int) -> Values:
    """Weights between 1/2 and 1, which every dtype holds exactly."""
    return random.integers(64, 128, size=size) / 128
