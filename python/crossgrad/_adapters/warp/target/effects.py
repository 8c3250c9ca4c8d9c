"""What one operation does to memory."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import warp as wp

from ..structs import arrays_in
from .accesses import Access, Kind, accesses_of
from .history import overlap, span


@dataclasses.dataclass
class Effect:
    name: str
    reads: list[Any] = dataclasses.field(default_factory=list)
    stores: list[Any] = dataclasses.field(default_factory=list)
    adds: list[Any] = dataclasses.field(default_factory=list)
    needs_old: list[Any] = dataclasses.field(default_factory=list)
    """The arrays whose values its adjoint needs as they were before it."""
    needs_new: list[Any] = dataclasses.field(default_factory=list)
    repeats: list[Any] = dataclasses.field(default_factory=list)
    """The arrays that its adjoint writes to again."""
    obstacle: str | None = None
    """Why it cannot be differentiated, and the remedy."""
    has_adjoint: bool = True
    has_hidden_inputs: bool = False
    """Whether it depends on tracked values that it does not read, as through a sum on the host."""

    @property
    def writes(self) -> list[Any]:
        return self.stores + self.adds


def plain(*values: Any) -> list[Any]:
    """The arrays among the values, or behind them, that have any entries."""
    return [array for value in values for _, array in arrays_in(value, ()) if array.size]


def of_kernel(kernel: Any, values: Sequence[Any]) -> Effect:
    arguments = {parameter.label: value for parameter, value in zip(kernel.adj.args, values)}
    arrays = dict(pair for name, value in arguments.items() for pair in arrays_in(value, (name,)))
    accesses = accesses_of(kernel, {path: array.ndim for path, array in arrays.items()})
    numbers = {name: value for name, value in arguments.items() if type(value) is int}
    # An indexed array's rows are not its data's.
    direct = not any(isinstance(value, wp.indexedarray) for value in values)
    parts: dict[object, tuple[Any, list[Access]]] = {}
    for access in accesses:
        if (array := arrays[access.path]).size:
            row = _row(access, numbers, len(array)) if direct else None
            if (access.path, row) not in parts:
                parts[access.path, row] = array if row is None else array[row], []
            parts[access.path, row][1].append(access)

    effect = Effect(f"the kernel {kernel.key}")
    writers = [
        (array, w) for array, group in parts.values() if (w := _of(group, Kind.STORE, Kind.ADD))
    ]
    for array, group in parts.values():
        if _of(group, Kind.READ, Kind.PASS):
            effect.reads.append(array)
        if _of(group, Kind.STORE):
            effect.stores.append(array)
        elif _of(group, Kind.ADD):
            effect.adds.append(array)
        if any(write.in_function for write in _of(group, Kind.STORE, Kind.ADD)):
            effect.repeats.append(array)
        if reads := _of(group, Kind.READ):
            near = [
                (other.ptr == array.ptr, w)
                for other, w in writers
                if overlap(span(other), span(array))
            ]
            old, new = _moments(reads, tuple(near))
            (effect.needs_new if new else effect.needs_old).append(array)
            if old and new:
                effect.obstacle = (
                    f"overwrites entries of {'.'.join(reads[0].path)} that Warp's adjoint needs: "
                    "it reads them before and after a write, or updates them in a wp.func. Work on "
                    "a local variable and store it once in the kernel, or write to another array."
                )
    return effect


def _of(accesses: list[Access], *kinds: Kind) -> tuple[Access, ...]:
    return tuple(access for access in accesses if access.kind in kinds)


def _row(access: Access, numbers: dict[str, int], rows: int) -> int | None:
    """So a kernel that fills one row of a long trajectory does not have all of it saved."""
    if access.row is None or not numbers.keys() >= set(access.row.co_names):
        return None
    row = eval(access.row, {}, numbers)  # Sums and products of the kernel's integer parameters.
    return row if type(row) is int and 0 <= row < rows else None


@functools.lru_cache(4096)
def _moments(
    reads: tuple[Access, ...], writers: tuple[tuple[bool, tuple[Access, ...]], ...]
) -> tuple[bool, bool]:
    """Whether the reads are of values that the kernel then overwrites, and of ones that it wrote.

    Each group of writes comes with whether its array starts where that of the reads does.
    """
    old = new = follows_a_write = False
    for read in reads:
        writes = [(aligned, write) for aligned, group in writers for write in group]
        meeting = [write for aligned, write in writes if aligned and _may_meet(read, write)]
        if read.after.isdisjoint(meeting):
            old |= bool(meeting)
            new |= read.in_function and any(write.in_function for write in meeting)
        else:
            new = True
            # A value between two writes is neither the old one nor the new.
            old |= any(w not in read.after and not w.after.isdisjoint(meeting) for w in meeting)
        follows_a_write |= not read.after.isdisjoint(write for _, write in writes)
    return old, new or (follows_a_write and not old)


def _may_meet(read: Access, write: Access) -> bool:
    return read.path != write.path or None in (read.index, write.index) or read.index == write.index
