"""What a target does for the replay route."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from .._core import Arena
from .flat import Array


class Capturer:
    """Captures one signature's passes as CUDA graphs, for `route="replay"`.

    `Target.capturer` returns a subclass, which defines `capturing`. The runtime makes an instance
    for each signature, and keeps it for as long as the graphs can run. A subclass with an
    `__init__` of its own passes the arguments on.

    Attributes:
        device: The CUDA ordinal.
        stream: The handle of the stream to capture on.
        leaves: The arrays and other unopened objects that the body can reach.
        graph: Where `capturing` leaves the handle of its `CUgraph`.
        kept: Whatever must live as long as the graphs do.

    Examples:
        >>> import contextlib, crossgrad as cg
        >>> class MyCapturer(cg.Capturer):
        ...     @contextlib.contextmanager
        ...     def capturing(self):
        ...         with mylib.allocator(self.allocate), mylib.capture(self.stream) as graph:
        ...             yield
        ...         self.graph = graph.handle
        ...         self.kept.append(graph)
    """

    def __init__(self, arena: Arena, leaves: Sequence[Any]) -> None:
        self._arena, self.device, self.stream = arena, arena.device, arena.stream
        self.leaves, self.graph = leaves, 0
        self.kept: list[object] = []

    def allocate(self, nbytes: int) -> int:
        """The address of memory that lasts as long as the graphs, and is saved with each run."""
        return self._arena.take(nbytes)

    @contextlib.contextmanager
    def mended(self) -> Iterator[None]:
        """A block inside a capture that raises if that fails, and leaves one that can be ended."""
        try:
            yield
            if not self._arena.is_sound:
                raise RuntimeError("the capture has failed")
        except BaseException:
            self._arena.restart_capture()
            raise

    @staticmethod
    def settings() -> object:
        """Those of the process that decide which kernels run, as a comparable value."""
        return None

    @staticmethod
    def layout(array: Array) -> object:
        """How a graph reads an array's memory, as far as that can change in place."""
        return getattr(array, "shape", None)

    def running(self) -> contextlib.AbstractContextManager[object]:
        """A block for a pass's trials and its capture."""
        return contextlib.nullcontext()

    def trying(self, is_first: bool) -> contextlib.AbstractContextManager[object]:
        """A block around a trial. A `FusionError` at its end says why the pass cannot be replayed.

        The results of a pass's first trial are not used.
        """
        return contextlib.nullcontext()

    def capturing(self) -> contextlib.AbstractContextManager[object]:
        """A block whose GPU work is captured on `stream`, in the relaxed mode."""
        raise NotImplementedError

    def launcher(self) -> Callable[[int], object] | None:
        """Launches the latest graph on a stream with new draws, if the framework has a way."""
        return None

    def settle(self, run: Any) -> list[tuple[int, int]]:
        """Once the call is captured: the ranges of its own memory that `run` may read.

        `run` is its linearization, if it has one. A `FusionError` says why it cannot be replayed.
        """
        return []

    def nbytes(self) -> int:
        """The size of its own memory, which is what `allocate` has not given."""
        return 0


def is_on_gpu(array: Array) -> bool:
    return str(getattr(array, "device", "cpu")).lower().lstrip("<").startswith("cuda")
