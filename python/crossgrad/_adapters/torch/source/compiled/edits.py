"""Tensors that the traced code edits in place, and that a body can reach.

A graph writes them when it suits it, which may be before a call or long after. So the call takes
each as an operand, and puts that value into its memory while the body runs. Which are edited shows
only at the end of a trace, which then starts again.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch._dynamo import exc
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import NumpyTensorSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import VariableTracker
from torch.utils.weak import WeakIdKeyDictionary

from ....._protocol import Array
from ....._runtime.reach import Reach
from .dynamo import Variable, value_of

_PLAIN = torch.Tensor, torch.nn.Parameter
_REBINDING = ("set_", "shallow_copy_data_")
_STATISTICS = frozenset(("running_mean", "running_var"))
# By trace, the roots of its calls. By log, which outlasts a restart, the edits of each call.
_notes: Any = WeakIdKeyDictionary()


def of_next_call(roots: Sequence[object]) -> tuple[list[Array], list[Variable]]:
    """The real tensors, and the tensors or NumPy arrays that stand for them at this point."""
    tracer = InstructionTranslator.current_tx()
    if tracer not in _notes:
        _notes[tracer] = []
        tracer.output.add_graph_finalizer(lambda _: _survey(tracer))
    edited = _notes.setdefault(tracer.speculation_log, {}).get(len(_notes[tracer]), {})
    _notes[tracer].append(roots)
    held = [s.base if isinstance(s, NumpyTensorSource) else s for s in edited]
    for source in held:
        install_guard(source.make_guard(GuardBuilder.ID_MATCH))
    return [*edited.values()], [VariableTracker.build(tracer, value_of(s.name), s) for s in held]


def _survey(tracer: Any) -> None:
    calls, log, is_known = _notes.pop(tracer), _notes[tracer.speculation_log], True
    written, statistics = _written(tracer.output.graph)
    inputs = [x for x in tracer.output.graphargs if type(x.example) in _PLAIN and x.source]
    inputs = [(x, _storage(x.fake_tensor)) for x in inputs]
    if not any(storage in written | statistics for _, storage in inputs):
        return
    for serial, roots in enumerate(calls):
        reach, known = Reach(roots), log.setdefault(serial, {})
        wanted = written if reach.names.isdisjoint(_STATISTICS) else written | statistics
        edited = {x.source: x.example for x, storage in inputs if storage in wanted}
        for source, tensor in edited.items():
            if source not in known and is_among(tensor, reach.snapshot.leaves):
                known[source], is_known = tensor, False
    if not is_known:
        tracer.speculation_log.clear()
        raise exc.RestartAnalysis(restart_reason="a wrapped call can read an edited tensor")


def _written(graph: Any) -> tuple[set[object], set[object]]:
    """The fake storages that are edited, and those that a normalisation edits without a count."""
    written, statistics = set(), set()
    for node in graph.nodes:
        name = str(getattr(node.target, "__name__", node.target)).partition(".")[0]
        if getattr(fake := node.meta.get("example_value"), "_version", 0):
            written.add(_storage(fake))
        if name in _REBINDING:
            written.add(_storage(node.args[0].meta.get("example_value")))
        elif name in ("batch_norm", "instance_norm"):
            statistics |= {_storage(x.meta.get("example_value")) for x in node.all_input_nodes[1:3]}
    return written - {None}, statistics - {None}


def _storage(tensor: Any) -> object:
    with contextlib.suppress(AttributeError, RuntimeError):
        return tensor.untyped_storage()._cdata
    return None


def is_among(tensor: Array, leaves: Sequence[Any]) -> bool:
    """Whether one of the leaves shares its memory."""
    start, end = span(tensor)
    return any(first < end and start < last for first, last in map(span, leaves))


def span(leaf: Any) -> tuple[int, int]:
    if isinstance(leaf, np.ndarray):
        return int(address := leaf.ctypes.data), address + leaf.nbytes
    if type(leaf) not in _PLAIN or _storage(leaf) is None:
        return 0, 0
    storage = leaf.untyped_storage()
    return storage.data_ptr(), storage.data_ptr() + storage.nbytes()


@contextlib.contextmanager
def holding(tensors: Sequence[Array], values: Sequence[Array]) -> Iterator[None]:
    """Through `.data`, so that torch counts no write."""
    before = [tensor.data.clone() for tensor in tensors]
    try:
        for tensor, value in zip(tensors, values, strict=True):
            tensor.data.copy_(value)
        yield
    finally:
        for tensor, value in zip(tensors, before):
            tensor.data.copy_(value)
