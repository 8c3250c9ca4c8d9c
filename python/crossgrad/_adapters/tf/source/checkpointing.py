"""Makes `tf.recompute_grad` repeat a wrapped call faithfully.

TF replays no random state, and offers no hook at the two runs. So a call finds them on the stack,
where both see the very dict that holds the region's keyword arguments.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np
import tensorflow as tf

from ...._core import Samples
from ...._protocol import Array, Mask
from ...._runtime import ordering, recomputation
from ...._runtime.tickets import Ticket
from .. import private

if TYPE_CHECKING:
    from ...._core import Node, Op, Site, Spec

_FIRST, _SECOND = "recompute_grad.<locals>.inner", "inner_recompute_grad"
_TRACER, _VECTORIZER = "func_graph_from_py_func", "_pfor_impl"
_INNER = "inside a function, a branch or a loop that tf.recompute_grad runs twice"
_RECORDS = "_crossgrad_records"


class _Region(NamedTuple):
    keywords: dict[str, Any]
    records: list[Any]
    log: list[Any]
    """Once there is one, the `_Log` of the calls in its inner graphs, or a tensor that names it."""


class _Pass(NamedTuple):
    """A run of a region that is on the stack."""

    variables: dict[str, Any]
    is_second: bool
    tracers: list[str]
    """What has begun a graph of its own since."""


_regions: dict[int, _Region] = {}
# TF keeps a graph's custom gradients for good, so these would slow every later eager call.
_traced_regions: dict[int, _Region] = {}
_lock = threading.Lock()


def may_be_active() -> bool:
    """A quick test that is true in both runs of a region."""
    if _regions:
        _forget_finished()
    return bool(_regions) or private.is_stopped is None or bool(private.is_stopped())


def _forget_finished() -> None:
    """A region is over once TF has let go of its dict, which cannot be referred to weakly."""
    alone = sys.getrefcount(_Region({}, [], []).keywords)
    with _lock:
        over = [key for key, r in _regions.items() if sys.getrefcount(r.keywords) <= alone + 1]
        finished = [_regions.pop(key) for key in over]
    del finished


def run(op: Op, arrays: list[Array], active: Mask) -> tuple[list[Array], Node | None]:
    """An eager `op.run`, which replays the first run if TF is recomputing it."""
    recording, first = find(op)
    if first is None and not recording:
        return op.run(arrays, active)
    outputs, node, first = recomputation.run(op, arrays, active, False, first)
    for records in recording:
        records.append(first)
    return outputs, node


def find(op: Op) -> tuple[list[list[Any]], Any]:
    """The records of the enclosing first runs, and this call's own if it is being recomputed."""
    return _find(functools.partial(_refuse, op))


def first_state(name: str, state: dict[str, Array], may_draw: bool) -> dict[str, Array] | None:
    """In a second run, the state that a fused model had in the first. Else it notes this one."""

    def refuse() -> None:
        advice = "Call it directly in the recomputed function."
        if may_draw:
            raise NotImplementedError(f"{name}: {_INNER}, its draws cannot be replayed. {advice}")
        warnings.warn(f"{name}: {_INNER}, its state may change twice. {advice}", stacklevel=1)

    if not state or (tf.executing_eagerly() and not may_be_active()):
        return None
    if any(found.tracers for found in _passes()):
        refuse()
    recording, first = _find(refuse)
    for records in recording:
        records.append(first or {key: tf.identity(value) for key, value in state.items()})
    return cast("dict[str, Array] | None", first)


def _find(refuse: Callable[[], None]) -> tuple[list[list[Any]], Any]:
    recording: list[list[Any]] = []
    for found in _passes():
        if found.tracers:
            break
        if (region := _region_of(found)) is None:
            # `tape.jacobian` traces the second run of an eager region.
            refuse()
            break
        if found.is_second:
            return recording, next(found.variables.setdefault(_RECORDS, iter(region.records)), None)
        recording.append(region.records)
    return recording, None


def _passes() -> Iterator[_Pass]:
    """From the inside out, up to the first recomputation."""
    tracers: list[str] = []
    frame: FrameType | None = sys._getframe(1)
    # A call nested in another's body is replayed with that one.
    while frame is not None and frame.f_code is not recomputation.run.__code__:
        code = frame.f_code
        if code.co_name in (_TRACER, _VECTORIZER) and not tf.executing_eagerly():
            tracers = [*tracers, code.co_name]
        elif code.co_name == _SECOND or code.co_qualname == _FIRST:
            yield _Pass(frame.f_locals, code.co_name == _SECOND, tracers)
            if code.co_name == _SECOND:
                return
        frame = frame.f_back


def _region_of(found: _Pass) -> _Region | None:
    keywords = found.variables["kwargs"]
    regions = _regions if tf.executing_eagerly() else _traced_regions
    with _lock:
        if not found.is_second:
            regions.setdefault(id(keywords), _Region(keywords, [], []))
        return regions.get(id(keywords))


def turns(op: Op, compiled: bool) -> list[Array]:
    """The last operand of a `Replaying` site, if the call has effects and lies in an inner graph.

    Both runs of a region may share one trace of a function, so only an operand can tell them apart.
    """
    passes = list(_passes())
    if not passes or not (tracers := passes[-1].tracers):
        return []
    ordering.announce(op.footprint)
    is_mapped = _VECTORIZER in tracers
    # A second run traces a map anew.
    if is_mapped and tracers.count(_TRACER) <= 1 and not passes[-1].is_second:
        return []
    is_plain = not (compiled or is_mapped or private.call_time_values is None)
    # Draws are replayed even beside hidden state, since a result that differs is then an error.
    is_futile = not op.footprint.draws and recomputation.has_hidden_state(op, op.ticket())
    if not is_plain or passes[0].tracers != tracers or is_futile:
        _refuse(op)
        return []
    return [_turn()] if op.footprint.has_effects else []


def _turn() -> Array:
    """Names the logs of the enclosing first runs. That of a recomputation comes last, negated."""
    passes, graph = list(_passes()), tf.compat.v1.get_default_graph()
    depth = len(passes[0].tracers) if passes else 0 if tf.executing_eagerly() else sys.maxsize
    while depth and getattr(graph, "is_control_flow_graph", False):
        graph, depth = graph.outer_graph, depth - 1
    if depth and graph.building_function:
        value = graph.capture_call_time_value(_turn, _TURN, key=_turn)
        # TF's own closure would ask only in eager code, and not where a graph calls the function.
        private.call_time_values.fget(graph).by_ref_external[_turn] = _turn
        return value
    # The 0 keeps the operand from being empty.
    names = [tf.zeros((), tf.int64)]
    for found in passes:
        region = _region_of(found) if found.tracers == passes[0].tracers else None
        if region is not None and not region.log and not found.is_second:
            with graph.as_default() if found.tracers else contextlib.nullcontext():
                region.log.append(_Log() if tf.executing_eagerly() else _new_log_in_graph())
        for log in region.log if region else ():
            name = tf.constant(log.name, tf.int64) if isinstance(log, _Log) else log
            names.append(-name if found.is_second else name)
    return tf.stack(names)


_turn.output_spec = _TURN = tf.TensorSpec([None], tf.int64)  # type: ignore[attr-defined]


_log_names = itertools.count(1)
_logs: weakref.WeakValueDictionary[int, _Log] = weakref.WeakValueDictionary()
# A graph cannot say when a backward pass will no longer come.
_logs_of_graphs: collections.deque[_Log] = collections.deque(maxlen=256)


class _Log:
    """The calls that one first run of a region has made in its inner graphs, in their order."""

    def __init__(self) -> None:
        self.name, self.repeated = next(_log_names), 0
        self.runs: list[tuple[Ticket, Samples]] = []
        _logs[self.name] = self


def _new_log_in_graph() -> Array:
    def begin() -> np.int64:
        _logs_of_graphs.append(log := _Log())
        return np.int64(log.name)

    return tf.reshape(tf.numpy_function(begin, [], tf.int64), ())


class Replaying:
    """A call's site, which its last operand tells whether to repeat an earlier run."""

    def __init__(self, site: Site, op: Op) -> None:
        self._site, self._op, self.track = site, op, site.track

    def run(self, arrays: Sequence[Array], specs: Sequence[Spec] | None = None) -> list[Array]:
        arrays, names = arrays[:-1], arrays[-1].numpy().tolist()[1:]
        logs = [_logs.get(abs(name)) for name in names]
        if not names:
            return self._site.run(arrays, specs)
        if names[-1] > 0:
            ticket = self._op.ticket()
            results = self._site.run(arrays, specs)
            ticket.settle()
            ticket.note_end()
            first = ticket, Samples(results[:-1])
        elif (log := logs.pop()) is None or not log.runs:
            raise RuntimeError(
                f"{self._op.name}: tf.recompute_grad is recomputing a run that is too old to be "
                "repeated. Call the function directly in the recomputed one."
            )
        else:
            first, log.repeated = log.runs[log.repeated % len(log.runs)], log.repeated + 1
            with self._op.second_run(first[0]):
                results = self._site.run(arrays, specs)
            first[1].check(Samples(results[:-1]), self._op.name)
        for log in filter(None, logs):
            log.runs.append(first)
        return results


def _refuse(op: Op) -> None:
    if op.footprint is None:
        return
    advice = "Call it directly in the recomputed function, or pass its state as arguments."
    if op.footprint.draws:
        raise NotImplementedError(f"{op.name}: {_INNER}, its draws cannot be replayed. {advice}")
    if op.footprint.has_effects or recomputation.has_hidden_state(op, op.ticket()):
        warnings.warn(f"{op.name}: {_INNER}, its effects happen twice. {advice}", stacklevel=1)
