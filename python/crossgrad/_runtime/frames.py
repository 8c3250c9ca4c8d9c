"""What the traced code that leads to a call has done, as far as its frames show.

Python reports no assignment, and one that leaves a value as it was escapes any comparison.
"""

from __future__ import annotations

import collections
import dis
import inspect
import itertools
import math
import sys
import traceback
import types
from typing import Any

from .._core import Snapshot
from . import reach
from .reach import Reach, Slot
from .spelling import defaults_in, is_users, names_in, steps_of

_LOADS = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_NAME")
_MODE_FLAGS = ("training", "deterministic", "use_running_average")
_tracers: list[str] = []


def note_tracer(name: str) -> None:
    """Names the function in which a source's compiler runs the code that it traces."""
    _tracers.append(name)


def is_tracing() -> bool:
    return any(_is_tracer(frame) for frame, _ in traceback.walk_stack(sys._getframe()))


def _is_tracer(frame: types.FrameType) -> bool:
    return frame.f_code.co_name.startswith(tuple(_tracers)) and not is_users(frame.f_globals)


def traces(is_beginning: bool = False) -> list[list[types.FrameType]]:
    """The user's frames in each trace on the stack. One that is beginning has none yet."""
    found, frames, is_inside = [], [], is_beginning
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if is_users(frame.f_globals):
            frames.append(frame)
        elif (frames or is_inside) and _is_tracer(frame):
            found.append(frames)
            frames, is_inside = [], False
    return found


class TracedCode:
    """Holds the frames, and so must not outlive the call. `depth` counts the traces around it."""

    def __init__(self) -> None:
        around = traces()
        self.depth = len(around)
        self._frames = [frame for frames in around for frame in frames]
        self._receivers: dict[str, list[object]] = collections.defaultdict(list)
        self._stores: set[tuple[int, Any]] = set()
        """The `id` of a holder and a key, or that of a closure variable's value and its name."""
        for frame in self._frames:
            self._read(frame)

    def called(self, *methods: str) -> list[object]:
        """The objects on which it has called these methods. `None` is one that is not known."""
        return [receiver for method in methods for receiver in self._receivers[method]]

    def stored(self, snapshot: Snapshot) -> set[Any]:
        """The places that it assigns on every path, whatever they held."""
        models = self.called("train", "eval")
        if not models and not self._stores:
            return set()
        is_known = all(model is not None for model in models)
        switched = set(map(id, (Snapshot(models, reach.FULL) if is_known else snapshot).objects))
        variables = _variables(snapshot)
        return {
            reach.place((holder, key, value))
            for holder, key, value in snapshot.slots()
            if (id(holder) in switched and key in _MODE_FLAGS)
            or (id(holder), key) in self._stores
            or (id(holder) in variables and (id(value), variables[id(holder)]) in self._stores)
        }

    def defaults(self, found: Reach, assigned: list[Slot], stored: set[Any]) -> dict[Any, bool]:
        """The other places that it has set and were unset, and whether it is seen to test that."""
        unset = {reach.place(s): s for s in assigned if s[2] is None or s[2] is reach.UNSET}
        if not (places := unset.keys() - stored):
            return {}
        variables, tested = _variables(found.snapshot), set().union(*map(defaults_in, self._codes))
        slots = (unset[place] for place in places - set(map(reach.place, found.unnamed())))
        return {reach.place(s): variables.get(id(s[0]), s[1]) in tested for s in slots}

    @property
    def _codes(self) -> list[types.CodeType]:
        """The frames' code, and any of the user's that it may call."""
        names = frozenset().union(*(names_in(frame.f_code) for frame in self._frames))
        roots = [x for frame in self._frames for x in frame.f_locals.values()]
        roots += [frame.f_globals.get(name) for frame in self._frames for name in names]
        return [*(frame.f_code for frame in self._frames), *Reach(roots, names).codes]

    def _read(self, frame: types.FrameType) -> None:
        steps = [step for step in steps_of(frame.f_code) if step.offset < frame.f_lasti]
        bindings = _last_bindings(steps)
        scope = collections.ChainMap(dict(frame.f_locals), frame.f_globals)
        value: Any = None
        item: tuple[Any, Any] = None, None
        branch_ends, mentions = 0, collections.Counter[object]()
        for step in steps:
            kind, name = step.opname, step.argval
            owner, value, (container, key), item = value, None, item, (None, None)
            mentions[name if type(name) is str else None] += kind.startswith("LOAD")
            if kind.startswith(_LOADS):
                name = name[-1] if isinstance(name, tuple) else name
                value = None if step.offset < bindings.get(name, 0) else scope.get(name)
            elif kind in ("LOAD_ATTR", "LOAD_METHOD"):
                value = _attribute(owner, name)
                if kind == "LOAD_METHOD" or "self" in step.argrepr or callable(value):
                    self._receivers[name].append(owner)
            elif kind == "LOAD_CONST":
                item = (owner, name) if type(name) is str else item
            elif kind == "BINARY_SUBSCR" or (kind, step.argrepr) == ("BINARY_OP", "[]"):
                value = dict.get(container, key) if issubclass(type(container), dict) else None
            elif step.opcode in dis.hasjrel and name <= frame.f_lasti:
                branch_ends = max(branch_ends, name)
            elif kind.startswith("STORE") and step.offset >= branch_ends:
                places = {
                    "STORE_ATTR": [(owner, name), (_attribute(owner, "__dict__"), name)],
                    "STORE_SUBSCR": [(container, key)] * (container is not None),
                    "STORE_GLOBAL": [(frame.f_globals, name)],
                    "STORE_DEREF": [(scope.get(name), name)],
                }
                # What was read before may have gone into the value.
                if mentions[key] == 1 if kind == "STORE_SUBSCR" else not mentions[name]:
                    self._stores.update((id(x), k) for x, k in places.get(kind, ()))


def name_in(snapshot: Snapshot, value: object) -> str:
    """For a message, the variable, attribute or key that holds a value, or else its type."""
    variables = _variables(snapshot)
    names = (variables.get(id(holder), key) for holder, key, x in snapshot.slots() if x is value)
    return next(map(repr, names), f"a {type(value).__name__}")


def _variables(snapshot: Snapshot) -> dict[int, str]:
    """The names of the closures' cells, by `id`."""
    return {
        id(cell): name
        for function in snapshot.objects
        if type(function) is types.FunctionType
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ())
    }


def _last_bindings(steps: list[dis.Instruction]) -> dict[str, float]:
    """For each variable, the offset before which it held something else."""
    found: dict[str, float] = {}
    for last, step in itertools.pairwise(steps):
        if step.opname.startswith(("STORE_FAST", "STORE_DEREF")):
            for name in step.argval if isinstance(step.argval, tuple) else [step.argval]:
                found[name] = math.inf if last.opname == "FOR_ITER" else step.offset
    return found


def _attribute(owner: object, name: str) -> Any:
    """Without running any code of the owner's."""
    children = inspect.getattr_static(owner, "_modules", None)
    child = children.get(name) if isinstance(children, dict) else None
    found = inspect.getattr_static(owner, name, child)
    if type(found) in (types.GetSetDescriptorType, types.MemberDescriptorType):
        return reach.get(owner, name)
    return None if type(found) is property else found
