"""Finds how numbers depend on the open lengths, for a compiler that takes only fixed ones.

Two sets of lengths give a formula `a * product of lengths + b`, and a third must confirm it.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

from ..._protocol.fusion import AnySpec, Size
from . import blame, sizes

FIX_LENGTHS = "give each axis a fixed length, use vmap on a body for one row"

# Primes, which seldom equal a fixed length. No row is a linear function of another.
_TRIED = ((37, 41, 53), (43, 61, 47), (71, 59, 67), (73, 89, 79))
_MAX_POWER = 2


class UnfitError(Exception):
    """No formula gives these numbers."""


class Fit:
    """For a program with these inputs. `samples` has their specs at each set of lengths."""

    def __init__(self, specs: Sequence[AnySpec]) -> None:
        self._names = sizes.names(specs)
        if len(self._names) > len(_TRIED):
            raise blame.refusal(f"it has more than {len(_TRIED)} open lengths", "", FIX_LENGTHS)
        self._points = [dict(zip(self._names, column)) for column in zip(*_TRIED)]
        self.samples = [[sizes.resolved(spec, at) for spec in specs] for at in self._points]
        # Sizes are compared as text, so one of the caller's keeps its spelling.
        given = [n for spec in specs for n in spec.shape if isinstance(n, Size)]
        self._given = {tuple(sizes.value_of(n, at) for at in self._points): n for n in given}

    def size(self, numbers: Sequence[Any]) -> Any:
        """The one number that the samples share, or else a `Size`."""
        if len(set(map(repr, numbers))) == 1:
            return numbers[0]
        if not all(isinstance(n, int | float) and n % 1 == 0 for n in numbers):
            raise UnfitError
        if found := self._given.get(tuple(numbers)):
            return found
        for text, products in self._products:
            factor = (numbers[1] - numbers[0]) // (products[1] - products[0])
            offsets = {number - factor * product for number, product in zip(numbers, products)}
            if len(offsets) == 1:
                return Size(f"{int(factor)}*{text} + {int(offsets.pop())}")
        raise UnfitError

    @functools.cached_property
    def _products(self) -> list[tuple[str, list[int]]]:
        degrees = range(1, len(self._names) + _MAX_POWER)
        choices = (itertools.combinations_with_replacement(self._names, n) for n in degrees)
        return [
            ("*".join(names), [math.prod(at[name] for name in names) for at in self._points])
            for names in itertools.chain(*choices)
        ]
