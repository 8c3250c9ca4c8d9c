"""Extra runs of a body, which start from the state of the first and leave no trace."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Sequence
from typing import Any, Literal

from .. import _core
from .._core import Body, Snapshot
from .._protocol import Array, FlatFunction
from . import footprint, reach, registry, setting_up
from .contents import CACHED
from .queues import QueueJournal, is_plain_queue
from .reach import Reach, Slot
from .restorers import (
    HUGE,
    LARGE,
    RandomState,
    Restore,
    attributes_restorer,
    is_array,
    is_large,
    random_state,
    restorer,
    saved,
    set_random_state,
    target_of,
)
from .tickets import Ticket

__all__ = ["Ticket", "attributes_restorer", "random_state", "restorer", "target_of"]


def _locked(array: Array) -> Restore:
    # Only an array over NumPy's own memory can be made writable again.
    owner = array if array.base is None else array.base
    if not (array.flags.writeable and type(owner) is type(array) and owner.flags.owndata):
        return bool
    array.flags.writeable = False
    return lambda: array.setflags(write=True)


class Sandbox:
    """A block that starts from `ticket`, and whose effects on what `roots` lead to are undone.

    With `commit` they are undone only if the block raises. `large` says what becomes of large
    NumPy arrays, whose writes only a copy can undo.

    Attributes:
        undone: The slots that the block changed, as they were before.
        restored: The arrays and generators that it changed.
        spent: The queues that it used, and that could not be put back.
        has_stashed: Whether it put arrays into those slots.
        has_locked: Whether it made an array read-only, and so could fail for that alone.
        notes: What else the frameworks saw it do.
    """

    def __init__(
        self,
        ticket: Ticket | RandomState | None = None,
        commit: bool = False,
        roots: Sequence[object] = (),
        large: Literal["ignore", "lock", "copy"] = "ignore",
        may_write: bool = True,
    ) -> None:
        self._ticket, self._commit, self._large = ticket, commit, large
        # A run that changed no slot and no array in reach will change none when it is repeated.
        known = ticket.reach if isinstance(ticket, Ticket) and ticket.is_undisturbed() else None
        self.reach = known or Reach(roots)
        self._saves_arrays, self._journals = known is None, known is None or may_write
        self.undone: list[Slot] = []
        self.restored: list[Any] = []
        self.spent: list[Any] = []
        self.has_stashed = self.has_locked = False

    def __enter__(self) -> Sandbox:
        with contextlib.ExitStack() as stack:
            self.notes = stack.enter_context(footprint.taking_notes())
            self._save()
            for journal in self._queues:
                stack.enter_context(journal.watching())
            stack.push(self._undo)
            if isinstance(self._ticket, Ticket):
                stack.enter_context(self._ticket.rewound())
            else:
                set_random_state(self._ticket or {})
            self._start = random_state() if self._ticket else self._outside
            for framework in registry.loaded() if self._journals else ():
                stack.enter_context(framework.adapter.target.journal(self._commit))
            self._stack = stack.pop_all()
        return self

    def _save(self) -> None:
        self._outside = random_state()
        leaves = [x for x in self.reach.snapshot.leaves if self._saves_arrays or not is_array(x)]
        self._saved = saved(x for x in leaves if not is_large(x, LARGE))
        if self._large != "ignore" and any(is_large(x, LARGE) for x in leaves):
            large = (x for x in self.reach.in_use().leaves if is_large(x, LARGE))
            # A view can be made writable again only after its base.
            for array in sorted(large, key=lambda array: array.base is not None):
                is_locked = self._large == "lock" and is_large(array, HUGE)
                self.has_locked |= is_locked
                self._saved += [(array, _locked(array))] if is_locked else saved([array])
        dicts = (x for x in self.reach.snapshot.objects if issubclass(type(x), dict))
        self._orders = [(x, _keys(x)) for x in dicts if dict.__len__(x) > 1]
        self._queues = [QueueJournal(x) for x in leaves if is_plain_queue(x)]

    def __exit__(self, *error: Any) -> None:
        self._stack.__exit__(*error)

    def _undo(self, error_type: object, *_: object) -> None:
        if self._commit and error_type is None:
            return
        is_idle = isinstance(self._ticket, Ticket) and not (self._ticket.random or self.notes.draws)
        has_moved = self._has_moved()
        self.notes.draws |= has_moved
        caches = [entry for entry in self._saved if type(entry[0]) is CACHED]
        try:
            self.restored = [x for x, restore in self._saved if type(x) is not CACHED and restore()]
            used = [(journal.queue, journal.undo()) for journal in self._queues]
            self.restored += [waiting for waiting, outcome in used if outcome is not False]
            self.spent = [waiting for waiting, outcome in used if outcome is None]
        finally:
            self._saved = []
            changes = self.reach.snapshot.changes()
            self.undone = [slot for slot in changes if not reach.is_bookkeeping(slot)]
            self.has_stashed = any(map(_arrays_in, self.undone))
            is_plain = not (self._ticket or self.restored or self.notes.written)
            if is_plain:
                self.undone = setting_up.without_finished(self.undone, self.reach, has_moved)
            for cached, forget in caches:
                if has_moved or self.undone or not (is_plain and setting_up.is_finished(cached)):
                    forget()
            reach.assign(_unless_built(self.undone))
            for holder, keys in self._orders:
                _reorder(holder, keys)
            if not is_idle:
                set_random_state(self._outside)
            if isinstance(self._ticket, Ticket):
                self._ticket.note_use()

    def drew(self) -> bool:
        """Whether the block has drawn from a global generator so far."""
        return self.notes.draws or self._has_moved()

    def _has_moved(self) -> bool:
        now = random_state()
        return any(now[name] != state for name, state in self._start.items())

    def drew_unbatched(self) -> bool:
        """Whether it has drawn from Python's or NumPy's generators. This may rewind them."""
        now = random_state()
        generators = (
            restore
            for value, restore in self._saved
            if type(value).__module__.startswith(("random", "numpy.random"))
        )
        moved = (now[name] != self._start[name] for name in ("", "numpy") if name in self._start)
        return any(moved) or any(restore() for restore in generators)


def second_run(
    ticket: Ticket | None, roots: Sequence[object], found: footprint.Footprint | None
) -> Sandbox:
    """A block for a run that starts from `ticket`. `found` is known of a traced call."""
    may_write = found is None or found.writes_arrays
    return Sandbox(ticket, False, roots, "copy" if found and may_write else "ignore", may_write)


def _keys(holder: dict[Any, Any]) -> list[Any]:
    base = collections.OrderedDict if isinstance(holder, collections.OrderedDict) else dict
    return list(base.keys(holder))


def _reorder(holder: dict[Any, Any], keys: list[Any]) -> None:
    if (now := _keys(holder)) != keys and set(now) == set(keys):
        for key in keys:
            reach.assign(reach.assign([(holder, key, reach.UNSET)]))


def _arrays_in(slot: Slot) -> list[Array]:
    return list(filter(is_array, Snapshot([reach.get(*slot[:2])], reach.QUICK).leaves))


def _unless_built(changed: list[Slot]) -> list[Slot]:
    """The slots to undo. If the run made variables that a trace may hold, the layers stay built."""

    def is_variable(array: Array) -> bool:
        target = target_of(array)
        return target is not None and target.outlives_trace(array)

    def holds_new_variable(slot: Slot) -> bool:
        old = set(map(id, Snapshot([slot[2]], reach.QUICK).leaves))
        return any(id(array) not in old and is_variable(array) for array in _arrays_in(slot))

    if not any(map(holds_new_variable, changed)):
        return changed
    return [s for s in changed if (held := _arrays_in(s)) and not any(map(is_variable, held))]


def attempt(fn: FlatFunction, arrays: list[Array], roots: list[object], is_trusted: bool) -> Any:
    """`fn(*arrays)`, or `None` if that raises. Of a trusted one only Python's slots are saved."""
    before = Snapshot(roots, reach.QUICK)
    try:
        with contextlib.nullcontext() if is_trusted else Sandbox(None, True, roots) as box:
            outputs = fn(*arrays)
            if box is not None and box.drew_unbatched():
                raise RuntimeError("every row got the same draw")
            # This raises for state that is left batched, where each row would have seen the last.
            for slot in before.changes():
                list(map(_core.describe, _arrays_in(slot)))
            return outputs
    except Exception:  # The loop that follows raises a fault of the body again.
        if is_trusted:
            reach.assign(slot for slot in before.changes() if not reach.is_bookkeeping(slot))
        return None


def check_rerun(body: Body, first: Sequence[Array], second: Sequence[Array], why: str) -> None:
    """Raises unless a second run, made because of `why`, gave the first one's outputs."""
    if not _core.same_values(first, second):
        raise RuntimeError(
            f"{body.name}: {why} needs a second run of the body, which gave another result than "
            "the first. Pass its random state and other changing state as arguments."
        )
