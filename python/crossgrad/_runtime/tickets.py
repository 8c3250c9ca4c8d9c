"""The state from which a run starts, so that a second run can start from it too."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from .. import _core
from .._core import Snapshot
from .._protocol import Array, Target
from . import reach, registry, restorers, setting_up
from .reach import Reach, Slot
from .restorers import LARGE, RandomState, is_array, is_large

_SMALL = 1 << 14
"""The bytes of an array whose contents a checkpoint keeps."""


class Ticket:
    """A run's generators, and the Python objects in its reach.

    A checkpoint's ticket follows code too, and watches arrays and the frameworks' settings. Others
    are made on every step and seldom used, so they do without.
    """

    def __init__(
        self, roots: Sequence[object], may_draw: bool = True, is_checkpoint: bool = True
    ) -> None:
        self.random = _shared(restorers.random_state()) if may_draw else {}
        self.reach = Reach(roots) if is_checkpoint else None
        snapshot = self.reach.snapshot if self.reach else Snapshot(roots, reach.FULL)
        self._snapshot: Snapshot | None = snapshot
        self._changes: list[Slot] = []
        """What is left of the snapshot once it is gone."""
        leaves = snapshot.leaves if may_draw else []
        self.generators = restorers.saved(x for x in leaves if not is_array(x) and not callable(x))
        self._arrays = [_Watched(x) for x in leaves if is_array(x)] if is_checkpoint else []
        targets = (f.adapter.target for f in registry.loaded()) if is_checkpoint else ()
        self._settings = [(target, target.settings()) for target in targets]
        self._thread = threading.get_ident()
        self.replaces_written = True
        """Whether a second run also gets copies of the arrays that the first has written."""

    def settle(self) -> bool:
        """Called after the run, and tells whether it drew from a global generator.

        If not, a second run leaves those alone, since another thread may be drawing from them.
        """
        if self.random and restorers.random_state() == self.random:
            self.random = {}
        return bool(self.random)

    def note_end(self) -> None:
        for watched in self._arrays:
            watched.is_written = watched.has_changed()

    def has_written(self) -> bool:
        return any(watched.is_written for watched in self._arrays)

    def has_generators(self) -> bool:
        return bool(self.random or self.generators)

    def is_undisturbed(self) -> bool:
        """Whether nothing in reach but generators has changed, in the run or since."""
        if self.reach is None or any(x.is_written or x.may_have_changed() for x in self._arrays):
            return False
        return not self.reach.snapshot.changes()

    def is_current(self) -> bool:
        """Whether a second run has nothing to rewind, and so nothing to undo."""
        if self.has_generators() or self._lapsed_settings() or not self.is_undisturbed():
            return False
        self.note_use()
        return True

    def refuse_edits(self, name: str, roots: Sequence[object]) -> None:
        """Raises if the run may need an edited array, of which there is no copy."""
        edited = {id(x.array) for x in self._arrays if not x.is_written and x.has_changed()}
        if not edited:
            return
        present = reach.assign(self._stand_ins())
        try:
            used = Reach(roots).in_use().leaves
        finally:
            reach.assign(present)
        if not edited.isdisjoint(map(id, used)):
            raise RuntimeError(
                f"{name}: an array that the body closes over was changed in place between a "
                "checkpoint's first run and its backward pass. Change it after that pass, or keep "
                "the first run with wrap(..., ordered=True)."
            )

    @contextlib.contextmanager
    def rewound(self) -> Iterator[None]:
        """A block that starts as the run did. Only the settings are put back at its end."""
        reach.assign(self._slots_to_rewind())
        reach.assign(self._stand_ins())
        for _, restore in self.generators:
            restore()
        restorers.set_random_state(self.random)
        with contextlib.ExitStack() as stack:
            for target, settings in self._lapsed_settings():
                stack.enter_context(target.under(settings))
            yield

    def note_use(self) -> None:
        """Lets go of large arrays, since a further pass seldom comes."""
        if self._snapshot and any(x.nbytes > LARGE for x in self._arrays):
            changes = self._slots_to_rewind()
            self.forget_objects()
            self._changes = changes

    def forget_objects(self) -> None:
        """Keeps the generators alone, so that an old ticket does not hold what the body stored."""
        self.reach = self._snapshot = None
        self._changes, self._arrays = [], []

    def _slots_to_rewind(self) -> list[Slot]:
        if self._snapshot is None:
            return self._changes
        changes = self._snapshot.changes()
        # Should a set-up have had a part in the result after all, the comparison of results tells.
        return setting_up.without_finished(changes, self.reach) if self.reach else changes

    def _lapsed_settings(self) -> list[tuple[Target, Any]]:
        # A compiler's own threads have no settings of the user's.
        own = self._settings if self._thread == threading.get_ident() else []
        return [(target, settings) for target, settings in own if target.settings() != settings]

    def _stand_ins(self) -> list[Slot]:
        """Slots with copies of the changed arrays, as they were.

        Rewinding their memory would not do, as the backward pass reads it after the second run.
        """
        changed = (x for x in self._arrays if self.replaces_written or not x.is_written)
        copies = {id(x.array): copy for x in changed if (copy := x.as_it_was()) is not None}
        slots: list[Slot] = []
        for holder, key, value in self._snapshot.slots() if copies and self._snapshot else ():
            if id(value) in copies:
                slots.append((holder, key, copies[id(value)]))
            elif key is None and type(holder) is list and any(id(x) in copies for x in value):
                slots.append((holder, key, [copies.get(id(x), x) for x in value]))
        return slots


class _Watched:
    """An array in a checkpoint's reach: its version, and its contents if it is small."""

    def __init__(self, array: Array) -> None:
        self.array, self.is_written = array, False
        owner: Any = _core.framework_of(array)
        self._is_mutable: bool = owner.mutable
        self._target: Target = owner.adapter.target
        self._version, self.nbytes, self._contents = self._target.version(array), 0, None
        self._clone: Array | None = None
        # Sparse and unbuilt arrays have no size or no layout.
        with contextlib.suppress(AttributeError, RuntimeError, TypeError, ValueError):
            self.nbytes = array.nbytes
            if not (self._is_mutable and self.nbytes <= _SMALL and _is_dense(array)):
                return
            if _is_on_host(array):
                self._contents = _core.read_bytes(array)
            elif self._version is not None and not self._target.is_trainable(array):
                # Only the version tells of an edit there, since reading would make the host wait.
                self._clone = self._target.clone(array)

    def has_changed(self) -> bool:
        if self._target.version(self.array) != self._version:
            return True
        return self._contents is not None and _core.read_bytes(self.array) != self._contents

    def may_have_changed(self) -> bool:
        """A version misses some writes, such as BatchNorm's, but those are to small arrays."""
        if self._contents is not None or (self._version is not None and self.nbytes > _SMALL):
            return self.has_changed()
        if self._is_mutable:
            return not is_large(self.array, LARGE)
        return self._target.outlives_trace(self.array) or bool(restorers.saved([self.array]))

    def as_it_was(self) -> Array | None:
        """A copy with the old contents, if they are known and have changed."""
        if (self._contents is None and self._clone is None) or not self.has_changed():
            return None
        if self._contents is None:
            return self._target.clone(self._clone)
        copy = self._target.clone(self.array)
        if copy.nbytes != self.nbytes:
            return None
        _core.write_bytes(copy, self._contents)
        return copy if _core.read_bytes(copy) == self._contents else None


def _is_dense(array: Array) -> bool:
    return bool(array.flags.c_contiguous if hasattr(array, "flags") else array.is_contiguous())


def _is_on_host(array: Array) -> bool:
    return str(getattr(array, "device", "cpu")) == "cpu"


_latest: RandomState = {}


def _shared(state: RandomState) -> RandomState:
    """A long loop holds a ticket for each step, in which most generators have not moved."""
    for name, part in state.items():
        if part == (earlier := _latest.get(name)):
            state[name] = earlier
    _latest.update(state)
    return state
