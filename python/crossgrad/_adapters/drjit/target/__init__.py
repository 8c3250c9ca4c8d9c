"""Dr.Jit as the callee."""

from __future__ import annotations

import contextlib
import functools
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import drjit as dr

from ...._core import Body, Shortcut, shortcut
from ...._protocol import Array, Linearization, Mask, Target
from ..arrays import as_tensors, unevaluated
from ..nesting import Run, current
from ..private import FLAGS, flags, follow_other_threads
from . import scenes
from .graph import TRACKING, Graph, tools
from .interception import REPLACED, install
from .renders import GraphWithRenders
from .saving import saver

# The others say what the thread is in the middle of.
_SETTINGS = FLAGS - {
    dr.JitFlag.SymbolicScope,
    dr.JitFlag.FreezingScope,
    dr.JitFlag.EnableObjectTraversal,
}
_SETTING_BITS = sum(flag.value for flag in _SETTINGS)
_LLVM = dr.JitBackend.LLVM


class DrJitTarget(Target):
    # Dr.Jit variables that a body closes over are constants. But it may call another wrapped
    # function, whose weights do collect.
    captures = True

    def call(self, body: Body, inputs: list[Array]) -> list[Array]:
        return _run(body, inputs, Run(collect=False))

    def linearize(
        self, body: Body, inputs: list[Array], active: Mask, collect: bool
    ) -> tuple[list[Array], Linearization]:
        run = Run(collect, True)
        with TRACKING:
            for tensor in itertools.compress(inputs, active):
                dr.enable_grad(tensor)
            outputs = _run(body, inputs, run)
            return outputs, _graph(body, run, outputs)

    @staticmethod
    @functools.cache
    def _shortcut() -> Shortcut | None:
        return shortcut(
            "drjit.target",
            tools=tools(),
            modules=sys.modules,
            setting_bits=_SETTING_BITS,
            current=current,
            replaced=REPLACED,
            install=install,
            new_run=Run,
            enable_grad=dr.enable_grad,
            as_tensors=as_tensors,
            schedule=dr.schedule,
            finish=_finish,
            sync_thread=dr.sync_thread,
            full_graph=_graph,
        )

    def run_trial(self, body: Body, inputs: list[Array], active: Mask) -> list[Array]:
        return (
            self.linearize(body, inputs, active, False)[0]
            if any(active)
            else self.call(body, inputs)
        )

    def protect(self, array: Array) -> Array:
        return type(array)(array)

    def _kept(self, arrays: list[Array], inputs: list[Array]) -> list[tuple[int, Array]]:
        # An expression would read the arguments later, and `+=` leaves one under an old name.
        with contextlib.suppress(RuntimeError):  # Scraps of symbolic code have no values.
            dr.eval(arrays)
        places = {tensor.array.index: n for n, tensor in enumerate(inputs) if tensor.array.index}
        parts = ((flat.index, array) for array in arrays for flat in scenes.flats([array]))
        return [(places[index], array) for index, array in parts if index in places]

    def _unshared(self, array: Array) -> Array:
        with TRACKING:
            dr.eval(copy := scenes.with_flats(array, unevaluated))
        dr.sync_thread()
        return copy

    def holds_state(self, cls: type) -> bool:
        return cls.__module__ in ("drjit.nn", "drjit.opt")

    def save_state(self, value: Any) -> Callable[[], object] | None:
        return saver(value)

    def settings(self) -> object:
        mitsuba = sys.modules.get("mitsuba")
        return flags() & _SETTING_BITS, mitsuba and mitsuba.variant()

    @contextlib.contextmanager
    def under(self, settings: Any) -> Iterator[None]:
        bits, variant = settings
        with contextlib.ExitStack() as stack:
            for flag in _SETTINGS:
                if dr.flag(flag) != (value := bool(bits & flag.value)):
                    stack.enter_context(dr.scoped_set_flag(flag, value))
            if variant is not None and (before := sys.modules["mitsuba"].variant()) != variant:
                sys.modules["mitsuba"].set_variant(variant)
                if before is not None:
                    stack.callback(sys.modules["mitsuba"].set_variant, before)
            yield


def _run(body: Body, inputs: list[Array], run: Run) -> list[Array]:
    follow_other_threads()
    install()
    run.inputs = inputs
    outer, current.run = current.run, run
    try:
        # The body gets handles of its own: `x *= x` rebinds a handle, and `Float(x)` empties it.
        outputs = as_tensors(body(*[type(tensor)(tensor) for tensor in inputs]))
        dr.schedule(outputs)
        return outputs
    finally:
        current.run = outer
        _finish(run)


def _finish(run: Run) -> None:
    if run.tables:
        scenes.LOCK.release()
    # Pending scatters read the arguments, which their owner may change once the call is over.
    dr.eval()
    if run.inputs and dr.backend_v(run.inputs[0]) is _LLVM:
        dr.sync_thread()


def _graph(body: Body, run: Run, outputs: list[Array]) -> Graph:
    return (GraphWithRenders if run.renders else Graph)(body.name, list(run.inputs), run, outputs)
