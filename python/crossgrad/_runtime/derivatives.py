"""How every source takes a derivative that it may differentiate or batch again."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Literal, Protocol, Self, TypeAlias, TypeVar

from .._protocol import Array, Derivatives, Mask

Mode: TypeAlias = Literal["vjp", "jvp"]


class Derivable(Protocol):
    """An `Op`, or its `Recipe`."""

    @property
    def kept(self) -> int: ...
    def derive(self, mode: Mode, inputs: Mask, outputs: Mask) -> Self: ...


T = TypeVar("T")
D = TypeVar("D", bound=Derivable)


def derive(
    op: D,
    mode: Mode,
    inputs: Sequence[Array],
    seeds: Derivatives,
    wanted: Mask,
    bind: Callable[[D, list[Array]], Iterable[Array]],
) -> list[Array | None]:
    """The `wanted` gradients or tangents of `op` at `inputs`. Here and in `seeds`, `None` is zero.

    `bind(derivative, operands)` applies the derivative operation in the source's own way.
    """
    seeded = [seed is not None for seed in seeds]
    if True not in seeded:
        return [None] * len(wanted)
    masks = (wanted, seeded) if mode == "vjp" else (seeded, wanted)
    derivative = op.derive(mode, *masks)
    return spread(bind(derivative, [*inputs[: derivative.kept], *marked(seeds, seeded)]), wanted)


def marked(items: Iterable[T], mask: Mask) -> list[T]:
    return list(itertools.compress(items, mask))


def spread(items: Iterable[T], mask: Mask) -> list[T | None]:
    """The inverse of `marked`."""
    remaining = iter(items)
    return [next(remaining) if flag else None for flag in mask]
