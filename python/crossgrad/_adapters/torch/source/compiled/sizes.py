"""A call's result shapes in a graph whose sizes and numbers vary.

The graph holds a guess. A guard infers the true shapes for each new set of values, and where the
guess is wrong, Dynamo compiles another graph before this one has run.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Sequence
from typing import Any, TypeAlias

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from ....._core import Spec
from ....._runtime.sizes.expression import Expression, Sizes, Type, evaluate
from ....._runtime.sizes.guess import guess_shapes
from ....._runtime.sizes.samples import Samples
from . import dynamo
from .site import integer_name, size_name
from .trials import Trials, outside_transforms

Shapes: TypeAlias = Sequence[tuple[int | Expression, ...]]

# A seed or a step count is new on each step, and must not cost an inference on each for ever.
_CHECKED_IDLE_VALUES = 64
_MAX_VERDICTS = 1 << 14


def dynamic_shapes(trials: Trials, sizes: dict[str, Any], floats: list[Any]) -> Shapes:
    """Guesses the shapes, and guards the graph on the guess."""
    varying = {name: size for name, size in sizes.items() if not isinstance(size, int)}
    if not varying and not floats:
        return trials.first.shapes
    for n, hint in enumerate(trials.float_hints):
        varied = [*trials.float_hints[:n], 1.5 * hint + 0.25, *trials.float_hints[n + 1 :]]
        if _differs(trials, varied):
            guard_scalar(floats[n])

    # Sizes that Dynamo knows to be equal go by the first one's name.
    firsts: dict[str, str] = {}
    names = {name: firsts.setdefault(str(size), name) for name, size in varying.items()}
    integers = {names[name] for name in map(integer_name, range(trials.integers)) if name in names}
    samples = _samples(trials, names)
    extents = {size for shape, _ in samples.inputs for size in shape}
    idle = {name for name in integers - extents if _is_idle(samples, name)}
    is_idle = [first in idle for first in names.values()] + [True] * len(floats)
    names = _settle(samples, {n: first for n, first in names.items() if first not in idle}, varying)

    samples = _samples(trials, names)
    shapes = None if integers - idle else _traced(trials, samples)
    shapes = shapes or guess_shapes(samples, list(samples.base))
    check = _Check(trials, shapes, list(varying), is_idle)
    why = f"{trials.site.name}: the shapes of its result follow another rule at these sizes"
    dynamo.guard([*varying.values(), *floats], check, why)
    return shapes


def _differs(trials: Trials, floats: list[float]) -> bool:
    try:
        found = trials.infer(trials.hints, floats)
        return found != trials.first or found.shapes != trials.first.shapes
    except Exception:
        return False


def _samples(trials: Trials, names: dict[str, str]) -> Samples:
    """Samples in which each size of `names` has the value of the one that it maps to."""

    def infer(sizes: Sizes) -> list[Spec]:
        given = trials.hints | {name: sizes[first] for name, first in names.items()}
        found = trials.first if given == trials.hints else trials.infer(given, trials.float_hints)
        if found.result != trials.first.result:
            raise ValueError("A leaf of the result follows a size.")
        return list(map(Spec, found.shapes, found.dtypes))

    def type_of(tensor: int) -> Type:
        rank, dtype, _ = trials.types[tensor]
        places = (size_name(tensor, axis) for axis in range(rank))
        return tuple(names.get(p, trials.hints[p]) for p in places), Spec((), dtype).dtype

    base = {first: trials.hints[first] for first in names.values()}
    return Samples(infer, list(map(type_of, trials.first.order)), base)


def _is_idle(samples: Samples, name: str) -> bool:
    value = samples.base[name]
    found = [samples.at({name: other}) for other in {2 * value + 2, value // 2 - 1, value + 1}]
    return samples.first in found and all(specs in (None, samples.first) for specs in found)


def _settle(samples: Samples, names: dict[str, str], sizes: dict[str, Any]) -> dict[str, str]:
    """Of `names`, those that may vary. Guards tie the others together, or fix them."""

    def may_vary(group: list[str]) -> bool:
        hint = samples.base[group[0]]
        others = (other for other in (3 * hint, hint - hint // 2, hint + 1) if other != hint)
        return any(samples.at(dict.fromkeys(group, other)) is not None for other in others)

    free, stuck = {}, dict[int, list[str]]()
    for name in dict.fromkeys(names.values()):
        if may_vary([name]):
            free[name] = name
        else:
            stuck.setdefault(samples.base[name], []).append(name)
    for group in stuck.values():
        is_tied = may_vary(group)
        for name in group:
            if is_tied:
                bool(sizes[name] == sizes[group[0]])
                free[name] = group[0]
            else:
                guard_scalar(sizes[name])
    return {name: free[first] for name, first in names.items() if first in free}


def _traced(trials: Trials, samples: Samples) -> Shapes | None:
    if not samples.base:
        return None
    with trials.prepared(trials.hints, trials.float_hints) as (_, op, _, _):
        shapes: Any = samples.traced(op, trials.site.device.index)
    return None if shapes is None or any(None in shape for shape in shapes) else list(shapes)


class _Check:
    """Whether the guess holds for some values: one for each of `names`, and then the floats.

    An idle number has not been seen to change the result. If no guess has failed after a while, it
    is checked only when its order of magnitude is new, and the operator's own check does the rest.
    """

    def __init__(
        self, trials: Trials, shapes: Shapes, names: list[str], is_idle: list[bool]
    ) -> None:
        self._trials, self._shapes, self._names, self._is_idle = trials, shapes, names, is_idle
        self._idle_values: set[Hashable] = set()
        self._verdicts: dict[Hashable, bool] = {}
        self._has_failed = False
        self._hints = (*(trials.hints[name] for name in names), *trials.float_hints)

    def __call__(self, values: tuple[Any, ...]) -> bool:
        verdict = values == self._hints or self._verdicts.get(values)
        if verdict is not None:
            return verdict
        if len(self._verdicts) >= _MAX_VERDICTS:
            self._verdicts.clear()
        rounded = None
        if len(self._idle_values) < _CHECKED_IDLE_VALUES:
            self._idle_values.add(tuple(itertools.compress(values, self._is_idle)))
        elif not self._has_failed:
            rounded = tuple(_magnitude(x) if idle else x for x, idle in zip(values, self._is_idle))
        if rounded not in self._verdicts:
            verdict = self._verdicts[rounded or values] = self._holds(values)
            self._has_failed |= not verdict
        return verdict is not False

    def _holds(self, values: tuple[Any, ...]) -> bool:
        trials, count = self._trials, len(self._names)
        sizes = trials.hints | dict(zip(self._names, values))
        try:
            with outside_transforms(), torch.no_grad():
                found = trials.infer(sizes, values[count:])
        except Exception:
            # No other graph could do better. The real run raises the error, if it is a real one.
            return True
        guessed = [tuple(evaluate(size, sizes) for size in shape) for shape in self._shapes]
        return found == trials.first and found.shapes == guessed


def _magnitude(number: float) -> Hashable:
    return number > 0, number.bit_length() if isinstance(number, int) else math.frexp(number)[1]
