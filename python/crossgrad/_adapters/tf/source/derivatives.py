"""The derivatives of an operation are operations too, in eager and in traced code alike."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ...._protocol import Array, Mask
from ...._runtime.derivatives import derive, marked, spread
from ..arrays import as_tensor
from .recording import record

if TYPE_CHECKING:
    from ...._core import Op


class Residuals:
    """What one run of the body left behind, from which all its derivatives are computed."""

    def evaluate(self, op: Op, inputs: list[Array], like: Sequence[Array]) -> list[Array]:
        """The results of a derivative, recorded. While tracing, they are shaped `like` these."""
        raise NotImplementedError


class Recorded:
    """An operation on given `inputs`. Its `differentiable` results depend on the `tracked` ones."""

    def __init__(self, inputs: list[Array], tracked: Mask, differentiable: Mask) -> None:
        self.inputs, self.tracked, self.differentiable = inputs, tracked, differentiable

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
        raise NotImplementedError

    def jvp(self, tangents: list[Array | None]) -> Sequence[Array | None]:
        raise NotImplementedError


class Applied(Recorded):
    """An operation that is called back."""

    outputs: Sequence[Array] = ()
    """Kept only in a graph. Eager ones must be free to die, which is what frees the residuals."""

    def __init__(
        self, op: Op, residuals: Residuals, inputs: list[Array], tracked: Mask, differentiable: Mask
    ) -> None:
        self.op, self.residuals, self.inputs = op, residuals, inputs
        self.tracked, self.differentiable = tracked, differentiable

    def vjp(self, cotangents: list[Array | None], wrt: Mask) -> Sequence[Array | None]:
        bind = functools.partial(self._bind, marked(self.inputs, wrt))
        return derive(self.op, "vjp", self.inputs, cotangents, wrt, bind)

    def jvp(self, tangents: list[Array | None]) -> Sequence[Array | None]:
        bind = functools.partial(self._bind, marked(self.outputs, self.differentiable))
        return derive(self.op, "jvp", self.inputs, tangents, self.differentiable, bind)

    def _bind(self, like: list[Array], op: Op, operands: list[Array]) -> list[Array]:
        return self.residuals.evaluate(op, list(map(as_tensor, operands)), like)
