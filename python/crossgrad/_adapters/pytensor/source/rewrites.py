"""Spares the target the derivatives that a compiled graph does not use.

PyTensor asks an operation for the gradients of all its inputs, and a call is built before any
derivative. Only a whole graph shows what is needed.
"""

from __future__ import annotations

from typing import Any

from pytensor.compile import optdb
from pytensor.graph import node_rewriter

from ...._runtime.derivatives import marked
from .operations import Call, Derivative, is_inexact


@node_rewriter([Derivative])
def drop_unused_derivatives(fgraph: Any, node: Any) -> dict[Any, Any] | None:
    used = [bool(fgraph.clients[y]) for y in node.outputs]
    if all(used) or not any(used):
        return None
    old, new = node.op, node.op.narrowed(used)
    # With respect to seeds alone, a derivative no longer takes the seeds of the one before it.
    inputs = *node.inputs[: old.saved + new.op.kept], *node.inputs[old.saved + old.op.kept :]
    return dict(zip(marked(node.outputs, used), new.make_node(*inputs).outputs))


@node_rewriter([Call])
def track_what_is_needed(fgraph: Any, node: Any) -> list[Any] | None:
    readers = [reader.op for reader, _ in fgraph.clients[node.outputs[-1]]]
    tracked = list(map(is_inexact, node.inputs))
    if all(isinstance(reader, Derivative) for reader in readers):
        tracked = [any(reader.op.active[i] for reader in readers) for i in range(len(tracked))]
    if tracked == node.op.tracked:
        return None
    return list(Call(node.op.traced, tracked).make_node(*node.inputs).outputs)


def register() -> None:
    for rewrite in drop_unused_derivatives, track_what_is_needed:
        optdb["specialize"].register(f"crossgrad_{rewrite}", rewrite, "fast_run", "fast_compile")
