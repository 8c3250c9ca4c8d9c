"""Runs and differentiates a TensorFlow body."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from ...._core import Spec
from ...._protocol import Array, FlatFunction, Linearization, Mask, Symbolic, SymbolicShape, Target
from ...._protocol.fusion import Tracer
from ...._runtime.reach import spells
from .. import private
from ..arrays import as_result
from ..tapes import isolated
from . import journal, symbolic, tracing, unsharing
from .linearization import TapedRun

if TYPE_CHECKING:
    from ...._core import Body


class TensorFlowTarget(Target):
    def call(self, body: Body, inputs: list[Array]) -> list[Array]:
        return isolated(_run, body, inputs)

    def linearize(
        self, body: Body, inputs: list[Array], active: Mask, collect: bool
    ) -> tuple[list[Array], Linearization]:
        run = isolated(_run_on_tape, body, inputs, active)
        return run.outputs, run

    def vectorize(self, fn: FlatFunction, mapped: Mask, body: Body) -> FlatFunction:
        return lambda *inputs: isolated(tracing.over_rows, fn, mapped, body, inputs)

    def prefers_loop(self, fn: FlatFunction, mapped: Mask, body: Body, inputs: list[Array]) -> bool:
        return not isolated(tracing.is_worth_tracing, fn, mapped, body, inputs)

    def infer(self, body: Body, specs: Sequence[Spec]) -> Sequence[Spec] | None:
        return isolated(_trace_specs, body, specs)

    def infer_symbolic(self, body: Body, inputs: Symbolic) -> list[SymbolicShape] | None:
        return isolated(symbolic.infer, body, inputs)

    def run_trial(self, body: Body, inputs: list[Array], active: Mask) -> list[Array]:
        # Without the executors, only the body's code tells of a draw.
        if private.bindings is None and spells(body, frozenset(("random", "dropout"))):
            tracing.note_draw()
        return self.call(body, inputs)

    def holds_state(self, cls: type) -> bool:
        layer = getattr(sys.modules.get("keras"), "Layer", tf.Module)
        return issubclass(cls, (tf.Module, layer, list, dict))

    def memory_id(self, array: Array) -> Hashable:
        variable = getattr(array, "value", None)
        return id(
            getattr(variable if isinstance(variable, tf.Variable) else array, "handle", array)
        )

    def is_trainable(self, array: Array) -> bool:
        return hasattr(array, "assign") and bool(array.trainable)

    def keep_output(self, output: Array) -> Array:
        return as_result(output)

    def outlives_trace(self, array: Array) -> bool:
        return hasattr(array, "assign")

    save_state = staticmethod(journal.saver)

    def random_state(self) -> object:
        return journal.random_state()

    def set_random_state(self, state: Any) -> None:
        journal.set_random_state(state)

    def journal(self, commit: bool = False) -> contextlib.AbstractContextManager[object]:
        return journal.journal(commit)

    def _is_compiled(self, function: Callable[..., Any]) -> bool:
        is_graph = isinstance(function, tf.types.experimental.PolymorphicFunction)
        signature = getattr(function, "function_spec", None) if is_graph else None
        return bool(getattr(signature, "jit_compile", False))

    def _tracer(self, device: int | None) -> Tracer:
        from .lower import TensorFlowTracer

        return TensorFlowTracer(device)


def _run(body: Body, inputs: list[Array]) -> list[Array]:
    return [as_result(output) for output in unsharing.run(body, body, inputs)]


def _run_on_tape(body: Body, inputs: list[Array], active: Mask) -> TapedRun:
    fn = tracing.tapeable(body, inputs)
    return TapedRun(body, lambda *_: unsharing.run(body, fn, inputs), inputs, active)


def _trace_specs(body: Body, specs: Sequence[Spec]) -> Sequence[Spec] | None:
    signature = [tf.TensorSpec(spec.shape, spec.dtype) for spec in specs]
    try:
        traced = tracing.trace(body, signature)
    except Exception:
        # The body reads values, or is at fault. A real run tells which.
        return None
    tracing.note_effects(traced)
    outputs = traced.structured_outputs
    if all(isinstance(out, tf.Tensor) and out.shape.is_fully_defined() for out in outputs):
        return [Spec(out.shape.as_list(), out.dtype.name) for out in outputs]
    return None
