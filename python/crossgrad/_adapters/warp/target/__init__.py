"""Warp as the callee: reverse mode through `wp.Tape`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import warp as wp

from crossgrad import FusionError, Linearization, Target

from ..arrays import is_float, shaped_like
from ..private import require_attributes
from ..structs import is_struct_type
from .capture import ONE_AT_A_TIME, WarpCapturer, is_for_replay
from .effects import plain
from .history import memory_of
from .interception import current_recording, install, reporting_to
from .recording import Recording
from .saving import saver

_OWN_COPY = "_crossgrad_own_copy"


@contextlib.contextmanager
def _on_device_of(arrays: Sequence[Any]) -> Iterator[None]:
    wp.init()
    with ONE_AT_A_TIME, wp.ScopedDevice(arrays[0].device if arrays else None):
        yield


class WarpTarget(Target):
    def call(self, body: Any, inputs: list[Any]) -> list[Any]:
        with _on_device_of(inputs):
            return super().call(body, inputs)

    def linearize(
        self, body: Any, inputs: list[Any], active: Sequence[bool], collect: bool
    ) -> tuple[list[Any], Linearization]:
        with _on_device_of(inputs):
            require_attributes()
            # Also those that are not active: `wp.empty_like` takes the flag from its model, and
            # an array without it would cut off the gradients of the others.
            for array in inputs:
                array.requires_grad = is_float(array)
            install()
            recording = Recording(body.name, inputs, active)
            with recording.taping(), reporting_to(recording):
                outputs = body(*inputs)
            with reporting_to(None, is_deaf=True):
                if is_for_replay(wp.get_device()):
                    recording.save_for_replays()
                else:
                    recording.save_captured()
        return outputs, _Run(body.name, recording, inputs, outputs)

    def capturer(self) -> type[WarpCapturer]:
        if not hasattr(wp, "ScopedAllocator") or not hasattr(wp, "CaptureMode"):
            raise FusionError(f"Warp {wp.__version__} is too old for that. Upgrade it")
        return WarpCapturer

    def holds_state(self, cls: type) -> bool:
        return issubclass(cls, wp.Mesh) or is_struct_type(cls)

    def save_state(self, value: Any) -> Callable[[], object] | None:
        return saver(value)

    def memory_id(self, array: Any) -> Hashable:
        return next((memory_of(part).root.ptr for part in plain(array)), id(array))

    def clone(self, array: Any) -> Any:
        recording = current_recording()
        if recording is not None and recording.replaces(array):
            with reporting_to(None, is_deaf=True):
                clone = wp.clone(array, requires_grad=False)
                clone.requires_grad = array.requires_grad
            recording.replace(array, clone)
        else:
            clone = wp.clone(array)
        setattr(clone, _OWN_COPY, True)
        return shaped_like(clone, array)

    def differs(self, clone: Any, original: Any) -> bool:
        # Nothing would reveal a write in a later call, so a body that got a copy always gets one.
        # Only with copy=False does it get the caller's array, which is checked here once.
        return hasattr(clone, _OWN_COPY) or clone.numpy().tobytes() != original.numpy().tobytes()

    def views_retained(self, output: Any) -> bool:
        # A view has no deleter, nor has an array over memory that is not Warp's.
        return getattr(output, "deleter", None) is None

    def restore(self, array: Any, contents: Any) -> None:
        wp.copy(array, contents)


class _Run(Linearization):
    def __init__(
        self, name: str, recording: Recording, inputs: list[Any], outputs: list[Any]
    ) -> None:
        self._name, self._recording, self._inputs, self._outputs = name, recording, inputs, outputs
        self.differentiable = [is_float(output) for output in outputs]

    def vjp(self, cotangents: Sequence[Any], wrt: Sequence[bool]) -> Sequence[Any]:
        wanted = [array if on else None for array, on in zip(self._inputs, wrt)]
        with _on_device_of(self._inputs), reporting_to(None, is_deaf=True):
            return self._recording.gradients(self._outputs, cotangents, wanted)

    def jvp(self, tangents: Sequence[Any]) -> Sequence[Any]:
        raise NotImplementedError(
            f"{self._name}: Warp has no forward mode. Use reverse mode, or give wrap both a "
            "jvp= and a vjp= rule."
        )

    def nbytes(self) -> int:
        return self._recording.nbytes()
