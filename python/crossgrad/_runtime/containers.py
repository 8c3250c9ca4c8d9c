"""Takes apart the containers other than plain tuples, lists and dicts, for the runtime."""

from __future__ import annotations

import collections
import copy
import dataclasses
import functools
import operator
import sys
import types
import weakref
from collections.abc import Callable, MutableMapping, Sequence
from typing import Any, TypeAlias

from .. import _core
from .._protocol import Container
from . import registry
from .spelling import is_machinery

_SEARCHED = 256
_SHARED: weakref.WeakSet[type] = weakref.WeakSet()
"""Asking a framework takes the value apart, which each call would then do twice."""

# The children, how each is reached (as in `.name` or `["key"]`), and how to rebuild.
Split: TypeAlias = tuple[Sequence[Any], Sequence[str], Callable[[list[Any]], Any]]


def split(value: Any) -> Split | None:
    if _is_keras_variable(value):
        # It stands for its backend's array.
        return [value.value], [""], operator.itemgetter(0)
    found = take_apart(value)
    if found is None or not _is_shared(value):
        return found
    return *found[:2], functools.partial(_announce, type(value), found[2])


def _is_keras_variable(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("keras"), "Variable", ()))


def _is_shared(value: object) -> bool:
    """Whether a library or a user has registered its class with a framework, as a tree."""
    if (cls := type(value)) in _SHARED:
        return True
    if not is_machinery({"__name__": cls.__module__}) and _registered(value) is not None:
        _SHARED.add(cls)
    return cls in _SHARED


def _announce(cls: type, rebuild: Callable[[list[Any]], Any], children: list[Any]) -> Any:
    rebuilt = rebuild(children)
    for framework in registry.loaded() if type(rebuilt) is cls else ():
        framework.adapter.arrays._meet(rebuilt, children)
    return rebuilt


def take_apart(value: Any) -> Split | None:
    cls = type(value)
    if isinstance(value, tuple) and hasattr(cls, "_fields") and hasattr(cls, "_make"):
        return tuple(value), [f".{name}" for name in cls._fields], cls._make
    if isinstance(value, dict | collections.UserDict):
        return _split_dict(value)
    if dataclasses.is_dataclass(cls):
        return _split_dataclass(value)
    if cls is types.SimpleNamespace:
        names = list(vars(value))
        rebuild = functools.partial(_construct, lambda fields: cls(**fields), names)
        return list(vars(value).values()), [f".{name}" for name in names], rebuild
    if isinstance(value, collections.UserString):
        # It is a sequence of its own kind, which a framework would open without end.
        return None
    if (registered := _registered(value)) is not None:
        return list(registered[0]), (), registered[1]
    if isinstance(value, tuple | list):
        return list(value), (), cls
    return None


def _split_dict(value: MutableMapping[Any, Any]) -> Split:
    keys = list(value)
    labels = [f'["{key}"]' if isinstance(key, str) else f"[{key!r}]" for key in keys]
    try:
        # A copy keeps what else the subclass holds, such as a default factory.
        blank = copy.copy(value)
        for key in keys:
            blank[key] = None
    except TypeError:
        return list(value.values()), labels, functools.partial(_construct, type(value), keys)
    return list(value.values()), labels, functools.partial(_refill, blank, keys)


def _construct(cls: Any, keys: list[Any], children: list[Any]) -> Any:
    return cls(dict(zip(keys, children, strict=True)))


def _refill(blank: MutableMapping[Any, Any], keys: list[Any], children: list[Any]) -> Any:
    rebuilt = copy.copy(blank)
    for key, child in zip(keys, children, strict=True):
        rebuilt[key] = child
    return rebuilt


def _split_dataclass(value: Any) -> Split:
    fields = (field.name for field in dataclasses.fields(value) if hasattr(value, field.name))
    # Attributes that `__post_init__` added come along, since it does not run again.
    entries = {name: getattr(value, name) for name in (*fields, *getattr(value, "__dict__", ()))}
    static: dict[str, Any] = {}
    if (registered := _registered(value)) is not None:
        shown = collections.Counter(map(id, registered[0]))
        # The arrays that a registration leaves out are static data, and stay as they are.
        static = {n: x for n, x in entries.items() if id(x) not in shown and holds_arrays(x)}
        among = collections.Counter(id(x) for n, x in entries.items() if n not in static)
        if any(among[id(x)] != shown[id(x)] for x in registered[0] if holds_arrays(x)):
            return list(registered[0]), (), registered[1]
    # Unlike the registration, this runs no constructor on another framework's arrays.
    names = [name for name in entries if name not in static]
    rebuild = functools.partial(_assign, type(value), static, names)
    return [entries[name] for name in names], [f".{name}" for name in names], rebuild


def holds_arrays(value: object, searched: int = _SEARCHED) -> bool:
    return any(map(_core.framework_of, _core.Snapshot([value], searched).leaves))


def _registered(value: object) -> Container | None:
    splits = (framework.adapter.arrays.split(value) for framework in registry.loaded())
    return next(filter(None, splits), None)


def _assign(cls: type, static: dict[str, Any], names: list[str], children: list[Any]) -> Any:
    rebuilt: Any = object.__new__(cls)
    for name, child in (*static.items(), *zip(names, children, strict=True)):
        object.__setattr__(rebuilt, name, child)
    return rebuilt
