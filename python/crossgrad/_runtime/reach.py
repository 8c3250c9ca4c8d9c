"""What a body can reach: its closure, globals, attributes and arguments, and the code it may run.

The runtime walks objects, and asks here how each type is opened. The machinery of the standard
library and of the frameworks stays shut, and so do the globals of installed packages: they hold
registries and caches that must not be rewound.
"""

from __future__ import annotations

import argparse
import collections
import configparser
import contextlib
import dis
import functools
import inspect
import itertools
import math
import operator
import os
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from .._core import Body, Framework, Snapshot, framework_of
from . import contents, edits, registry
from .spelling import (
    PACKAGE,
    global_names,
    is_machinery,
    is_users,
    names_in,
    of_operators,
    with_nested,
)

UNSET: Any = object()
"""Stands for a key or an attribute that is not there."""

Slot: TypeAlias = tuple[Any, Any, Any]
"""A holder, a key and a value. The key `None` stands for all of a list, as a tuple."""

Turn: TypeAlias = contextlib.AbstractContextManager[object]
"""A lock. Swapped values stand in the user's own objects, so those who swap them take turns."""

FUNCTION = types.FunctionType
_type: Callable[[object], Any] = type
"""To mypy, a class is not hashable."""

QUICK, WIDE, FULL = 1 << 12, 1 << 15, 1 << 20
"""How many values a walk looks at: on every call, now and then, and where the body is traced."""

ENVIRONMENT: dict[Any, Any] = vars(os.environ).get("_data", {})
"""What `os.environ` reads."""

_MANY_LEAVES = 1 << 10
_RECORDS = (
    types.SimpleNamespace,
    argparse.Namespace,
    collections.UserDict,
    collections.UserList,
    collections.ChainMap,
    configparser.RawConfigParser,
    configparser.SectionProxy,
)
_LINKS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__self__", "__func__"),
    types.BuiltinMethodType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    weakref.WeakKeyDictionary: ("data",),
    weakref.WeakValueDictionary: ("data",),
}
_ASSIGNMENTS = frozenset(dis.opmap[name] for name in ("STORE_DEREF", "STORE_GLOBAL", "STORE_ATTR"))
_REFLECTION = frozenset(("getattr", "attrgetter", "vars", "__dict__", "asdict", "astuple"))
_ENTRY_POINTS = frozenset(("__call__", "__getattr__", "__getitem__", "forward", "call"))


class _Opening(NamedTuple):
    form: str
    assigned: tuple[str, ...] = ()
    links: tuple[str, ...] = ()
    shared: tuple[tuple[Any, list[str]], ...] = ()


def _data_of(owner: Any, names: Iterable[str]) -> list[str]:
    """Those of some names under which a class or a module of the user's holds data."""
    home = sys.modules.get(owner.__module__) if isinstance(owner, type) else owner
    members = vars(owner) if is_users(getattr(home, "__dict__", {})) else {}
    found = (name for name in names if name in members and not name.startswith(("__", "_abc")))
    return [n for n in found if not (_is_code(x := members[n]) or hasattr(type(x), "__get__"))]


def opening_of_type(cls: type) -> _Opening:
    if cls is types.CellType:
        return _Opening("object", ("cell_contents",))
    if cls in _LINKS:
        return _Opening("object", (), _LINKS[cls])
    if issubclass(cls, (type, types.ModuleType, *weakref.ProxyTypes)):
        return _Opening("class" if issubclass(cls, type) else "inert")
    if registry.package_of(cls) == PACKAGE or hasattr(cls, "_crossgrad_reaches"):
        return _Opening("leaf", (), getattr(cls, "_crossgrad_reaches", ()))
    if not _may_be_opened(cls):
        return _Opening("leaf", (), ("__wrapped__",) if "__call__" in dir(cls) else ())
    form = "object"
    if issubclass(cls, dict):
        form = "mapping"
    elif issubclass(cls, list | set | collections.deque | bytearray):
        form = "items"
    elif issubclass(cls, tuple | frozenset):
        form = "frozen"
    slots = (
        name
        for base in cls.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    )
    has_dict = cls.__dictoffset__ != 0 and cls is not collections.OrderedDict
    shared = ((base, names) for base in cls.__mro__ if (names := _data_of(base, vars(base))))
    return _Opening(form, tuple(slots), ("__dict__",) * has_dict, tuple(shared))


def _may_be_opened(cls: type) -> bool:
    # An iterator's position belongs with its threads and files, which cannot be rewound.
    if hasattr(cls, "__next__") or registry.classify(cls)[0] is not None:
        return False
    if issubclass(cls, threading.local):
        return False
    if registry.package_of(cls) in sys.stdlib_module_names:
        containers = (dict, list, set, tuple, frozenset, bytearray, collections.deque)
        return issubclass(cls, containers + _RECORDS)
    owner = registry.owner_of(cls)
    return owner is None or owner.adapter.target.holds_state(cls)


def opening_of_code(function: types.FunctionType) -> _Opening:
    if is_machinery(function.__globals__) and registry.package_of(function) != PACKAGE:
        return _Opening("object", (), ("__wrapped__",))
    names = global_names(function.__code__) if is_users(function.__globals__) else ()
    links = ("__closure__",) * bool(function.__code__.co_freevars)
    steps = (step for part in with_nested(function.__code__) for step in part.co_code[::2])
    form = "object" if _ASSIGNMENTS.isdisjoint(steps) else "assigning"
    modules = (x for x in map(function.__globals__.get, names) if type(x) is types.ModuleType)
    shared = (
        (vars(m), data) for m in modules if (data := _data_of(m, names_in(function.__code__)))
    )
    links += ("__defaults__", "__kwdefaults__", "__dict__")
    return _Opening(form, names, links, tuple(shared))


class Reach:
    """All that `roots` lead to, also by way of classes and modules.

    Attributes:
        snapshot: The objects, as they are now.
        names: Every name in the code that they may run, outside the frameworks.
        users_names: Those in code that is not part of an installed package.
        codes: That code itself.
    """

    def __init__(self, roots: Iterable[object], names: Iterable[str] = ()) -> None:
        self.names = {*_ENTRY_POINTS, *names}
        self.users_names: set[str] = set()
        self.codes: list[types.CodeType] = []
        self._containers: dict[int, contents.Namespace] = {}
        self._roots = {id(root): root for root in roots}
        self._followed: set[int] = set()
        self._owners: list[tuple[Any, bool]] = []
        size = None
        while size != (size := (len(self._roots), self._namespaces(), len(self._containers))):
            self.snapshot = Snapshot(list(self._roots.values()), FULL, self._held(size[1]))
            objects = self.snapshot.objects
            self._follow([*filter(_is_code, objects), *set(map(type, objects))])
            for found in contents.of_containers(self.snapshot.leaves, math.inf):
                self._containers.setdefault(id(contents.subject_of(found[0])), found)

    def with_contents(self, arrays: Sequence[Any], tracing: Framework | None) -> Snapshot:
        """Another snapshot, which has the memory of `arrays` as slots, or a glimpse of it.

        While a source is `tracing`, it has all else that the traced code could edit too.
        """
        roots, small = list(self._roots.values()), contents.of_arrays(arrays)
        namespaces = [*self._held(self._namespaces()), *small]
        wanted = set(map(id, arrays)) - {id(contents.subject_of(x)) for x, _ in small}
        used = [x for x in self.in_use().leaves if id(x) in wanted or not framework_of(x)]
        namespaces += contents.glimpses(used)
        if tracing is not None:
            namespaces += [*contents.SETTINGS, *edits.slots_of(used, tracing)]
            roots += [ENVIRONMENT] * bool(self.users_names & {"environ", "getenv"})
        return Snapshot(roots, FULL, namespaces)

    def as_read(self, arrays: Sequence[Any]) -> Snapshot:
        """`in_use`, with the memory of `arrays` and the environment among its slots."""
        roots = [
            *self._roots.values(),
            *[ENVIRONMENT] * bool(self.users_names & {"environ", "getenv"}),
        ]
        memory = [
            *contents.of_arrays(arrays, contents.LARGEST_ARGUMENT),
            *contents.glimpses(arrays),
        ]
        return Snapshot(roots, FULL, [*self._held(self._namespaces()), *memory], self.unused())

    def in_use(self) -> Snapshot:
        """Another snapshot, without what only the unnamed attributes lead to."""
        roots, namespaces = list(self._roots.values()), self._held(self._namespaces())
        return Snapshot(roots, FULL, namespaces, shut) if (shut := self.unused()) else self.snapshot

    def unused(self) -> list[object]:
        """The values that unnamed attributes hold, and no others."""
        shut = {id(value): value for _, _, value in self.unnamed()}
        for _, key, value in self.snapshot.slots() if shut else ():
            if key in self.names or key == "cell_contents":
                shut.pop(id(value), None)
        return [value for address, value in shut.items() if address not in self._roots]

    def unnamed(self) -> Iterator[Slot]:
        """The attributes of the user's own objects that no code in reach spells."""
        for owner in self.snapshot.objects if self.names.isdisjoint(_REFLECTION) else ():
            if (names := of_operators(_type(owner))) is not None:
                members = vars(owner)
                for name in members.keys() - self.names - names:
                    yield members, name, members[name]

    def _namespaces(self) -> list[tuple[int, list[str] | None]]:
        return [
            (n, None if isinstance(owner, type) else sorted(self.names & vars(owner).keys()))
            for n, (owner, is_own) in enumerate(self._owners)
            if is_own
        ]

    def _held(self, namespaces: list[tuple[int, list[str] | None]]) -> list[tuple[Any, Any]]:
        owners = [(self._owners[n][0], names) for n, names in namespaces]
        held = [(owner if names is None else vars(owner), names) for owner, names in owners]
        return [*held, *self._containers.values()]

    def _follow(self, pending: list[Any]) -> None:
        """Follows code, and of classes and modules the members that some code names."""
        while pending:
            while pending:
                pending += self._enter(pending.pop())
            for owner, is_own in self._owners:
                members = vars(owner)
                for name in self.names.intersection(members):
                    member = _unbound(members[name])
                    if is_own:
                        self._roots[id(member)] = member
                    if _is_code(member) and id(member) not in self._followed:
                        pending.append(member)

    def _enter(self, code: Any) -> list[Any]:
        if id(code) in self._followed:
            return []
        self._followed.add(id(code))
        if isinstance(code, types.FunctionType):
            inner = [vars(code).get("__wrapped__")]
            if not is_machinery(code.__globals__):
                self.names |= (names := names_in(code.__code__))
                if is_users(code.__globals__):
                    self.users_names |= names
                    self.codes.append(code.__code__)
                inner += map(code.__globals__.get, names)
            return list(filter(_is_code, inner))
        is_class = isinstance(code, type)
        home = getattr(sys.modules.get(code.__module__) if is_class else code, "__dict__", {})
        if not is_machinery(home):
            self._owners.append((code, is_users(home)))
        return list(code.__bases__) if is_class else []


class Versions:
    """Numbers the states of some objects, for a compiler that would tell them apart by identity."""

    def __init__(self) -> None:
        self._known: collections.deque[tuple[Snapshot, list[int], int]] = collections.deque(
            maxlen=8
        )
        self._numbers = itertools.count(1)

    def of(self, values: Iterable[object]) -> int:
        """The same number as before, if these are the same objects and hold the same."""
        roots = [x for x in values if type(x) is FUNCTION or _is_opened(_type(x))]
        if not roots:
            return 0
        for snapshot, addresses, number in list(self._known):
            if addresses == list(map(id, roots)) and not snapshot.changes():
                return number
        snapshot = with_contents(roots, QUICK, glimpses=False)
        self._known.appendleft((snapshot, list(map(id, roots)), number := next(self._numbers)))
        return number


@functools.lru_cache(maxsize=256)
def _is_opened(cls: type) -> bool:
    return opening_of_type(cls).form not in ("leaf", "class", "inert")


def with_contents(
    roots: Sequence[object], budget: int, shut: Sequence[object] = (), glimpses: bool = True
) -> Snapshot:
    """A snapshot that has the contents of context variables and small arrays among its slots."""
    snapshot = Snapshot(roots, budget, [], shut)
    # So many arrays are a data set, of which only the nearest could be options.
    is_crowded = budget > QUICK and len(snapshot.leaves) > _MANY_LEAVES
    leaves = Snapshot(roots, QUICK).leaves if is_crowded else snapshot.leaves
    found = contents.glimpses(leaves if glimpses else ())
    found += contents.of_arrays(leaves) + contents.of_arrays(roots, contents.LARGEST_ARGUMENT)
    found += contents.of_containers(snapshot.leaves)
    found = list({id(contents.subject_of(entry[0])): entry for entry in found}.values())
    return Snapshot(roots, budget, found, shut) if found else snapshot


def spells(body: Body, names: frozenset[str]) -> bool:
    """Whether any code in the body's reach has one of these names in it."""
    lessons = body.lessons
    if (known := lessons.get(names)) is None:
        known = lessons[names] = not names.isdisjoint(Reach(body.roots).names)
    return bool(known)


def _is_code(value: object) -> bool:
    # Not `isinstance`, which would wake a lazy proxy by asking for its `__class__`.
    return issubclass(type(value), types.FunctionType | type | types.ModuleType)


def _unbound(member: Any) -> Any:
    if type(member) in (staticmethod, classmethod):
        return member.__func__
    return member.fget if type(member) is property else member


def get(holder: Any, key: Any) -> Any:
    if key is None and not isinstance(holder, dict):
        return tuple(holder)
    if isinstance(holder, dict):
        return dict.get(holder, key, UNSET)
    if isinstance(key, int):
        return holder[key]
    if isinstance(holder, type):
        return inspect.getattr_static(holder, key) if key in vars(holder) else UNSET
    try:
        return object.__getattribute__(holder, key)
    except (AttributeError, ValueError):
        return UNSET


def put(holder: Any, key: Any, value: Any) -> None:
    """Sets a slot as its built-in type would, past whatever a subclass does on assignment."""
    if isinstance(holder, dict):
        base: Any = collections.OrderedDict if isinstance(holder, collections.OrderedDict) else dict
        if value is not UNSET:
            base.__setitem__(holder, key, value)
        elif dict.__contains__(holder, key):
            base.__delitem__(holder, key)
    elif isinstance(key, int):
        list.__setitem__(holder, key, value)
    elif key is None:
        base = next(b for b in (list, set, bytearray, collections.deque) if isinstance(holder, b))
        base.clear(holder)
        (base.update if base is set else base.extend)(holder, value)
    else:
        base = type if isinstance(holder, type) else object
        if value is not UNSET:
            base.__setattr__(holder, key, value)
        elif get(holder, key) is not UNSET:
            base.__delattr__(holder, key)


def assign(slots: Iterable[Slot]) -> list[Slot]:
    """Sets these slots, and returns what they held."""
    before = []
    for holder, key, value in slots:
        before.append((holder, key, get(holder, key)))
        put(holder, key, value)
    return before[::-1]


@contextlib.contextmanager
def swapped(slots: Sequence[Slot], turn: Turn) -> Iterator[None]:
    """A block in which the slots hold these values. What the block assigns to them stays."""
    with turn:
        live = assign(slots)
        given = [get(holder, key) for holder, key, _ in live]
        try:
            yield
        finally:
            assign(slot for slot, value in zip(live, given) if holds(slot[0], slot[1], value))


def place(slot: Slot) -> tuple[int, Any]:
    return id(contents.subject_of(slot[0])), slot[1]


def is_option(value: object) -> bool:
    return value is None or issubclass(type(value), int | float | complex | str)


def label(slot: Slot) -> str:
    """For a message."""
    holder, key, _ = slot
    if isinstance(holder, contents.Contents):
        return "an array or a variable"
    return "a list" if key is None else "a variable" if key == "cell_contents" else repr(key)


def holds(holder: Any, key: Any, value: Any) -> bool:
    now = get(holder, key)
    if key is None and not isinstance(holder, dict):
        return len(now) == len(value) and all(map(operator.is_, now, value))
    return now is value or (type(now) is bytes and now == value)


def is_bookkeeping(slot: Slot) -> bool:
    """An import, or what Python notes on classes and functions, such as `__slotnames__`."""
    holder, key, _ = slot
    is_special = isinstance(key, str) and key.startswith("__") and key.endswith("__")
    # A weak reference's callback expects to find its entry.
    is_watched = type(now := get(holder, key)) is weakref.ref and now.__callback__ is not None
    return (is_special and key != "__class__") or holder is sys.modules or is_watched
