"""Lets a body use JAX on one of XLA's own threads.

A program launched from there could wait for ever: for the program that it is nested in, for a place
in the device's queue, or for the very thread that it blocks. So it runs on a spare CPU client,
which has a queue and threads of its own. The body sees only arrays of the ordinary client.
"""

from __future__ import annotations

import contextlib
import operator
import sys
import threading
import traceback
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, set_current_trace

from .. import private

_idle_devices: list[Any] = []
"""One device of each spare client that runs nothing now. A busy one may be waiting for us."""

_unbound_jaxprs: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


class _Thread(threading.local):
    def __init__(self) -> None:
        # Python code that launched the program would be further up the stack.
        frames = traceback.walk_stack(sys._getframe())
        self.is_xlas = all(frame.f_globals.get("__package__") == __package__ for frame, _ in frames)


_thread = _Thread()


def scope() -> contextlib.AbstractContextManager[object] | None:
    return _aside() if _thread.is_xlas else None


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """`jax.core.eval_context`, but safe on this thread, and on one device as a body is."""
    with contextlib.ExitStack() as stack:
        if not jax.sharding.get_abstract_mesh().empty:
            # JAX refuses this under a named axis, as in `shard_map`.
            with jax.core.eval_context(), contextlib.suppress(ValueError):
                stack.enter_context(jax.set_mesh(None))
        stack.enter_context(_aside() if _thread.is_xlas else jax.core.eval_context())
        yield


@contextlib.contextmanager
def _aside() -> Iterator[None]:
    diverting = set_current_trace(_ASIDE) if private.make_cpu_client else jax.core.eval_context()
    try:
        with jax.no_execution(True), diverting:
            yield
    except RuntimeError as error:
        if "no_execution" in str(error):
            error.add_note(_REFUSAL if private.make_cpu_client else _NO_PUBLIC_ROUTE)
        raise


_REFUSAL = (
    "crossgrad: XLA ran this body on one of its own threads, where JAX code would deadlock if it "
    "uses a GPU, several devices, a Ref, an ahead-of-time compiled function or "
    "ensure_compile_time_eval. Move that code out of the body."
)
_NO_PUBLIC_ROUTE = (
    "crossgrad: XLA ran this body on one of its own threads, where JAX code needs private entry "
    "points, which are missing or switched off. Move the JAX code out of the body."
)


class _Aside(jax.core.Trace):
    """Evaluates each primitive on a spare client."""

    def process_primitive(self, primitive: Any, args: Sequence[Any], params: Any) -> Any:
        if primitive.name.startswith("crossgrad"):
            # It launches nothing itself, and its body may use JAX in turn.
            with set_current_trace(self):
                return primitive.impl(*args, **params)
        with jax.core.eval_context():
            if not _can_move(args):
                return primitive.bind(*args, **params)
            params = {name: _unbound(value) for name, value in params.items()}
            with _spare_device() as device, jax.default_device(device), jax.no_execution(False):
                results = jax.block_until_ready(primitive.bind(*_moved(args, device), **params))
                return _moved(results, jax.local_devices(backend="cpu")[0])

    def stage_value(self, value: Any) -> Any:
        if isinstance(value, jax.Array):
            return value
        with jax.core.eval_context():
            return jax.device_put(value)

    def process_call(self, primitive: Any, function: Any, *rest: Any, **_: Any) -> Any:
        return self._call(function, rest[0])

    def process_custom_jvp_call(self, primitive: Any, function: Any, *rest: Any, **_: Any) -> Any:
        return self._call(function, rest[-1])

    process_custom_vjp_call = process_custom_jvp_call

    def _call(self, function: Any, args: Sequence[Any]) -> Any:
        with set_current_trace(self):
            return function.call_wrapped(*args)


_ASIDE = _Aside()


def _can_move(args: Sequence[Any]) -> bool:
    devices = {device for x in args if isinstance(x, jax.Array) for device in x.devices()}
    default = jax.config.jax_default_device or jax.default_backend()
    platforms = [getattr(device, "platform", device) for device in devices or [default]]
    return platforms == ["cpu"] and not any(isinstance(x, jax.Ref) for x in args)


def _moved(arrays: Any, device: Any) -> Any:
    return jax.tree.map(
        lambda x: jax.device_put(x, device) if isinstance(x, jax.Array) else x, arrays
    )


def _unbound(value: Any) -> Any:
    """A primitive's parameter, without constants that would tie it to the ordinary client."""
    if type(value) is tuple:
        parts = tuple(map(_unbound, value))
        return value if all(map(operator.is_, parts, value)) else parts
    # Older releases compile constants in, and keep them outside the jaxpr.
    if not isinstance(value, Jaxpr) or not hasattr(value, "consts"):
        return value
    if value not in _unbound_jaxprs:
        consts = [np.asarray(c) if _is_committed(c) else c for c in value.consts]
        is_same, equations = all(map(operator.is_, consts, value.consts)), []
        for equation in value.eqns:
            params = {name: _unbound(inner) for name, inner in equation.params.items()}
            is_same &= all(map(operator.is_, params.values(), equation.params.values()))
            equations.append(equation.replace(params=params))
        _unbound_jaxprs[value] = None if is_same else value.replace(consts=consts, eqns=equations)
    return _unbound_jaxprs[value] or value


def _is_committed(constant: Any) -> bool:
    is_numeric = isinstance(constant, jax.Array) and isinstance(constant.dtype, np.dtype)
    return bool(is_numeric and constant.committed)


@contextlib.contextmanager
def _spare_device() -> Iterator[Any]:
    try:
        device = _idle_devices.pop()
    except IndexError:
        device = private.new_cpu_device()
    try:
        yield device
    finally:
        _idle_devices.append(device)
