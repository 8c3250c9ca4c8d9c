"""All that a captured body has read on the host, and that its graphs would serve stale."""

from __future__ import annotations

import dataclasses
import types
from collections.abc import Sequence
from typing import Any

from ... import _core
from ..._core import Body
from ..._protocol.replay import Capturer, is_on_gpu
from .. import reach
from ..reach import Reach
from ..restorers import target_of


def roots_of(body: Body) -> list[object]:
    rules = getattr(body.target, "rules", {})
    return [*body.roots, *filter(None, rules.values())]


class Signature:
    """Its `weights` are the arrays on a GPU that the body can reach, and that are read in place."""

    def __init__(self, body: Body, kind: type[Capturer]) -> None:
        self._kind = kind
        self._given = body.settings, kind.settings()
        self._arguments = None if body.is_plain else _arguments_of(body)
        found = Reach(roots_of(body))
        arrays = [x for x in found.in_use().leaves if (by := _core.framework_of(x)) and by.mutable]
        self.weights = [*filter(is_on_gpu, arrays)]
        self._targets: dict[int, Any] = {id(x): target_of(x) for x in arrays}
        on_host = [x for x in arrays if not is_on_gpu(x)]
        if hasattr(body.function, "_crossgrad_stand_ins"):
            # A model's own parameters are not read: it is given others.
            on_host = [x for x in on_host if not self._targets[id(x)].is_trainable(x)]
        self._snapshot = found.as_read(on_host)
        self._unread = {reach.place(slot) for slot in found.unnamed()}
        self.on_host = on_host
        self._memory = self._memory_now()

    def serves(self, body: Body) -> bool:
        if (body.settings, self._kind.settings()) != self._given:
            return False
        if not _is_same(None if body.is_plain else _arguments_of(body), self._arguments, set()):
            return False
        for slot in self._snapshot.changes():
            if reach.place(slot) not in self._unread and not reach.is_bookkeeping(slot):
                return False
        return self._memory_now() == self._memory

    def versions(self, arrays: Sequence[Any]) -> list[object]:
        return [self._targets[id(x)].version(x) for x in arrays]

    def _memory_now(self) -> object:
        places = [self._targets[id(x)].memory_id(x) for x in self.weights]
        return places, [*map(self._kind.layout, self.weights)], self.versions(self.on_host)


def _arguments_of(body: Body) -> object:
    return body.arguments(range(len(body.paths())))


def _is_same(left: Any, right: Any, seen: set[tuple[int, int]]) -> bool:
    """By value, as far as a body could tell, and so not by `==`: `1` is not `1.0`."""
    if left is right or (id(left), id(right)) in seen:
        return True
    if (cls := type(left)) is not type(right) or _core.framework_of(left):
        return False
    if issubclass(cls, float | complex):
        return repr(left) == repr(right)
    if issubclass(cls, int | str | bytes | range | slice | frozenset | types.MethodType):
        return bool(left == right)
    if issubclass(cls, dict):
        parts = [[*x, *x.values()] for x in (left, right)]
    elif issubclass(cls, tuple | list):
        parts = [left, right]
    elif dataclasses.is_dataclass(cls):
        parts = [[getattr(x, f.name, None) for f in dataclasses.fields(cls)] for x in (left, right)]
    elif reach.opening_of_type(cls)[:3] == ("object", (), ("__dict__",)) and not callable(left):
        parts = [[], []]
    else:
        return cls.__hash__ is not None and (left == right) is True
    seen.add((id(left), id(right)))
    # An instance may have attributes beside its items or fields.
    parts = [[*part, getattr(x, "__dict__", None)] for part, x in zip(parts, (left, right))]
    return len(parts[0]) == len(parts[1]) and all(_is_same(a, b, seen) for a, b in zip(*parts))
