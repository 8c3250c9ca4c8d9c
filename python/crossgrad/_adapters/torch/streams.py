"""Finds and switches torch's current CUDA stream."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch

from . import private


def current(device: int) -> int:
    # A tensor that came through DLPack does not start torch's CUDA state, which has generators.
    if private.raw_stream is None or not torch.cuda.default_generators:
        return int(torch.cuda.current_stream(device).cuda_stream)
    return int(private.raw_stream(device))


def switch(
    device: int, stream: int, capturing: bool
) -> contextlib.AbstractContextManager[object] | None:
    is_current = (current(device) or 1) == stream
    on_device = (private.get_device or torch.cuda.current_device)() == device
    if is_current:
        return None if on_device else torch.cuda.device(device)
    if capturing:
        # torch's allocator would know nothing of a capture that another framework began.
        return None
    if on_device and private.get_stream is not None and private.set_stream is not None:
        return _QuickSwitch(_foreign_stream(device, stream))
    return _switched(device, stream)


@functools.lru_cache(maxsize=64)
def _foreign_stream(device: int, stream: int) -> Any:
    return torch.cuda.ExternalStream(stream, device)


@contextlib.contextmanager
def _switched(device: int, stream: int) -> Iterator[None]:
    with torch.cuda.device(device), torch.cuda.stream(_foreign_stream(device, stream)):
        yield


class _QuickSwitch:
    """`torch.cuda.stream` for the current device, with no stream objects to build."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __enter__(self) -> None:
        stream = self._stream
        self._previous = private.get_stream(stream.device_index)
        private.set_stream(stream.stream_id, stream.device_index, stream.device_type)

    def __exit__(self, *error: object) -> None:
        private.set_stream(*self._previous)
