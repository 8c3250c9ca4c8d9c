"""Orders a call in a graph against that graph's writes to the variables which its body reads.

TF orders the operations that have a variable as an operand, and the call has none.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from .. import private
from ..interception import Interceptor, intercepting
from ..target.tracing import is_written

if TYPE_CHECKING:
    from ...._core import Op


_read_by_calls: weakref.WeakKeyDictionary[Any, list[tuple[str, Any]]] = weakref.WeakKeyDictionary()
"""For each graph that is being traced for XLA, the names of calls and the handles that they use."""


@contextlib.contextmanager
def in_program_order(op: Op, compiled: bool) -> Iterator[list[Any]]:
    """The block emits the call, and adds its results to the list."""
    graphs = [] if compiled else _graphs_around()
    found = op.ticket().reach if graphs else None
    leaves = found.in_use().leaves if found else ()
    variables = list(filter(_is_plain_variable, map(_unwrapped, leaves)))
    written = [x for x in variables if any(map(is_written, _stand_ins(x.handle, graphs)))]
    results: list[Any] = []
    with tf.control_dependencies(list(map(_read, written))):
        yield results
    # A later write waits for these reads. Without one, the graph drops them.
    with tf.control_dependencies(results):
        for variable in variables:
            _read(variable)


class _Uses(Interceptor):
    def __init__(self, name: str) -> None:
        self._name, self._graphs = name, _graphs_around()

    def operation(self, proceed: Callable[[], Any], kind: str, arguments: Sequence[Any]) -> Any:
        return self.function(proceed, kind, arguments)

    def function(self, proceed: Callable[[], Any], name: str | bytes, inputs: Sequence[Any]) -> Any:
        handles = [x for x in inputs if isinstance(x, tf.Tensor) and x.dtype == tf.resource]
        for graph in self._graphs if handles else ():
            _read_by_calls.setdefault(graph, []).extend((self._name, x) for x in handles)
        return proceed()


def noting_uses(op: Op, compiled: bool) -> contextlib.AbstractContextManager[None]:
    """The block for a call's trial."""
    is_watched = compiled and private.bindings is not None
    return intercepting(_Uses(op.name)) if is_watched else contextlib.nullcontext()


def refuse_deadlock(graph: Any) -> None:
    """For a finished trace. XLA locks each variable that it assigns, until the program ends."""
    for name, handle in _read_by_calls.pop(graph, ()):
        own = _stand_ins(handle, _graphs_around(graph))[-1:]
        if (
            any(x.graph is graph and is_written(x) for x in own)
            and private.xla_context() is not None
        ):
            raise RuntimeError(
                f"{name} reads a tf.Variable that the compiled function assigns. With "
                "jit_compile=True, each would wait for the other. Pass the variable as an argument."
            )


def _unwrapped(leaf: Any) -> Any:
    is_keras_variable = type(leaf).__module__.startswith("keras") and hasattr(leaf, "assign")
    return leaf.value if is_keras_variable else leaf


def _is_plain_variable(value: object) -> bool:
    """A distributed one has no handle of its own."""
    return issubclass(type(value), tf.Variable) and "distribute" not in type(value).__module__


def _read(variable: Any) -> Any:
    """No tape takes this for a use of the variable."""
    return tf.raw_ops.ReadVariableOp(resource=variable.handle, dtype=variable.dtype)


def _graphs_around(graph: Any = None) -> list[Any]:
    """The functions that are being traced, from the outermost one."""
    graph = graph or tf.compat.v1.get_default_graph()
    return [*_graphs_around(graph.outer_graph), graph] if graph.building_function else []


def _stand_ins(handle: Any, graphs: list[Any]) -> list[Any]:
    """The placeholders by which these graphs have captured a handle so far."""
    handles = [handle]
    for graph in graphs:
        handles += [inner for outer, inner in graph.captures if outer is handles[-1]]
    return handles[1:]
