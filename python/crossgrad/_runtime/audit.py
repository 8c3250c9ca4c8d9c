"""Checks a traced call's real runs for effects, where its trial showed none."""

from __future__ import annotations

import contextlib
import itertools
import math
import sys
import threading
import warnings
from collections.abc import Iterator

from .. import _core
from .._core import Body, Snapshot
from .._protocol import Array, Target
from . import footprint, ordering, reach
from .footprint import Footprint
from .reach import Reach
from .restorers import target_of
from .spelling import BRANCH, may_draw, may_write
from .tickets import Ticket

_LONGEST_GAP, _GAP_OF_SUSPECTS = 1024, 16
_LARGEST_VARIABLE = 1 << 10


class Audit:
    """Watches runs 1, 2, 4 and so on up to a gap, and counts anew when a flag has changed.

    The gap is short if the user's code spells a branch and an effect, and there is none if the
    body also `reads_values`, on which it could branch.
    """

    def __init__(self, body: Body, found: Reach, shown: Footprint, reads_values: bool) -> None:
        self.roots, self._name, self._framework = body.roots, body.name, body.framework
        self._source = body.source
        self._footprint, self._gap = shown, _LONGEST_GAP
        self._may_draw = may_draw(names := found.users_names)
        if BRANCH in names and (self._may_draw or may_write(names, names)):
            self._gap = 1 if reads_values else _GAP_OF_SUSPECTS
        self._flags: Snapshot | None = None
        self._due, self._is_over = 1, shown.has_effects
        self._unwatched: Iterator[int] = iter(())

    def lull(self) -> tuple[Snapshot | None, Iterator[object]]:
        """The flags, and an item for each run before the next that is due."""
        return (None, itertools.repeat(0)) if self._is_over else (self._flags, self._unwatched)

    def watch(self) -> contextlib.AbstractContextManager[None] | None:
        """The block for a run that starts now, if that one is due."""
        if self._is_over:
            return None
        if self._flags is not None and self._flags.changes():
            self._due = 1
        elif next(self._unwatched, None) is not None:
            return None
        runs = self._due
        self._due = min(1 << runs.bit_length(), (runs // self._gap + 1) * self._gap)
        self._unwatched = iter(range(runs + 1, self._due))
        is_thorough = runs % _LONGEST_GAP == 0 or runs.bit_count() == 1
        if not ordering.is_taken_for_pure(self._footprint):
            return None
        if is_thorough and self._gap > 1:
            slots = Snapshot(self.roots, reach.WIDE).slots()
            flags = [
                (x, [key]) for x, key, value in slots if type(value) is bool and type(key) is str
            ]
            self._flags = Snapshot([], 0, flags) if flags else None
        return self._watching(is_thorough or self._may_draw)

    @contextlib.contextmanager
    def _watching(self, with_draws: bool) -> Iterator[None]:
        threads, before = _other_threads(), reach.with_contents(self.roots, reach.WIDE)
        # The running program may hold a lock on the source's variables, and writes them itself.
        foreign = (x for x in before.leaves if _core.framework_of(x) not in (None, self._source))
        arrays = [(x, t) for x in foreign if (t := target_of(x))]
        versions = [_version(*entry) for entry in arrays]
        others = [x for x in before.leaves if not _core.framework_of(x) and not callable(x)]
        start = Ticket(others, is_checkpoint=False) if with_draws else None
        # Where arrays are immutable, a journal sees the writes and draws, and costs little.
        target = self._framework.adapter.target
        journal = contextlib.nullcontext() if self._framework.mutable else target.journal(True)
        with footprint.taking_notes(may_be_undone=False) as notes, journal:
            yield
        # What another thread has done meanwhile cannot be told from the body's doing.
        if _other_threads() != threads:
            return
        changed = [slot for slot in before.changes() if not reach.is_bookkeeping(slot)]
        if notes.draws or (start and (start.settle() or _has_moved(start, others))):
            effect = "draws random numbers"
        elif changed:
            effect = f"changes {reach.label(changed[0])}"
        elif notes.written or versions != [_version(*x) for x in arrays]:
            effect = "changes an array or a variable"
        else:
            return
        self._is_over = True
        warnings.warn(
            f"{self._name} {effect} in this run, but did not when it was traced, so the compiler "
            "may move, merge or drop its calls. Wrap it with ordered=True.",
            RuntimeWarning,
            stacklevel=1,
        )


def _version(array: Array, target: Target) -> object:
    """A variable has no count of its writes."""
    is_variable = target.outlives_trace(array) and math.prod(array.shape) <= _LARGEST_VARIABLE
    return _core.read_bytes(array) if is_variable else target.version(array)


def _has_moved(start: Ticket, leaves: list[object]) -> bool:
    """A generator tells only as it is put back, so it is put forward again afterwards."""
    if not start.generators:
        return False
    end = Ticket(leaves, is_checkpoint=False)
    moved = [restore() for _, restore in start.generators]
    for _, restore in end.generators:
        restore()
    return any(moved)


def _other_threads() -> dict[int, object]:
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    return {thread: (frame, frame.f_lasti) for thread, frame in frames.items()}
