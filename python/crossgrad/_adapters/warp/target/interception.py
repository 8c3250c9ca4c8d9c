"""Every function of Warp that crossgrad intercepts: those that write to arrays, or read them out.

Warp's tape hears of a launch only afterwards, when the old values are gone, and of most other
writes not at all. While no run is recorded or awaits its backward pass, each function is unchanged.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import warp as wp

from .adjoints import flaw_of
from .effects import Effect, of_kernel, plain
from .history import MEMORIES, before_unknown_writes, before_write
from .recording import Recording

_Operation = Callable[..., Any]
_NO_ADJOINT = "has no adjoint. Do that work in a kernel, or give wrap a vjp= rule."
# What each of these writes to. They read their other arrays.
_UTILITIES = {
    "array_sum": ("out",),
    "array_inner": ("out",),
    "array_scan": ("out_array",),
    "radix_sort_pairs": ("keys", "values"),
    "segmented_sort_pairs": ("keys", "values"),
    "runlength_encode": ("run_values", "run_lengths"),
}


class _Thread(threading.local):
    recording: Recording | None = None
    is_deaf = False


_thread = _Thread()


def current_recording() -> Recording | None:
    return _thread.recording


@contextlib.contextmanager
def reporting_to(recording: Recording | None, is_deaf: bool = False) -> Iterator[None]:
    outer = _thread.recording, _thread.is_deaf
    _thread.recording, _thread.is_deaf = recording, is_deaf
    try:
        yield
    finally:
        _thread.recording, _thread.is_deaf = outer


@functools.cache
def install() -> None:
    _intercept(wp.launch, _launch)
    _intercept(wp.copy, _copy)
    _intercept(wp.clone, _clone)
    _intercept(wp.array.zero_, _fill)
    _intercept(wp.array.fill_, _fill)
    _intercept(wp.array.numpy, _read_out)
    _intercept(wp.Launch.launch, _relaunch)
    _intercept(wp.capture_launch, _launch_graph)
    for name in _UTILITIES:
        _intercept(getattr(wp.utils, name), functools.partial(_utility, name))


def _forward(*args: Any, _crossgrad: Any, **kwargs: Any) -> Any:
    return _crossgrad(args, kwargs)


def _intercept(function: Any, handler: Callable[..., Any]) -> None:
    """Changes the function object itself, since libraries import these under names of their own."""
    function = inspect.unwrap(function)
    signature = inspect.signature(function)
    original = types.FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__
    )
    original.__kwdefaults__ = function.__kwdefaults__

    def intercepted(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        recording = _thread.recording
        if _thread.is_deaf or (recording is None and not MEMORIES):
            return original(*args, **kwargs)
        given = dict(zip(signature.parameters, args), **kwargs)

        def operation(**changes: Any) -> Any:
            return original(**given | changes) if changes else original(*args, **kwargs)

        _thread.is_deaf = True
        try:
            return handler(recording, operation, given)
        finally:
            _thread.is_deaf = False

    function.__signature__ = signature
    function.__kwdefaults__ = {"_crossgrad": intercepted}
    function.__code__ = _forward.__code__.replace(co_name=function.__name__)


def _perform(recording: Recording | None, effect: Effect, operation: _Operation) -> Any:
    if recording is not None:
        return recording.perform(effect, operation)
    for array in effect.writes:
        before_write(array, None)
    return operation()


def _launch(recording: Recording | None, operation: _Operation, given: dict[str, Any]) -> Any:
    kernel = given.get("kernel")
    if not isinstance(kernel, wp.Kernel) or given.get("record_cmd") or given.get("adjoint"):
        return operation()
    effect = of_kernel(kernel, values := [*given.get("inputs", ()), *given.get("outputs", ())])
    if recording is not None and (reduction := recording.sum_among(values)):
        effect.has_hidden_inputs = True
        effect.obstacle = (
            f"is given a number from {reduction}, and that has no adjoint. Sum into an array with "
            "wp.atomic_add, or sum a wp.clone(array, requires_grad=False) to make it a constant."
        )
    if recording is not None:
        effect.obstacle = flaw_of(kernel, values, recording.depends) or effect.obstacle
    if not (kernel.module.options | kernel.options).get("enable_backward", True):
        effect.has_adjoint = False
        effect.obstacle = (
            "has no adjoint, since enable_backward is off for it or its module. Turn that on, give "
            "wrap a vjp= rule, or give the kernel wp.clone(array, requires_grad=False) to make "
            "its result a constant."
        )
    return _perform(recording, effect, operation)


def _relaunch(recording: Recording | None, operation: _Operation, given: dict[str, Any]) -> Any:
    kernel, values = given["self"].kernel, getattr(given["self"], "fwd_args", None)
    if values is None:
        return _unknown(recording, operation, f"a recorded launch of the kernel {kernel.key}")
    effect = of_kernel(kernel, values)
    effect.obstacle = "was recorded with record_cmd=True, so Warp's tape skips it. Use wp.launch."
    return _perform(recording, effect, operation)


def _launch_graph(recording: Recording | None, operation: _Operation, given: dict[str, Any]) -> Any:
    return _unknown(recording, operation, "a graph with wp.capture_launch")


def _unknown(recording: Recording | None, operation: _Operation, name: str) -> Any:
    before_unknown_writes()
    if recording is not None:
        recording.note_unknown(name)
    return operation()


def _copy(recording: Recording | None, operation: _Operation, given: dict[str, Any]) -> Any:
    dest, src = given.get("dest"), given.get("src")
    written, read = plain(dest), plain(src)
    if not written or not read:
        return operation()
    effect = Effect("wp.copy", reads=read, stores=written)
    if recording is None:
        return _perform(None, effect, operation)
    if not (isinstance(dest, wp.array) and isinstance(src, wp.array)):
        effect.name, effect.obstacle = "a copy of an indexed array", _NO_ADJOINT
        return recording.perform(effect, operation)
    first, count = given.get("dest_offset", 0), given.get("count") or src.size
    if count < dest.size and first + count <= dest.size and (dest.is_contiguous or dest.ndim == 1):
        effect.stores = [dest.flatten()[int(first) : int(first + count)]]
    if not recording.depends(src) and not (src.requires_grad and dest.requires_grad):
        return recording.overwrite(effect.stores[0], operation)
    return recording.perform(
        effect, lambda: operation(dest=recording.tracked(dest), src=recording.tracked(src))
    )


def _clone(recording: Recording | None, operation: _Operation, given: dict[str, Any]) -> Any:
    if given.get("requires_grad") is False:  # Warp's way to stop a gradient.
        return operation()
    with reporting_to(recording):
        return operation()


def _fill(recording: Recording | None, operation: _Operation, given: dict[str, Any]) -> Any:
    if recording is not None and given["self"].size:
        return recording.overwrite(given["self"], operation)
    return _perform(None, Effect("a fill", stores=plain(given["self"])), operation)


def _read_out(recording: Recording | None, operation: _Operation, given: dict[str, Any]) -> Any:
    for array in plain(given["self"]):
        if recording is not None:
            recording.note_host_read(array)
        if array.device.is_cpu:  # The NumPy array is a view, and can be written to.
            before_write(array, None)
    return operation()


def _utility(
    name: str, recording: Recording | None, operation: _Operation, given: dict[str, Any]
) -> Any:
    written = plain(*map(given.get, _UTILITIES[name]))
    read = plain(*[v for k, v in given.items() if "sort" in name or k not in _UTILITIES[name]])
    effect = Effect(f"wp.utils.{name}", reads=read, stores=written, obstacle=_NO_ADJOINT)
    result = _perform(recording, effect, operation)
    if recording is not None and not written:
        if isinstance(result, wp.array):
            recording.perform(dataclasses.replace(effect, stores=plain(result)), lambda: None)
        else:
            recording.note_sum(effect.name, read, result)
    return result
