"""Kernels whose adjoint Warp gets wrong in silence, recognised from their source.

A native function with no adjoint passes no gradient. And an adjoint does not run a dynamic loop
before its reverse, so a variable that the loop updates is *stale*: it has some other value there.
That matters only where a derivative depends on the value, and then reaches an array.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import warp as wp

from ..structs import arrays_in
from .accesses import Path
from .names import captured_by, definitions, name_of, resolve, root_of

_WHOLE = frozenset[Path]([()])
_MAX_DEPTH = 12
_LINEAR = (
    *("float", "vec", "mat", "spatial_vector", "spatial_top", "spatial_bottom", "add", "sub"),
    *("neg", "transpose", "trace", "diag", "get_diag", "skew", "transform_get_", "tile_sum"),
    *("tile_transpose", "tile_reshape", "tile_view", "tile_broadcast", "tile_astype", "untile"),
)
_LINEAR_NAMES = ("quat", "quatf", "quatd", "quaternion", "transform", "transformf", "tile")
_BILINEAR = ("mul", "cw_mul", "dot", "ddot", "cross", "outer")
_FLAT = (
    *("int", "uint", "bool", "floor", "ceil", "round", "rint", "trunc", "sign", "step", "nonzero"),
    *("is", "arg", "len", "range", "print", "expect_", "rand", "hash_grid_", "bvh_", "lower_bound"),
)
"""These have no derivative that could be wrong."""
_WRITERS = ("atomic_", "tile_store", "tile_atomic_", "array_store")
_STALE = (
    'updates "{}" in a dynamic loop, and Warp\'s adjoint needs values of it that it does not keep. '
    "Keep each iteration's value in an array, move a sum into a wp.func that returns it, give the "
    "loop a constant count within max_unroll, or give wrap a vjp= rule."
)
_BREAK = (
    "leaves a dynamic loop by break, and Warp's adjoint then skips the iterations before it. Use "
    "continue or a conditional, or give wrap a vjp= rule."
)
_NATIVE = (
    "calls the native function {}, and that has no adjoint. Give wp.func_native an adj_snippet, "
    'which may be "" if the function is constant, or give wrap a vjp= rule.'
)


class _Value(NamedTuple):
    tracked: frozenset[Path] = frozenset()
    """Its fields that depend on a tracked array. The empty path is all of it."""
    varies: bool = False
    """Whether it is known not to be a constant when the kernel is compiled."""
    stale: str | None = None
    """A stale variable that it comes from."""
    flaw: str | None = None
    """Why its derivative is wrong."""


class _View(NamedTuple):
    dtype: Any
    ndim: int


_known: weakref.WeakKeyDictionary[Any, dict[object, str | None]] = weakref.WeakKeyDictionary()


def flaw_of(kernel: Any, values: Sequence[Any], is_tracked: Callable[[Any], bool]) -> str | None:
    """Why this launch would give the tracked arrays among `values` a wrong gradient."""
    if _flaw(kernel, None) is None:
        return None
    pairs = (
        x for arg, value in zip(kernel.adj.args, values) for x in arrays_in(value, (arg.label,))
    )
    return _flaw(kernel, frozenset(path for path, x in pairs if x.size and is_tracked(x)))


def _flaw(kernel: Any, tracked: frozenset[Path] | None) -> str | None:
    """`None` tracks every argument."""
    known = _known.setdefault(kernel, {})
    if tracked not in known:
        given = _Value(_WHOLE if tracked is None else tracked, varies=True)
        flaws: list[str] = []
        with contextlib.suppress(AttributeError):  # Generated code need not have a source.
            arguments = {arg.label: _field(given, arg.label) for arg in kernel.adj.args}
            _Frame(kernel, arguments, flaws, 0).run()
        known[tracked] = next(iter(flaws), None)
    return known[tracked]


class _Frame:
    """Follows the values of one kernel or function. It adds to `flaws` those that are stored."""

    def __init__(
        self, function: Any, arguments: dict[str, _Value], flaws: list[str], depth: int
    ) -> None:
        self._function, self._flaws, self._depth = function, flaws, depth
        self._captured = captured_by(function)
        self._variables = {name: x._replace(varies=True) for name, x in arguments.items()}
        self._types = dict(function.adj.arg_types)
        self._result = _Value()
        self._choice: str | None = None
        """A stale variable that has chosen the present branch."""
        self._counters: set[str] = set()
        """Untracked variables that a loop has yet to update. Their direct users see the update."""
        self._may_break = False

    def run(self) -> _Value:
        self._block(self._function.adj.tree.body[0].body)
        return self._result

    def _block(self, statements: list[ast.stmt]) -> None:
        for node in statements:
            match node:
                case ast.Assign(targets=targets, value=value):
                    for target in targets:
                        self._assign(target, self._value(value))
                    self._note_view(node)
                case ast.AnnAssign(target=target, value=ast.expr() as value):
                    self._assign(target, self._value(value))
                case ast.AugAssign(target=target, op=op, value=value):
                    self._assign(target, self._value(ast.BinOp(target, op, value)))
                case ast.Return(value=ast.expr() as value):
                    self._result = _joined([self._result, self._chosen(self._value(value))])
                case ast.Expr(value=value):
                    self._value(value)
                case ast.If(test=test) if not _calls_static(test):
                    self._branches(node)
                case ast.For() | ast.While():
                    self._loop(node)

    def _note_view(self, node: ast.AST) -> None:
        match node:
            case ast.Assign(targets=[ast.Name(id=name)], value=value):
                self._types[name] = self._type_of(value)

    def _branches(self, node: ast.If) -> None:
        outer, before = self._choice, self._variables
        self._choice = outer or self._value(node.test).stale
        ends = []
        for block in node.body, node.orelse:
            self._variables = dict(before)
            self._block(block)
            ends.append(self._variables)
        self._choice, self._variables = outer, _merged(ends)

    def _loop(self, node: ast.For | ast.While) -> None:
        is_dynamic = isinstance(node, ast.While) or self._is_dynamic(node)
        updated = set()
        for part in (part for statement in node.body for part in ast.walk(statement)):
            self._note_view(part)
            if isinstance(part, ast.Name | ast.Subscript | ast.Attribute) and (
                is_dynamic and isinstance(part.ctx, ast.Store) and not self._is_in_memory(part)
            ):
                updated.add(root_of(part))
        outer = self._may_break
        self._may_break |= is_dynamic and isinstance(node, ast.For) and _breaks(node.body)
        for _ in range(3):
            before = dict(self._variables)
            self._counters |= updated & before.keys()
            self._spoil(name for name in updated if before.get(name, _Value()).tracked)
            if isinstance(node, ast.For):
                stale = self._value(node.iter).stale
                self._assign(node.target, _Value(varies=is_dynamic, stale=stale))
            self._block(node.body)
            self._variables = _merged([before, self._variables])
        self._may_break = outer
        self._spoil(updated & self._variables.keys())

    def _spoil(self, names: Iterable[str]) -> None:
        for name in names:
            self._variables[name] = self._variables[name]._replace(stale=name, varies=True)

    def _is_dynamic(self, loop: ast.For) -> bool:
        """Whether Warp is sure not to unroll it."""
        if not isinstance(loop.iter, ast.Call) or name_of(loop.iter.func) != "range":
            return True
        if any(self._value(bound).varies for bound in loop.iter.args):
            return True
        bounds = [self._integer(bound) for bound in loop.iter.args]
        if _breaks(loop.body):
            return not _calls_static(loop)
        limit = self._function.module.options.get("max_unroll", wp.config.max_unroll)
        limit = (getattr(self._function, "options", None) or {}).get("max_unroll", limit)
        return None not in bounds and len(range(*bounds)) > limit and not _calls_static(loop)

    def _integer(self, node: ast.expr) -> Any:
        is_local = name_of(node) in self._variables
        found = node.value if isinstance(node, ast.Constant) else resolve(node, self._captured)
        return found if type(found) is int and not is_local else None

    def _type_of(self, node: ast.expr) -> Any:
        """That of a parameter, of its field or of a view of it. `None` if it is not known."""
        match node:
            case ast.Name(id=name):
                return self._types.get(name)
            case ast.Attribute(value=owner, attr=field):
                found = getattr(self._type_of(owner), "vars", {}).get(field)
                return getattr(found, "type", None)
            case ast.Subscript(value=owner, slice=index) if self._is_array(owner):
                kind = self._type_of(owner)
                taken = sum(not isinstance(x, ast.Slice) for x in getattr(index, "elts", [index]))
                rank = kind.ndim - taken if type(kind.ndim) is int else 0
                return _View(kind.dtype, rank) if rank > 0 else None
        return None

    def _is_array(self, node: ast.expr) -> bool:
        return hasattr(self._type_of(node), "ndim")

    def _is_in_memory(self, target: ast.expr) -> bool:
        """Whether it is, or may be, a part of an array."""
        if not isinstance(target, ast.Subscript | ast.Attribute):
            return False
        owner = target.value
        return self._is_array(owner) or self._type_of(owner) is Any or self._is_in_memory(owner)

    def _assign(self, target: ast.expr, value: _Value) -> None:
        if isinstance(target, ast.Tuple):
            for part in target.elts:
                self._assign(part, value)
        elif isinstance(target, ast.Name):
            self._variables[target.id] = self._chosen(value)
            self._counters.discard(target.id)
        else:
            indices = [x.slice for x in ast.walk(target) if isinstance(x, ast.Subscript)]
            self._write(value, indices)
            if not self._is_in_memory(target) and (name := root_of(target)) in self._variables:
                self._variables[name] = _joined([self._variables[name], self._chosen(value)])

    def _write(self, value: _Value, indices: list[ast.expr]) -> None:
        """A write to a part of a variable, which may be a view of an array."""
        value = self._chosen(self._indexed(value, indices))
        if value.flaw is not None:
            self._flaws.append(value.flaw)

    def _chosen(self, value: _Value) -> _Value:
        if self._may_break and value.tracked:
            value = value._replace(flaw=value.flaw or _BREAK)
        return _needing(value, self._choice)

    def _indexed(self, value: _Value, indices: list[ast.expr]) -> _Value:
        place = _joined(map(self._value, indices))
        value = value._replace(varies=value.varies or place.varies)
        return self._using(_needing(value, place.stale), indices)

    def _using(self, value: _Value, operands: list[ast.expr]) -> _Value:
        """The value, if its derivative reads these operands."""
        parts = (part for node in operands for part in getattr(node, "elts", [node]))
        names = (part.id for part in parts if isinstance(part, ast.Name))
        counters = (x for x in names if x in self._counters and not self._variables[x].tracked)
        return value._replace(flaw=_needing(value, next(counters, None)).flaw)

    def _value(self, node: ast.expr) -> _Value:
        match node:
            case ast.Name(id=name):
                return self._variables.get(name, _Value())
            case ast.Attribute(value=owner, attr="shape" | "size"):
                return _Value(varies=self._is_array(owner))
            case ast.Attribute(attr="ndim" | "dtype" | "length" | "_length_" | "_shape_"):
                return _Value()
            case ast.Attribute(value=owner, attr=field):
                return _field(self._value(owner), field)
            case ast.Subscript(value=owner, slice=index):
                return self._indexed(self._value(owner), [index])
            case ast.BinOp(left=left, op=op, right=right):
                value = _operated(op, self._value(left), self._value(right))
                is_sum = isinstance(op, ast.Add | ast.Sub)
                return value if is_sum else self._using(value, [left, right])
            case ast.IfExp(test=test, body=first, orelse=second):
                return _needing(_joined(map(self._value, (first, second))), self._value(test).stale)
            case ast.Call():
                return self._call(node)
        parts = (part for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr))
        value = _joined(map(self._value, parts))
        return _flat(value) if isinstance(node, ast.Compare | ast.BoolOp) else value

    def _call(self, node: ast.Call) -> _Value:
        name, callee = name_of(node.func), resolve(node.func, self._captured)
        if name in ("static", "type"):
            return _Value()
        positional = [self._value(argument) for argument in node.args]
        keywords = {each.arg: self._value(each.value) for each in node.keywords if each.arg}
        arguments = [*positional, *keywords.values()]
        value = _joined(arguments)._replace(varies=True)
        if overloads := definitions(callee):
            return _joined(self._enter(each, positional, keywords) for each in overloads)
        if name == "len":
            return _Value(varies=any(map(self._is_array, node.args)))
        if name.startswith(_WRITERS) and positional:
            indices = node.args[1:-1] if name.startswith("atomic_") else []
            self._write(_joined(arguments[1:]), indices)
            return _Value(varies=True)
        if name.startswith(_FLAT):
            return _flat(value)
        if name in ("where", "select") and arguments:
            return _needing(_joined(arguments[1:]), arguments[0].stale)
        if name in _BILINEAR and len(arguments) == 2:
            return _operated(ast.Mult(), *arguments)
        is_constructor = isinstance(callee, type) or wp.types.type_is_struct(callee)
        if name.startswith(_LINEAR) or name in _LINEAR_NAMES or is_constructor:
            return value
        # What is not known to be a built-in function may well be linear.
        is_built_in = isinstance(callee, wp.Function) or root_of(node.func) in ("wp", "warp")
        return _needing(
            value, value.stale if is_built_in or name in ("abs", "min", "max") else None
        )

    def _enter(self, callee: Any, positional: list[_Value], keywords: dict[str, _Value]) -> _Value:
        names = inspect.signature(callee.func).parameters
        arguments = dict(zip(names, positional)) | keywords
        value = _joined(arguments.values())._replace(varies=True)
        if callee.custom_grad_func is not None or callee.adj_native_snippet is not None:
            return value
        if callee.native_snippet is not None:
            return self._native(callee, value)
        if self._depth == _MAX_DEPTH or len(positional) > len(names):
            return value
        result = _Frame(callee, arguments, self._flaws, self._depth + 1).run()
        # The adjoint calls the function itself for its result, loops and all.
        return result._replace(varies=True, stale=value.stale)

    def _native(self, callee: Any, given: _Value) -> _Value:
        flaw = _NATIVE.format(callee.key) if given.tracked else None
        if (returned := callee.adj.arg_types.get("return")) is not None:
            return given._replace(flaw=flaw) if _may_hold_floats(returned) else _flat(given)
        kinds = callee.input_types.values()
        if flaw is not None and any(hasattr(x, "ndim") and _may_hold_floats(x) for x in kinds):
            self._flaws.append(flaw)
        return _Value()


def _joined(values: Iterable[_Value]) -> _Value:
    def join(a: _Value, b: _Value) -> _Value:
        return _Value(
            a.tracked | b.tracked, a.varies or b.varies, a.stale or b.stale, a.flaw or b.flaw
        )

    return functools.reduce(join, values, _Value())


def _merged(scopes: list[dict[str, _Value]]) -> dict[str, _Value]:
    names = {name for scope in scopes for name in scope}
    return {name: _joined(scope[name] for scope in scopes if name in scope) for name in names}


def _field(value: _Value, name: str) -> _Value:
    paths = frozenset(path[1:] for path in value.tracked if path[:1] in ((), (name,)))
    return value._replace(tracked=paths)


def _flat(value: _Value) -> _Value:
    return _Value(varies=value.varies, stale=value.stale)


def _needing(value: _Value, stale: str | None) -> _Value:
    """The value, if it and its derivative depend on that variable's."""
    flaw = _STALE.format(stale) if stale and value.tracked else None
    return value._replace(stale=value.stale or stale, flaw=value.flaw or flaw)


def _operated(op: ast.operator, left: _Value, right: _Value) -> _Value:
    value = _joined([left, right])
    if isinstance(op, ast.Add | ast.Sub):
        return value
    is_bilinear = isinstance(op, ast.Mult | ast.MatMult)
    if is_bilinear or (isinstance(op, ast.Div) and not right.tracked):
        needed = [right.stale if left.tracked else None, left.stale if right.tracked else None]
        return _needing(value, needed[0] or needed[1])
    return _needing(value, value.stale)


def _breaks(statements: list[ast.stmt]) -> bool:
    branches = (node.body + node.orelse for node in statements if isinstance(node, ast.If))
    return any(isinstance(node, ast.Break) for node in statements) or any(map(_breaks, branches))


def _calls_static(node: ast.AST) -> bool:
    return any(isinstance(x, ast.Call) and name_of(x.func) == "static" for x in ast.walk(node))


def _may_hold_floats(kind: Any) -> bool:
    kind = getattr(kind, "dtype", kind)
    scalar = getattr(kind, "_wp_scalar_type_", kind)
    return scalar in (float, Any) or wp.types.type_is_float(scalar) or wp.types.type_is_struct(kind)
