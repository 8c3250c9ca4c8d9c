"""The rule of `wrap(sharding=)`: the axes along which a call may be split between devices."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from .._core import Op
from .captured import WEIGHTS

Factors: TypeAlias = tuple[str | None, ...]
"""For each axis of an array, its name if the call may be split along it."""
Shape: TypeAlias = Sequence[int]

_EXAMPLE = '"batch i, i j -> batch j"'
_BATCH, _REST = "...", "*"
_ARGUMENT = re.compile(r'args\[(\d+)\]|kwargs\["(.*?)"\]')


class _Term(NamedTuple):
    text: str
    has_batch: bool
    names: tuple[str, ...]
    has_rest: bool

    @staticmethod
    def parse(text: str) -> _Term:
        words = text.split()
        has_batch, has_rest = words[:1] == [_BATCH], words[-1:] == [_REST]
        names = tuple(words[has_batch : len(words) - has_rest])
        if not all(map(str.isidentifier, names)) or (has_batch and has_rest):
            raise ValueError(
                f"sharding= has the term {text.strip()!r}. A term names an array's axes, as in "
                f"{_EXAMPLE}. It may begin with {_BATCH!r}, or else end with {_REST!r}."
            )
        return _Term(" ".join(words), has_batch, names, has_rest)

    def axes(self, rank: int) -> Factors | None:
        """Batch axes are numbered from the right, as they are broadcast."""
        spare = rank - len(self.names)
        if spare < 0 or (spare and not (self.has_batch or self.has_rest)):
            return None
        if self.has_rest:
            return self.names + (None,) * spare
        return (*(f"{_BATCH}{n}" for n in range(spare, 0, -1)), *self.names)


class Sharding:
    """A name may be split only if every result has it. The body need not be a sum over others."""

    def __init__(self, text: object, function: Callable[..., Any] | None = None) -> None:
        if not isinstance(text, str):
            raise TypeError(f"sharding= must be a rule such as {_EXAMPLE}, not {text!r}.")
        if text.count("->") != 1:
            raise ValueError(f"sharding= needs one arrow, as in {_EXAMPLE}, but is {text!r}.")
        self._text = text
        given, returned = ([*map(_Term.parse, side.split(","))] for side in text.split("->"))
        self._arguments, self._results = [term for term in given if term.text], returned
        sides = [[{*t.names, *[_BATCH] * t.has_batch} for t in side] for side in (given, returned)]
        repeated = {n for t in given + returned for n in t.names if t.names.count(n) > 1}
        self._split = set().union(*sides[0]).intersection(*sides[1]) - repeated
        if not self._split:
            raise ValueError(
                f"sharding={text!r} can split nothing, because no axis of an argument is in every "
                "result. Return one value for each row, and reduce them outside the function."
            )
        self._parameters: list[str] = []
        with contextlib.suppress(TypeError, ValueError):
            self._parameters = [*inspect.signature(function).parameters]  # type: ignore[arg-type]

    def of_inputs(self, op: Op, shapes: Sequence[Shape]) -> list[Factors]:
        """The factors of a call's inputs. `shapes` lack the axes of any `vmap`."""
        paths = op.paths()
        places = [self._place(path) for path in paths]
        # The weights that are lent to a nested call are not the user's arguments.
        own = (n for n, shape in enumerate(shapes) if shape and places[n][1] != WEIGHTS)
        order = sorted(own, key=places.__getitem__)
        groups = [[n] for n in order]
        if len(groups) != len(self._arguments):
            groups = [[*group] for _, group in itertools.groupby(order, places.__getitem__)]
        if len(groups) != len(self._arguments):
            raise self._misfit(
                op,
                f"it has {len(self._arguments)} terms for {len(order)} arrays in {len(groups)} "
                "arguments. Give one term for each array, or for each argument. Scalars take none",
            )
        factors: list[Factors] = [(None,) * len(shape) for shape in shapes]
        for term, group in zip(self._arguments, groups):
            for n in group:
                factors[n] = self._factors(op, term, paths[n], shapes[n])
        sizes = sizes_of(factors, shapes)
        for n, shape in enumerate(shapes):
            # An axis of length 1 is broadcast.
            pairs = zip(factors[n], shape)
            factors[n] = tuple(None if f and size == 1 != sizes[f] else f for f, size in pairs)
            self._check(op, paths[n], factors[n], shape, sizes)
        return factors

    def of_results(self, op: Op, shapes: Sequence[Shape], sizes: dict[str, int]) -> list[Factors]:
        """The factors of its results, which must have the `sizes` that they had in its inputs."""
        terms = self._results * len(shapes) if len(self._results) == 1 else self._results
        if len(terms) != len(shapes):
            raise self._misfit(
                op,
                f"it has {len(terms)} terms for {len(shapes)} results. Give one term for each "
                "array, or one for all",
            )
        found = []
        for term, path, shape in zip(terms, op.result_paths(), shapes):
            found.append(self._factors(op, term, path, shape))
            if set(filter(None, found[-1])) != set(sizes):
                raise self._misfit(op, f"{path} has other batch axes than the arguments")
            self._check(op, path, found[-1], shape, sizes)
        return found

    def _place(self, path: str) -> tuple[int, str]:
        """Of the argument that holds an array, in the function's signature."""
        index, keyword = _ARGUMENT.match(path).groups()  # type: ignore[union-attr]
        if index is not None:
            return int(index), ""
        return [*self._parameters, keyword].index(keyword), keyword

    def _factors(self, op: Op, term: _Term, path: str, shape: Shape) -> Factors:
        axes = term.axes(len(shape))
        if axes is None:
            raise self._misfit(op, f"{path} has the shape {tuple(shape)}, unlike {term.text!r}")
        kinds = (_BATCH if name and name.startswith(_BATCH) else name for name in axes)
        return tuple(name if kind in self._split else None for name, kind in zip(axes, kinds))

    def _check(
        self, op: Op, path: str, factors: Factors, shape: Shape, sizes: dict[str, int]
    ) -> None:
        for axis, (name, size) in enumerate(zip(factors, shape)):
            if name and size != sizes[name]:
                raise self._misfit(
                    op,
                    f"axis {axis} of {path} has length {size}, while {name.rstrip('0123456789')!r} "
                    f"has {sizes[name]} elsewhere. Give axes that differ different names",
                )

    def _misfit(self, op: Op, cause: str) -> ValueError:
        return ValueError(f"{op.name}: sharding={self._text!r} does not fit the call: {cause}.")


def sizes_of(factors: Sequence[Factors], shapes: Sequence[Shape]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for names, shape in zip(factors, shapes, strict=True):
        for name, size in zip(names, shape, strict=True):
            if name and sizes.get(name, 1) == 1:
                sizes[name] = size
    return sizes


class Axes:
    """The factors of a call, with one more for each `vmap` around it."""

    def __init__(self, op: Op, shapes: Sequence[Shape]) -> None:
        self._op, levels = op, op.recipe.levels
        self._levels = tuple(f"vmap {n}" for n in range(len(levels)))
        self._leading = [
            tuple(name for name, mapped in zip(self._levels, levels) if mapped[n])
            for n in range(op.primals)
        ]
        rows = self._rows(shapes)
        rule = op.sharding
        self._own = rule.of_inputs(op, rows) if rule else [(None,) * len(row) for row in rows]
        self.inputs = [leading + own for leading, own in zip(self._leading, self._own)]

    def results(self, inputs: Sequence[Shape], results: Sequence[Shape]) -> list[Factors]:
        """The shapes are those of whole arrays, or all of one shard."""
        rows, rule = [shape[len(self._levels) :] for shape in results], self._op.sharding
        if rule is None:
            return [self._levels + (None,) * len(row) for row in rows]
        found = rule.of_results(self._op, rows, sizes_of(self._own, self._rows(inputs)))
        return [self._levels + factors for factors in found]

    def _rows(self, shapes: Sequence[Shape]) -> list[Shape]:
        return [shape[len(leading) :] for shape, leading in zip(shapes, self._leading, strict=True)]
