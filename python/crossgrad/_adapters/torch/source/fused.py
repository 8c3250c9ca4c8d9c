"""Puts a fused operation into torch's autograd, and into the graphs that are traced through it.

`maps` has a mask of the mapped operands for each enclosing `vmap`, outermost first.
"""

from __future__ import annotations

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
    if torch.is_grad_enabled():
        # torch does not save these for a backward pass.
        arrays = [x.clone() if x.is_inference() else x for x in arrays]
    return _bind(op, (), arrays)


def _bind(op: Fused, maps: Maps, arrays: Sequence[Array]) -> Sequence[Array]:
    # `torch.func` would open a tuple among the arguments.
    apply = functools.partial(_Inlined.apply, functools.partial(_run, op, maps))
    return transforms.through_legacy_batches(apply, arrays)


def _run(op: Fused, maps: Maps, *arrays: Array) -> tuple[Array, ...]:
    function = op.lowered()
    if exporting.is_active():
        function = functools.partial(exporting.guarded, op, function)
    for mapped in reversed(maps):
        function = functools.partial(_over_rows, function, mapped)
    layout = torch.preserve_format if op.recipe.derivatives else torch.contiguous_format
    with without_autocast():
        # A result may be an operand, a constant or a view of one. A compiler drops idle copies.
        return tuple(y.clone(memory_format=layout) for y in function(*arrays))


def _over_rows(function: FlatFunction, mapped: Mask, *arrays: Array) -> list[Array]:
    try:
        return list(torch.vmap(function, tuple(0 if m else None for m in mapped))(*arrays))
    except RuntimeError:
        # `vmap` takes no branch on data, as a loop's condition is. Any other error comes again.
        if not (count := len(marked(arrays, mapped)[0])):
            raise
    rows = [function(*(x[n] if m else x for x, m in zip(arrays, mapped))) for n in range(count)]
    return [torch.stack(column) for column in zip(*rows)]


def is_inexact(array: Array) -> bool:
    return bool(array.is_floating_point() or array.is_complex())


class _Inlined(torch.autograd.Function):
    """A call or any of its derivatives, whose own derivatives and batches are again such."""

    @staticmethod
    def forward(run: Any, *arrays: Array) -> tuple[Array, ...]:
        results: tuple[Array, ...] = run(*arrays)
        return results

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Array, ...]) -> None:
        (ctx.op, ctx.maps), arrays = inputs[0].args, inputs[1:]
        ctx.inexact = list(map(is_inexact, output))
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*transforms.unmarked(output, ctx.inexact))
        ctx.save_for_backward(*arrays)
        ctx.save_for_forward(*arrays, *output)

    @staticmethod
    @private.hidden_from_dynamo
    def backward(ctx: Any, *cotangents: Array | None) -> tuple[Array | None, ...]:
        wrt = transforms.needed(ctx, 1)
        found = _derive(ctx.op.tracking(wrt), ctx.maps, "vjp", ctx.saved_tensors, cotangents, wrt)
        # What the rows share gets the sum of their gradients.
        shared = ([n for n, m in enumerate(ctx.maps) if not m[i]] for i in range(len(wrt)))
        return None, *(
            g.sum(axes) if axes and g is not None else g for g, axes in zip(found, shared)
        )

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Array | None) -> tuple[Array | None, ...]:
        inputs, outputs = ctx.saved_tensors[: len(tangents)], ctx.saved_tensors[len(tangents) :]
        op = ctx.op.tracking([tangent is not None for tangent in tangents])
        found = _derive(op, ctx.maps, "jvp", inputs, tangents, ctx.inexact)
        return transforms.filled(found, outputs, ctx.inexact)

    @staticmethod
    def vmap(info: Any, dims: tuple[Any, ...], run: Any, *arrays: Array) -> Any:
        (op, maps), dims = run.args, dims[1:]
        moved = [x if dim is None else x.movedim(dim, 0) for x, dim in zip(arrays, dims)]
        results = _bind(op, (tuple(dim is not None for dim in dims), *maps), moved)
        return results, (0,) * len(results)


def _derive(
    op: Fused, maps: Maps, mode: Mode, inputs: Sequence[Array], seeds: Derivatives, wanted: Mask
) -> list[Array | None]:
    seeded = [seed is not None for seed in seeds]

    def apply(derivative: Fused, operands: list[Array]) -> Sequence[Array]:
        of_seeds = (marked(m if mode == "jvp" else seeded, seeded) for m in maps)
        grown = [(*m[: derivative.kept], *more) for m, more in zip(maps, of_seeds)]
        results = _bind(derivative, tuple(filter(any, grown)), operands)
        # A derivative may have dropped the only operands that some `vmap` maps.
        for n in (n for n, mapped in enumerate(grown) if not any(mapped)):
            first = maps[n].index(True)
            count = inputs[first].shape[sum(m[first] for m in maps[:n])]
            results = [torch.stack([result] * count, n) for result in results]
        return results

    return derive(op, mode, inputs, seeds, wanted, apply) if any(wanted) else [None] * len(wanted)
