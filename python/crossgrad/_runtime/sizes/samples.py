"""A call's result specs at chosen values of its unknown sizes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from ..._core import Op, Spec
from ..._protocol import Symbolic
from ..ambient import apart
from .expression import Dimension, Expression, Sizes, Type, evaluate

MAX_ELEMENTS = 1 << 24
"""Bounds a sample that no real call has asked for, since some targets run on made-up data."""


class Samples:
    """Infers each sample once. An error of the body at the `base` sizes propagates."""

    def __init__(
        self, infer: Callable[[Sizes], list[Spec]], inputs: Sequence[Type], base: Sizes
    ) -> None:
        self._infer, self.inputs, self.base = infer, inputs, base
        self.first = infer(base)
        self._seen: dict[tuple[int, ...], list[Spec] | None] = {tuple(base.values()): self.first}
        self._limit = max(MAX_ELEMENTS, elements(specs_at(inputs, base)))

    def at(self, changed: Sizes) -> list[Spec] | None:
        """`None` where the body refuses the sizes, or its results differ in more than sizes."""
        sizes = self.base | changed
        key = tuple(sizes.values())
        if key not in self._seen:
            self._seen[key] = None
            try:
                if elements(specs_at(self.inputs, sizes)) <= self._limit:
                    specs = self._infer(sizes)
                    self._seen[key] = specs if same_kinds(specs, self.first) else None
            except Exception:
                return None
        return self._seen[key]

    def traced(self, op: Op, device: int | None) -> list[tuple[Dimension, ...]] | None:
        """The shapes that the target finds on symbolic sizes, if it has those and they are right
        at the base. Even so they are no proof: a body may branch on `n == 1`, or on `n % 2`."""
        if op.declared:
            return None
        try:
            with op.trial() as body:
                inputs = Symbolic(self.inputs, self.base, device)
                found = apart(body.target.infer_symbolic, body, inputs)
            shapes = [
                tuple(Expression(d) if isinstance(d, str) else d for d in s) for s in found or ()
            ]
            for shape, spec in zip(shapes, self.first, strict=True):
                for size, known in zip(shape, spec.shape, strict=True):
                    if evaluate(size, self.base) not in (None, known):
                        return None
        except Exception:
            return None
        return shapes


def specs_at(inputs: Sequence[Type], sizes: Sizes) -> list[Spec]:
    return [
        Spec([size if isinstance(size, int) else sizes[size] for size in shape], dtype)
        for shape, dtype in inputs
    ]


def elements(specs: Sequence[Spec]) -> int:
    return max((math.prod(spec.shape) for spec in specs), default=0)


def same_kinds(left: Sequence[Spec], right: Sequence[Spec]) -> bool:
    return [(len(s.shape), s.dtype) for s in left] == [(len(s.shape), s.dtype) for s in right]
