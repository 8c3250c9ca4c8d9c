"""The state of Mitsuba's scenes: its capture, and its return into them."""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

import drjit as dr

from ...._protocol import Array

LOCK = threading.RLock()
"""Held from a write to a scene until its last use: compiled programs run bodies side by side."""


def among(values: Iterable[object]) -> list[Any]:
    """Mitsuba's objects among the values, scenes first. A table stands for the object it lists."""
    mitsuba = sys.modules.get("mitsuba")
    if mitsuba is None or mitsuba.variant() is None:
        return []
    found = [
        next(iter(value.hierarchy), None) if isinstance(value, mitsuba.SceneParameters) else value
        for value in values
    ]
    objects = [value for value in found if isinstance(value, mitsuba.Object)]
    return sorted(objects, key=lambda value: not isinstance(value, mitsuba.Scene))


class SceneState:
    """What some of Mitsuba's objects hold now. Arrays are shared, and keep their graph nodes."""

    def __init__(self, roots: Sequence[Any]) -> None:
        # Tables of its own: the user's may be narrowed by `keep`, or have writes pending.
        self._tables: list[Any] = []
        for root in roots:
            if not any(root in table.hierarchy for table in self._tables):
                self._tables.append(sys.modules["mitsuba"].traverse(root))
        read_only = sys.modules["mitsuba"].ParamFlags.ReadOnly
        self._parameters = [
            (table, key)
            for table in self._tables
            for key in table.properties
            if not table.flags(key) & read_only
        ]
        # A plugin written in Python need not list what it reads.
        nodes = [node for table in self._tables for node in table.hierarchy]
        self._attributes = [(n, name) for n in nodes for name in getattr(n, "__dict__", ())]
        self.values = self.read()

    def read(self) -> list[Any]:
        with dr.resume_grad():
            parameters = [handle(table[key]) for table, key in self._parameters]
            return parameters + [handle(vars(n).get(name)) for n, name in self._attributes]

    def write(self, values: Sequence[Any]) -> None:
        """Makes the objects hold a result of `read`."""
        with LOCK, dr.resume_grad():
            for (node, name), value in zip(self._attributes, values[len(self._parameters) :]):
                if not is_same(vars(node).get(name), value):
                    vars(node)[name] = handle(value)
            # An update overwrites parameters that follow from others, as normals do from vertices.
            for _ in range(2):
                changed = set()
                for (table, key), value in zip(self._parameters, values):
                    table.update_candidates.clear()
                    if not is_same(table[key], value):
                        table[key] = value
                        changed.add(id(table))
                for table in self._tables:
                    if id(table) in changed:
                        table.update()

    def restore(self) -> bool:
        """Puts the values back, and says whether they had changed."""
        changed = not all(map(is_same, self.read(), self.values))
        if changed:
            self.write(self.values)
        return changed


class SavedScene(SceneState):
    """A state that stays comparable with the scene while others like it are restored."""

    _alive: ClassVar[weakref.WeakSet[SavedScene]] = weakref.WeakSet()

    def __init__(self, roots: Sequence[Any]) -> None:
        with LOCK:
            super().__init__(roots)
            self._alive.add(self)

    def restore(self) -> bool:
        with LOCK:
            if not super().restore():
                return False
            # A texture copies what it is given, and that copy now stands for the old value.
            for old, new in zip(self.values, self.read()):
                for state in () if is_same(old, new) else self._alive:
                    state.values = [new if _is_array(x, old) else x for x in state.values]
        return True


def _is_array(value: Any, array: Any) -> bool:
    return dr.is_jit_v(array) and type(value) is type(array) and is_same(value, array)


def with_flats(value: Any, change: Callable[[Array], Array]) -> Any:
    """A parameter's value with each of its flat JIT arrays changed."""
    cls = type(value)
    if _is_transform(value):
        changed = cls(value)
        changed.matrix = with_flats(value.matrix, change)
        changed.inverse_transpose = with_flats(value.inverse_transpose, change)
        return changed
    if not dr.is_jit_v(cls):
        return value
    if dr.is_tensor_v(cls):
        return cls(change(value.array), value.shape)
    if dr.depth_v(cls) == 1:
        return change(cls(value))
    changed = cls(value)
    for position, part in enumerate(value):
        changed[position] = with_flats(part, change)
    return changed


def flats(values: Iterable[Any]) -> list[Array]:
    found: list[Array] = []

    def note(flat: Array) -> Array:
        found.append(flat)
        return flat

    for value in values:
        with_flats(value, note)
    return found


def _is_transform(value: Any) -> bool:
    return hasattr(type(value), "inverse_transpose")


def handle(value: Any) -> Any:
    """The same value, safe from an assignment to the parameter."""
    return type(value)(value) if isinstance(value, dr.ArrayBase) or _is_transform(value) else value


def _identity(value: Any) -> object:
    if _is_transform(value):
        return _identity(value.matrix)
    if not isinstance(value, dr.ArrayBase):
        return value if isinstance(value, int | float | str) else id(value)
    if dr.is_tensor_v(value):
        return value.shape, _identity(value.array)
    if dr.is_jit_v(value) and dr.depth_v(value) == 1:
        return value.index, value.index_ad
    return [_identity(part) for part in value]


def is_same(first: Any, second: Any) -> bool:
    return _identity(first) == _identity(second)
