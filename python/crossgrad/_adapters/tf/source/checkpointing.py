"""Makes `tf.recompute_grad` repeat a wrapped call faithfully.

TF replays no random state, and offers no hook at the two runs. So a call finds them on the stack,
where both see the very dict that holds the region's keyword arguments.
"""

from __future__ import annotations

import sys
import threading
import warnings
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple

import tensorflow as tf

from ...._protocol import Array, Mask
from ...._runtime import recomputation
from .. import private

if TYPE_CHECKING:
    from ...._core import Node, Op

_FIRST, _SECOND = "recompute_grad.<locals>.inner", "inner_recompute_grad"
_RECORDS = "_crossgrad_records"


class _Region(NamedTuple):
    keywords: dict[str, Any]
    records: list[Any]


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
    alone = sys.getrefcount(_Region({}, []).keywords)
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
    recording: list[list[Any]] = []
    frame: FrameType | None = sys._getframe(1)
    # A call nested in another's body is replayed with that one.
    while frame is not None and frame.f_code is not recomputation.run.__code__:
        is_second = frame.f_code.co_name == _SECOND
        if is_second or frame.f_code.co_qualname == _FIRST:
            variables = frame.f_locals
            if _is_in_inner_graph(frame):
                # A second run traces a map anew, but would reuse a function's trace unseen.
                if is_second or not _is_only_mapped(frame):
                    _refuse(op)
                break
            keywords = variables["kwargs"]
            regions = _regions if tf.executing_eagerly() else _traced_regions
            if is_second and id(keywords) not in regions:
                # `tape.jacobian` traces the second run of an eager region.
                _refuse(op)
                break
            with _lock:
                records = regions.setdefault(id(keywords), _Region(keywords, [])).records
            if is_second:
                return recording, next(variables.setdefault(_RECORDS, iter(records)), None)
            recording.append(records)
        frame = frame.f_back
    return recording, None


def _is_in_inner_graph(region: FrameType) -> bool:
    """Whether the call is being traced into a function, a branch or a loop within the region."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame is not region:
        if frame.f_code.co_name in ("func_graph_from_py_func", "_pfor_impl"):
            return not tf.executing_eagerly()
        frame = frame.f_back
    return False


def _is_only_mapped(region: FrameType) -> bool:
    """Whether the call lies in a `tf.vectorized_map`, with no function of the user's around it."""
    names = []
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame is not region:
        names.append(frame.f_code.co_name)
        frame = frame.f_back
    return "_pfor_impl" in names and names.count("func_graph_from_py_func") <= 1


def _refuse(op: Op) -> None:
    if op.footprint is None:
        return
    advice = "Call it directly in the recomputed function, or pass its state as arguments."
    place = "inside a function, a branch or a loop that tf.recompute_grad runs twice"
    if op.footprint.draws:
        raise NotImplementedError(f"{op.name}: {place}, its draws cannot be replayed. {advice}")
    if op.footprint.has_effects:
        warnings.warn(f"{op.name}: {place}, its effects happen twice. {advice}", stacklevel=1)
