"""Keeps calls that draw or share state in program order, where XLA compiles the graph.

TF orders stateful operations by control edges, which XLA ignores. So an ordered call takes one more
operand, which depends on the calls before it. A variable carries that through branches and loops.
"""

from __future__ import annotations

import concurrent.futures
import warnings
from typing import TYPE_CHECKING, Any, NamedTuple

import tensorflow as tf

from ...._protocol import Array
from ...._runtime import ordering
from . import xla

if TYPE_CHECKING:
    from ...._core import Op

_INNER_GRAPHS = ("StatefulPartitionedCall", "If", "Case", "While")


class _Earlier(NamedTuple):
    op: Op
    key: Array
    is_ordered: bool


class Program:
    """The calls that have been traced into one compiled function, at any depth."""

    def __init__(self) -> None:
        self._variable: Any = None
        self._unlinked: list[_Earlier] = []

    @staticmethod
    def current(name: str) -> Program:
        graph = tf.compat.v1.get_default_graph()
        while graph.building_function and graph.outer_graph.building_function:
            with graph.outer_graph.as_default():
                if not xla.is_compiling():
                    break
            graph = graph.outer_graph
        if not hasattr(graph, "_crossgrad_program"):
            graph._crossgrad_program = Program()
            with graph.as_default():
                xla.mark_new_run(name)
        program: Program = graph._crossgrad_program
        return program

    def turn(self, op: Op) -> Array:
        """A number that is known only once the calls that `op` must follow have run."""
        graph = tf.compat.v1.get_default_graph()
        # A variable keeps two threads from running the function at once, so it comes only at need.
        if self._variable is None and not hasattr(graph, "_crossgrad_program"):
            self._variable = _new_variable()
        visible, enclosing = _graphs_around(graph, "is_control_flow_graph"), _graphs_around(graph)
        turn = tf.zeros((), tf.int64)
        for earlier in self._unlinked:
            if not earlier.is_ordered and not ordering.disturbs(op.footprint, earlier.op.footprint):
                continue
            home = next((g for g in _graphs_around(earlier.key.graph) if g in enclosing), graph)
            is_inside = home is not earlier.key.graph
            if (is_inside and earlier.is_ordered) or (
                home not in visible and self._variable is None
            ):
                warnings.warn(
                    f"{earlier.op.name} and {op.name} may share state, and with several devices "
                    "XLA may run them in either order. Use tf.function without jit_compile=True.",
                    RuntimeWarning,
                    stacklevel=1,
                )
            elif home in visible:
                turn += _number(_results_of_inner_graphs(home) if is_inside else [earlier.key])
            else:
                with home.as_default():
                    done = _results_of_inner_graphs(home) if is_inside else [earlier.key]
                    self._variable.assign_add(_number(done), read_value=False)
        return turn if self._variable is None else turn + self._variable.read_value()

    def add(self, op: Op, key: Array, is_ordered: bool) -> None:
        if is_ordered:
            self._unlinked = [
                x for x in self._unlinked if not (x.is_ordered and x.key.graph is key.graph)
            ]
        if is_ordered and self._variable is not None:
            self._variable.assign(_number([key]), read_value=False)
        else:
            self._unlinked.append(_Earlier(op, key, is_ordered))


def is_ordered(op: Op, has_results: bool) -> bool:
    ordering.announce(op.footprint)
    return ordering.is_ordered(op.footprint) or not has_results


def _new_variable() -> Any:
    # XLA refuses a variable that lies on another device than the function happens to run on.
    is_eager = tf.compat.v1.executing_eagerly_outside_functions()
    if not is_eager or len(tf.config.list_logical_devices()) > 1:
        return None
    # On another thread, no graph, strategy or tape of the caller's sees it being made.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(tf.Variable, 0, False, dtype=tf.int64, name="crossgrad_turn").result()


def _number(tensors: list[Array]) -> Array:
    """It depends on each of them."""
    firsts = (tf.cast(tf.reshape(tensor, [-1])[:1], tf.int64) for tensor in tensors)
    return sum(map(tf.reduce_sum, firsts), tf.zeros((), tf.int64))


def _results_of_inner_graphs(graph: Any) -> list[Array]:
    """A reader in a finished function, branch or loop matters only by way of these."""
    inner = [op for op in graph.get_operations() if op.type in _INNER_GRAPHS]
    return [x for op in inner for x in op.outputs if x.dtype.is_numeric or x.dtype.is_bool]


def _graphs_around(graph: Any, is_inner: str = "building_function") -> list[Any]:
    """`graph`, and the one around it for as long as this attribute says that there is one."""
    graphs = [graph]
    while getattr(graphs[-1], is_inner, False):
        graphs.append(graphs[-1].outer_graph)
    return graphs
