"""Reads a concrete function, and those that it calls, as lists of nodes."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any, TypeAlias

import tensorflow as tf

from ....._protocol import Array
from ....._protocol.fusion import FusionError
from ....._runtime.fusion import blame
from ... import private
from . import derivatives

Place: TypeAlias = tuple[str, int]
"""A node or an argument, and which of its results."""

_BACKWARD = ("gradient_tape/", "gradients/")


class Graph:
    def __init__(self, concrete: Any) -> None:
        self.concrete = concrete
        self._library = {
            f.signature.name: f for f in concrete.graph.as_graph_def().library.function
        }
        self.main = Function(self, concrete.function_def, None)

    def function(self, name: str, caller: Node) -> Function:
        return Function(self, self._library[name], caller)

    @property
    def has_lists(self) -> bool:
        definitions = [self.concrete.function_def, *self._library.values()]
        return any("TensorList" in node.op for f in definitions for node in f.node_def)


class Function:
    """Its nodes are in the order in which they were made, as far as their inputs allow."""

    def __init__(self, graph: Graph, definition: Any, caller: Node | None) -> None:
        self.graph, self.caller, self.name = graph, caller, definition.signature.name
        self.is_compiled = (
            "_XlaMustCompile" in definition.attr and definition.attr["_XlaMustCompile"].b
        )
        self.arguments = [argument.name for argument in definition.signature.input_arg]
        self._by_name = {node.name: Node(self, node) for node in definition.node_def}
        self.results = [self.place(definition.ret[r.name]) for r in definition.signature.output_arg]
        self.nodes = list(self.needed_for(list(self._by_name)))

    @functools.cached_property
    def read(self) -> set[Place]:
        return {*self.results, *(place for node in self.nodes for place in node.inputs)}

    def place(self, reference: str) -> Place:
        name, *result = reference.split(":")
        return name, self._by_name[name].offsets[result[0]] + int(result[1]) if result else 0

    def needed_for(self, names: list[str]) -> Iterator[Node]:
        # A gradient adds inputs to a loop that are younger than it.
        pending, seen = [(name, False) for name in reversed(names)], set(self.arguments)
        while pending:
            name, is_ready = pending.pop()
            if is_ready:
                yield self._by_name[name]
            elif name not in seen:
                seen.add(name)
                pending.append((name, True))
                pending += [(source, False) for source, _ in self._by_name[name].inputs]

    def line_of(self, name: str) -> str:
        graph = self.graph.concrete.graph
        if self.caller is not None:
            graph = private.called_graph(graph, self.name)
        line = ""
        # A gradient may have made this version of the function, without a graph of the same nodes.
        with contextlib.suppress(AttributeError, KeyError):
            frames = _forward(graph.get_operation_by_name(name)).traceback or ()
            stack = ((f.filename, f.lineno, f.name) for f in list(frames)[::-1])
            # What lies outside a backward pass is the caller's code.
            inside = itertools.takewhile(lambda frame: frame[0] != derivatives.__file__, stack)
            line = blame.line_in_files(inside)
        return line or (self.caller.line if self.caller else "")


@dataclasses.dataclass(eq=False)
class Node:
    function: Function
    definition: Any

    def __post_init__(self) -> None:
        self.name: str = self.definition.name
        self.op: str = self.definition.op
        self.schema = self.function.graph.concrete.graph.op_def_for_type(self.op)
        given = self.definition.attr
        self.attributes = {a.name: given.get(a.name, a.default_value) for a in self.schema.attr}
        self.offsets: dict[str, int] = {}
        self.dtypes: list[Any] = []
        for result in self.schema.output_arg:
            self.offsets[result.name] = len(self.dtypes)
            self.dtypes += self.dtypes_of(result)

    def __getitem__(self, attribute: str) -> Any:
        return _plain(self.attributes[attribute])

    def dtypes_of(self, argument: Any) -> list[Any]:
        if argument.type_list_attr:
            return list(self[argument.type_list_attr])
        dtype = self[argument.type_attr] if argument.type_attr else tf.as_dtype(argument.type)
        return [dtype] * (self[argument.number_attr] if argument.number_attr else 1)

    @functools.cached_property
    def inputs(self) -> list[Place]:
        return [self.function.place(x) for x in self.definition.input if not x.startswith("^")]

    @functools.cached_property
    def callees(self) -> list[Function]:
        """A loop's condition and body, or the branches in their order."""
        values = (f for a in self.attributes.values() for f in (a.func, *a.list.func))
        return [self.function.graph.function(f.name, self) for f in values if f.name]

    @functools.cached_property
    def constant(self) -> Array:
        return tf.make_ndarray(self["value"])

    @functools.cached_property
    def line(self) -> str:
        return self.function.line_of(self.name)

    def refusal(self, cause: str, remedy: str | None = None) -> FusionError:
        return blame.refusal(cause, self.line, remedy)


def _forward(operation: Any) -> Any:
    """The operation of whose gradient this one is a part, as far as names tell; or else itself."""
    if not operation.name.startswith(_BACKWARD):
        return operation
    scope = operation.name.partition("/")[2].rpartition("/")[0]
    rules = {frame.name for frame in operation.traceback or ()}
    read = {tensor.name for tensor in operation.inputs}

    def likeness(other: Any) -> tuple[bool, bool, bool]:
        has_scope = f"{scope}/".startswith((f"{other.name}/", f"{other.name}_grad/"))
        is_near = any(tensor.name in read for tensor in (*other.inputs, *other.outputs))
        return has_scope, f"_{other.type}Grad" in rules, is_near

    others = (x for x in operation.graph.get_operations() if not x.name.startswith(_BACKWARD))
    best = max(others, key=likeness, default=operation)
    return best if any(likeness(best)[:2]) else operation


def _plain(attribute: Any) -> Any:
    convert = {"type": tf.as_dtype, "shape": tf.TensorShape}
    if (kind := attribute.WhichOneof("value")) in ("list", None):
        fields = attribute.list.ListFields()
        return [convert.get(field.name, lambda x: x)(x) for field, items in fields for x in items]
    return convert.get(kind, lambda x: x)(getattr(attribute, kind))
