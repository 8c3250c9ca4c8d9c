"""Captures a Warp body's passes."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import warp as wp

from crossgrad import Capturer

# Warp's tape, and its default device and stream, belong to the process. So one thread's launches
# would be recorded on another's tape.
ONE_AT_A_TIME = threading.RLock()


class _Allocator:
    """A node of the graph would allocate where no run's residuals could be set aside from."""

    def __init__(self, allocate: Callable[[int], int]) -> None:
        self.allocate = allocate

    def deallocate(self, ptr: int, size_in_bytes: int) -> None:
        pass


def is_replays_own(array: Any) -> bool:
    return isinstance(getattr(getattr(array, "deleter", None), "__self__", None), _Allocator)


def is_for_replay(device: Any) -> bool:
    """Whether the run under way is being captured, and so stands for all later ones."""
    is_capturing = device.is_cuda and device.is_capturing and hasattr(wp, "ScopedAllocator")
    return bool(is_capturing) and isinstance(wp.get_device_allocator(device), _Allocator)


@functools.cache
def _foreign_stream(device: int, handle: int) -> Any:
    """Warp forgets a handle when any object for it goes, and later signatures get it again."""
    return wp.Stream(f"cuda:{device}", cuda_stream=handle)


class WarpCapturer(Capturer):
    def running(self) -> contextlib.AbstractContextManager[object]:
        return ONE_AT_A_TIME

    @contextlib.contextmanager
    def capturing(self) -> Iterator[None]:
        stream = _foreign_stream(self.device, self.stream)
        with wp.ScopedStream(stream), wp.ScopedAllocator(stream.device, _Allocator(self.allocate)):
            wp.capture_begin(stream=stream, capture_mode=wp.CaptureMode.RELAXED)
            try:
                yield
            except BaseException:
                with contextlib.suppress(RuntimeError):
                    wp.capture_end(stream=stream)
                raise
            graph = wp.capture_end(stream=stream)
        self.graph = graph.graph.value
        self.kept.append(graph)
