"""Lists of arrays as single real vectors, in which all comparisons are made."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np

from .._protocol import Array, Autodiff, Values
from .differences import PRECISIONS, Precision


@dataclasses.dataclass(frozen=True, eq=False)
class Leaf:
    """One array's place in the vector. A complex element takes two places."""

    path: str
    like: Array
    shape: tuple[int, ...]
    complex: bool
    precision: Precision
    span: slice

    @property
    def size(self) -> int:
        return int(self.span.stop - self.span.start)

    def element(self, place: int) -> str:
        """Names the element at a place in the vector, such as `args[0] at [1, 2]`."""
        position, imaginary = divmod(place - self.span.start, 1 + self.complex)
        index = [int(axis) for axis in np.unravel_index(position, self.shape)]
        name = f"{self.path} at {index}" if index else self.path
        if self.complex:
            name += " (imaginary part)" if imaginary else " (real part)"
        return name


@dataclasses.dataclass(frozen=True, eq=False)
class Vector:
    """A vector that is zero but for `weights`, which lie within one leaf."""

    leaf: Leaf
    start: int
    weights: Values

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + len(self.weights))

    def dense(self, size: int) -> Values:
        vector = np.zeros(size)
        vector[self.span] = self.weights
        return vector

    def dot(self, vector: Values) -> float:
        return float(self.weights @ vector[self.span])

    def spread(self, vector: Values) -> float:
        """The size that `dot` has when its terms neither cancel nor line up."""
        return float(np.linalg.norm(self.weights * vector[self.span]))

    def halves(self) -> tuple[Vector, Vector]:
        middle = len(self.weights) // 2
        return (
            Vector(self.leaf, self.start, self.weights[:middle]),
            Vector(self.leaf, self.start + middle, self.weights[middle:]),
        )


class Layout:
    """Converts between arrays like the given ones and a float64 vector."""

    def __init__(self, autodiff: Autodiff, paths: Sequence[str], arrays: Sequence[Array]) -> None:
        self.autodiff = autodiff
        self.leaves: list[Leaf] = []
        self.size = 0
        for path, array in zip(paths, arrays, strict=True):
            dtype = autodiff.dtype(array)
            if dtype not in PRECISIONS:
                raise TypeError(
                    f"gradcheck: {path} has dtype {dtype}, which is too coarse for finite "
                    "differences; check the function in float16 or wider"
                )
            values = autodiff.read(array)
            is_complex = dtype.startswith("complex")
            span = slice(self.size, self.size + values.size * (1 + is_complex))
            self.leaves.append(Leaf(path, array, values.shape, is_complex, PRECISIONS[dtype], span))
            self.size = span.stop

    def read(self, arrays: Sequence[Array | None]) -> Values:
        vector = np.zeros(self.size)
        for leaf, array in zip(self.leaves, arrays, strict=True):
            if array is None:
                continue
            values = self.autodiff.read(array)
            if values.shape != leaf.shape:
                raise ValueError(
                    f"gradcheck: expected shape {leaf.shape} for {leaf.path} or its derivative, "
                    f"and got {values.shape}"
                )
            _view(vector, leaf)[...] = values
        return vector

    def make(self, vector: Values) -> list[Array]:
        return [self.autodiff.make(_view(vector, leaf), leaf.like) for leaf in self.leaves]


def _view(vector: Values, leaf: Leaf) -> Values:
    part = vector[leaf.span]
    return (part.view(np.complex128) if leaf.complex else part).reshape(leaf.shape)
