"""Gives a variable memory of its own when a body leaves it sharing an argument's or a result's.

TF assigns and reads variables by reference, and copies before it writes. The caller does not.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from ...._core import Snapshot, framework_of
from ...._protocol import Array
from ...._runtime.reach import FULL, spells
from .. import private
from ..arrays import span_of
from ..interception import Interceptor, intercepting

if TYPE_CHECKING:
    from ...._core import Body

_ASSIGN = "AssignVariableOp"
_LESSON = "watched variables"
_TRANSIENT = "_crossgrad_transient"


def transient(variable: Any) -> Any:
    """Marks a variable that lives for one call, and may therefore share an argument."""
    setattr(variable.handle, _TRANSIENT, True)
    return variable


def run(body: Body, fn: Callable[..., list[Array]], inputs: list[Array]) -> list[Array]:
    """`fn(*inputs)`. A first call shows which of the body's variables later ones must watch."""
    lessons = body.lessons
    watched = lessons.get(_LESSON)
    if watched == "none" or not tf.executing_eagerly():
        return fn(*inputs)
    used = _Variables(only_assigned=watched == "assigned")
    outputs: list[Array] = []
    try:
        with intercepting(used) if private.bindings else contextlib.nullcontext():
            outputs = fn(*inputs)
    finally:
        if private.bindings is None:
            used.note(_in_reach(body))
        handles = [h for h in used.handles.values() if not hasattr(h, _TRANSIENT)]
        did_share = bool(handles) and _unshare(handles, [*inputs, *outputs])
    if watched is None:
        may_assign = handles or spells(body, frozenset(["assign"]))
        lessons[_LESSON] = "all" if did_share else "assigned" if may_assign else "none"
    return outputs


def _in_reach(body: Body) -> list[Array]:
    # A Keras variable holds one of TF's.
    arrays = (x for x in Snapshot(body.roots, FULL).leaves if framework_of(x) is body.framework)
    found = (x if isinstance(x, tf.Variable) else getattr(x, "value", None) for x in arrays)
    return [x for x in found if isinstance(x, tf.Variable)]


def _unshare(handles: list[Array], crossing: list[Array]) -> bool:
    spans, did_share = [span for array in crossing if (span := span_of(array))], False
    for handle in handles:
        if not (dtype := private.variable_dtype(handle)):
            continue
        try:
            value = tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)
        except tf.errors.OpError:  # It has no value yet, or no longer.
            continue
        own = span_of(value)
        if own and any(span.start < own.stop and own.start < span.stop for span in spans):
            tf.raw_ops.AssignVariableOp(resource=handle, value=tf.raw_ops.DeepCopy(x=value))
            did_share = True
    return did_share


class _Variables(Interceptor):
    def __init__(self, only_assigned: bool) -> None:
        self.only_assigned = only_assigned
        self.handles: dict[int, Array] = {}

    def operation(self, proceed: Callable[[], Any], kind: str, arguments: Sequence[Any]) -> Any:
        if not self.only_assigned or kind == _ASSIGN:
            self.note(arguments)
        return proceed()

    def function(self, proceed: Callable[[], Any], name: str | bytes, inputs: Sequence[Any]) -> Any:
        if not self.only_assigned or _assigns(tf.compat.as_str(name)):
            self.note(inputs)
        return proceed()

    def note(self, arguments: Sequence[Any]) -> None:
        for argument in arguments:
            if isinstance(argument, tf.Tensor):
                if argument.dtype == tf.resource:
                    self.handles[id(argument)] = argument
            # An operation reads a variable that it is given, with no operation of its own for that.
            elif isinstance(argument, tf.Variable):
                self.note([getattr(argument, "_handle", None)])
            elif isinstance(argument, list | tuple):
                self.note(argument)


@functools.lru_cache(maxsize=1024)
def _assigns(name: str) -> bool:
    """Whether this operation or function, or any that it calls, replaces a variable's value."""
    if not private.context().has_function(name):
        return name == _ASSIGN
    nodes = private.context().get_function_def(name).node_def
    attributes = (value for node in nodes for value in node.attr.values())
    called = {f.name for value in attributes for f in (value.func, *value.list.func) if f.name}
    return any(map(_assigns, called | {node.op for node in nodes}))
