"""Captures a torch body's passes, in a memory pool that they share."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ...._protocol.fusion import FusionError
from ...._protocol.replay import Capturer
from .. import private, streams
from . import journal
from .run import graph_nodes, saved_by


class TorchCapturer(Capturer):
    def __init__(self, *given: Any) -> None:
        super().__init__(*given)
        self._pool = torch.cuda.graph_pool_handle()
        on_gpu = [x for x in self.leaves if isinstance(x, torch.Tensor | torch.Generator)]
        on_gpu = [x for x in on_gpu if x.device == torch.device("cuda", self.device)]
        self._generators = [x for x in on_gpu if isinstance(x, torch.Generator)]
        self._weights = [x for x in on_gpu if isinstance(x, torch.Tensor) and not x.is_inference()]
        self._versions: list[int] | None = None
        self._written: set[object] = set()

    @staticmethod
    def settings() -> object:
        precisions = torch.backends.cuda.matmul, torch.backends.cudnn.conv
        is_exact = torch.are_deterministic_algorithms_enabled()
        return *(x.fp32_precision for x in precisions), is_exact, torch.get_default_dtype()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        # Only this gives back the pools of graphs that are gone.
        torch.cuda.empty_cache()
        with contextlib.ExitStack() as stack:
            # A compiled backward pass may overwrite its residuals.
            stack.enter_context(journal.uncompiled())
            # A cast that autocast had kept would be stale after the weight's next update.
            stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
            torch.set_autocast_cache_enabled(False)
            if self._versions and private.set_versions is not None:
                # The captured run stands for a later one, which saw the weights as they are now.
                now = [x._version for x in self._weights]
                stack.callback(private.set_versions, self._weights, now)
                private.set_versions(self._weights, self._versions)
            yield

    @contextlib.contextmanager
    def capturing(self) -> Iterator[None]:
        graph, before = torch.cuda.CUDAGraph(keep_graph=True), [x._version for x in self._weights]
        for generator in self._generators:
            graph.register_generator_state(generator)
        with _on(self.device, self.stream):
            graph.capture_begin(pool=self._pool, capture_error_mode="relaxed")
            try:
                # An end that fails would leave torch's allocator and generators capturing.
                with self.mended():
                    yield
            finally:
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "The CUDA Graph is empty")
                    graph.capture_end()
        self._written = {journal.place(x) for x, n in zip(self._weights, before) if x._version != n}
        self._latest, self.graph = graph, graph.raw_cuda_graph()
        self.kept.append(graph)

    def launcher(self) -> Callable[[int], object]:
        return functools.partial(_launch, self._latest, self.device)

    def settle(self, run: Any) -> list[tuple[int, int]]:
        self._versions = [x._version for x in self._weights]
        nodes = graph_nodes(run.outputs) if run is not None and self._written else ()
        if any(journal.place(x) in self._written for node in nodes for x in saved_by(node)):
            raise FusionError(
                "it writes to a tensor that it closes over and that its gradient needs, so a later "
                "call would spoil an earlier one's. Compute with a clone"
            )
        held = []
        for segment in self._segments():
            used = [b for b in segment["blocks"] if b["state"] != "inactive"]
            if used:
                held.append((used[0]["address"], used[-1]["address"] + used[-1]["size"]))
        return held

    def nbytes(self) -> int:
        return sum(segment["total_size"] for segment in self._segments())

    def _segments(self) -> list[dict[str, Any]]:
        segments = torch.cuda.memory_snapshot()
        return [x for x in segments if tuple(x["segment_pool_id"]) == tuple(self._pool)]


def _on(device: int, stream: int) -> contextlib.AbstractContextManager[object]:
    return streams.switch(device, stream, False) or contextlib.nullcontext()


def _launch(graph: Any, device: int, stream: int) -> None:
    with _on(device, stream):
        graph.replay()
