"""Extra runs of a body, which start from the state of the first and leave no trace."""

from __future__ import annotations

import array as typed
import collections
import contextlib
import functools
import gc
import random
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, TypeAlias

from .. import _core
from .._core import Body, Snapshot
from .._protocol import Array, FlatFunction, Target
from . import footprint, reach, registry
from .reach import Reach, Slot

RandomState: TypeAlias = dict[str, Any]
_CACHED = type(functools.cache(bool))
_LARGE, _HUGE = 1 << 20, 1 << 26
"""The bytes of a NumPy array that a second run does not copy, and that a trial does not."""
Restore: TypeAlias = Callable[[], object]
"""Puts back what an array or a generator held. It may return whether that had changed."""


def random_state() -> RandomState:
    """The state of every global generator that a body may draw from."""
    state: RandomState = {"": random.getstate()}
    for framework in registry.imported():
        state[framework.adapter.name] = framework.adapter.target.random_state()
    return state


def _set_random_state(state: RandomState) -> None:
    if "" in state:
        random.setstate(state[""])
    for framework in registry.loaded():
        if state.get(framework.adapter.name) is not None:
            framework.adapter.target.set_random_state(state[framework.adapter.name])


def target_of(value: object) -> Target | None:
    """The target that knows an array, or a framework's other object."""
    owner = _core.framework_of(value) or registry.owner_of(type(value))
    return owner and owner.adapter.target


def _save(value: Any) -> Restore | None:
    if type(value) is random.Random:
        return restorer(value.getstate, value.setstate)
    if type(value) is typed.array:
        fill = functools.partial(value.__setitem__, slice(None))
        return restorer(lambda: value[:], fill)
    if type(value) is threading.local:
        return attributes_restorer(value)
    if type(value) is _CACHED:
        return _cache_restorer(value)
    target = target_of(value)
    return None if target is None else target.save_state(value)


def restorer(read: Callable[[], Any], write: Callable[[Any], object]) -> Restore:
    """For state that can be read as a comparable value."""
    saved = read()

    def restore() -> bool:
        if differs := read() != saved:
            write(saved)
        return bool(differs)

    return restore


def _cache_restorer(cached: Any) -> Restore:
    """Forgets new entries alone, since an old one may be a model that has been trained."""
    tables = (x for x in reversed(gc.get_referents(cached)) if type(x) is dict)
    entries = next((x for x in tables if x is not vars(cached)), {})
    old = set(entries)

    def restore() -> None:
        for key in entries.keys() - old:
            del entries[key]

    return restore


def attributes_restorer(value: object) -> Restore:
    """For an object that the walk does not open."""
    saved = Snapshot([vars(value)], reach.QUICK)
    return lambda: bool(reach.assign(saved.changes()))


def _saved(values: Iterable[object]) -> list[tuple[Any, Restore]]:
    return [(value, restore) for value in values if (restore := _save(value)) is not None]


def _is_large(value: Any, limit: int) -> bool:
    """Whether this is a NumPy array that is more likely a data set than state."""
    owner = _core.framework_of(value)
    return owner is not None and owner.adapter.name == "numpy" and value.nbytes > limit


def has_huge_arrays(roots: Sequence[object]) -> bool:
    """Whether a trial would lock an array, and so could fail for that alone."""
    return any(_is_large(x, _HUGE) for x in Reach(roots).in_use().leaves)


def _locked(array: Array) -> Restore:
    # Only an array over NumPy's own memory can be made writable again.
    owner = array if array.base is None else array.base
    if not (array.flags.writeable and type(owner) is type(array) and owner.flags.owndata):
        return bool
    array.flags.writeable = False
    return lambda: array.setflags(write=True)


def _is_array(value: object) -> bool:
    return _core.framework_of(value) is not None


def _version(array: Array) -> object:
    target = target_of(array)
    return target and target.version(array)


class Ticket:
    """The state from which a run starts: its generators, and the Python objects in its reach."""

    def __init__(
        self, roots: Sequence[object], may_draw: bool = True, is_checkpoint: bool = True
    ) -> None:
        self.random = _shared(random_state()) if may_draw else {}
        self.snapshot: Snapshot | None = Snapshot(roots, reach.FULL)
        leaves = self.snapshot.leaves if may_draw else ()
        self.generators = _saved(x for x in leaves if not _is_array(x) and not callable(x))
        self._versions = [(x, _version(x)) for x in leaves if _is_array(x)]

    def note_end(self) -> None:
        """The arrays that the run has written itself may change again."""
        self._versions = [(x, version) for x, version in self._versions if _version(x) == version]

    def refuse_edits(self, name: str, roots: Sequence[object]) -> None:
        edited = {id(x) for x, version in self._versions if _version(x) != version}
        if edited and not edited.isdisjoint(map(id, Reach(roots).in_use().leaves)):
            raise RuntimeError(
                f"{name}: an array that the body closes over was changed in place between a "
                "checkpoint's first run and its backward pass. Change it after that pass."
            )

    def rewind(self) -> None:
        if self.snapshot is not None:
            reach.assign(self.snapshot.changes())
        for _, restore in self.generators:
            restore()
        _set_random_state(self.random)

    def settle(self) -> bool:
        """Called after the run, and tells whether it drew from a global generator.

        If not, a second run leaves those alone, since another thread may be drawing from them.
        """
        if self.random and random_state() == self.random:
            self.random = {}
        return bool(self.random)

    def is_current(self) -> bool:
        """Whether nothing has changed since, and no array that a run could write is in reach."""
        if self.snapshot is None or self.has_generators():
            return False
        return not any(map(_is_array, self.snapshot.leaves)) and not self.snapshot.changes()

    def has_generators(self) -> bool:
        return bool(self.random or self.generators)

    def forget_objects(self) -> None:
        """Keeps the generators alone, so that an old ticket does not hold what the body stored."""
        self.snapshot, self._versions = None, []


_latest: RandomState = {}


def _shared(state: RandomState) -> RandomState:
    """A long loop holds a ticket for each step, in which most generators have not moved."""
    for name, part in state.items():
        if part == (earlier := _latest.get(name)):
            state[name] = earlier
    _latest.update(state)
    return state


class Sandbox:
    """A block that starts from `ticket`, and whose effects on what `roots` lead to are undone.

    With `commit` they are undone only if the block raises. `large` says what becomes of large
    NumPy arrays, whose writes only a copy can undo.

    Attributes:
        undone: The slots that the block changed, as they were before.
        restored: The arrays and generators that it changed.
        has_stashed: Whether it put arrays into those slots.
        notes: What else the frameworks saw it do.
    """

    def __init__(
        self,
        ticket: Ticket | RandomState | None = None,
        commit: bool = False,
        roots: Sequence[object] = (),
        large: Literal["ignore", "lock", "copy"] = "ignore",
    ) -> None:
        self._ticket, self._commit, self._large = ticket, commit, large
        self.reach = Reach(roots)
        self.undone: list[Slot] = []
        self.restored: list[Any] = []
        self.has_stashed = False

    def __enter__(self) -> Sandbox:
        self._outside = random_state()
        leaves = self.reach.snapshot.leaves
        self._saved = _saved(x for x in leaves if not _is_large(x, _LARGE))
        if self._large != "ignore" and any(_is_large(x, _LARGE) for x in leaves):
            large = (x for x in self.reach.in_use().leaves if _is_large(x, _LARGE))
            # A view can be made writable again only after its base.
            for array in sorted(large, key=lambda array: array.base is not None):
                is_locked = self._large == "lock" and _is_large(array, _HUGE)
                self._saved += [(array, _locked(array))] if is_locked else _saved([array])
        dicts = (x for x in self.reach.snapshot.objects if issubclass(type(x), dict))
        self._orders = [(x, _keys(x)) for x in dicts if dict.__len__(x) > 1]
        with contextlib.ExitStack() as stack:
            stack.push(self._undo)
            if isinstance(self._ticket, Ticket):
                self._ticket.rewind()
            else:
                _set_random_state(self._ticket or {})
            self._start = random_state() if self._ticket else self._outside
            self.notes = stack.enter_context(footprint.taking_notes())
            for framework in registry.loaded():
                stack.enter_context(framework.adapter.target.journal(self._commit))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        self._stack.__exit__(*error)

    def _undo(self, error_type: object, *_: object) -> None:
        if self._commit and error_type is None:
            return
        is_idle = isinstance(self._ticket, Ticket) and not (self._ticket.random or self.notes.draws)
        self.notes.draws = self.drew()
        try:
            self.restored = [value for value, restore in self._saved if restore()]
        finally:
            self._saved = []
            changes = self.reach.snapshot.changes()
            self.undone = [slot for slot in changes if not _is_bookkeeping(slot)]
            self.has_stashed = any(map(_arrays_in, self.undone))
            reach.assign(_unless_built(self.undone))
            for holder, keys in self._orders:
                _reorder(holder, keys)
            if not is_idle:
                _set_random_state(self._outside)

    def drew(self) -> bool:
        """Whether the block has drawn from a global generator so far."""
        now = random_state()
        return self.notes.draws or any(now[name] != state for name, state in self._start.items())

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
    return Sandbox(ticket, False, roots, "copy" if found and found.writes_arrays else "ignore")


def _is_bookkeeping(slot: Slot) -> bool:
    """Imports stay, as does what Python notes on classes and functions, such as `__slotnames__`."""
    holder, key, _ = slot
    is_special = isinstance(key, str) and key.startswith("__") and key.endswith("__")
    # A weak reference's callback expects to find its entry.
    is_watched = type(now := reach.get(holder, key)) is weakref.ref and now.__callback__ is not None
    return (is_special and key != "__class__") or holder is sys.modules or is_watched


def _keys(holder: dict[Any, Any]) -> list[Any]:
    base = collections.OrderedDict if isinstance(holder, collections.OrderedDict) else dict
    return list(base.keys(holder))


def _reorder(holder: dict[Any, Any], keys: list[Any]) -> None:
    if (now := _keys(holder)) != keys and set(now) == set(keys):
        for key in keys:
            reach.assign(reach.assign([(holder, key, reach.UNSET)]))


def _arrays_in(slot: Slot) -> list[Array]:
    return list(filter(_is_array, Snapshot([reach.get(*slot[:2])], reach.QUICK).leaves))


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
            reach.assign(slot for slot in before.changes() if not _is_bookkeeping(slot))
        return None


def check_rerun(body: Body, first: Sequence[Array], second: Sequence[Array], why: str) -> None:
    """Raises unless a second run, made because of `why`, gave the first one's outputs."""
    if not _core.same_values(first, second):
        raise RuntimeError(
            f"{body.name}: {why} needs a second run of the body, which gave another result than "
            "the first. Pass its random state and other changing state as arguments."
        )
