"""Captures a CuPy body's passes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import cupy

from ...._core import Arena
from ...._protocol.replay import Capturer
from .. import streams


class CuPyCapturer(Capturer):
    def __init__(self, arena: Arena, leaves: Sequence[Any]) -> None:
        super().__init__(arena, leaves)

        def take(nbytes: int) -> Any:
            memory = cupy.cuda.UnownedMemory(arena.take(nbytes), nbytes, arena, arena.device)
            return cupy.cuda.MemoryPointer(memory, 0)

        # Temporaries share their memory, which `allocate` alone would not let them.
        self._pool = cupy.cuda.MemoryPool(take)

    @contextlib.contextmanager
    def capturing(self) -> Iterator[None]:
        with streams.switched(self.device, self.stream, False):
            stream = cupy.cuda.get_current_stream()
            stream.begin_capture(cupy.cuda.runtime.streamCaptureModeRelaxed)
            try:
                with self.mended(), streams.allocating_for_graph(self._pool.malloc):
                    yield
            finally:
                graph = stream.end_capture()
        self.graph = graph.graph
        self.kept.append(graph)
