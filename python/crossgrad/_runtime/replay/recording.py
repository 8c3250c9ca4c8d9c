"""One signature's graphs as Python sees them, and the blocks in which the runtime makes them."""

from __future__ import annotations

import contextlib
import gc
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from ..._core import Arena, Body, Capture, framework_of
from ..._protocol import Linearization
from ..._protocol.fusion import FusionError
from ..._protocol.replay import Capturer
from .. import reach, registry
from ..contents import CACHED, table_of
from ..fusion import blame, check
from ..reach import Reach
from ..restorers import LARGE, is_array, is_large, random_state, saved, set_random_state
from ..second_runs import Sandbox
from ..spelling import PACKAGE
from .signature import Signature, roots_of

MOST_SIGNATURES = 64
SHARE_OF_GPU = 0.25

# torch allows one capture at a time in a process.
_capturing = threading.RLock()
_kept: weakref.WeakSet[Recording] = weakref.WeakSet()


class Recording(Linearization):
    """It also stands for the target's linearization in the node of each replayed run."""

    shares_outputs = selective = is_reused = _is_tried = False
    captured: Capture | None = None
    _capturer: Capturer

    def __init__(self, body: Body, siblings: list[Recording]) -> None:
        self._body, self._name, self._siblings = body, body.name, siblings
        self._roots, self._draws = roots_of(body), False
        with self._refusing():
            self._kind = body.framework.adapter.target.capturer()
        self.signature = Signature(body, self._kind)

    @property
    def weights(self) -> list[Any]:
        return self.signature.weights

    @property
    def is_checked(self) -> bool:
        return check.is_on

    def refuse_trainable(self) -> None:
        if hasattr(self._body.function, "_crossgrad_stand_ins"):
            return
        own = (x for x in self.weights if framework_of(x) is self._body.framework)
        if any(map(self._body.target.is_trainable, own)):
            raise self.refusal(
                "it closes over a trainable weight, which a graph would leave without its gradient",
                "freeze it, or train the model with crossgrad.wrap_module",
            )

    def open(self, arena: Arena) -> Capturer:
        # The collector cannot see who holds the capturer, so that must not lead back to the graphs.
        leaves = Reach(self._roots).in_use().leaves
        self._capturer = self._kind(arena, [x for x in leaves if not _is_ours(x)])
        self._versions = dict(zip(map(id, self.weights), self.signature.versions(self.weights)))
        self._device_bytes = arena.device_bytes
        return self._capturer

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        with _capturing, self._capturer.running():
            self._is_tried = False
            yield

    @contextlib.contextmanager
    def trial(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._capturer.trying(not self._is_tried))
            with Sandbox(roots=self._roots) as box:
                yield
            with self._refusing():
                stack.close()
        self._is_tried = True
        self._draws = box.notes.draws or not all(map(is_array, box.restored))

    @contextlib.contextmanager
    def capture(self) -> Iterator[None]:
        """No kernel runs here, so only what Python has changed must be undone."""
        found, before = Reach(self._roots), random_state()
        generators = saved(x for x in found.snapshot.leaves if _may_draw(x))
        caches = saved(x for x in found.snapshot.leaves if type(x) is CACHED)
        on_host = saved(x for x in self.signature.on_host if not is_large(x, LARGE))
        # A collection may free the memory of other graphs, which no capture survives.
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            with self._capturer.capturing():
                yield
        except FusionError as error:
            raise self.refusal(str(error)) from None
        except Exception as error:
            cause = f"{type(error).__name__}: {error}".strip().splitlines()[0]
            raise self.refusal(
                "it waits for the GPU, as reading a value or branching on one does, or does "
                f"something else that no CUDA graph can ({cause})",
                "keep the values on the GPU",
                blame.line_of(error),
            ) from error
        finally:
            if was_collecting:
                gc.enable()
            changes = [slot for slot in found.snapshot.changes() if not reach.is_bookkeeping(slot)]
            # A kernel that the run has compiled must stay loaded.
            self._capturer.kept += [value for _, _, value in reach.assign(changes)]
            # An array that was cached here has no values yet.
            for cached, forget in caches:
                self._capturer.kept += table_of(cached).values()
                forget()
            has_written = [restore() for _, restore in on_host]
            has_drawn = [restore() for _, restore in generators] + [random_state() != before]
            set_random_state(before)
        if any(has_drawn):
            raise self.refusal(
                "it draws random numbers on the host, which a graph would repeat",
                "pass them as an argument",
            )
        if any(has_written):
            raise self.refusal(
                "it writes to an array on the host, which a graph would leave out",
                "keep that on the GPU",
            )

    def graph(self) -> tuple[int, Callable[[int], object] | None]:
        return self._capturer.graph, self._capturer.launcher() if self._draws else None

    def settle(self, run: Linearization | None) -> list[tuple[int, int]]:
        with self._refusing():
            held = self._capturer.settle(run)
        # A first run may have built something that stays.
        self.signature = Signature(self._body, self._kind)
        now = zip(self.weights, self.signature.versions(self.weights))
        self._only_read = [x for x, version in now if self._versions.get(id(x)) == version]
        return held

    def graph_bytes(self) -> int:
        return self._capturer.nbytes()

    def keep(self, captured: Capture) -> None:
        self.captured = captured
        self._siblings.append(self)
        with _capturing:
            _kept.add(self)
        self.make_room()

    def make_room(self) -> None:
        """Forgets the graphs that were launched longest ago. A waiting run keeps its own."""
        with _capturing:
            kept = [(x.captured, x) for x in _kept if x.captured is not None]
            kept.sort(key=lambda pair: pair[0].last_use, reverse=True)
            room = SHARE_OF_GPU * self._device_bytes
            for count, (captured, recording) in enumerate(kept):
                room -= captured.nbytes
                if count and (room < 0 or count >= MOST_SIGNATURES):
                    _kept.remove(recording)
                    recording._siblings.remove(recording)
                    recording.captured = None

    def nbytes(self) -> int:
        return 0 if self.captured is None else self.captured.residual_bytes

    def stamp(self) -> list[object]:
        return self.signature.versions(self._only_read)

    def refuse_edits(self, stamp: list[object]) -> None:
        if stamp != self.stamp():
            raise RuntimeError(
                f"{self._name}: an array that the body closes over has been modified by an inplace "
                "operation since the call, and its derivative would read the new values. Take the "
                "derivative first."
            )

    def refusal(self, cause: str, remedy: str | None = None, line: str = "") -> FusionError:
        error = blame.refusal(cause, line, remedy)
        return FusionError(f'{self._name} cannot take route="replay": {error}')

    @contextlib.contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except FusionError as error:
            raise self.refusal(str(error)) from None

    def mismatch(self) -> FusionError:
        return self.refusal(
            "its graph gives other results than a real run. Some of its work may be on another "
            "stream than the current one, it may draw from a generator that a graph cannot move, "
            "or it may pick other kernels under capture",
            "if only its rounding or its choice of kernels differs, call "
            "crossgrad.set_fusion_check(False)",
        )


def _is_ours(leaf: object) -> bool:
    return registry.package_of(type(leaf)) == PACKAGE or hasattr(type(leaf), "_crossgrad_reaches")


def _may_draw(leaf: object) -> bool:
    return "random" in type(leaf).__module__ or "Generator" in type(leaf).__name__
