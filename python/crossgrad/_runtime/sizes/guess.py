"""Fits expressions to samples. A fit is a guess, which its user must check at each new size."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

from .expression import Expression, Sizes
from .samples import Samples

_DIVISORS = (*range(1, 17), 32)
_STRIDES: tuple[Callable[[int], int], ...] = (lambda n: 2 * n, lambda n: -(n // 2), lambda n: 2)
"""A long stride shows a divisor best. But it may cross the limit of a crop, or of the body."""


def guess_shapes(samples: Samples, symbols: Sequence[str]) -> list[tuple[int | Expression, ...]]:
    """Shapes that are right at the base, and probably around it, as `symbols` vary."""
    return [
        tuple(_Fit(samples, symbols, n, axis).best() for axis in range(len(spec.shape)))
        for n, spec in enumerate(samples.first)
    ]


class _Fit:
    """One dimension of one result."""

    def __init__(self, samples: Samples, symbols: Sequence[str], result: int, axis: int) -> None:
        self.samples, self.result, self.axis = samples, result, axis
        self.base = {symbol: samples.base[symbol] for symbol in symbols}
        self.value = samples.first[result].shape[axis]

    def best(self) -> int | Expression:
        # A rule that holds only for every other size is still better than one for this size.
        for is_strict, stride in itertools.product((True, False), _STRIDES):
            steps = {symbol: stride(size) or 1 for symbol, size in self.base.items()}
            found = self._along(steps, is_strict)
            if found is not None:
                return found
        return self.value

    def _size(self, changed: Sizes) -> int | None:
        specs = self.samples.at(changed)
        return None if specs is None else specs[self.result].shape[self.axis]

    def _agrees(self, guess: Expression, points: Sequence[Sizes]) -> bool:
        return all(self._size(p) in (None, guess.evaluate(self.base | p)) for p in points)

    def _along(self, steps: Sizes, is_strict: bool) -> int | Expression | None:
        base = self.base
        points = [{symbol: base[symbol] + step} for symbol, step in steps.items()]
        sizes = [self._size(point) for point in points]
        if None in sizes:
            return None
        rises = {s: n - self.value for s, n in zip(steps, sizes) if n not in (None, self.value)}
        if not rises:
            return self.value
        # One point tells a product from a sum, and the other shows rounding.
        together = {symbol: base[symbol] + step for symbol, step in steps.items()}
        odd = {symbol: base[symbol] + (1 if step > 0 else -1) for symbol, step in steps.items()}
        for guess in self._candidates(steps, rises):
            if self._agrees(guess, [*points, together]) and (
                not is_strict or (self._agrees(guess, [odd]) and self._rounds_right(guess, rises))
            ):
                return guess
        return None

    def _candidates(self, steps: Sizes, rises: Sizes) -> Iterator[Expression]:
        """Expressions that are right at the base, and rise by about as much at each step."""
        if len(rises) > 1:
            symbol, product = next(iter(rises)), math.prod(self.base[s] for s in rises)
            factor = rises[symbol] * self.base[symbol] // (steps[symbol] * product or 1)
            yield Expression(f"{factor} * {' * '.join(rises)} + {self.value - factor * product}")
        for divisor in _DIVISORS:
            slopes = {s: round(rise * divisor / steps[s]) for s, rise in rises.items()}
            if all(slopes.values()) and math.gcd(divisor, *slopes.values()) == 1:
                terms = " + ".join(f"{slope} * {symbol}" for symbol, slope in slopes.items())
                lowest = self.value * divisor - sum(slopes[s] * self.base[s] for s in slopes)
                for offset in range(lowest, lowest + divisor):
                    total = f"{terms} + {offset}"
                    yield Expression(total if divisor == 1 else f"({total}) // {divisor}")

    def _rounds_right(self, guess: Expression, rises: Sizes) -> bool:
        """Asks on both sides of the guess's next step, which shows how it divides."""
        if "//" not in repr(guess):
            return True
        symbol = next(iter(rises))
        points = ({symbol: size} for size in itertools.count(self.base[symbol]))
        rising = (p for p in points if guess.evaluate(self.base | p) != self.value)
        after = next(rising)[symbol]
        return self._agrees(guess, [{symbol: after - 1}, {symbol: after}])
