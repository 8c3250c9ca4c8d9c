"""Runs a call on `DTensor`s as an ordinary call on each rank's local tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from ....._core import Op
from ....._protocol import Array
from ....._runtime.sharding import Axes, Factors, sizes_of
from .. import transforms
from . import fsdp, layouts, replicas


def bind(
    plain: Callable[[Op, list[Array]], Sequence[Array]], op: Op, arrays: list[Array]
) -> Sequence[Array]:
    mesh, shapes = _mesh(op, arrays), [array.shape for array in arrays]
    axes = Axes(op, shapes)
    if fsdp.has_sharded_weight([x for x in arrays if isinstance(x, DTensor)]):
        others = {n: x for n, x in enumerate(arrays) if not isinstance(x, DTensor)}
        replicas.require_same_arguments(op, others, mesh.get_all_groups())
    split = [_factor(dim, arrays, axes.inputs) for dim in range(mesh.ndim)]
    shards = [_shard(op, n, x, mesh, axes.inputs[n], split) for n, x in enumerate(arrays)]
    repeated = [dim for dim, name in enumerate(split) if name is None and mesh.size(dim) > 1]
    may_differ = bool(repeated) and replicas.may_draw(op, arrays)
    results = plain(op, shards)
    if any(split):
        _refuse_captured(op, results)
    found = axes.results([x.shape for x in shards], [y.shape for y in results])
    if may_differ:
        replicas.require_agreement(op, results, [mesh.get_group(dim) for dim in repeated])
    sizes, wholes = sizes_of(axes.inputs, shapes), []
    read = [x.detach() for x in arrays if isinstance(x, DTensor) and not x.is_inference()]
    for result, factors in zip(results, found):
        shape = [sizes[name] if name else size for name, size in zip(factors, result.shape)]
        layout = _layout(mesh, shape, factors, split)
        # Every rank must join the backward pass, though its own shard may be a constant.
        is_inexact = result.is_floating_point() or result.is_complex()
        anchors = shards if any(split) and is_inexact and not result.requires_grad else ()
        wholes.append(layouts.whole(result, layout, None if op.copies else read, anchors))
    return wholes


def _mesh(op: Op, arrays: list[Array]) -> Any:
    (first, mesh), *rest = (
        (n, x.device_mesh) for n, x in enumerate(arrays) if isinstance(x, DTensor)
    )
    for n, other in rest:
        if other != mesh:
            raise ValueError(
                f"{op.name}: {op.paths()[n]} is on {other}, and {op.paths()[first]} on {mesh}. "
                "Put them on one mesh, or pass full_tensor() of one."
            )
    if mesh.get_coordinate() is None:
        raise ValueError(
            f"{op.name}: {op.paths()[first]} is on {mesh}, which lacks this rank. Call the "
            "function on that mesh's ranks alone."
        )
    if not transforms.are_plain(arrays):
        raise NotImplementedError(
            f"{op.name}: {op.paths()[first]} is a DTensor, which takes neither forward mode nor "
            "torch.func. Use backward(), or pass to_local() or full_tensor()."
        )
    return mesh


def _factor(dim: int, arrays: list[Array], factors: list[Factors]) -> str | None:
    """The one to split over a mesh dimension: that of the largest argument which need not move."""
    options = [
        (array.numel(), name)
        for array, names in zip(arrays, factors)
        if isinstance(array, DTensor)
        and type(placement := array.placements[dim]) is Shard
        and (name := names[placement.dim])
    ]
    return max(options)[1] if options else None


def _placements(factors: Factors, split: list[str | None], lacking: Placement) -> list[Placement]:
    return [
        Replicate() if name is None else Shard(factors.index(name)) if name in factors else lacking
        for name in split
    ]


def _shard(
    op: Op, n: int, array: Array, mesh: Any, factors: Factors, split: list[str | None]
) -> Array:
    if not isinstance(array, DTensor):
        is_tracked = array.requires_grad and torch.is_grad_enabled()
        if not any(name and (is_tracked or name in factors) for name in split):
            return array
        everywhere = [Replicate()] * mesh.ndim
        array = layouts.whole(
            array, layouts.Layout(mesh, array.shape, everywhere, everywhere), None
        )
    layout = _layout(mesh, array.shape, factors, split)
    shard = layouts.local(array, layout)
    if any(
        old != new and not old.is_replicate() for old, new in zip(array.placements, layout.values)
    ):
        op.report_gather(n, shard.nbytes)
    return shard


def _layout(
    mesh: Any, shape: Sequence[int], factors: Factors, split: list[str | None]
) -> layouts.Layout:
    # Each shard of the results adds to the gradient of an argument that all of them read.
    values, gradients = (_placements(factors, split, kind) for kind in (Replicate(), Partial()))
    return layouts.Layout(mesh, shape, values, gradients)


def _refuse_captured(op: Op, results: Sequence[Array]) -> None:
    for result in results:
        node = getattr(result.grad_fn, "node", None)
        if node is not None and node.reaches_weights:
            raise NotImplementedError(
                f"{op.name}: the body closes over trainable weights, which would get the gradient "
                "of one shard alone. Pass them as arguments, or drop sharding=."
            )
