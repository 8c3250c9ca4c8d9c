"""The graph of one run of a Dr.Jit body. It stays whole, and each derivative traverses it.

A pass takes the edges downstream of the inputs, and so leaves alone the graphs of captured
variables and of enclosing calls. Symbolic code upsets that: it hangs scraps of its recordings off
the variables that it reads. Then a pass must take the edges upstream of the outputs instead.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Sequence
from typing import Any

import drjit as dr

from ...._protocol import Array, Derivatives, Linearization, Mask
from ..nesting import Run
from ..nodes import NODES
from ..private import KNOWS_SCOPES, follow_other_threads, native, scopes

_FORWARD, _BACKWARD = dr.ADMode.Forward, dr.ADMode.Backward
_KEEP_EDGES = dr.ADFlag.ClearVertices
_KEEP_EDGES_AND_SEEDS = dr.ADFlag.ClearInterior
_traverse = dr.traverse  # As it is before `interception` replaces it.
_Lock = type(threading.RLock())

TRACKING = dr.resume_grad()
"""Overrides a caller's `dr.suspend_grad`. It has no state, so all threads share it."""


class Graph(Linearization):
    """Each tracked output gets a last edge, from a near node to a leaf that is nothing else.

    The output itself may be an input, a captured variable, or a step towards another output.
    """

    selective = False
    # What earlier passes left behind: derivatives anywhere, on dead ends, or on scraps.
    _is_littered = _dead_ends = _scraps = False
    _may_lack_edges = False
    _filled: Sequence[Array] = ()
    """Outputs that came with a derivative, which is set aside for each traversal."""

    def __init__(self, name: str, inputs: list[Array], run: Run, outputs: list[Array]) -> None:
        anchors = run.anchors
        self._name, self.reaches_weights = name, bool(anchors)
        self._inputs, self._roots = inputs, list(filter(dr.grad_enabled, inputs)) + anchors
        self._lock = _Lock()
        self.differentiable = [False] * len(outputs)
        # Per tracked output: its position, its near node and its leaf.
        self._ends: list[tuple[int, Array, Array]] = []
        self._leaves: list[Array] = []
        filled = []
        for position, output in enumerate(outputs if self._roots else ()):
            if dr.grad_enabled(output):
                self.differentiable[position] = True
                self._leaves.append(leaf := NODES.branch(near := NODES.branch(output)))
                self._ends.append((position, near, leaf))
                if NODES.derivative(output) is not None:
                    filled.append(type(output)(output))
        # A pass that the body ran itself leaves derivatives at one end, and maybe on the way.
        if run.ran_a_pass:
            self._is_littered = True
            NODES.clear(self._roots)
            return
        for root in self._roots:  # One that `interception` did not see has removed edges too.
            if NODES.derivative(root) is not None:
                self._is_littered = self._may_lack_edges = True
                NODES.clear(self._roots)
                return
        if filled:
            # These may also be captured variables. Without scopes, a flush would turn the next
            # pass upstream, into their graphs.
            self._is_littered, self._filled = (True, ()) if KNOWS_SCOPES else (False, filled)

    @classmethod
    def resumed(
        cls,
        name: str,
        inputs: list[Array],
        roots: list[Array],
        ends: list[tuple[int, Array, Array]],
        differentiable: list[bool],
        lock: Any,
        state: tuple[bool, bool],
    ) -> Graph:
        """Takes over from the shortcut's graph."""
        graph = cls.__new__(cls)
        graph._name, graph._inputs, graph._roots, graph._lock = name, inputs, roots, lock
        graph._ends, graph._leaves = ends, [leaf for *_, leaf in ends]
        graph.differentiable, (graph._is_littered, graph._scraps) = differentiable, state
        return graph

    def check_reached(self, position: int) -> None:
        """For an output whose seed a backward pass has left where it was."""
        _, near, leaf = next(end for end in self._ends if end[0] == position)
        self._check_passable(near, leaf, _BACKWARD)

    def is_downstream(self, array: Array) -> bool:
        with TRACKING:
            return bool(self._roots) and bool(dr.grad_enabled(array))

    def vjp(self, cotangents: Derivatives, wrt: Mask) -> Derivatives:
        with self._lock, TRACKING:
            follow_other_threads()
            try:
                gradients = self._pull(cotangents, wrt)
            finally:
                self._clear()
        dr.eval(gradients)
        return gradients

    def jvp(self, tangents: Derivatives) -> Derivatives:
        with self._lock, TRACKING:
            follow_other_threads()
            try:
                results = self._push(tangents, upstream=False)
            except RuntimeError as error:
                if "symbolic" not in str(error) or self._meets_foreign_tangents():
                    raise
                results = self._push(tangents, upstream=True)
            finally:
                self._clear()
        dr.eval(results)
        return results

    def _pull(self, cotangents: Derivatives, wrt: Mask) -> Derivatives:
        if self._is_littered or (self._dead_ends and not self._scraps):
            self._flush(_BACKWARD, self._scraps)
            self._dead_ends = False
        seeded = []
        for position, near, leaf in self._ends:
            if (seed := cotangents[position]) is not None:
                NODES.seed(leaf, seed)
                seeded.append((near, leaf))
        self._traverse(_BACKWARD, self._scraps)
        gradients = [NODES.derivative(x) if wrt[i] else None for i, x in enumerate(self._inputs)]
        if len(seeded) == 1 and gradients and gradients[0] is not None:
            return gradients  # So the pass got through.
        is_cut_off = self._may_lack_edges and all(gradient is None for gradient in gradients)
        for near, leaf in seeded:
            if is_cut_off or NODES.derivative(leaf) is not None:
                self._check_passable(near, leaf, _BACKWARD)
        return gradients

    def _push(self, tangents: Derivatives, upstream: bool) -> Derivatives:
        if self._is_littered:
            self._flush(_FORWARD, upstream)
        NODES.clear(self._leaves)  # An enclosing forward pass may have reached them.
        for tensor, seed in zip(self._inputs, tangents):
            if seed is not None and dr.grad_enabled(tensor):
                NODES.seed(tensor, seed)
        self._dead_ends = True
        self._traverse(_FORWARD, upstream)
        results: list[Array | None] = [None] * len(self.differentiable)
        for position, _, leaf in self._ends:
            results[position] = NODES.derivative(leaf)
        for position, near, leaf in self._ends:
            if results[position] is None:
                self._check_passable(near, leaf, _FORWARD)
        return results

    def _traverse(self, mode: Any, upstream: bool, flags: Any = _KEEP_EDGES) -> None:
        NODES.enqueue(self._leaves if upstream else self._roots, upstream)
        before = scopes()
        self._is_littered = True
        aside = self._filled and set_aside(self._filled)
        try:
            _traverse(mode, flags)
        finally:
            for output, derivative in aside:
                dr.set_grad(output, derivative)
            # Each symbolic recording starts a scope.
            self._scraps = self._scraps or scopes() != before
        self._is_littered = False

    def _flush(self, mode: Any, upstream: bool) -> None:
        """A pass without seeds, which carries off what earlier ones left."""
        self._clear()
        self._traverse(mode, upstream, _KEEP_EDGES_AND_SEEDS if mode == _FORWARD else _KEEP_EDGES)
        self._clear()

    def _clear(self) -> None:
        NODES.clear(self._roots + self._leaves)

    def _meets_foreign_tangents(self) -> bool:
        """Whether an upstream forward pass would take a captured variable's gradient for a seed."""
        self._flush(_FORWARD, True)
        self._traverse(_FORWARD, True, _KEEP_EDGES_AND_SEEDS)
        return any(NODES.derivative(leaf) is not None for leaf in self._leaves)

    def _check_passable(self, near: Array, leaf: Array, mode: Any) -> None:
        """Tells an output that does not depend on the inputs from one that Dr.Jit passed over."""
        if self._may_lack_edges:
            raise RuntimeError(
                f"{self._name}: the body ran a derivative pass of its own, and no edge is left "
                "from its arguments to a result. Give that pass flags=dr.ADFlag.ClearVertices, or "
                "detach a result that is meant to be constant."
            )
        start, finish = (near, leaf) if mode == _FORWARD else (leaf, near)
        dr.set_grad(start.array, 1)
        dr.enqueue(_FORWARD, near)
        _traverse(mode, _KEEP_EDGES)
        passable = NODES.derivative(finish) is not None
        dr.clear_grad(near)
        if not passable:
            raise RuntimeError(
                f"{self._name}: Dr.Jit cannot traverse this call's graph. Either another pass has "
                "entered it through a tracked variable that the body closes over (pass that "
                "variable as an argument, or detach it), or this pass is inside a dr.isolate_grad "
                "block that the call was not (move the pass out of the block)."
            )


def tools() -> dict[str, object] | None:
    """What the shortcut's graph works with."""
    if native is None or not KNOWS_SCOPES:
        return None
    return {
        "native": native,
        "evaluate": dr.eval,
        "resume_grad": TRACKING.__enter__,
        "restore_grad": TRACKING.__exit__,
        "pull": functools.partial(_traverse, _BACKWARD, _KEEP_EDGES),
        "new_lock": _Lock,
        "resumed": Graph.resumed,
    }


def set_aside(arrays: Sequence[Array]) -> list[tuple[Array, Array]]:
    """Takes their derivatives off the arrays."""
    aside = [(array, dr.grad(array)) for array in arrays]
    dr.clear_grad(arrays)
    return aside
