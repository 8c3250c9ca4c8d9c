"""Makes slots of what the walk cannot open: arrays, caches, context variables and the like."""

from __future__ import annotations

import contextvars
import functools
import gc
import itertools
import threading
import types
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from .. import _core
from .spelling import is_users

Namespace: TypeAlias = tuple[object, list[str] | None]

LARGEST_OPTION, LARGEST_ARGUMENT = 1 << 12, 1 << 20
"""The bytes of an array that counts as a value: anywhere in reach, and as an argument itself."""
_GLIMPSED, _BYTES_PER_ENTRY = 61, 256
CACHED = type(functools.cache(bool))

SETTINGS: list[Namespace] = []
"""Of the whole process."""


class Contents:
    """Its attribute `value` is what `subject` holds."""

    def __init__(self, subject: Any) -> None:
        self.subject = subject


class _Memory(Contents):
    @property
    def value(self) -> bytes | None:
        return _core.read_bytes(self.subject)

    @value.setter
    def value(self, memory: bytes | None) -> None:
        if memory is not None:
            _core.write_bytes(self.subject, memory)


class Glimpse(Contents):
    """A few entries of a large NumPy array. They show most edits, and cannot undo one."""

    @property
    def value(self) -> object:
        return self.subject.flat[:: self.subject.size // _GLIMPSED | 1].tobytes()


class _Entries(Contents):
    """Of a NumPy array of objects. A snapshot wants the same tuple until an entry changes."""

    _addresses = b""
    _entries: tuple[object, ...] = ()

    @property
    def value(self) -> tuple[object, ...]:
        if (addresses := self.subject.tobytes()) != self._addresses:
            self._addresses, self._entries = addresses, tuple(self.subject.flat)
        return self._entries

    @value.setter
    def value(self, entries: tuple[object, ...]) -> None:
        import numpy as np

        self.subject[...] = np.fromiter(entries, object).reshape(self.subject.shape)
        self._addresses, self._entries = self.subject.tobytes(), entries


class _Binding(Contents):
    """Of a context variable, in the running thread's context."""

    def __init__(self, subject: Any) -> None:
        super().__init__(subject)
        self._unset: dict[int, contextvars.Token[Any]] = {}

    @property
    def value(self) -> object:
        try:
            return self.subject.get()
        except LookupError:
            raise AttributeError("value") from None

    @value.setter
    def value(self, value: object) -> None:
        if (token := self.subject.set(value)).old_value is token.MISSING:
            self._unset[threading.get_ident()] = token

    @value.deleter
    def value(self) -> None:
        # Only the one who has set a variable can unset it.
        if (token := self._unset.pop(threading.get_ident(), None)) is not None:
            self.subject.reset(token)


class _Setting(Contents):
    def __init__(self, read: Callable[[], object], write: Callable[[Any], object]) -> None:
        super().__init__(read)
        self._write = write

    value = property(lambda self: self.subject(), lambda self, value: self._write(value))


def note_setting(read: Callable[[], object], write: Callable[[Any], object]) -> None:
    """Has each traced call see the value that a framework's global setting had at that call."""
    SETTINGS.append((_Setting(read, write), ["value"]))


class _Results(Contents):
    """Of a cached function. It only leads on to them."""

    def __init__(self, subject: Any) -> None:
        super().__init__(subject)
        table, parts = table_of(subject), gc.get_referents(subject)
        # A bounded cache keeps its results in a list of its own, each after its key.
        keys = set(map(id, table))
        self.value = (*table.values(), *(b for a, b in itertools.pairwise(parts) if id(a) in keys))


def is_users_cache(leaf: Any) -> bool:
    function = getattr(leaf, "__wrapped__", None) if type(leaf) is CACHED else None
    return type(function) is types.FunctionType and is_users(function.__globals__)


def table_of(cached: Any) -> dict[Any, Any]:
    tables = (x for x in reversed(gc.get_referents(cached)) if type(x) is dict)
    return next((x for x in tables if x is not vars(cached)), {})


def subject_of(holder: Any) -> Any:
    return holder.subject if issubclass(type(holder), Contents) else holder


def of_containers(leaves: Iterable[Any], largest: float = LARGEST_OPTION) -> list[Namespace]:
    """For a snapshot, the leaves that hold other objects."""
    found: list[Namespace] = []
    for leaf in leaves:
        if type(leaf) is contextvars.ContextVar:
            found.append((_Binding(leaf), ["value"]))
        elif issubclass(type(leaf), threading.local):
            found.append((vars(leaf), None))
        elif _holds_objects(leaf) and leaf.nbytes <= largest:
            found.append((_Entries(leaf), ["value"]))
        elif is_users_cache(leaf) and 0 < leaf.cache_info().currsize * _BYTES_PER_ENTRY <= largest:
            found.append((_Results(leaf), ["value"]))
    return found


def glimpses(leaves: Iterable[Any]) -> list[Namespace]:
    large = (x for x in leaves if is_numpys(x) and x.nbytes > LARGEST_OPTION)
    return [(Glimpse(x), ["value"]) for x in large if not x.dtype.hasobject]


def of_arrays(leaves: Iterable[Any], largest: int = LARGEST_OPTION) -> list[Namespace]:
    """For a snapshot, the arrays that could be options, and edited in place."""
    return [(_Memory(x), ["value"]) for x in leaves if _is_option(x, largest)]


def is_numpys(leaf: object) -> bool:
    return type(leaf).__name__ == "ndarray" and type(leaf).__module__ == "numpy"


def _holds_objects(leaf: Any) -> bool:
    return is_numpys(leaf) and leaf.dtype.kind == "O"


def _is_option(array: Any, largest: int) -> bool:
    owner = _core.framework_of(array)
    if not owner or not owner.mutable or owner.adapter.target.is_trainable(array):
        return False
    is_dense = str(getattr(array, "layout", "strided")).endswith("strided")
    is_small = is_dense and 0 < getattr(array, "nbytes", 0) <= largest
    return is_small and str(array.device) == "cpu" and not _holds_objects(array)
