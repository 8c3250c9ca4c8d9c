"""Puts a call and its derivatives into the graph that torch's autograd is tracing."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.func import debug_unwrap as unwrap

from ....._core import Function, Op, Spec, framework_of
from ....._protocol import Array, Mask
from .. import transforms
from . import operators
from .operators import Type
from .program import Program, shape_of, symbols


@torch.compiler.allow_in_graph
def emit(
    token: str, tensors: list[Array], integers: list[Any], floats: list[Array], anchor: list[Array]
) -> list[Array]:
    """The call's results. `anchor` may hold a tracked tensor, which has no other role."""
    program = Program.find(token)
    op: Any = _StagedOp(_Call(program, tensors, integers, floats), _blank_op(program))
    inputs = [tensors[n] for n in program.order]
    has_tangents = [program.has_tangents[n] for n in program.order]
    if not any(has_tangents) and not transforms.are_active(inputs):
        return list(_FirstOrder.apply(op, *inputs, *anchor))
    return list(transforms.bind(op.tracking(has_tangents), inputs))


class _Call(NamedTuple):
    program: Program
    tensors: list[Array]
    integers: list[Any]
    floats: list[Array]


class _Residuals(NamedTuple):
    """Stands in for a `Node`. The target may read the tensors, so the graph must keep them."""

    key: Array
    outputs: list[Array]
    shared: list[Array]


@dataclasses.dataclass(frozen=True)
class _StagedOp:
    """Stands in for an `Op`. It emits operators, which repeat its `steps` on the real one."""

    call: _Call
    blank: Op
    steps: tuple[tuple[Any, ...], ...] = ()

    @property
    def name(self) -> str:
        return self.blank.name

    @property
    def primals(self) -> int:
        return self.blank.primals

    @property
    def kept(self) -> int:
        return self.blank.kept

    def tracking(self, inputs: Mask) -> _StagedOp:
        return _StagedOp(self.call, self.blank.tracking(inputs), self._then("tracking", inputs))

    def derive(self, mode: Any, inputs: Mask, outputs: Mask) -> _StagedOp:
        derived = self.blank.derive(mode, inputs, outputs)
        return _StagedOp(self.call, derived, self._then("derive", mode, inputs, outputs))

    def batched(self, mapped: Mask) -> tuple[_StagedOp, Any, Any]:
        blank, axes, result_axes = self.blank.batched(mapped)
        return _StagedOp(self.call, blank, self._then("batched", mapped)), axes, result_axes

    def _then(self, *step: Any) -> tuple[tuple[Any, ...], ...]:
        return *self.steps, step

    def run(
        self, arrays: Sequence[Array], active: Mask, collect: bool = False
    ) -> tuple[list[Array], _Residuals]:
        program, tensors, integers, floats = self.call
        sizes, batch = symbols(tensors, integers), self._batch_shape(arrays)
        types = [((*batch, *shape_of(r, sizes)), r.dtype, program.device) for r in program.results]
        given = dict(zip(program.order, arrays))
        # A transform wraps even the tensors that it does not follow.
        tensors = [given[n] if n in given else unwrap(t) for n, t in enumerate(tensors)]
        with _never_recomputed():
            *outputs, key = operators.call(
                program.token,
                json.dumps(self.tracking(active).steps),
                collect,
                tensors,
                integers,
                [unwrap(number) for number in floats],
                *operators.pack(types),
            )
        return outputs, _Residuals(key, outputs, list(itertools.compress(tensors, program.shared)))

    def _batch_shape(self, arrays: Sequence[Array]) -> list[Any]:
        shapes, batch = [iter(array.shape) for array in arrays], []
        for name, *masks in reversed(self.steps):
            if name == "batched":
                sizes = [next(shape) for shape in itertools.compress(shapes, masks[0])]
                batch.append(sizes[0])
        return batch

    def apply(self, residuals: _Residuals, arrays: Sequence[Array]) -> list[Array]:
        return self.emit(residuals, list(map(_type_of, arrays)), arrays[self.primals :])[:-1]

    def emit(self, residuals: _Residuals, types: list[Type], seeds: Sequence[Array]) -> list[Array]:
        """A derivative's results from its inputs' types and its seeds, and an empty tensor."""
        results = self._result_types(types, list(map(_type_of, residuals.outputs)))
        emitted: list[Array] = operators.derivative(
            self.call.program.name,
            json.dumps(self.steps),
            residuals.key,
            [*residuals.outputs, *residuals.shared],
            list(seeds),
            *operators.pack([*results, ((0,), torch.get_default_dtype(), "cpu")]),
        )
        return emitted

    def _result_types(self, inputs: list[Type], outputs: list[Type]) -> list[Type]:
        # The runtime only moves sizes around, so a small number can stand for each symbolic one.
        sizes = {str(size): size for shape, _, _ in (*inputs, *outputs) for size in shape}
        codes = {name: code for code, name in enumerate(sizes)}

        def specs(types: list[Type]) -> list[Spec]:
            return [Spec([codes[str(s)] for s in shape], dtype) for shape, dtype, _ in types]

        _, mode, chosen, _ = next(step for step in reversed(self.steps) if step[0] == "derive")
        devices: Iterator[Any] = itertools.repeat(self.call.program.device)
        if mode == "vjp":
            devices = (device for _, _, device in itertools.compress(inputs, chosen))
        by_code = list(sizes.values())
        return [
            ([by_code[code] for code in spec.shape], getattr(torch, spec.dtype), next(devices))
            for spec in self.blank.result_specs(specs(inputs), specs(outputs))
        ]


class _FirstOrder(torch.autograd.Function):
    """A call outside any transform, in which weights that the body closes over get gradients.

    The anchor's gradient keeps the backward pass in the graph when no argument is tracked.
    """

    @staticmethod
    def forward(ctx: Any, op: _StagedOp, *tensors: Array) -> tuple[Array, ...]:
        program, inputs = op.call.program, tensors[: op.primals]
        active = [program.records and tensor.requires_grad for tensor in inputs]
        outputs, residuals = op.run(inputs, active, program.records)
        # The inputs themselves are not kept: the graph may free them.
        ctx.op = _StagedOp(_Call(program, [], [], []), op.blank)
        ctx.types, ctx.active = list(map(_type_of, inputs)), active
        ctx.set_materialize_grads(False)
        # With the anchor among them, torch notices that the gradient is differentiated again.
        ctx.save_for_backward(residuals.key, *outputs, *residuals.shared, *tensors[op.primals :])
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: Array | None) -> tuple[Array | None, ...]:
        key, *saved = ctx.saved_tensors
        residuals = _Residuals(key, saved[: len(cotangents)], saved[len(cotangents) :])
        seeds = [cotangent for cotangent in cotangents if cotangent is not None]
        op = ctx.op.derive("vjp", ctx.active, [cotangent is not None for cotangent in cotangents])
        *gradients, empty = op.emit(residuals, ctx.types + list(map(_type_of, seeds)), seeds)
        found = iter(gradients)
        results = [next(found) if flag else None for flag in ctx.active]
        anchors = ctx.needs_input_grad[1 + len(results) :]
        return None, *results, *(empty if op.call.program.anchored else None for _ in anchors)


def _blank_op(program: Program) -> Op:
    """An operation with as many inputs and results as the call, but none of its objects."""
    spec = Spec((), "bool")
    framework = framework_of(torch.empty(0))
    assert framework is not None
    target, results = framework.adapter.target, [spec] * len(program.results)
    function = Function(print, program.name, framework, framework, target, results, None)
    op, _ = function.prepare(tuple(torch.empty(0) for _ in program.order), {})
    op.infer([spec] * op.primals)
    return op


@contextlib.contextmanager
def _never_recomputed() -> Iterator[None]:
    """Overrides an enclosing checkpoint, whose second run would draw other random numbers."""
    meta = torch.fx.traceback.get_current_meta()
    before = meta.pop("recompute", None)
    try:
        yield
    finally:
        if before is not None:
            meta["recompute"] = before


def _type_of(tensor: Array) -> Type:
    return tensor.shape, tensor.dtype, tensor.device
