"""What the traced code that leads to a call has done, as far as its frames show.

Python reports no assignment, and one that leaves a value as it was escapes any comparison.
"""

from __future__ import annotations

import collections
import dis
import functools
import inspect
import itertools
import math
import sys
import traceback
import types
from typing import Any

from . import reach
from .spelling import defaults_in, is_users, names_in, steps_of

_LOADS = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_NAME")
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
    """Holds the frames, and so must not outlive the call.

    Attributes:
        depth: How many traces enclose the call.
        receivers: For each method that was called, its objects. `None` is one that is not known.
        stores: The `id` and key of each place that was assigned, on every path and whatever it
            held. A closure's variable has the `id` of its value.
    """

    def __init__(self) -> None:
        around = traces()
        self.depth = len(around)
        self.receivers: dict[str, list[object]] = collections.defaultdict(list)
        self.stores: set[tuple[int, Any]] = set()
        self._frames = [frame for frames in around for frame in frames]
        for frame in self._frames:
            self._read(frame)

    def called(self, *methods: str) -> list[object]:
        return [receiver for method in methods for receiver in self.receivers[method]]

    def sets_default(self, name: object) -> bool:
        """Whether the code, or any that it may call, assigns this name only if it is unset."""
        return any(name in defaults_in(code) for code in self._codes)

    @functools.cached_property
    def _codes(self) -> list[types.CodeType]:
        names = frozenset().union(*(names_in(frame.f_code) for frame in self._frames))
        roots = [x for frame in self._frames for x in frame.f_locals.values()]
        roots += [frame.f_globals.get(name) for frame in self._frames for name in names]
        return [*(frame.f_code for frame in self._frames), *reach.Reach(roots, names).codes]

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
                    self.receivers[name].append(owner)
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
                    self.stores.update((id(x), k) for x, k in places.get(kind, ()))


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
