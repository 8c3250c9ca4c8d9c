"""Which result dimensions stay the same, for a compiler that knows nothing of its unknown ones."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeAlias

from ..._core import Op, Spec
from .expression import Expression, Sizes, Type, evaluate
from .guess import guess_shapes
from .samples import MAX_ELEMENTS, Samples, elements, same_kinds, specs_at

_Place: TypeAlias = tuple[int, int]
"""An input and an axis."""

_TIES: tuple[Callable[[int, int], Hashable], ...] = (
    lambda array, axis: (array, axis),
    lambda array, axis: axis,
    lambda array, axis: None,
)
"""Nothing says which unknown sizes are equal. So try none, those of one axis, and all."""

_SCALES = ((6, 2), (64, 32), (240, 240), (1024, 1024), (1680, 1680), (19200, 19200))
"""A first size and the step to the next, for bodies that need long inputs or certain divisors."""

_FAR, _VERY_FAR = 1 << 12, 1 << 20
_SLOW_SECONDS = 0.25
_MAX_LONE_PLACES = 8


class OpenCall:
    """A call whose inputs have `None` for some sizes.

    Attributes:
        results: Each result's shape and dtype. A size is `None` unless nothing could change it.
    """

    def __init__(
        self, op: Op, inputs: Sequence[tuple[Sequence[int | None], str]], device: int | None
    ) -> None:
        self._op, self._inputs, self._device = op, inputs, device
        self.places = [
            (n, axis)
            for n, (shape, _) in enumerate(inputs)
            for axis, size in enumerate(shape)
            if size is None
        ]
        self._names, self._samples = self._first_accepted()
        self._shapes: list[list[int | None]] = [list(spec.shape) for spec in self._samples.first]
        self._traced: set[_Place] = set()
        if self.places:
            self._find_varying()
        self.results = [(s, spec.dtype) for s, spec in zip(self._shapes, self._samples.first)]

    def shapes_at(self, sizes: Sequence[int]) -> list[tuple[int, ...]]:
        """The result's shapes, given a size for each of `places`."""
        specs = self._specs_at(sizes)
        if specs is not None:
            return [spec.shape for spec in specs]
        # Made-up data may be all that the body minds. Else the real run raises its error.
        named = dict(zip(self._names.values(), sizes))
        shapes = guess_shapes(self._samples, list(named))
        return [tuple(max(evaluate(size, named), 0) for size in shape) for shape in shapes]

    def shapes_in(self, sizes: Sequence[Any], unknown: Callable[[], Any]) -> list[tuple[Any, ...]]:
        """The same in a compiler's symbolic sizes, for a program that will never run."""
        named = dict(zip(self._names.values(), sizes))

        def size(known: int | None, guess: int | Expression) -> Any:
            if known is not None:
                return known
            return guess.evaluate(named) if isinstance(guess, Expression) else unknown()

        guesses = guess_shapes(self._samples, list(named))
        return [tuple(map(size, *shapes)) for shapes in zip(self._shapes, guesses)]

    def _specs_at(self, sizes: Sequence[int]) -> list[Spec] | None:
        try:
            specs = self._op.infer(
                specs_at(self._types(dict(zip(self.places, sizes))), {}), self._device
            )
        except Exception:
            return None
        return specs if same_kinds(specs, self._samples.first) else None

    def _types(self, filled: dict[_Place, str] | dict[_Place, int]) -> list[Type]:
        return [
            (tuple(filled[n, axis] if d is None else d for axis, d in enumerate(shape)), dtype)
            for n, (shape, dtype) in enumerate(self._inputs)
        ]

    def _first_accepted(self) -> tuple[dict[_Place, str], Samples]:
        op, device = self._op, self._device
        faults: list[tuple[int, Exception]] = []
        for scale, names, base in self._starts():
            types = self._types(names)
            if faults and elements(specs_at(types, base)) > MAX_ELEMENTS:
                continue

            def infer(sizes: Sizes, types: list[Type] = types) -> list[Spec]:
                return op.infer(specs_at(types, sizes), device)

            try:
                return names, Samples(infer, types, base)
            except Exception as error:
                faults.append((scale, error))
        # At small sizes that are all equal, an error is most likely the body's own.
        raise [error for scale, error in faults if scale == 0][-1]

    def _starts(self) -> Iterator[tuple[int, dict[_Place, str], Sizes]]:
        namings = {}
        for tie in _TIES:
            groups = list(dict.fromkeys(tie(*place) for place in self.places))
            namings[len(groups)] = {place: f"n{groups.index(tie(*place))}" for place in self.places}
        for scale, (first, step) in enumerate(_SCALES if self.places else _SCALES[:1]):
            for names in namings.values():
                symbols = dict.fromkeys(names.values())
                base = {symbol: first + step * n for n, symbol in enumerate(symbols)}
                inner = {name for (_, axis), name in names.items() if axis}
                if scale > 1 and inner:
                    # A leading axis is a batch, for which a few rows do.
                    base |= {symbol: _SCALES[0][0] for symbol in symbols if symbol not in inner}
                yield scale, names, base

    def _find_varying(self) -> None:
        samples, base = self._samples, self._samples.base
        for n, shape in enumerate(samples.traced(self._op, self._device) or ()):
            for axis, size in enumerate(shape):
                if isinstance(size, int):
                    self._traced.add((n, axis))
                elif size is not None:
                    self._shapes[n][axis] = None

        odd = {symbol: size + 2 * n + 1 for n, (symbol, size) in enumerate(base.items())}
        tripled = {symbol: 3 * size for symbol, size in base.items()}
        accepted = [self._compare(samples.at(sizes)) for sizes in (odd, tripled)]
        by_axis: dict[int, list[str]] = {}
        for (_, axis), symbol in self._names.items():
            by_axis.setdefault(axis, []).append(symbol)
        for symbols in by_axis.values():
            # A crop such as `x[:4]` looks constant until the input is shorter.
            any(self._compare(samples.at(dict.fromkeys(symbols, size))) for size in (1, 2))
            accepted.append(self._grow(symbols))
        if len(base) < len(self.places) <= _MAX_LONE_PLACES:
            # Sizes that were tied only to please the body may differ after all.
            sizes = [base[symbol] for symbol in self._names.values()]
            for n, size in enumerate(sizes):
                self._compare(self._specs_at([*sizes[:n], size + 1, *sizes[n + 1 :]]))
        for (n, axis), size in self._doubtful().items():
            # An empty result most likely waits for a longer input.
            if size == 0 or not any(accepted):
                self._shapes[n][axis] = None

    def _doubtful(self) -> dict[_Place, int]:
        """The sizes for whose being static there is no evidence but the samples."""
        return {
            (n, axis): size
            for n, shape in enumerate(self._shapes)
            for axis, size in enumerate(shape)
            if size is not None and (n, axis) not in self._traced
        }

    def _grow(self, symbols: list[str]) -> bool:
        """Padding looks constant until the input is longer. Tells whether any size was accepted."""
        samples, accepted = self._samples, False
        factor, least = 1, min(samples.base[symbol] for symbol in symbols)
        before, took_before = max(elements(samples.first), 1), 0.0
        while (sizes := self._doubtful().values()) and least * factor <= max(map(_reach, sizes)):
            factor *= 4
            start = time.process_time()
            specs = samples.at({symbol: samples.base[symbol] * factor for symbol in symbols})
            if specs is None:
                break
            accepted, now = self._compare(specs), max(elements(specs), 1)
            # Only a cost that grows with the size counts, not an import or a collection.
            took = time.process_time() - start
            if now * now // before > MAX_ELEMENTS or took > 2 * took_before > _SLOW_SECONDS:
                break
            before, took_before = now, took
        return accepted

    def _compare(self, specs: list[Spec] | None) -> bool:
        """Forgets the sizes that a sample contradicts. Tells whether there was a sample."""
        for shape, spec in zip(self._shapes, specs or ()):
            shape[:] = [size if size == seen else None for size, seen in zip(shape, spec.shape)]
        return specs is not None


def _reach(size: int) -> int:
    """How long an input must be to test a size. 1 may count windows of any length."""
    return _VERY_FAR if size == 1 else max(size, _FAR)
