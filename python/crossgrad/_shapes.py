"""Result shapes for compilers whose programs leave some dimensions unknown.

A body can only be asked about concrete shapes. So each result dimension is fitted to a few
of them, and the fit is kept only if it also predicts shapes that it has not seen.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from ._core import Spec

if TYPE_CHECKING:
    from ._core import Op

GROWTH = 6
"""A fit is checked at this many times the first sizes."""

Symbol: TypeAlias = Hashable
"""Names an unknown dimension. Anything but an `int` will do."""

Sizes: TypeAlias = dict[Symbol, int]

_FIRST_SIZE = 6
_DIVISORS = (1, 2, 3, 4, 8, 16, 32)


@dataclasses.dataclass(frozen=True)
class Expression:
    """`(offset + the sum of the terms) // divisor`. A term is a factor times some symbols."""

    terms: tuple[tuple[int, tuple[Symbol, ...]], ...]
    offset: int = 0
    divisor: int = 1

    def evaluate(self, sizes: Mapping[Symbol, Any]) -> Any:
        """The dimension, from integers or from a compiler's own symbolic ones."""
        total: Any = self.offset
        for factor, symbols in self.terms:
            total = total + math.prod((sizes[symbol] for symbol in symbols), start=factor)
        return total if self.divisor == 1 else total // self.divisor


Dimension: TypeAlias = int | Expression | None
"""`None` stands for a dimension that varies, and fits no `Expression`."""


def result_shapes(
    op: Op,
    inputs: Sequence[tuple[Sequence[int | Symbol], str]],
    device: int | None = None,
    hints: Mapping[Symbol, int] | None = None,
) -> list[tuple[tuple[Dimension, ...], str]]:
    """The shape and dtype of each result of a call, from those of its inputs.

    `hints` are sizes that the body is known to accept. An error of the body at the first sizes
    propagates: the caller may have given two symbols to dimensions that must be equal.
    """
    symbols = list(dict.fromkeys(d for shape, _ in inputs for d in shape if not isinstance(d, int)))

    def infer(sizes: Sizes) -> list[Spec]:
        specs = [
            Spec([d if isinstance(d, int) else sizes[d] for d in shape], dtype)
            for shape, dtype in inputs
        ]
        return op.infer(specs, device)

    defaults = {symbol: _FIRST_SIZE + 2 * n for n, symbol in enumerate(symbols)}
    base = {symbol: (hints or {}).get(symbol, size) for symbol, size in defaults.items()}
    samples = _Samples(infer, base, op.name)
    return [
        (tuple(samples.dimension(n, axis) for axis in range(len(spec.shape))), spec.dtype)
        for n, spec in enumerate(samples.first)
    ]


class _Samples:
    """The body's result specs at some sizes of the symbols. Each is inferred at most once."""

    def __init__(self, infer: Callable[[Sizes], list[Spec]], base: Sizes, name: str) -> None:
        self.infer, self.base, self.name = infer, base, name
        self.first = infer(base)
        self.seen: dict[tuple[int, ...], list[Spec] | None] = {tuple(base.values()): self.first}

    def at(self, sizes: Sizes) -> list[Spec] | None:
        """`None` where the body refuses the sizes, as one that halves an axis refuses odd ones."""
        key = tuple(sizes.values())
        if key not in self.seen:
            try:
                specs = self.infer(sizes)
            except Exception:
                specs = None
            if specs is not None and _outline(specs) != _outline(self.first):
                raise ValueError(
                    f"{self.name}: the number, ranks or dtypes of the results change with the "
                    "size of an unknown dimension. Compile for static shapes."
                )
            self.seen[key] = specs
        return self.seen[key]

    def dimension(self, result: int, axis: int) -> Dimension:
        def size(sizes: Sizes) -> int | None:
            specs = self.at(sizes)
            return None if specs is None else specs[result].shape[axis]

        def agrees(guess: Expression, points: Sequence[Sizes]) -> bool:
            return all(size(point) in (None, guess.evaluate(point)) for point in points)

        base, value = self.base, self.first[result].shape[axis]
        if not base:
            return value
        # A multiple of the first sizes keeps whatever divisibility the body needs, and the other
        # point, with its different remainders, exposes rounding.
        far = {symbol: first * GROWTH for symbol, first in base.items()}
        odd = {symbol: first + 2 * n + 1 for n, (symbol, first) in enumerate(base.items())}
        checks = [point for point in (far, odd) if size(point) is not None]
        if not checks:
            return None
        if agrees(Expression((), value), checks):
            # A slice such as `x[:4]` looks constant until the input is shorter.
            return value if size(dict.fromkeys(base, 2)) in (None, value) else None
        for symbol in base:
            same = Expression(((1, (symbol,)),))
            if agrees(same, [base, *checks]):
                return same

        steps = {symbol: {**base, symbol: first * 3} for symbol, first in base.items()}
        rises = {s: n - value for s, step in steps.items() if (n := size(step)) is not None}
        if len(rises) < len(steps):
            return None
        for guess in _guesses(base, value, {s: rise for s, rise in rises.items() if rise}):
            known = [base, *steps.values(), *checks]
            if agrees(guess, known) and agrees(guess, _boundaries(guess, base)):
                return guess
        return None


def _outline(specs: Sequence[Spec]) -> list[tuple[int, str]]:
    return [(len(spec.shape), spec.dtype) for spec in specs]


def _guesses(base: Sizes, value: int, rises: Mapping[Symbol, int]) -> Iterator[Expression]:
    """Expressions that give `value` at `base`, and about `rises` more where a symbol triples."""
    if not rises:
        return
    if len(rises) > 1:
        product = math.prod(base[symbol] for symbol in rises)
        factor = next(iter(rises.values())) // (2 * product)
        yield Expression(((factor, tuple(rises)),), value - factor * product)
    for divisor in _DIVISORS:
        slopes = {s: round(rise * divisor / (2 * base[s])) for s, rise in rises.items()}
        terms = tuple((slope, (symbol,)) for symbol, slope in slopes.items())
        lowest = value * divisor - sum(slope * base[s] for s, slope in slopes.items())
        if all(slopes.values()) and math.gcd(divisor, *slopes.values()) == 1:
            yield from (Expression(terms, lowest + extra, divisor) for extra in range(divisor))


def _boundaries(guess: Expression, base: Sizes) -> list[Sizes]:
    """The sizes on both sides of a division's next step, which pin down how it rounds."""
    if guess.divisor == 1:
        return []
    symbol = guess.terms[0][1][0]
    points = ({**base, symbol: size} for size in itertools.count(base[symbol]))
    pairs = itertools.pairwise(points)
    return next([a, b] for a, b in pairs if guess.evaluate(a) != guess.evaluate(b))
