"""What a body does besides returning its result."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
from collections.abc import Hashable, Iterator


@dataclasses.dataclass(frozen=True)
class Footprint:
    """A place is the address of an array's memory, or a slot of a Python object."""

    draws: bool = False
    reads: frozenset[Hashable] = frozenset()
    writes: frozenset[Hashable] = frozenset()
    writes_arrays: bool = False
    stashes: bool = False
    """Whether it leaves arrays in objects, which a later call must be kept from differentiating."""
    ordered: bool = False
    """Whether the user has declared effects that cannot be seen."""

    @property
    def has_effects(self) -> bool:
        return self.draws or self.ordered or bool(self.writes)


@dataclasses.dataclass
class Notes:
    """What the frameworks report of a run, which a comparison of before and after would miss."""

    may_be_undone: bool
    draws: bool = False
    written: set[Hashable] = dataclasses.field(default_factory=set)


_open: contextvars.ContextVar[tuple[Notes, ...]] = contextvars.ContextVar("notes", default=())


@contextlib.contextmanager
def taking_notes(may_be_undone: bool = True) -> Iterator[Notes]:
    notes = Notes(may_be_undone)
    token = _open.set((*_open.get(), notes))
    try:
        yield notes
    finally:
        _open.reset(token)


def is_taking_notes() -> bool:
    """Whether this run may be undone."""
    return any(notes.may_be_undone for notes in _open.get())


def note_draw() -> None:
    for notes in _open.get():
        notes.draws = True


def note_write(place: Hashable) -> None:
    for notes in _open.get():
        notes.written.add(place)
