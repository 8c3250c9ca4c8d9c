"""Finds the set-up that a body does once, behind a flag: `if not ready: ...; ready = True`.

What it does beyond the body's reach, such as making a folder or a thread, cannot be undone.
So its flag must stay set after a trial, or the first real run would do it all again.
"""

from __future__ import annotations

import ast
import functools
import inspect
import io
import sys
import textwrap
import types
from collections import Counter
from collections.abc import Iterable, Iterator

from .._core import Snapshot
from . import reach, restorers
from .reach import Reach, Slot
from .spelling import is_users, names_in

_EXITS = (ast.Return, ast.Yield, ast.YieldFrom, ast.Break, ast.Continue)
_SELF = {"self", "cls"}


def without_finished(changed: list[Slot], found: Reach) -> list[Slot]:
    """The slots to undo after a trial that has changed no array and no generator.

    A set-up stays if all that it left in reach are flags, text and handles such as files.
    """
    if not any(type(old) is bool or old is None or old is reach.UNSET for _, _, old in changed):
        return changed
    functions = (x for x in found.snapshot.objects if type(x) is types.FunctionType)
    codes = [function.__code__ for function in functions if is_users(function.__globals__)]
    for flag, block_names in (block for code in codes for block in _blocks_in(code)):
        if not any(key == flag for _, key, _ in changed) or _count_reads(codes, flag) != 1:
            continue
        names = _with_callees(block_names, codes)
        holders = {id(value) for _, key, value in found.snapshot.slots() if key in names}
        is_own = [key in names or (key is None and id(of) in holders) for of, key, _ in changed]
        own = (slot for slot, flagged in zip(changed, is_own, strict=True) if flagged)
        rest = [slot for slot, flagged in zip(changed, is_own, strict=True) if not flagged]
        # A holder that the block names may have been filled under keys that no code spells.
        is_clear = all(_count_reads(codes, key, True) for of, key, _ in rest if id(of) in holders)
        if is_clear and all(_is_handle(reach.get(holder, key)) for holder, key, _ in own):
            changed = rest
    return changed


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
        if isinstance(getattr(node, "ctx", None), context):
            key = getattr(getattr(node, "slice", None), "value", None)
            if type(name := getattr(node, "id", getattr(node, "attr", key))) is str:
                yield name


def _count_reads(codes: list[types.CodeType], name: object, or_writes: bool = False) -> int:
    context = ast.expr_context if or_writes else ast.Load
    return Counter(_spelt(map(_parsed, set(codes)), context))[str(name)]


@functools.lru_cache(maxsize=1024)
def _blocks_in(code: types.CodeType) -> list[tuple[str, frozenset[str]]]:
    """The flag and the names of each block that shares no variable with its function."""
    tree, blocks = _parsed(code), []
    variables = {*code.co_varnames, *code.co_cellvars} - _SELF
    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + 2]
    everywhere = Counter(n.id for n in ast.walk(tree) if isinstance(n, ast.Name))
    for test, block in _guarded(tree):
        nodes = [node for statement in block for node in ast.walk(statement)]
        here = Counter(n.id for n in nodes if isinstance(n, ast.Name) and n.id in variables)
        stored = set(_spelt(block, ast.Store))
        is_shared = any(
            count != everywhere[name] or (name in arguments and name not in stored)
            for name, count in here.items()
        )
        if not is_shared and not any(isinstance(node, _EXITS) for node in nodes):
            blocks += [(flag, frozenset(_spelt(block))) for flag in stored & set(_spelt([test]))]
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
