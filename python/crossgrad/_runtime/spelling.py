"""Whose code something is, and what that code spells out."""

from __future__ import annotations

import dis
import functools
import itertools
import re
import site
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

from . import registry

PACKAGE = __name__.partition(".")[0]
BRANCH, _STORE = "?", "="
"""Among the names of code that has a branch, and that assigns an item, attribute or global."""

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
_BRANCHES = frozenset(code for name, code in dis.opmap.items() if "JUMP" in name and "IF" in name)
_DRAWS = re.compile(r"rand|dropout|sample|normal|uniform|bernoulli|multinomial|shuffle|rng", re.I)
_WRITES = re.compile(r"[a-z]_$|^assign|^append$|^scatter|^fill$|^copyto$|^update$")
_TESTS = re.compile(r"CONTAINS_OP|IS_OP|.*_NONE|(NULL.* )?(get|getattr|hasattr|setdefault|not_)\b")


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
    steps = {step for part in with_nested(code) for step in part.co_code[::2]}
    cells = steps_of(code) if code.co_freevars and dis.opmap["STORE_DEREF"] in steps else ()
    if steps & _STORES or any(
        s.opname == "STORE_DEREF" and s.argval in code.co_freevars for s in cells
    ):
        found.add(_STORE)
    if not steps.isdisjoint(_BRANCHES):
        found.add(BRANCH)
    return frozenset(found)


def may_draw(names: Iterable[str]) -> bool:
    return any(map(_DRAWS.search, names))


def may_write(names: Iterable[str], users_names: Iterable[str]) -> bool:
    return _STORE in users_names or any(map(_WRITES.search, names))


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


@functools.lru_cache(maxsize=256)
def steps_of(code: types.CodeType) -> list[dis.Instruction]:
    """Without the `ag__.ld(...)` that AutoGraph puts around each variable."""
    steps: list[dis.Instruction] = []
    for step in dis.get_instructions(code):
        if step.opname == "CALL" and [s.argval for s in steps[-3:-1]] == ["ag__", "ld"]:
            del steps[-3:-1]
        elif step.opname not in ("EXTENDED_ARG", "PRECALL", "PUSH_NULL"):
            steps.append(step)
    return steps


@functools.lru_cache(maxsize=256)
def defaults_in(code: types.CodeType) -> frozenset[object]:
    """The keys, attributes and outer variables that some code asks to be unset, and assigns."""
    tested: set[tuple[object, str]] = set()
    stored: set[tuple[object, str]] = set()
    for steps in map(steps_of, with_nested(code)):
        padded = [*steps[:1] * 3, *steps]
        for n, step in enumerate(steps[:-1]):
            if type(name := step.argval) is not str or "FAST" in step.opname:
                continue
            following, near = steps[n + 1].opname, padded[n : n + 7]
            is_variable = step.opname.endswith(("DEREF", "GLOBAL"))
            if step.opname.startswith("STORE") or following == "STORE_SUBSCR":
                stored.add((None if is_variable else _last_name(steps[n - 1]), name))
            elif steps[n - 1].argval == "setdefault":
                stored.add((None, name))
                tested.add((None, name))
            elif following.startswith(("POP_JUMP", "JUMP_IF", "TO_BOOL", "COPY")) or any(
                _TESTS.match(s.opname) or _TESTS.match(s.argrepr) for s in near
            ):
                searched = (s for s, t in itertools.pairwise(near[3:]) if t.opname == "CONTAINS_OP")
                owners = [None] if is_variable else map(_last_name, (*near[1:3], *searched))
                tested.update((owner, name) for owner in owners)
    return frozenset(name for _, name in tested & stored)


def _last_name(step: dis.Instruction) -> str:
    return step.argrepr.rpartition(" ")[2]
