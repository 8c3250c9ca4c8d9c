"""Puts a fused operation into torch's autograd, and into the graphs that are traced through it.

`maps` has a mask of the mapped operands for each enclosing `vmap`, outermost first.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch

from ...._core import Body
from ...._protocol import Array, Derivatives, FlatFunction, Mask
from ...._protocol.fusion import AnySpec, Fused
from ...._runtime.derivatives import Mode, derive, marked
from ...._runtime.fusion import sizes
from .. import private
from . import exporting, transforms
from .reuse import Reuse, recorder
from .surroundings import device_of, without_autocast
from .surroundings import outside as outside

Maps: TypeAlias = tuple[tuple[bool, ...], ...]


def describe(body: Body, arrays: Sequence[Array]) -> tuple[list[Array], list[AnySpec], int | None]:
    device = device_of(arrays)
    for path, x in zip(body.paths(), arrays):
        if x.layout is not torch.strided or x.is_nested or x.is_quantized:
            raise TypeError(
                f"{body.name}: {path} is sparse, nested or quantized. Make it dense first."
            )
        if not x.is_cpu and x.device != device:
            raise ValueError(
                f"{body.name}: {path} is on {x.device}, and the fused body runs on {device}. "
                "Move it there."
            )
    length = exporting.length if exporting.is_active() else int
    specs = [sizes.spec_of(map(length, x.shape), x.dtype) for x in arrays]
    return list(arrays), specs, device.index


@private.hidden_from_dynamo
def bind(op: Fused, arrays: Sequence[Array]) -> Sequence[Array]:
    device = device_of(arrays)
    arrays = [x if x.device == device else x.to(device) for x in arrays]
    if exporting.is_active():
        exporting.require_derivative(op, arrays)
        # torch exports no `autograd.Function` under a transform.
        if transforms.are_active(arrays):
            return _Operation(op, ()).run(arrays)
    if torch.is_grad_enabled():
        # torch does not save these for a backward pass.
        arrays = [x.clone() if x.is_inference() else x for x in arrays]
    return _Operation(op, ())(arrays)


class _Operation:
    """One use of `op`. For a derivative, `earlier` is what its own operation has computed."""

    def __init__(self, op: Fused, maps: Maps, earlier: Reuse | None = None) -> None:
        self.op, self.maps, self.computed = op, maps, earlier

    def __call__(self, arrays: Sequence[Array]) -> Sequence[Array]:
        return transforms.through_legacy_batches(functools.partial(_Inlined.apply, self), arrays)

    def run(self, arrays: Sequence[Array]) -> tuple[Array, ...]:
        function = self.op.lowered()
        if exporting.is_active():
            function = functools.partial(exporting.guarded, self.op, function)
        else:
            self.computed = None if recorder() is None else Reuse(self.computed)
        for mapped in reversed(self.maps):
            function = functools.partial(_over_rows, function, mapped)
        with without_autocast(), self.computed or contextlib.nullcontext():
            results = function(*arrays)
        # A result may be an operand, a constant or a view of one. A compiler drops idle copies.
        layout = torch.preserve_format if self.op.recipe.derivatives else torch.contiguous_format
        return tuple(y.clone(memory_format=layout) for y in results)

    def over(self, mapped: Mask, arrays: Sequence[Array]) -> Sequence[Array]:
        return _Operation(self.op, (tuple(mapped), *self.maps))(arrays)

    def derive(
        self, mode: Mode, inputs: Sequence[Array], seeds: Derivatives, wanted: Mask
    ) -> list[Array | None]:
        seeded, maps = [seed is not None for seed in seeds], self.maps

        def apply(derivative: Fused, operands: list[Array]) -> Sequence[Array]:
            of_seeds = (marked(m if mode == "jvp" else seeded, seeded) for m in maps)
            grown = [(*m[: derivative.kept], *more) for m, more in zip(maps, of_seeds)]
            results = _Operation(derivative, tuple(filter(any, grown)), self.computed)(operands)
            # A derivative may have dropped the only operands that some `vmap` maps.
            for n in (n for n, mapped in enumerate(grown) if not any(mapped)):
                first = maps[n].index(True)
                count = inputs[first].shape[sum(m[first] for m in maps[:n])]
                results = [torch.stack([result] * count, n) for result in results]
            return results

        op = self.op.tracking(wanted if mode == "vjp" else seeded)
        return derive(op, mode, inputs, seeds if any(wanted) else (), wanted, apply)


def _over_rows(function: FlatFunction, mapped: Mask, *arrays: Array) -> list[Array]:
    try:
        return list(torch.vmap(function, tuple(0 if m else None for m in mapped))(*arrays))
    except RuntimeError:
        # `vmap` takes no branch on data, as a loop's condition is. Any other error comes again.
        if not (count := len(marked(arrays, mapped)[0])):
            raise
    rows = [function(*(x[n] if m else x for x, m in zip(arrays, mapped))) for n in range(count)]
    return [torch.stack(column) for column in zip(*rows)]


class _Inlined(torch.autograd.Function):
    """A call or any of its derivatives, whose own derivatives and batches are again such."""

    @staticmethod
    def forward(operation: _Operation, *arrays: Array) -> tuple[Array, ...]:
        return operation.run(arrays)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Array, ...]) -> None:
        ctx.operation, *arrays = inputs
        ctx.inexact = [array.is_floating_point() or array.is_complex() for array in output]
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*transforms.unmarked(output, ctx.inexact))
        ctx.save_for_backward(*arrays)
        ctx.save_for_forward(*arrays, *output)

    @staticmethod
    @private.hidden_from_dynamo
    def backward(ctx: Any, *cotangents: Array | None) -> tuple[Array | None, ...]:
        wrt, maps = transforms.needed(ctx, 1), ctx.operation.maps
        found = ctx.operation.derive("vjp", ctx.saved_tensors, cotangents, wrt)
        # What the rows share gets the sum of their gradients.
        shared = ([n for n, mapped in enumerate(maps) if not mapped[i]] for i in range(len(wrt)))
        return None, *(
            g if g is None or not axes else g.sum(axes) for g, axes in zip(found, shared)
        )

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Array | None) -> tuple[Array | None, ...]:
        inputs, outputs = ctx.saved_tensors[: len(tangents)], ctx.saved_tensors[len(tangents) :]
        found = ctx.operation.derive("jvp", inputs, tangents, ctx.inexact)
        return transforms.filled(found, outputs, ctx.inexact)

    @staticmethod
    def vmap(info: Any, dims: tuple[Any, ...], operation: _Operation, *arrays: Array) -> Any:
        moved = [x if dim is None else x.movedim(dim, 0) for x, dim in zip(arrays, dims[1:])]
        results = operation.over([dim is not None for dim in dims[1:]], moved)
        return results, (0,) * len(results)
