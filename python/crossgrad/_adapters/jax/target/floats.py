"""Traces a model's float arguments once they have changed, so that it is not compiled for each."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

T = TypeVar("T")


class Floats:
    """The floats among the leaves of one structure of arguments.

    They stay static for good if the model needs their values, or returns them.
    """

    def __init__(self, leaves: Sequence[Any]) -> None:
        self._first = {n: leaf for n, leaf in enumerate(leaves) if type(leaf) is float}
        self._varying: frozenset[int] = frozenset()
        self._outputs: int | None = None

    def run(
        self, leaves: Sequence[Any], call: Callable[[frozenset[int]], T], count: Callable[[T], int]
    ) -> T:
        """`call` takes the places of the floats to trace. `count` counts the arrays it returned."""
        varying = self._varying.union(n for n, first in self._first.items() if leaves[n] != first)
        if varying:
            # If the model itself is at fault, the next run raises that again.
            with contextlib.suppress(Exception):
                if count(result := call(varying)) == self._outputs:
                    self._varying = varying
                    return result
        result = call(frozenset())
        if varying:
            self._first, self._varying = {}, frozenset()
        self._outputs = count(result)
        return result
