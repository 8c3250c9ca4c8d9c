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

_Mode: Any = private.dispatch_mode or object


class _Trial(_Mode):
    """A real run of a pass. It notes a draw for which a generator had been given another seed."""

    supports_higher_order_operators = True
    is_reseeded = False

    def __init__(self, generators: list[Any]) -> None:
        super().__init__()
        self._seeds = [(x, x.initial_seed()) for x in generators]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (schema := getattr(func, "_schema", None)) is None:
            return func(*args, **kwargs)
        given = dict(zip((a.name for a in schema.arguments), args, strict=False))
        if journal.draws(func, given | kwargs):
            self.is_reseeded |= any(x.initial_seed() != seed for x, seed in self._seeds)
        if schema.name.endswith("efficient_attention_backward"):
            # A captured run keeps its seed on the GPU. Outside a capture, the host reads it.
            args = [x.cpu() if name.startswith("philox_") else x for name, x in given.items()]
        return func(*args, **kwargs)


class TorchCapturer(Capturer):
    def __init__(self, *given: Any) -> None:
        super().__init__(*given)
        self._pool = torch.cuda.graph_pool_handle()
        on_gpu = [x for x in self.leaves if isinstance(x, torch.Tensor | torch.Generator)]
        # A generator's device need not have an index.
        here = torch.device("cuda", self.device), torch.device("cuda")
        on_gpu = [x for x in on_gpu if x.device in here]
        self._generators = [x for x in on_gpu if isinstance(x, torch.Generator)]
        self._weights = [x for x in on_gpu if isinstance(x, torch.Tensor) and not x.is_inference()]
        self._versions: list[int] | None = None
        self._written: set[object] = set()

    @staticmethod
    def settings() -> object:
        precisions = torch.backends.cuda.matmul, torch.backends.cudnn.conv
        is_exact = torch.are_deterministic_algorithms_enabled()
        return *(x.fp32_precision for x in precisions), is_exact, torch.get_default_dtype()

    @staticmethod
    def layout(array: Any) -> object:
        is_dense = isinstance(array, torch.Tensor) and array.layout is torch.strided
        if not is_dense or array.is_nested:
            return None
        return array.shape, array.stride(), array.storage_offset(), array.dtype

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        # Only this gives back the pools of graphs that are gone.
        torch.cuda.empty_cache()
        _pin_workspaces(self.device, self.stream)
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
    def trying(self, is_first: bool) -> Iterator[None]:
        generators = [torch.cuda.default_generators[self.device], *self._generators]
        with contextlib.ExitStack() as stack:
            for generator in generators if is_first else ():
                stack.callback(generator.set_state, generator.get_state())
                # A seed that the pass itself would not set.
                generator.manual_seed(generator.initial_seed() ^ 0x5EED5EED5EED)
            trial = _Trial(generators)
            with trial if private.dispatch_mode else contextlib.nullcontext():
                yield
        if trial.is_reseeded:
            raise FusionError(
                "it sets the state of a generator and draws from it, as manual_seed or a "
                "checkpoint around dropout does, and a graph would draw other numbers. Seed it "
                "outside the body, and checkpoint in the caller"
            )

    @contextlib.contextmanager
    def capturing(self) -> Iterator[None]:
        graph, before = torch.cuda.CUDAGraph(keep_graph=True), [x._version for x in self._weights]
        memory = [(x, x.data) for x in self._weights if self.layout(x) is not None]
        with _on(self.device, self.stream):
            # A generator makes tensors here that every later launch writes to.
            with torch.inference_mode(False):
                for generator in self._generators:
                    graph.register_generator_state(generator)
                graph.capture_begin(pool=self._pool, capture_error_mode="relaxed")
            try:
                # An end that fails would leave torch's allocator and generators capturing.
                with self.mended():
                    yield
            finally:
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "The CUDA Graph is empty")
                    graph.capture_end()
                moved = [(x, old) for x, old in memory if _has_moved(x, old)]
                for weight, old in moved:
                    weight.data = old
        if moved:
            raise FusionError(
                "it replaces the `.data` of a tensor that it closes over, while a graph would go "
                "on reading the old memory. Write to it with `copy_`"
            )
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


def _has_moved(tensor: Any, old: Any) -> bool:
    return type(old) is torch.Tensor and journal.place(old) not in (id(old), journal.place(tensor))


@functools.cache
def _workspace_pool(device: int) -> Any:
    with torch.cuda.device(device):
        return torch.cuda.MemPool()


def _pin_workspaces(device: int, stream: int) -> None:
    """Takes the stream's cuBLAS workspaces from memory that nothing else is ever given.

    Graphs use them by address, and `torch.compile` frees them all when it records one of its own.
    """
    with _on(device, stream):
        square = torch.zeros(16, 16, dtype=torch.float16, device=f"cuda:{device}")
        result, bias = torch.empty_like(square), square[0]
        with torch.cuda.use_mem_pool(_workspace_pool(device), device):
            torch.cuda.current_blas_handle()
            # A product with a bias goes to cuBLASLt, which may have one of its own.
            torch.addmm(bias, square, square, out=result)


def _launch(graph: Any, device: int, stream: int) -> None:
    with _on(device, stream):
        graph.replay()
