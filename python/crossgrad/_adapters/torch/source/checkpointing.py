"""Makes activation checkpointing repeat a wrapped call faithfully.

torch replays only its own random state, and offers no hook at a checkpoint's two runs. So a call
finds them on the stack, and leaves a record on torch's object for the checkpointed region.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, TypeVar

import torch

from ...._core import Node, Op
from ...._protocol import Array, Mask
from ...._runtime import recomputation
from .. import private

T = TypeVar("T")

_MODULE = "torch.utils.checkpoint"
_COMPOSABLE = "torch.distributed._composable.checkpoint_activation"
_ENTRIES = frozenset(("forward", "backward", "_call_impl"))
_RECORDS = "_crossgrad_records"


def may_be_active() -> bool:
    """A quick test that is true in both runs of both kinds of checkpoint."""
    if private.saved_tensor_hooks is None or private.graph_task is None:
        return _MODULE in sys.modules
    return (
        private.saved_tensor_hooks(False) is not None
        or private.graph_task() != -1
        # It is off inside an `autograd.Function`'s forward pass.
        or not (private.has_forward_mode and private.has_forward_mode())
    )


def may_have_hooks() -> bool:
    return private.saved_tensor_hooks is None or private.saved_tensor_hooks(False) is not None


def drops_saved_tensors() -> bool:
    hooks = private.saved_tensor_hooks and private.saved_tensor_hooks(False)
    return bool(hooks) and getattr(hooks[0], "__module__", None) == _MODULE


def run(
    op: Op, arrays: list[Array], active: Mask | None, collect: bool
) -> tuple[list[Array], Node | None]:
    """`op.run`, which replays the first run if a checkpoint is recomputing it."""
    recording, first = _regions(op.name)
    if first is None and not recording:
        return op.run(arrays, active, collect)
    with unhooked():
        outputs, node, first = recomputation.run(op, arrays, active, collect, first)
    for records in recording:
        records.append((op.name, first))
    return outputs, node


def recall(owner: object, make: Callable[[], T]) -> tuple[T, bool]:
    """What `make` gave `owner` in the first run, and whether this is a checkpoint's second."""
    recording, first = _regions(id(owner))
    value = make() if first is None else first
    for records in recording:
        records.append((id(owner), value))
    return value, first is not None


@contextlib.contextmanager
def unhooked() -> Iterator[None]:
    """A block in which a checkpoint does not count what a nested torch body saves as its own."""
    if private.saved_tensor_hooks is None or None in (private.pop_hooks, private.push_hooks):
        with contextlib.ExitStack() as stack:
            if any(_region(frame)[0] is not None for frame in _frames(None)):
                # Under `torch.func.grad` there can be no hooks, not even ours.
                with contextlib.suppress(RuntimeError):
                    plain = torch.autograd.graph.saved_tensors_hooks(torch.detach, torch.detach)
                    stack.enter_context(plain)
            yield
        return
    suspended = []
    try:
        while drops_saved_tensors():
            suspended.append(private.saved_tensor_hooks(False))
            private.pop_hooks()
        yield
    finally:
        for hooks in reversed(suspended):
            private.push_hooks(*hooks)


def _frames(stop: object) -> Iterator[FrameType]:
    """Those that `_region` may know. Each compiled call comes by here, so the test is quick."""
    frame: FrameType | None = sys._getframe(1)
    theirs = getattr(sys.modules.get(_MODULE), "__dict__", None)
    while frame is not None and (code := frame.f_code) is not stop:
        if code.co_name in _ENTRIES or frame.f_globals is theirs:
            yield frame
        frame = frame.f_back


def _regions(name: object) -> tuple[list[list[Any]], Any]:
    """The records of the enclosing first runs, and that of `name` if it is being recomputed."""
    recording: list[list[Any]] = []
    # A call nested in another's body is replayed with that one.
    for frame in _frames(recomputation.run.__code__):
        region, is_recomputing = _region(frame)
        if region is not None and is_recomputing:
            # The frame lasts for one recomputation, and each starts from the first record.
            remaining = frame.f_locals.get(_RECORDS)
            if remaining is None:
                remaining = frame.f_locals[_RECORDS] = list(vars(region).get(_RECORDS, ()))[::-1]
            return recording, remaining.pop()[1] if remaining and remaining[-1][0] == name else None
        if region is not None:
            recording.append(vars(region).setdefault(_RECORDS, []))
    return recording, None


def _region(frame: FrameType) -> tuple[Any, bool]:
    """The checkpointed region that a frame runs, if any, and whether for the second time."""
    code = frame.f_code
    if code.co_name in ("forward", "backward"):
        # Training libraries have reentrant checkpoints of their own, named much like torch's.
        is_checkpoint = code.co_varnames[:1] == ("ctx",) and "Checkpoint" in code.co_qualname
        context = frame.f_locals["ctx"] if is_checkpoint else None
        is_function = isinstance(context, torch.autograd.function.FunctionCtx)
        return context if is_function else None, code.co_name == "backward"
    if code.co_name == "_call_impl" and _COMPOSABLE in sys.modules:
        state = sys.modules[_COMPOSABLE].checkpoint.state(frame.f_locals["self"])
        return _region_of(getattr(state, "_ac_generator", None)), False
    if frame.f_globals.get("__name__") != _MODULE:
        return None, False
    private.require_known_checkpoints(recall)
    if code.co_name == "unpack_hook":
        return frame.f_locals.get("frame"), True
    return _region_of(frame.f_locals.get("gen")), False


def _region_of(generator: Any) -> Any:
    """Around a first run that is not reentrant, torch waits in a generator."""
    setup = getattr(generator, "gi_frame", None)
    return setup and setup.f_locals.get("new_frame")
