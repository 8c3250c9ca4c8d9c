"""Runs hand-written rules with what their call saw, whatever has changed since."""

from __future__ import annotations

import contextlib
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from .._core import Body, Snapshot
from . import contents, reach
from .second_runs import Sandbox

T = TypeVar("T")


class _ClashError(Exception):
    """A rule has written to a slot that was set back for it."""


def _restorable(slots: list[reach.Slot]) -> list[reach.Slot]:
    return [slot for slot in slots if type(slot[0]) is not contents.Glimpse]


class Hindsight:
    """Leaves alone what the body does not name, and what the rules write, such as a sum."""

    def __init__(self, rules: Sequence[object]) -> None:
        self._rules = rules
        self._live: dict[Any, None] = {}
        self._sorted: set[Any] = set()
        self._has_swapped = False
        self._turn = threading.RLock()
        self._unused: list[object] = []
        self._usual = reach.QUICK
        self._large: tuple[list[int], Snapshot] | None = None

    def look(self, roots: Sequence[object]) -> Snapshot:
        """What a call sees. Of a large reach, only the part in use, and once for many calls."""
        roots = [root for root in roots if type(root) not in (int, float)]
        if (large := self._large) and large[0] == list(map(id, roots)) and not large[1].changes():
            return large[1]
        # With this much to spare, a walk passes over nothing that a full one would open.
        seen = reach.with_contents(roots, self._usual + 4 * reach.QUICK, self._unused)
        if len(seen.objects) > self._usual:
            self._unused = reach.Reach(roots).unused()
            seen = reach.with_contents(roots, reach.FULL, self._unused)
            self._usual = max(2 * len(seen.objects), reach.QUICK)
        self._large = (list(map(id, roots)), seen) if len(seen.objects) > reach.QUICK else None
        return seen

    def run(self, seen: Snapshot, body: Body, rule: Callable[[], T]) -> T:
        if not (changed := seen.changes()):
            result = rule()
            self._note(seen.changes())
            return result
        roots = body.roots
        self._sort_out(changed, roots)
        edited = [slot for slot in changed if type(slot[0]) is contents.Glimpse]
        held = [(holder, key, reach.get(holder, key)) for holder, key, _ in edited]
        result = self._run_with_earlier(seen, roots, rule, changed)
        # What the rule has written itself is a sum or a workspace.
        self._note([slot for slot in held if not reach.holds(*slot)])
        if edited := [slot for slot in edited if reach.place(slot) not in self._live]:
            self._note(edited)
            read = reach.Reach([*self._rules, *roots[:-1]]).in_use().leaves
            if not {id(slot[0].subject) for slot in edited}.isdisjoint(map(id, read)):
                warnings.warn(
                    f"{body.name}: a large array that its rule can read was edited in place after "
                    "the call, and the rule sees the new values. Make a new array for each call.",
                    RuntimeWarning,
                    stacklevel=1,
                )
        return result

    def _run_with_earlier(
        self,
        seen: Snapshot,
        roots: Sequence[object],
        rule: Callable[[], T],
        changed: list[reach.Slot],
    ) -> T:
        while earlier := [s for s in _restorable(changed) if reach.place(s) not in self._live]:
            with contextlib.suppress(_ClashError), reach.swapped(earlier, self._turn):
                return self._run_swapped(seen, [*self._rules, *roots], rule, earlier)
            changed = seen.changes()
        result = rule()
        self._note(_restorable(seen.changes()))
        return result

    def _sort_out(self, changed: list[reach.Slot], roots: Sequence[object]) -> None:
        if self._sorted.issuperset(map(reach.place, changed)):
            return
        self._sorted = set(map(reach.place, changed))
        found = reach.Reach(roots)
        unnamed = set(map(reach.place, found.unnamed()))
        unused = set(map(id, found.snapshot.objects)) - set(map(id, found.in_use().objects))
        for slot in changed:
            if id(contents.subject_of(slot[0])) in unused or reach.place(slot) in unnamed:
                self._note([slot])

    def _run_swapped(
        self, seen: Snapshot, roots: list[object], rule: Callable[[], T], slots: list[reach.Slot]
    ) -> T:
        before = Snapshot(roots, reach.QUICK)
        # Only a sandbox undoes writes to arrays, but it costs too much for every run.
        with contextlib.nullcontext() if self._has_swapped else Sandbox(None, True, roots):
            result = rule()
            self._note(_restorable(seen.changes()))
            if any(reach.place(slot) in self._live for slot in slots):
                reach.assign(before.changes())
                raise _ClashError
        self._has_swapped = True
        return result

    def _note(self, written: list[reach.Slot]) -> None:
        self._live.update(dict.fromkeys(map(reach.place, written)))
        while len(self._live) > reach.QUICK:
            del self._live[next(iter(self._live))]
