"""Finds the set-up that a body does once, behind a flag: `if not ready: ...; ready = True`.

What it does beyond the body's reach, such as making a folder or a thread, cannot be undone.
So its flag must stay set after a trial and in a second run, or it would all be done again.
"""

from __future__ import annotations

import ast
import functools
import inspect
import io
import re
import sys
import textwrap
import types
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from .._core import Snapshot
from . import reach, restorers
from .contents import CACHED
from .reach import Reach, Slot
from .spelling import is_users, may_draw, names_in

_EXITS = (ast.Return, ast.Yield, ast.YieldFrom, ast.Break, ast.Continue)
_TESTS = (ast.Compare, ast.UnaryOp, ast.BoolOp, ast.If, ast.IfExp, ast.While)
_LOOKUPS = ("hasattr", "getattr", "get")
_EDITS = re.compile("append|extend|add$|insert|pop|remove|discard|clear|update|setdefault")
_DESCRIPTIONS = ("shape", "dtype", "ndim", "device")


def without_finished(changed: list[Slot], found: Reach, has_drawn: bool = False) -> list[Slot]:
    """The slots to undo after a run that has changed no array.

    A set-up stays only as a whole. Each change must either be spelt in its block and leave a flag,
    text or a handle such as a file, or be spelt in code that the block cannot run.
    """
    if not any(type(old) is bool or old is None or old is reach.UNSET for _, _, old in changed):
        return changed
    functions = [x for x in found.snapshot.objects if type(x) is types.FunctionType]
    functions = [function for function in functions if is_users(function.__globals__)]
    codes = list({function.__code__ for function in functions})
    cells = {
        id(cell): name
        for function in functions
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        )
    }

    def name_of(slot: Slot) -> object:
        return cells.get(id(slot[0]), slot[1])

    for flag, block_names in (block for code in codes for block in _blocks_in(code)):
        values = [reach.get(*slot[:2]) for slot in changed if name_of(slot) == flag]
        # Elsewhere, the flag could tell the first run from the others.
        if not values or _count_tests(codes, flag, type(values[0]) is bool) != 1:
            continue
        names = _with_callees(block_names, codes)
        if has_drawn and (may_draw(names) or any("seed" in name.lower() for name in names)):
            continue
        slots, trees = found.snapshot.slots(), list(map(_parsed, codes))
        named = [slot[2] for slot in slots if name_of(slot) in names]
        callees = Reach(x for x in named if type(x) is not dict)
        if any(type(x) is CACHED and not is_finished(x) for x in callees.snapshot.leaves):
            continue
        # A holder that the block names may have been filled under keys that no code spells.
        holders, spelt = set(map(id, named)), set(_spelt(trees))
        apart = set(_written(trees)).difference(
            names, callees.users_names, *map(_texts, callees.codes)
        )
        filled = {id(slot[2]) for slot in slots if name_of(slot) in apart}
        own: list[Slot] = []
        rest: list[Slot] = []
        for slot in changed:
            (rest if name_of(slot) in apart or id(slot[0]) in filled else own).append(slot)
        if all(
            (name_of(slot) in names or (id(slot[0]) in holders and slot[1] not in spelt))
            and _is_handle(reach.get(*slot[:2]))
            for slot in own
        ):
            changed = rest
    return changed


def spelt_behind(flag: str, codes: list[types.CodeType]) -> frozenset[str]:
    """The names in each block that this flag guards, and in the code that the block calls."""
    guarded = (pair for code in codes for pair in _guarded(_parsed(code)))
    blocks = [block for test, block in guarded if flag in {*_spelt([test]), *_texts_in(test)}]
    behind = (_with_callees(_names_of(block), codes) for block in blocks)
    return frozenset().union(*(names for names in behind if flag in names))


def is_finished(cached: Any) -> bool:
    """Whether this is a cached function without arguments that has set something up."""
    code = getattr(getattr(cached, "__wrapped__", None), "__code__", None)
    if code is None or code.co_argcount or code.co_flags & inspect.CO_VARARGS:
        return False
    return cached.cache_info().currsize == 1 and ((made := cached()) is None or _is_handle(made))


def _is_handle(value: object) -> bool:
    """Whether a value can hold neither made-up data nor a trace of the rest of the run."""
    if type(value) in (bool, str) or isinstance(value, io.IOBase | types.ModuleType):
        return True
    is_standard = type(value).__module__.partition(".")[0] in sys.stdlib_module_names
    is_shut = bool(Snapshot([value], 1).leaves) and not hasattr(value, "__next__")
    return is_standard and is_shut and not callable(value) and not restorers.saved([value])


def _with_callees(names: frozenset[str], codes: list[types.CodeType]) -> frozenset[str]:
    more = names.union(*(names_in(c) | _texts(c) for c in codes if c.co_name in names))
    return names if more == names else _with_callees(more, codes)


def _texts(code: types.CodeType) -> set[str]:
    return {*code.co_freevars, *(c for c in code.co_consts if type(c) is str)}


@functools.lru_cache(maxsize=1024)
def _parsed(code: types.CodeType) -> ast.AST:
    try:
        return ast.parse(textwrap.dedent(inspect.getsource(code)))
    except (OSError, SyntaxError, TypeError):
        return ast.Pass()


def _spelt(nodes: Iterable[ast.AST], context: type = ast.expr_context) -> Iterator[str]:
    """The variables, attributes and constant keys under these nodes."""
    for node in (inner for outer in nodes for inner in ast.walk(outer)):
        if isinstance(getattr(node, "ctx", None), context) and (name := _name(node)) is not None:
            yield name


def _written(trees: list[ast.AST]) -> Iterator[str]:
    """What this code assigns, and the containers that it fills or empties."""
    yield from _spelt(trees, ast.Store)
    for node in (inner for tree in trees for inner in ast.walk(tree)):
        is_item = isinstance(node, ast.Subscript) and not isinstance(node.ctx, ast.Load)
        if is_item or (isinstance(node, ast.Attribute) and _EDITS.match(node.attr)):
            yield _name(node.value) or ""  # type: ignore[attr-defined]


def _name(node: ast.AST) -> str | None:
    key = getattr(getattr(node, "slice", None), "value", None)
    return name if type(name := getattr(node, "id", getattr(node, "attr", key))) is str else None


def _texts_in(node: ast.AST) -> set[str]:
    """The names in tests such as `"log" not in state` and `hasattr(self, "log")`."""
    constants = (x.value for x in ast.walk(node) if isinstance(x, ast.Constant))
    return {value for value in constants if isinstance(value, str)}


def _names_of(block: list[ast.stmt]) -> frozenset[str]:
    """Text counts too, as in `setattr(self, "gain", 2)`."""
    return frozenset(_spelt(block)).union(*map(_texts_in, block))


def _count_tests(codes: list[types.CodeType], flag: str, is_bool: bool) -> int:
    """How often the code looks at whether a flag is set. Any use of a bool does."""
    places = set()
    for parent in (node for code in codes for node in ast.walk(_parsed(code))):
        is_lookup = isinstance(parent, ast.Call) and _name(parent.func) in _LOOKUPS
        for node in ast.iter_child_nodes(parent):
            if isinstance(node, ast.Constant):
                is_test = node.value == flag and (is_lookup or isinstance(parent, ast.Compare))
            else:
                is_read = _name(node) == flag and isinstance(getattr(node, "ctx", None), ast.Load)
                is_test = is_read and (is_bool or isinstance(parent, _TESTS))
            if is_test:
                places.add(node)
    return len(places)


@functools.lru_cache(maxsize=1024)
def _blocks_in(code: types.CodeType) -> list[tuple[str, frozenset[str]]]:
    """The flag and the names of each block that shares no variable with its function."""
    tree, blocks = _parsed(code), []
    is_method = code.co_qualname.split(".")[-2:-1] not in ([], ["<locals>"])
    variables = {*code.co_varnames, *code.co_cellvars} - {*code.co_varnames[:is_method]}
    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + 2]
    described = {
        id(n.value)
        for n in ast.walk(tree)
        if isinstance(n, ast.Attribute) and n.attr in _DESCRIPTIONS
    }
    everywhere = Counter(n.id for n in ast.walk(tree) if isinstance(n, ast.Name))
    for test, block in _guarded(tree):
        nodes = [node for statement in block for node in ast.walk(statement)]
        names = (n.id for n in nodes if isinstance(n, ast.Name) and id(n) not in described)
        here = Counter(name for name in names if name in variables)
        stored = set(_spelt(block, ast.Store))
        is_shared = any(
            count != everywhere[name] or (name in arguments and name not in stored)
            for name, count in here.items()
        )
        if not is_shared and not any(isinstance(node, _EXITS) for node in nodes):
            flags = stored & {*_spelt([test]), *_texts_in(test)}
            blocks += [(flag, _names_of(block)) for flag in flags]
    return blocks


def _guarded(tree: ast.AST) -> Iterator[tuple[ast.expr, list[ast.stmt]]]:
    """Each `if` without an `else`, and what follows an `if ...: return` that opens a function."""
    for node in ast.walk(tree):
        if isinstance(node, ast.If) and not node.orelse:
            yield node.test, node.body
        elif isinstance(node, ast.FunctionDef):
            steps = [s for s in node.body if not isinstance(s, ast.Global | ast.Nonlocal)]
            match steps[ast.get_docstring(node) is not None :]:
                case [ast.If(test, [ast.Return(None)], []), *block]:
                    yield test, block
