"""Custom operations over a scene, such as `mi.render`, whose derivatives read the scene again.

By then it may hold a later render's values. So such an operation keeps the state that it saw, and
puts that back for each derivative. Tracked values go back as new leaves: what the scene derives
from them is then newer than the operation, and so out of reach of the pass that calls it.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import drjit as dr

from ...._protocol import Array, Derivatives, Mask
from ..arrays import nonzero_tensor
from ..nesting import Run, current, tracked_zero
from . import scenes
from .graph import TRACKING, Graph, set_aside


class GraphWithRenders(Graph):
    def __init__(self, name: str, inputs: list[Array], run: Run, outputs: list[Array]) -> None:
        super().__init__(name, inputs, run, outputs)
        self._renders = run.renders

    def vjp(self, cotangents: Derivatives, wrt: Mask) -> Derivatives:
        with self._passing():
            return super().vjp(cotangents, wrt)

    def jvp(self, tangents: Derivatives) -> Derivatives:
        with self._passing():
            return super().jvp(tangents)

    @contextlib.contextmanager
    def _passing(self) -> Iterator[None]:
        with scenes.LOCK, TRACKING:
            # Other calls, or the user, may have put some of these into the scene.
            aside = set_aside([flat for render in self._renders for flat in render.tracked])
            try:
                # With a copy per thread, LLVM at times loses what a gather between renders adds.
                with _expanding_up_to(0):
                    yield
            finally:
                for flat, derivative in aside:
                    dr.set_grad(flat, derivative)


@contextlib.contextmanager
def _expanding_up_to(threshold: int) -> Iterator[None]:
    before = dr.expand_threshold()
    dr.set_expand_threshold(threshold)
    try:
        yield
    finally:
        dr.set_expand_threshold(before)


def custom(
    original: Callable[..., Any], run: Run, operation: type, /, *args: Any, **kwargs: Any
) -> Any:
    """Stands in for `dr.custom` in a differentiated body."""
    roots = scenes.among([*args, *kwargs.values(), *run.tables])
    if not (roots and dr.is_diff_v(cls := _flat_type()) and dr.grad_enabled(tracked_zero(cls))):
        return original(operation, *args, **kwargs)
    outer, run.render = run.render, _Render(run, roots, dr.grad_enabled(args, kwargs))
    try:
        with scenes.LOCK:
            return original(_remembering(operation), *args, **kwargs)
    finally:
        run.render = outer


def _flat_type() -> Any:
    return sys.modules["mitsuba"].Float


class _Render:
    """What one operation saw."""

    def __init__(self, run: Run, roots: list[Any], has_tracked_arguments: bool) -> None:
        self._collect, self._roots = run.collect, roots
        # Without one, as in `mi.render(scene)`, the parameters are constants.
        self._follows_parameters = has_tracked_arguments
        self._threshold = dr.expand_threshold()
        self.reaches_weights = False

    def finish(self, operation: Any, run: Run) -> None:
        self._state = scenes.SceneState(self._roots)
        with TRACKING:
            flats = scenes.flats(self._state.values) if self._follows_parameters else []
            self.tracked = list(filter(dr.grad_enabled, flats))
            operation.add_input(self.tracked)
            run.renders = [*run.renders, self]
            if self.reaches_weights:
                operation.add_input(zero := tracked_zero(_flat_type()))
                run.anchors.append(dr.tensor_t(zero)(zero, ()))

    @contextlib.contextmanager
    def again(self) -> Iterator[list[tuple[Array, Array]]]:
        """A block with the state back in the scene. Gives each tracked array and its stand-in."""
        pairs = []

        def stand_in(flat: Array) -> Array:
            leaf = dr.detach(flat)
            if self._follows_parameters and dr.grad_enabled(flat):
                dr.enable_grad(leaf)
                pairs.append((flat, leaf))
            return leaf

        with scenes.LOCK, TRACKING, _expanding_up_to(self._threshold):
            displaced = self._state.read()
            try:
                self._state.write([scenes.with_flats(v, stand_in) for v in self._state.values])
                with _as_current(Run(self._collect)):
                    yield pairs
            finally:
                self._state.write(displaced)


@contextlib.contextmanager
def _as_current(run: Run) -> Iterator[None]:
    outer, current.run = current.run, run
    try:
        yield
    finally:
        current.run = outer
        if run.tables:
            scenes.LOCK.release()


class _Evaluation:
    """An operation's `eval`. Dr.Jit takes the names of the inputs from its `__code__`."""

    def __init__(self, function: Any, operation: Any) -> None:
        self._function, self._operation, self.__code__ = function, operation, function.__code__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        run: Any = current.run
        self._operation._crossgrad_render = render = run.render
        result = self._function(self._operation, *args, **kwargs)
        render.finish(self._operation, run)
        return result


@functools.lru_cache(64)
def _remembering(operation: Any) -> type:
    def forward(self: Any) -> None:
        with self._crossgrad_render.again() as pairs:
            for flat, leaf in pairs:
                dr.set_grad(leaf, dr.grad(flat))
                dr.enqueue(dr.ADMode.Forward, leaf)
            # A symbolic loop cannot carry tangents to what the scene derived before it.
            dr.traverse(dr.ADMode.Forward, dr.ADFlag.ClearEdges)
            operation.forward(self)

    def backward(self: Any) -> None:
        seed = self.grad_out()
        if dr.is_tensor_v(seed) and nonzero_tensor(seed.array, seed.shape) is None:
            return  # Nothing has reached it, which some integrators take for an error.
        with self._crossgrad_render.again() as pairs:
            with dr.isolate_grad():
                operation.backward(self)
            for flat, leaf in pairs:
                dr.accum_grad(flat, dr.grad(leaf))

    methods = {
        "eval": property(functools.partial(_Evaluation, operation.eval)),
        "forward": forward,
        "backward": backward,
    }
    return type(operation.__name__, (operation,), methods)
