"""Whose code something is, and what that code spells out."""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
import re
import site
import sys
import types
from collections.abc import Iterator
from typing import Any

from . import registry

PACKAGE = __name__.partition(".")[0]
STORE = "="
"""Is among the names of code that assigns to an item, an attribute or a global."""

_INSTALLED = (*site.getsitepackages(), site.getusersitepackages())
_ITEM_STORES = frozenset(dis.opmap.get(name) for name in ("STORE_SUBSCR", "STORE_SLICE"))
_UPDATES = frozenset(
    (step.opcode, step.arg)
    for sign in ("+", "-", "*", "/", "//", "%", "**", "@", "&", "|", "^", "<<", ">>")
    for step in dis.get_instructions(compile(f"a {sign}= b", "", "exec"))
    if step.opname == "BINARY_OP"
)
_WRITER = re.compile(r"[a-z]\w*_|__setitem__|out|inplace|fill|sort|put|copyto|at")
_STORES = _ITEM_STORES | {dis.opmap["STORE_ATTR"], dis.opmap["STORE_GLOBAL"]}


def is_machinery(namespace: dict[str, Any]) -> bool:
    package = str(namespace.get("__name__")).partition(".")[0]
    return package in sys.stdlib_module_names or package == PACKAGE or registry.is_known(package)


def is_users(namespace: dict[str, Any]) -> bool:
    return not is_machinery(namespace) and not str(namespace.get("__file__")).startswith(_INSTALLED)


def with_nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from with_nested(constant)


def global_names(code: types.CodeType) -> tuple[str, ...]:
    steps = (step for part in with_nested(code) for step in dis.get_instructions(part))
    return tuple({step.argval: None for step in steps if step.opname.endswith("_GLOBAL")})


@functools.lru_cache(maxsize=4096)
def names_in(code: types.CodeType) -> frozenset[str]:
    """The globals, attributes and keywords that some code spells out.

    If it also writes to something in place, each is there again with `=` after it.
    """
    found: set[str] = set()
    for part in with_nested(code):
        keywords = (k for c in part.co_consts if isinstance(c, tuple) for k in c if type(k) is str)
        found.update(part.co_names, keywords)
    if any(map(_WRITER.fullmatch, found)) or any(map(_assigns_in_place, with_nested(code))):
        found.update([f"{name}=" for name in found])
    if any(step in _STORES for part in with_nested(code) for step in part.co_code[::2]):
        found.add(STORE)
    return frozenset(found)


def _assigns_in_place(code: types.CodeType) -> bool:
    steps = zip(code.co_code[::2], code.co_code[1::2], strict=True)
    return any(step in _ITEM_STORES or (step, kind) in _UPDATES for step, kind in steps)


@functools.lru_cache(maxsize=256)
def of_operators(cls: Any) -> frozenset[str] | None:
    """What the special methods of a class spell. `None` unless all of the class is the user's."""
    homes = (getattr(sys.modules.get(b.__module__), "__dict__", {}) for b in cls.__mro__[:-1])
    if not cls.__dictoffset__ or not all(map(is_users, homes)):
        return None
    members = (item for base in cls.__mro__[:-1] for item in vars(base).items())
    special = (f for name, f in members if name.startswith("__") and not name.endswith("init__"))
    return frozenset().union(
        *(names_in(f.__code__) for f in special if type(f) is types.FunctionType)
    )


def receivers(methods: frozenset[str], frame: types.FrameType) -> list[object]:
    """The objects on which a frame has called these methods. `None` is one that is not known."""
    if methods.isdisjoint(frame.f_code.co_names):
        return []
    steps = [s for s in dis.get_instructions(frame.f_code) if s.opname != "EXTENDED_ARG"]
    rebound = {s.argval for last, s in itertools.pairwise(steps) if last.opname == "FOR_ITER"}
    scope = {**frame.f_globals, **frame.f_locals}
    found, value = [], None
    for step in (step for step in steps if step.offset < frame.f_lasti):
        if step.opname.startswith(("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_NAME")):
            name = step.argval[-1] if isinstance(step.argval, tuple) else step.argval
            value = None if name in rebound else scope.get(name)
        elif step.opname not in ("LOAD_ATTR", "LOAD_METHOD"):
            value = None
        elif step.argval in methods and _is_called(step, value):
            found.append(value)
        else:
            children = inspect.getattr_static(value, "_modules", None)
            child = children.get(step.argval) if isinstance(children, dict) else None
            value = inspect.getattr_static(value, step.argval, child)
            value = None if isinstance(value, property) else value
    return found


def _is_called(step: dis.Instruction, receiver: object) -> bool:
    is_method = step.opname == "LOAD_METHOD" or "self" in step.argrepr
    return is_method or isinstance(receiver, types.ModuleType)
