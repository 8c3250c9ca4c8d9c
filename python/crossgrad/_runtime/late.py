"""Lets a traced call see what it would have seen eagerly, though it runs long after its trace.

A slot that the traced program itself assigns is *fixed*: each run sees the value that its call
saw. Every other slot is live, and may change between steps.
"""

from __future__ import annotations

import collections
import contextlib
import gc
import itertools
import sys
import threading
import warnings
import weakref
from collections.abc import Iterator, Sequence, Sized
from typing import Any, NamedTuple

from .._core import Body, Snapshot, framework_of
from . import ambient, contents, frames, reach
from .audit import Audit
from .reach import Reach, Slot, Turn

_callees: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_settled: weakref.WeakValueDictionary[int, Moment] = weakref.WeakValueDictionary()
_settling = threading.RLock()


class _Trace(threading.local):
    def __init__(self) -> None:
        self.depth = self.traced = 0
        self.mark: Snapshot | None = None
        self.outside: dict[str, ambient.Blocks] = {}
        self.calls: list[weakref.ref[Moment]] = []


_trace = _Trace()


def expect(wrapped: object) -> None:
    """Has each later trace note how it found what this wrapped function can reach."""
    _callees[id(wrapped)] = wrapped


def _alive(table: weakref.WeakValueDictionary[int, Any]) -> list[Any]:
    """Unlike iterating, this is safe while another thread adds to the table."""
    return [value for reference in table.valuerefs() if (value := reference()) is not None]


def calls_traced() -> int:
    """How many calls this thread has traced."""
    return _trace.traced


def trace_begins() -> None:
    # Not every trace is announced, so only the stack tells whether this one is the outermost.
    is_outermost = not _trace.depth and not frames.traces(is_beginning=True)
    _trace.depth += 1
    if is_outermost:
        _settle(_trace.calls, None)
        roots = [*_alive(_callees), *(holder for m in _alive(_settled) for holder in m.holders)]
        settings = [*contents.SETTINGS, (reach.ENVIRONMENT, None)]
        _trace.mark = Snapshot(roots, reach.WIDE, settings)
        if containers := contents.of_containers(_trace.mark.leaves):
            _trace.mark = Snapshot(roots, reach.WIDE, settings + containers)
        _trace.outside = ambient.read_all()


def trace_ends() -> None:
    _trace.depth = max(_trace.depth - 1, 0)
    if not _trace.depth and _trace.mark is not None:
        mark, _trace.mark, _trace.outside = _trace.mark, None, {}
        _settle(_trace.calls, mark)


class Lull(NamedTuple):
    """While a moment has one, the extension does not ask it for a `scope`.

    Each run takes an item of `runs`. It asks after all if there is none, if a thread is `busy` with
    other settings than the call's, or if one of the `flags` has changed.
    """

    busy: Sized
    flags: Snapshot | None
    runs: Iterator[object]


class Moment:
    """The slots in one traced call's reach, as that call found them.

    `arrays` are those whose memory counts as a value, and `written` is what the trial assigned.
    """

    def __init__(
        self,
        body: Body,
        found: Reach,
        arrays: Sequence[Any],
        written: Sequence[Slot],
        audit: Audit | None,
        draws: bool,
    ) -> None:
        code = frames.TracedCode()
        snapshot = found.with_contents(arrays, body.source if code.depth else None)
        self.lull: Lull | None = None
        self._refusal: str | None = None
        # A trial's writes to these were undone, but a count of writes still shows them.
        self._rewound = {id(x) for x in found.snapshot.leaves if framework_of(x)}
        self._rewound -= set(map(id, arrays))
        self._name, self._is_nested, self._audit = body.name, code.depth > 1, audit
        self._ambient = ambient.Ambient(body, snapshot, _trace.outside)
        self._snapshot: Snapshot | None = snapshot
        # What the body itself assigns is its state, and runs on from call to call.
        self._state = set(map(reach.place, written))
        self._assigned = [] if _trace.mark is None else _trace.mark.changes()
        self._stored = code.stored(snapshot)
        self._defaults = code.defaults(found, self._assigned, self._stored)
        self._arguments = [(path, id(value)) for path, value, _ in body.statics]
        self._turn: Turn = contextlib.nullcontext()
        self._fixed: list[Slot] = []
        self._restarts: list[Slot] = []
        self._seen: dict[Any, Slot] = {}
        self._overridden: dict[Any, tuple[Slot, Any]] = {}
        self._doubts: dict[Any, Slot] = {}
        self.holders: list[Any] = []
        self._peers = _trace.calls
        _trace.traced += 1
        self._peers.append(weakref.ref(self))

        # What a trial leaves behind, such as a built layer, is no doing of the traced code's.
        undone = {reach.place(slot) for slot in written if reach.holds(*slot)}
        for slot in self._assigned:
            if reach.place(slot) in undone and not self._defaults.get(reach.place(slot)):
                self._warn(
                    f"changes {reach.label(slot)}, and so does the compiled function before "
                    "it, but only while it is traced. Make that change in a wrapped function, or "
                    "outside the step."
                )
        if draws and code.called("seed", "manual_seed", "set_seed"):
            self._warn(
                "draws random numbers, and the compiled function sets a seed before it. That "
                "happens only while it is traced. Set the seed inside the body, or between steps."
            )

    def scope(self, is_run: bool) -> contextlib.AbstractContextManager[object] | None:
        """The block for a run or a derivative, if it needs one."""
        if self._snapshot is not None:
            if self._peers is _trace.calls and (_trace.depth or frames.is_tracing()):
                return None
            # The compiler did not say when its trace ended, but it must have by now.
            _settle(self._peers, None)
        if self._refusal is not None:
            raise RuntimeError(self._refusal)
        context, watch, self.lull = self._ambient.context(), None, None
        if is_run:
            self._ambient.check_settings()
            watch = self._audit and self._audit.watch()
        if context or watch or self._fixed or self._overridden or self._restarts:
            return self._block(is_run, context, watch)
        if is_run and (busy := self._ambient.busy_threads()) is not None:
            flags, runs = self._audit.lull() if self._audit else (None, itertools.repeat(None))
            self.lull = Lull(busy, flags, runs)
        return None

    @contextlib.contextmanager
    def _block(self, is_run: bool, context: Any, watch: Any) -> Iterator[None]:
        idle = contextlib.nullcontext()
        with context or idle:
            reach.assign(self._restarts if is_run else ())
            slots = [*self._fixed]
            for place, (slot, left) in list(self._overridden.items()):
                if reach.get(*slot[:2]) is left:
                    slots.append(slot)
                else:
                    self._overridden.pop(place, None)
            for place, slot in list(self._doubts.items()):
                now = reach.get(*slot[:2])
                if now is not slot[2] and not (
                    reach.is_option(now) and reach.is_option(slot[2]) and now == slot[2]
                ):
                    self._doubts.pop(place, None)
                    self._warn(
                        f"keeps the value that the compiled function gave to {reach.label(slot)}, "
                        "which has changed since. If that was a default, set it before the step."
                    )
            with (
                reach.swapped(slots, self._turn) if slots else idle,
                self._ambient.local_data(),
                watch or idle,
            ):
                yield

    def _warn(self, message: str) -> None:
        warnings.warn(f"{self._name} {message}", RuntimeWarning, stacklevel=1)

    def _fix(
        self,
        assigned: dict[Any, Slot],
        defaults: dict[Any, bool],
        state: set[Any],
        rewound: set[int],
        has_just_ended: bool,
    ) -> None:
        assert self._snapshot is not None
        seen = {reach.place(slot): slot for slot in self._snapshot.slots()}
        whole = {id(x) for x in self._snapshot.objects}
        for place, (holder, key, _) in assigned.items():
            if place not in seen and id(holder) in whole:
                seen[place] = holder, key, reach.UNSET
        edited = []
        for place, slot in seen.items():
            if place in state:
                continue
            if issubclass(type(slot[0]), contents.Glimpse):
                if place in assigned and place[0] not in rewound:
                    edited.append(slot[0])
            elif place in self._stored or (place in assigned and not defaults.get(place)):
                self._fixed.append(slot)
                if place in defaults and place not in self._stored:
                    self._doubts[place] = slot
            elif reach.is_option(slot[2]):
                self._seen[place] = slot
        if edited:
            self._report(edited, has_just_ended)
        local = (s[0] for s in (*self._seen.values(), *self._doubts.values()) if _is_local(s))
        self.holders = list({id(x): x for x in map(contents.subject_of, local)}.values())
        self._snapshot, self._assigned, self._rewound = None, [], set()

    def _report(self, edited: list[contents.Glimpse], is_certain: bool) -> None:
        """If the trace ended unannounced, the edit may have come after it."""
        assert self._snapshot is not None
        names = ", ".join(frames.name_in(self._snapshot, x.subject) for x in edited[:3])
        message = (
            f"can read a large array, a weight or an object ({names}) that the compiled function "
            "edits in place after the call, and would see the last values. Make a new one for "
            "each call, or pass the values as arguments."
        )
        # A NumPy array may be a log that the body never reads.
        if is_certain and not all(contents.is_numpys(x.subject) for x in edited):
            self._refusal = f"{self._name} {message}"
        else:
            self._warn(message)

    def _restart(self, path: str, argument: object, state: set[Any]) -> None:
        """Has each step find an argument that the traced program makes as it was made."""
        found = Snapshot([argument], reach.QUICK)
        inside = *found.objects, *(x for x, _ in contents.of_containers(found.leaves))
        holders = {id(contents.subject_of(x)): x for x in inside}
        places = ((holders[address], key) for address, key in state if address in holders)
        changed = [(holder, key, reach.get(holder, key)) for holder, key in places]
        if changed and self._is_nested:
            self._warn(
                f"changes {path}, which the compiled function makes. From inside a loop or an "
                "inner compiled function, those changes last from step to step. Pass and return "
                "what changes as arrays."
            )
        else:
            self._restarts += changed

    def _override(self, changed: Sequence[Slot]) -> None:
        """What another trace has left behind is no change between steps."""
        for holder, key, _ in changed:
            place, left = reach.place((holder, key, None)), reach.get(holder, key)
            if place in self._seen:
                self._overridden[place], self.lull = (self._seen[place], left), None
            if place in self._doubts:
                self._doubts[place] = holder, key, left


def _is_local(slot: Slot) -> bool:
    """Whether a holder may be walked as a whole, which a module's globals may not."""
    return not isinstance(slot[0], dict) or "__builtins__" not in slot[0]


def _settle(calls: list[weakref.ref[Moment]], mark: Snapshot | None) -> None:
    """Fixes what has changed since the trace began, or since one of its calls."""
    with _settling:
        moments = [m for call in calls if (m := call()) is not None and m._snapshot is not None]
        calls.clear()
        left = [] if mark is None else mark.changes()
        assigned = {reach.place(slot): slot for slot in left}
        defaults = {place: flag for m in moments for place, flag in m._defaults.items()}
        for moment in moments:
            assert moment._snapshot is not None
            assigned.update((reach.place(slot), slot) for slot in moment._assigned)
            for slot in moment._snapshot.changes():
                assigned[reach.place(slot)] = slot
                if reach.place(slot) in defaults:
                    del defaults[reach.place(slot)]
        for earlier in _alive(_settled) if left else ():
            earlier._override(left)
        state, turn = set().union(*(m._state for m in moments)), threading.RLock()
        made = _made_by_trace(moments) if state else {}
        for moment in moments:
            for path, address in moment._arguments:
                if address in made:
                    moment._restart(path, made.pop(address), state)
        rewound = set().union(*(m._rewound for m in moments))
        for moment in moments:
            moment._turn = turn
            moment._fix(assigned, defaults, state, rewound, mark is not None)
            _settled[id(moment)] = moment


def _made_by_trace(moments: Sequence[Moment]) -> dict[int, Any]:
    """By `id`, the calls' arguments that nothing refers to but the calls and their snapshots."""
    ours = collections.Counter(address for m in moments for _, address in m._arguments)
    found: dict[int, Any] = {}
    for snapshot in filter(None, (moment._snapshot for moment in moments)):
        found.update((id(x), x) for x in snapshot.objects if id(x) in ours)
        ours.update(
            filter(found.__contains__, map(id, gc.get_referents(snapshot, snapshot.objects)))
        )
    ours.update(id(root) for m in moments if m._audit for root in m._audit.roots)
    # The trials' tracebacks refer to them too.
    gc.collect(1)
    # Here `found` refers to each, and so does the argument of `getrefcount`.
    return {key: found[key] for key in found if sys.getrefcount(found[key]) - 2 == ours[key]}
