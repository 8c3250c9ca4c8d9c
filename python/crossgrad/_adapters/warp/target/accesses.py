"""What a kernel does with the arrays that it is given, read from its source.

A launch's `inputs=` and `outputs=` are only a convention, and Warp keeps no record of its own.
"""

from __future__ import annotations

import ast
import dataclasses
import enum
import inspect
import itertools
import weakref
from collections.abc import Mapping
from types import CodeType
from typing import Any, TypeAlias

import warp as wp

from .names import captured_by, definitions, name_of, resolve, root_of

Path: TypeAlias = tuple[str, ...]
"""A kernel's parameter, and the fields of structs that lead from it to an array."""

_ADDERS = ("atomic_add", "atomic_sub", "tile_atomic_add")
_WRITERS = ("atomic_", "tile_store", "tile_atomic_", "tile_scatter", "array_store")
# The adjoints of these compare the array's final value with their operand.
_SELECTORS = ("atomic_min", "atomic_max")
_MAX_DEPTH = 12


class Kind(enum.Enum):
    READ = "a read whose value the kernel's adjoint needs"
    PASS = "a read whose value goes into an array, at most scaled by a constant"
    STORE = "a write that replaces the entry"
    ADD = "a write that adds to the entry"


@dataclasses.dataclass(eq=False)
class Access:
    path: Path
    index: str | None
    """Equal for two accesses to one entry. `None` may be any entry."""
    row: CodeType | None
    """Its first index, where that follows from the kernel's parameters alone."""
    kind: Kind
    in_function: bool
    """A kernel's adjoint first calls its functions again, and their writes then happen again."""
    after: frozenset[Access] = frozenset()
    """The writes that a thread may have made before it."""


@dataclasses.dataclass(frozen=True)
class _Place:
    """A struct, an array or a part of one, that an expression stands for."""

    path: Path
    axes: int = 0
    index: str | None = ""
    row: CodeType | None = None


_known: weakref.WeakKeyDictionary[Any, dict[object, list[Access]]] = weakref.WeakKeyDictionary()


def accesses_of(kernel: Any, ranks: Mapping[Path, int]) -> list[Access]:
    """The accesses of a kernel whose arrays, at these paths, have these numbers of axes."""
    known, key = _known.setdefault(kernel, {}), tuple(ranks.items())
    if key not in known:
        reader = _Reader(ranks)
        places = {path[0]: _Place(path[:1], ranks.get(path[:1], 0)) for path in ranks}
        try:
            reader.function(kernel, places, {})
        except (AttributeError, RecursionError):  # Generated code need not have a source.
            reader.escape(list(places.values()))
        known[key] = reader.found
    return known[key]


class _Reader:
    """Follows one thread through the source. Each loop runs twice."""

    def __init__(self, ranks: Mapping[Path, int]) -> None:
        self.found: list[Access] = []
        self._ranks, self._written = ranks, frozenset[Access]()
        self._fresh, self._depth = itertools.count(), 0
        self._has_own_adjoint = False
        self._places: dict[str, list[_Place]] = {}
        self._versions: dict[str, str] = {}
        self._captured: dict[str, Any] = {}

    def function(
        self, function: Any, places: Mapping[str, _Place], versions: dict[str, str]
    ) -> None:
        outer = self._places, self._versions, self._captured
        self._places, self._versions = (
            {name: [place] for name, place in places.items()},
            dict(versions),
        )
        self._captured = captured_by(function)
        self._depth += 1
        had_own_adjoint = self._has_own_adjoint
        self._has_own_adjoint |= getattr(function, "custom_grad_func", None) is not None
        self._block(function.adj.tree.body[0].body)
        self._depth, self._has_own_adjoint = self._depth - 1, had_own_adjoint
        self._places, self._versions, self._captured = outer

    def _block(self, statements: list[ast.stmt]) -> None:
        for node in statements:
            match node:
                case ast.Assign(targets=targets, value=value):
                    stored = all(self._is_entry(target) for target in targets)
                    places = self._value(value, linear=stored)
                    for target in targets:
                        self._assign(target, places, value)
                case ast.AugAssign(target=target, op=op, value=value):
                    adds = isinstance(op, ast.Add | ast.Sub) and self._is_entry(target)
                    self._value(value, linear=adds)
                    if not adds:
                        self._value(target, linear=self._scales(op, value))
                    self._assign(target, [], None, Kind.ADD if adds else Kind.STORE)
                case ast.AnnAssign(target=target, value=ast.expr() as value):
                    self._assign(target, self._value(value), value)
                case ast.If():
                    self._branches(node)
                case ast.For() | ast.While():
                    for _ in range(2):
                        self._value(node.iter if isinstance(node, ast.For) else node.test)
                        if isinstance(node, ast.For):
                            self._assign(node.target, [], None)
                        self._block(node.body)
                case _:
                    self.escape(self._children(node))

    def _branches(self, node: ast.If) -> None:
        self._value(node.test)
        before = after = self._written
        for block in node.body, node.orelse:
            self._written = before
            self._block(block)
            if self._depth > 1 or not (block and isinstance(block[-1], ast.Return)):
                after |= self._written
        self._written = after

    def _assign(
        self,
        target: ast.expr,
        places: list[_Place],
        value: ast.expr | None,
        kind: Kind = Kind.STORE,
    ) -> None:
        match target:
            case ast.Name(id=name):
                # Either branch of a conditional may have bound it.
                self._places[name] = list(dict.fromkeys(self._places.get(name, []) + places))
                is_thread = isinstance(value, ast.Call) and name_of(value.func) == "tid"
                self._versions[name] = self._text(value) if is_thread else f"#{next(self._fresh)}"
            case ast.Tuple(elts=parts):
                for part in parts:
                    self._assign(part, places, None)
            case _:
                self.escape(places)
                for place in self._locate(target):
                    self._note(place, kind)

    def _value(self, node: ast.expr, linear: bool = False) -> list[_Place]:
        """Notes what an expression reads, and returns the arrays or structs that it may be.

        With `linear`, its value goes into an array as it is.
        """
        match node:
            case ast.Name() | ast.Attribute() | ast.Subscript():
                places = self._locate(node)
                for place in filter(self._is_element, places):
                    self._note(
                        place, Kind.PASS if linear and not self._has_own_adjoint else Kind.READ
                    )
                return [place for place in places if not self._is_element(place)]
            case ast.BinOp(left=left, op=op, right=right):
                adds = isinstance(op, ast.Add | ast.Sub)
                self._value(left, linear and (adds or self._scales(op, right)))
                self._value(
                    right,
                    linear and (adds or (isinstance(op, ast.Mult) and self._scales(op, left))),
                )
                return []
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return self._value(operand, linear)
            case ast.Call():
                self._call(node)
                return []
        return self._children(node)

    def _children(self, node: ast.AST) -> list[_Place]:
        parts = [part for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr)]
        return [place for part in parts for place in self._value(part)]

    def _locate(self, node: ast.expr) -> list[_Place]:
        match node:
            case ast.Name(id=name):
                return self._places.get(name, [])
            case ast.Attribute(value=value, attr=field):
                found = []
                for place in self._locate(value):
                    path = (*place.path, field)
                    if self._is_element(place):
                        found.append(place)
                    elif self._within(path):
                        found.append(_Place(path, self._ranks.get(path, 0)))
                return found
            case ast.Subscript(value=value, slice=key):
                self._value(key)
                parts = key.elts if isinstance(key, ast.Tuple) else [key]
                return [self._indexed(place, parts) for place in self._locate(value)]
        return self._value(node)

    def _indexed(self, place: _Place, parts: list[ast.expr]) -> _Place:
        if place.axes == 0:  # A component of an entry.
            return place
        row = self._row(parts[0]) if place.index == "" and place.axes > 1 else place.row
        taken = sum(not isinstance(part, ast.Slice) for part in parts)
        is_known = place.index is not None and taken == len(parts)
        index = f"{place.index}{''.join(self._text(part) + ',' for part in parts)}"
        return _Place(place.path, max(place.axes - taken, 0), index if is_known else None, row)

    def _row(self, index: ast.expr) -> CodeType | None:
        parts = list(ast.walk(index))
        plain = ast.Name | ast.Load | ast.Constant | ast.BinOp | ast.Add | ast.Sub | ast.Mult
        is_local = any(isinstance(part, ast.Name) and part.id in self._versions for part in parts)
        if self._depth > 1 or is_local or not all(isinstance(part, plain) for part in parts):
            return None
        return compile(ast.unparse(index), "<index>", "eval")

    def _call(self, node: ast.Call) -> None:
        name, callee = name_of(node.func), resolve(node.func, self._captured)
        arguments = [self._value(argument) for argument in node.args]
        keywords = {
            keyword.arg: self._value(keyword.value) for keyword in node.keywords if keyword.arg
        }
        places = [place for places in (*arguments, *keywords.values()) for place in places]
        if not places or name == "len":
            return
        if overloads := _overloads(callee) if self._depth < _MAX_DEPTH else []:
            before = after = self._written
            for overload in overloads:
                names = inspect.signature(overload.func).parameters
                named = dict(zip(names, arguments)) | keywords
                versions = dict(zip(names, map(self._text, node.args)))
                for chosen in itertools.product(
                    *[[(k, p) for p in v] for k, v in named.items() if v]
                ):
                    self._written = before
                    self.function(overload, dict(chosen), versions)
                    after |= self._written
            self._written = after
        elif isinstance(callee, wp.Function) and callee.func is None:
            self._built_in(callee.key, places)
        elif callee is None and resolve(getattr(node.func, "value", node), self._captured) is wp:
            self._built_in(name, places)  # Some exist only in kernels.
        else:
            self.escape(places)

    def _built_in(self, name: str, places: list[_Place]) -> None:
        first, *others = [dataclasses.replace(place, index=None) for place in places]
        for place in others:
            self._note(place, Kind.READ)
        if name.startswith(_ADDERS):
            self._note(first, Kind.ADD)
        elif name.startswith(_WRITERS):
            self._note(first, Kind.STORE)
        if name in _SELECTORS or not name.startswith(_WRITERS):
            self._note(first, Kind.READ)

    def escape(self, places: list[_Place]) -> None:
        """Arrays that leave sight may be written, and their final values read."""
        for place in places:
            for path in self._within(place.path):
                for kind in Kind.STORE, Kind.READ:
                    self._note(_Place(path, index=f"#{next(self._fresh)}"), kind)

    def _note(self, place: _Place, kind: Kind) -> None:
        if place.path in self._ranks:
            self.found.append(
                access := Access(
                    place.path, place.index, place.row, kind, self._depth > 1, self._written
                )
            )
            if kind in (Kind.STORE, Kind.ADD):
                self._written |= {access}

    def _within(self, path: Path) -> list[Path]:
        return [each for each in self._ranks if each[: len(path)] == path]

    def _is_element(self, place: _Place) -> bool:
        return place.axes == 0 and place.path in self._ranks

    def _is_entry(self, target: ast.expr) -> bool:
        return isinstance(target, ast.Subscript) and bool(self._places.get(root_of(target)))

    def _scales(self, op: ast.operator, factor: ast.expr) -> bool:
        """Whether this multiplies or divides by something that no array has a part in."""
        text = self._text(factor)
        varies = any(sign in text for sign in ("#", "Subscript", "Call"))
        return isinstance(op, ast.Mult | ast.Div) and not varies

    def _text(self, node: Any) -> str:
        """An index, with each local variable replaced by a name for its current value."""
        if isinstance(node, ast.Name):
            return self._versions.get(node.id, node.id)
        own = repr(node.value) if isinstance(node, ast.Constant) else getattr(node, "attr", "")
        return (
            f"{type(node).__name__}{own}({' '.join(map(self._text, ast.iter_child_nodes(node)))})"
        )


def _overloads(callee: Any) -> list[Any]:
    """A `wp.func`'s definitions, unless one is not written in Python."""
    found = definitions(callee)
    return [] if any(each.native_snippet for each in found) else found
