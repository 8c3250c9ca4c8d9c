"""Warp as the caller: a call is one entry on the open `wp.Tape`."""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import warp as wp

from crossgrad import Source

from .arrays import is_float, scalar_type, shaped_like
from .private import open_tape
from .target.effects import Effect, plain
from .target.interception import current_recording, reporting_to
from .target.recording import BodyTape

_is_recorded = contextvars.ContextVar("is_recorded", default=False)


class WarpSource(Source):
    collects_captured = True

    def bind(self, op: Any, arrays: list[Any]) -> Sequence[Any]:
        tape, recording = _own_tape(), current_recording()
        if tape is None:
            return super().bind(op, arrays)
        # Inside a Warp body, the run knows what is tracked, and lends gradients where they lack.
        is_tracked = _wants_gradient if recording is None else recording.depends
        active = [isinstance(x, wp.array) and x.size > 0 and is_tracked(x) for x in arrays]
        with _off_the_tape(is_recorded=True):
            # Kernels reuse their buffers, and nothing would tell the target, which keeps these.
            results, node = op.run(list(map(_copy, arrays)), active, True)
            if node is None:
                return list(results)
            results = list(map(_copy, results))
            for result, is_differentiable in zip(results, node.differentiable):
                result.requires_grad = is_differentiable
        inputs = [x if on else None for x, on in zip(arrays, active)]
        outputs = [y if y.requires_grad and y.size else None for y in results]
        if recording is None:
            _record(tape, node, inputs, outputs)
        else:
            effect = Effect(f"the call of {op.name}", reads=plain(*inputs), stores=plain(*outputs))
            effect.has_hidden_inputs = True  # It may have used captured weights.
            inputs = [None if x is None else recording.tracked(x) for x in inputs]
            recording.perform(effect, lambda: _record(tape, node, inputs, outputs))
        return results

    def is_lost_abroad(self, array: Any) -> bool:
        return _is_recorded.get() and _wants_gradient(array)


def _wants_gradient(array: Any) -> bool:
    return bool(getattr(array, "requires_grad", False)) and is_float(array)


def _own_tape() -> Any:
    """The open tape, unless it is that of a Warp body on another thread."""
    tape = open_tape()
    return None if isinstance(tape, BodyTape) and current_recording() is None else tape


@contextlib.contextmanager
def _off_the_tape(is_recorded: bool = False) -> Iterator[None]:
    """Warp has one tape at a time, and a body may call back into Warp."""
    with contextlib.ExitStack() as stack:
        if (tape := _own_tape()) is not None:
            tape.__exit__(None, None, None)
            stack.callback(tape.__enter__)
            stack.enter_context(reporting_to(None))
        stack.callback(_is_recorded.reset, _is_recorded.set(is_recorded))
        yield


def _copy(array: Any) -> Any:
    if not isinstance(array, wp.array):
        return array
    return shaped_like(wp.clone(array, requires_grad=False), array)


def _record(tape: Any, node: Any, inputs: list[Any], outputs: list[Any]) -> None:
    tape.record_func(functools.partial(_adjoint, node, inputs, outputs), plain(*inputs, *outputs))


def _adjoint(node: Any, inputs: list[Any], outputs: list[Any]) -> None:
    """As a kernel's adjoint does, it adds to its inputs' gradients and uses up its outputs'."""
    with _off_the_tape():
        seeds = list(map(_gradient_of, outputs))
        if sum(seed is not None for seed in seeds) > 1:
            # A result that the loss does not use must not turn an infinite slope into a NaN.
            seeds = [None if seed is None or _is_zero(seed) else seed for seed in seeds]
        totals = list(map(_gradient_of, inputs))
        for total, gradient in zip(totals, node.vjp(seeds, [x is not None for x in totals])):
            if gradient is not None:
                wp.map(wp.add, total, gradient, out=total)
        for output, seed in zip(outputs, seeds):
            if seed is not None and not getattr(output, "retain_grad", False):
                seed.zero_()


def _gradient_of(array: Any) -> Any:
    if array is None or array.grad is None:
        return None
    return shaped_like(array.grad.view(scalar_type(array)), array)


def _is_zero(seed: Any) -> bool:
    """Asking a GPU would make the host wait."""
    return bool(seed.device.is_cpu) and not seed.numpy().any()
