"""Traces a TensorFlow body, and its derivatives, into graphs for XLA's bridge to translate."""

from __future__ import annotations

import contextlib
import dataclasses
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from ....._core import Recipe, Spec
from ....._protocol import Array, FlatFunction
from ....._protocol.fusion import AnySpec, Program, Size, Step, Tracer, Value, Witness
from ....._runtime.fusion import blame, programs, rules, samples
from ...tapes import isolated
from .. import tracing
from . import captures, kernels, open_lengths, variables, walks
from .derivatives import derived
from .graphs import Graph
from .nests import is_known
from .rewriting import Rewriting
from .runs import Run, Whole, flattened, step_of

_ROUNDS_THAT_MAGNIFY = 16


class Translation(NamedTuple):
    module: bytes
    """Serialized HLO. One more result than the program has is false where TF would have raised."""
    origin: Callable[[str], tuple[str, str]]
    """TensorFlow's operation and the user's line, for the location of an instruction."""


class TensorFlowTracer(Tracer):
    """A program is one step, a whole graph. The check is shown its nodes as steps of their own."""

    def __init__(self, device: int | None) -> None:
        self.device = device if tf.config.get_visible_devices("GPU") else None
        self._place = "CPU:0" if self.device is None else f"GPU:{self.device}"
        may_round = tf.config.experimental.tensor_float_32_execution_enabled()
        self.settings = (self.device is not None and may_round,)

    def trace(self, function: FlatFunction, recipe: Recipe, specs: Sequence[AnySpec]) -> Program:
        return isolated(self._trace, derived(function, recipe), specs)

    def _trace(self, function: FlatFunction, specs: Sequence[AnySpec]) -> Program:
        inputs = [Value(spec) for spec in specs]
        try:
            with variables.allowed():
                concrete = tracing.trace(function, _signature(specs))
        except tf.errors.OperatorNotAllowedInGraphError as error:
            cause = "Python reads a value that depends on the data, as an `if` does"
            remedy = "use tf.where or tf.cond, have tf.function convert the body"
            raise blame.refusal(cause, blame.line_of(error), remedy) from error
        whole = Whole(Graph(concrete), list(map(captures.value_of, concrete.captured_inputs)))
        results = list(map(Value, _result_specs(whole, specs)))
        return Program(inputs, {}, [Step(whole, tuple(inputs), {}, results, "")], results)

    def purified(self, program: Program) -> Program:
        return program

    def expand(self, step: Step, function: Callable[..., Any] | None = None) -> Program | None:
        return None

    def translated(self, program: Program, specs: Sequence[AnySpec]) -> Translation:
        """`specs` are those of the inputs, with a number for each open length."""
        is_open = specs != [value.spec for value in program.inputs]
        walk = (open_lengths.Logged if is_open else Rewriting)(self.is_unasked)

        def rewrite(*arrays: Array) -> list[Array]:
            results = _evaluate(program, arrays, walk)
            flags = [] if is_known(walk.is_valid) else [walk.is_valid]
            return [tf.convert_to_tensor(x) for x in results + flags]

        def origin(text: str) -> tuple[str, str]:
            node = walk.node_in(text)
            return (node.op, node.line) if node else ("an operation", "")

        try:
            module = isolated(kernels.translated, rewrite, _signature(specs), "hlo_serialized")
        except ValueError as error:
            op, line = origin(str(error))
            why = re.sub(r"^Failed getting HLO text: '|\s*(\{\{|\[\[|\n)(?s:.*)", "", str(error))
            why = "" if "unsupported operations" in why else f" ({why.rstrip('.')})"
            cause = f"TensorFlow cannot translate {op} for XLA{why}"
            raise blame.refusal(cause, line, "compute it with other operations") from error
        return Translation(module, origin)

    def run(self, program: Program, inputs: Sequence[Array], witness: Witness) -> list[Array]:
        return isolated(self._run, program, list(inputs), witness)

    def _run(self, program: Program, inputs: list[Array], witness: Witness) -> list[Array]:
        results, rounds = self._walked(program, inputs, witness)
        if rounds > _ROUNDS_THAT_MAGNIFY:
            nudged = self._walked(program, list(map(_nudged, inputs)), rules.Blind())[0]
            found, expected = samples.on_host(nudged), samples.on_host(results)
            floor = 1e-5 * max(map(samples.largest, expected), default=0)
            if not all(samples.agree(*pair, floor) for pair in zip(found, expected)):
                raise ArithmeticError("its results depend on rounding")
        whole = program.steps[0].operator
        # No node tells alone whether the lists are right.
        if isinstance(whole, Whole) and not whole.is_flat and whole.graph.has_lists:
            flat = [flattened(results)]
            step = step_of(dataclasses.replace(whole, is_flat=True), inputs, flat)
            if witness.wants(step):
                witness.see(step, inputs, flat)
        return results

    def _walked(
        self, program: Program, inputs: list[Array], witness: Witness
    ) -> tuple[list[Array], int]:
        """The results, and how many rounds the loops took."""
        walk = Run(self.is_unasked, witness)
        try:
            found = _evaluate(program, inputs, walk)
        except tf.errors.OpError:
            if not walk.is_cut:
                raise
        if walk.is_cut:
            raise ArithmeticError("a loop does not end")
        return [tf.convert_to_tensor(x) for x in found], walk.rounds

    def for_real(self) -> contextlib.AbstractContextManager[object]:
        block: contextlib.AbstractContextManager[object] = tf.device(self._place)
        return block

    def placed(self, array: Array) -> Array:
        with tf.init_scope(), tf.device(self._place):
            return tf.identity(array)


def _nudged(x: Array) -> Array:
    """By a few units of the last place."""
    if x.dtype not in (tf.float32, tf.float64, tf.complex64, tf.complex128):
        return x
    return x * tf.cast(1 + 4 * np.finfo(x.dtype.name).eps * tf.sin(1e3 * tf.abs(x)), x.dtype)


def _signature(specs: Sequence[AnySpec]) -> list[Any]:
    shapes = ([None if isinstance(n, Size) else n for n in spec.shape] for spec in specs)
    return [tf.TensorSpec(shape, spec.dtype) for shape, spec in zip(shapes, specs)]


def _result_specs(whole: Whole, specs: Sequence[AnySpec]) -> list[AnySpec]:
    if not all(isinstance(spec, Spec) for spec in specs):
        return open_lengths.result_specs(whole, specs)
    outputs = whole.graph.concrete.structured_outputs
    if not all(x.shape.is_fully_defined() for x in outputs):
        rewrite = lambda *arrays: whole.apply(Rewriting(False), list(arrays))  # noqa: E731
        outputs = tracing.trace(rewrite, _signature(specs)).structured_outputs
    return [Spec(x.shape.as_list(), x.dtype.name) for x in outputs]


def _evaluate(program: Program, inputs: Sequence[Array], walk: walks.Walk) -> list[Array]:
    return programs.evaluate(
        program, inputs, lambda step, arrays: step.operator.apply(walk, arrays)
    )
