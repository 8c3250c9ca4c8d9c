"""The primitives that a body ran, with their values.

autograd fixes the mode and the order of a derivative before it runs a function. A graph lets them
be chosen afterwards, and runs neither the body nor any primitive again.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from autograd.extend import VJPNode

from ...._protocol import Array, Mask
from ..boxes import is_box, values_of
from ..private import tracing
from .tracing import is_at, new_level

_clock = itertools.count()


class Step:
    """autograd makes one for each primitive that meets a box with such a node."""

    __slots__ = ("args", "function", "kwargs", "parents", "positions", "time", "value")

    def __init__(
        self,
        value: Any,
        function: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        positions: Sequence[int],
        parents: Sequence[Step],
    ) -> None:
        self.value, self.function, self.args, self.kwargs = value, function, args, kwargs
        self.positions, self.parents, self.time = positions, parents, next(_clock)

    def again(self, args: Sequence[Any]) -> Any:
        """Its value, in the boxes that the primitive would give it for these arguments."""
        level = max((x._trace for x in args if is_box(x)), default=None)
        if level is None:
            return self.value
        positions = tuple(i for i, x in enumerate(args) if is_at(x, level))
        parents = tuple(args[i]._node for i in positions)
        inner = tuple(x._value if is_at(x, level) else x for x in args)
        value = self.again(inner)
        node = type(parents[0])(value, self.function, inner, self.kwargs, positions, parents)
        return tracing().new_box(value, level, node)


class Graph:
    def __init__(self, inputs: Sequence[Array], active: Mask) -> None:
        # Comparisons and the like give plain values, as they do under `grad`.
        untraced = tracing().notrace_primitives
        untraced[Step] = untraced[VJPNode]
        self._level = new_level()
        self._roots = [Step(x, None, (), {}, (), ()) for x in inputs]
        self.arguments = [
            tracing().new_box(root.value, self._level, root) if on else root.value
            for root, on in zip(self._roots, active)
        ]

    def finish(self, outputs: Sequence[Array]) -> list[Array]:
        """Takes the body's outputs out of this graph's boxes."""
        self._ends = [y._node if is_at(y, self._level) else None for y in outputs]
        self.differentiable = [end is not None for end in self._ends]
        plain = [y if end is None else y._value for y, end in zip(outputs, self._ends)]
        self._outputs = list(map(values_of, plain))
        return plain

    def replay(self, wanted: Mask, *inputs: Array) -> list[Array]:
        """The outputs, of which the `wanted` ones follow from `inputs`: the run's own, in boxes."""
        values: dict[Step | None, Any] = dict(zip(self._roots, inputs))
        ends = [end if on else None for end, on in zip(self._ends, wanted)]
        for step in _leading_to(ends):
            if step not in values:
                args = list(step.args)
                for position, parent in zip(step.positions, step.parents):
                    args[position] = values[parent]
                values[step] = step.again(args)
        return [values.get(end, output) for end, output in zip(ends, self._outputs)]

    def nbytes(self) -> int:
        return sum(getattr(step.value, "nbytes", 0) for step in _leading_to(self._ends))


def _leading_to(ends: Sequence[Step | None]) -> list[Step]:
    found: set[Step] = set()
    pending = [end for end in ends if end is not None]
    while pending:
        if (step := pending.pop()) not in found:
            found.add(step)
            pending += step.parents
    return sorted(found, key=lambda step: step.time)
