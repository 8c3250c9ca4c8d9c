"""The derivatives of an operation are operations too, in eager and in traced code alike."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, TypeVar

from ...._protocol import Array, Mask
from ..arrays import as_tensor
from .recording import record

if TYPE_CHECKING:
    from ...._core import Op

T = TypeVar("T")


def marked(items: Iterable[T], mask: Mask) -> list[T]:
    return list(itertools.compress(items, mask))


def spread(items: Iterable[T], mask: Mask) -> list[T | None]:
    """The inverse of `marked`."""
    remaining = iter(items)
    return [next(remaining) if flag else None for flag in mask]


class Residuals:
    """What one run of the body left behind, from which all its derivatives are computed."""

    def evaluate(self, op: Op, inputs: list[Array], like: Sequence[Array]) -> list[Array]:
        """The results of a derivative, recorded. While tracing, they are shaped `like` these."""
        raise NotImplementedError


class Applied:
    """An operation on given `inputs`. Its `differentiable` results depend on the `tracked` ones."""

    outputs: Sequence[Array] = ()
    """Kept only in a graph. Eager ones must be free to die, which is what frees the residuals."""

    def __init__(
        self, op: Op, residuals: Residuals, inputs: list[Array], tracked: Mask, differentiable: Mask
    ) -> None:
        self.op, self.residuals, self.inputs = op, residuals, inputs
        self.tracked, self.differentiable = tracked, differentiable

    def record(self, outputs: list[Array]) -> list[Array]:
        """Tells the tapes and accumulators. Returns the tensors to use in place of `outputs`."""
        if not any(self.differentiable):
            return outputs
        recorded = marked(outputs, self.differentiable)
        shown = record(recorded, marked(self.inputs, self.tracked), self.pull, self.push)
        if shown is recorded:
            return outputs
        replaced = spread(shown, self.differentiable)
        return [old if new is None else new for old, new in zip(outputs, replaced)]

    def pull(self, cotangents: Sequence[Array | None]) -> list[Array | None]:
        return marked(self.vjp(spread(cotangents, self.differentiable), self.tracked), self.tracked)

    def push(self, tangents: Sequence[Array | None]) -> list[Array | None]:
        return marked(self.jvp(spread(tangents, self.tracked)), self.differentiable)

    def vjp(self, cotangents: list[Array | None], wrt: Mask) -> Sequence[Array | None]:
        seeded = [cotangent is not None for cotangent in cotangents]
        if not any(seeded):
            return [None] * len(self.inputs)
        op = self.op.derive("vjp", wrt, seeded)
        return spread(self.evaluate(op, cotangents, marked(self.inputs, wrt)), wrt)

    def jvp(self, tangents: list[Array | None]) -> Sequence[Array | None]:
        seeded = [tangent is not None for tangent in tangents]
        op = self.op.derive("jvp", seeded, self.differentiable)
        like = marked(self.outputs, self.differentiable)
        return spread(self.evaluate(op, tangents, like), self.differentiable)

    def evaluate(self, op: Op, seeds: Sequence[Array | None], like: list[Array]) -> list[Array]:
        given = [as_tensor(seed) for seed in seeds if seed is not None]
        return self.residuals.evaluate(op, self.inputs[: op.kept] + given, like)
