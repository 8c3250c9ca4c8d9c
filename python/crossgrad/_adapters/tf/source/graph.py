"""Calls and their derivatives as operations of a graph.

Each is one operation that runs a `Site`. Tapes and accumulators inside the function see it
recorded; those outside differentiate the finished graph, through the gradient registered here.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

import tensorflow as tf

from ...._core import KEY, Site
from ...._protocol import Array, Mask
from ...._runtime import recomputation
from .. import private
from . import callback, checkpointing, effects, fused, gradients, saving, variables, xla
from .derivatives import Applied, Residuals
from .recording import keep_with, unrecorded, watched
from .results import Result, infer_results

if TYPE_CHECKING:
    from ...._core import Op

_GRADIENT = "CrossgradSite"
_FUSED = object()
IDENTIFYING_ATTRIBUTES = {
    "EagerPyFunc": "token",
    "PyFuncStateless": "token",
    "XlaCallModule": "module",
}
"""For each type of operation that runs a site, an attribute that tells which."""

_emitted: weakref.WeakValueDictionary[bytes, Emitted] = weakref.WeakValueDictionary()


class Emitted:
    """A site in a graph. TF rebuilds graphs from their definitions, so this holds no tensor.

    `call` is the site of the call itself, unless that ran eagerly. `hidden` counts the operands
    before a derivative's own inputs: its key and witnesses. A call's `role` goes to its `Site`.
    """

    def __init__(
        self, op: Op, call: Emitted | None, hidden: int, compiled: bool, **role: Any
    ) -> None:
        self.op, self.call, self.hidden, self.compiled, self.role = op, call, hidden, compiled, role
        # A first run that will be repeated returns its ticket in the place of a key.
        options: Any = {"witnesses": hidden - 1} if hidden else {"keyed": not role.get("records")}
        self.site = Site(op, **options, **role)
        self.start = hidden + bool(role.get("replays"))
        """Where the operation's own inputs begin among the operands. They end at `arity`."""
        self.arity = 0
        self.replacements: list[Emitted] = []
        """The batched versions of a call."""

    @staticmethod
    def find(operation: Any) -> Emitted | None:
        return _emitted.get(operation.get_attr(IDENTIFYING_ATTRIBUTES[operation.type]))

    def track(self, inputs: Mask) -> None:
        """Has the call keep what a derivative needs. A tape outside asks only after the trace."""
        self.site.track(inputs)
        self.op = self.op.tracking(inputs)
        for replacement in self.replacements:
            replacement.track(inputs)

    def emit_call(
        self,
        inputs: list[Array],
        results: list[Result],
        tickets: Sequence[Array] = (),
        turns: Sequence[Array] = (),
    ) -> tuple[list[Array], Array]:
        """The call's results, and the key to its residuals."""
        tracked = watched(inputs)
        self.track(tracked)
        program = effects.Program.current(self.op.name) if self.compiled else None
        is_ordered = bool(self.role.get("chained"))
        turns = [program.turn(self.op)] if program and is_ordered else turns
        key_result = Result(tf.as_dtype(KEY.dtype), tf.TensorShape(KEY.shape))
        *outputs, key = self.emit([*tickets, *inputs], [*results, key_result], turns)
        if program and not tickets and not _is_row_of_batch():
            program.add(self.op, key, is_ordered)
        return KeyedResiduals(key, outputs, self).record(self.op, inputs, tracked, outputs), key

    def emit(
        self, operands: list[Array], results: Sequence[Result], turns: Sequence[Array] = ()
    ) -> list[Array]:
        self.arity, operands = len(operands), [*operands, *turns]
        graph = tf.compat.v1.get_default_graph()
        overrides = dict.fromkeys(IDENTIFYING_ATTRIBUTES, _GRADIENT)
        with (
            unrecorded(operands, not self.hidden) as hidden,
            graph.gradient_override_map(overrides),
        ):
            if self.compiled:
                outputs = xla.emit(self.site.id, self.op.name, hidden, results, not self.hidden)
            else:
                # Forward mode leaves a higher derivative behind, which must not run.
                stateless = not private.CAN_PRUNE and self.op.kept > self.op.primals
                outputs = callback.emit(self.site, self.op.name, hidden, results, stateless)
            operation = outputs[0].op
            self.register(operation)
            if self.hidden:
                private.make_prunable(operation)
            for output, result in zip(outputs, results):
                output.set_shape(result.shape)
            return list(map(_with_lasting_shape, outputs))

    def register(self, operation: Any) -> None:
        _emitted[operation.get_attr(IDENTIFYING_ATTRIBUTES[operation.type])] = self
        keep_with(graph := operation.graph, self)
        # TF passes the mark on from a called function, but not from a branch or a loop.
        while graph.building_function:
            graph.mark_as_unsaveable(
                f"{self.op.name}: a wrapped call runs Python code of this process, which a "
                'SavedModel cannot hold. Wrap it with route="fused". Or save the weights alone, '
                "and build the model again."
            )
            graph = graph.outer_graph

    def retire(self, operation: Any) -> None:
        """Lets the graph drop an operation that another has replaced."""
        private.make_prunable(operation)
        if self.compiled:
            module = xla.without_effect(operation.get_attr("module"))
            private.set_bytes_attribute(operation, "module", module)
            self.register(operation)


def call(op: Op, inputs: list[Array]) -> list[Array]:
    # `tf.vectorized_map` traces under this scope, and its own loop would lose gradients.
    if private.vectorizers is None and "loop_body" in tf.get_current_name_scope():
        raise NotImplementedError(
            f"{op.name}: tf.vectorized_map needs private entry points of TensorFlow, which are "
            "missing or switched off. Use tf.map_fn."
        )
    compiled = xla.is_compiling()
    recording, record = checkpointing.find(op)
    # A second run may be traced outside its XLA context, and must take the first one's route.
    if record is _FUSED or (record is None and (compiled or saving.is_under_way())):
        if (outputs := fused.attempt(op, inputs)) is not None:
            for records in recording:
                records.append(_FUSED)
            return outputs
        record = None
    with variables.noting_uses(op, compiled):
        results = infer_results(op, inputs)
    if isinstance(record, KeyedResiduals) and record.call is not None:
        # The first run could not be repeated, and has kept its residuals.
        record.call.track(tracked := watched(inputs))
        outputs = list(map(tf.identity, record.witnesses))
        outputs = record.record(record.call.op, inputs, tracked, outputs)
    elif record is not None:
        # The first run's own operation has its ticket on record.
        replay = Emitted(record[0], None, 0, compiled, replays=True)
        outputs = replay.emit_call(inputs, results, record[1:])[0]
    else:
        turns = checkpointing.turns(op, compiled)
        chained = compiled and effects.is_ordered(op, bool(results))
        repeats = bool(recording) and recomputation.can_be_repeated(op, len(results))
        first = Emitted(op, None, 0, compiled, records=repeats, chained=chained)
        if turns:
            first.site = cast(Site, checkpointing.Replaying(first.site, op))
        with variables.in_program_order(op, compiled) as emitted:
            outputs, key = first.emit_call(inputs, results, turns=turns)
            emitted.append(key)
        record = (op, key) if repeats else KeyedResiduals(key, outputs, first)
    for records in recording:
        records.append(record)
    return outputs


def _is_row_of_batch() -> bool:
    """Whether `tf.vectorized_map` will replace what is being traced, and nothing must read it."""
    scopes = tf.get_current_name_scope().split("/")
    return sum(s.startswith("loop_body") for s in scopes) > sum(s == "pfor" for s in scopes)


class KeyedResiduals(Residuals):
    """Residuals that wait in the runtime's store. `witnesses` are the results of their call."""

    def __init__(self, key: Array, witnesses: list[Array], call: Emitted | None = None) -> None:
        self.key, self.witnesses, self.call = key, witnesses, call

    def evaluate(self, op: Op, inputs: list[Array], like: Sequence[Array]) -> list[Array]:
        return self.emit(op, inputs, [Result.like(tensor) for tensor in like])

    def emit(self, op: Op, inputs: list[Array], results: Sequence[Result]) -> list[Array]:
        # The backward pass of a compiled function is traced outside its XLA context.
        compiled = xla.is_compiling() or (self.call is not None and self.call.compiled)
        emitted = Emitted(op, self.call, 1 + len(self.witnesses), compiled)
        outputs = emitted.emit([self.key, *self.witnesses, *inputs], results)
        return self.record(op, inputs, watched(inputs), outputs)

    def record(
        self, op: Op, inputs: list[Array], tracked: Mask, outputs: list[Array]
    ) -> list[Array]:
        if not any(tracked):
            return outputs
        applied = Applied(op, self, inputs, tracked, gradients.inexact(outputs))
        applied.outputs = outputs
        return applied.record(outputs)


@tf.RegisterGradient(_GRADIENT)
def _gradient(operation: Any, *cotangents: Array | None) -> list[Array | None]:
    emitted = Emitted.find(operation)
    if emitted is None:
        raise LookupError(
            "crossgrad: this graph holds a wrapped call that another process traced. A wrapped "
            "call cannot be saved with a graph; trace the function again."
        )
    operands, outputs, hidden = list(operation.inputs), list(operation.outputs), emitted.hidden
    inputs = operands[emitted.start : emitted.arity]
    if hidden:
        emitted.site.expect_later_pass()
        residuals = KeyedResiduals(operands[0], operands[1:hidden], emitted.call)
    else:
        key = outputs.pop()
        residuals = KeyedResiduals(key, outputs, emitted)

    wanted = gradients.wanted(inputs, operation)
    if residuals.call is not None:
        residuals.call.track(wanted)
    applied = Applied(emitted.op, residuals, inputs, wanted, gradients.inexact(outputs))
    found = gradients.pull_back(applied, cotangents, emitted.op.kept)
    return [*[None] * emitted.start, *found, *[None] * (len(operands) - emitted.arity)]


def _with_lasting_shape(output: Array) -> Array:
    """Unlike `set_shape`, this survives when TF rebuilds the graph."""
    # `vectorized_map` gives an `EnsureShape` an unknown size, on which TF's forward mode fails.
    fix = tf.reshape if output.shape.is_fully_defined() else tf.ensure_shape
    return fix(output, output.shape)
