"""The way from a `DTensor` to its local tensor and back, each the other's derivative.

torch's own pair will not do: in 2.11 it drops second derivatives, and an in-place edit of a
`DTensor` does not count as one of the local tensor that a target still reads.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor, Placement, Replicate

from ....._protocol import Array


class Layout(NamedTuple):
    """How the ranks' local tensors make up a whole one, and how their gradients do."""

    mesh: Any
    shape: Sequence[int]
    values: Sequence[Placement]
    gradients: Sequence[Placement]

    def transposed(self) -> Layout:
        return self._replace(values=self.gradients, gradients=self.values)


def local(whole: Array, layout: Layout) -> Array:
    return _Local.apply(whole, layout)


def whole(
    shard: Array, layout: Layout, read: Sequence[Array] | None, anchors: Sequence[Array] = ()
) -> Array:
    """Unless `read` is `None`, the backward pass raises after an edit to those or to the result.

    That pass goes on to the `anchors`, even if `shard` does not depend on them.
    """
    return _Whole.apply(shard, layout, layout.values, read, *anchors)


class _Local(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Array, layout: Layout) -> Array:
        ctx.layout = layout
        ctx.placements = [Replicate() if p.is_partial() else p for p in whole.placements]
        # A shard may lack a gradient that others have, and those would wait for it.
        ctx.set_materialize_grads(not all(p.is_replicate() for p in layout.gradients))
        return whole.detach().redistribute(layout.mesh, layout.values).to_local().detach()

    @staticmethod
    def backward(ctx: Any, shard: Array | None) -> tuple[Array | None, ...]:
        if shard is None:
            return None, None
        return _Whole.apply(shard, ctx.layout.transposed(), ctx.placements, None), None


class _Whole(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        shard: Array,
        layout: Layout,
        placements: Sequence[Placement],
        read: Sequence[Array] | None,
        *anchors: Array,
    ) -> Array:
        ctx.layout, shape = layout, torch.Size(layout.shape)
        stride = tuple(math.prod(max(n, 1) for n in shape[k + 1 :]) for k in range(len(shape)))
        whole = DTensor.from_local(
            shard.detach().contiguous(), layout.mesh, layout.values, shape=shape, stride=stride
        )
        if placements is not layout.values:
            whole = whole.redistribute(layout.mesh, placements)
        if read is not None:
            ctx.save_for_backward(whole, *read)
        ctx.set_materialize_grads(False)
        return whole

    @staticmethod
    def backward(ctx: Any, whole: Array | None) -> tuple[Array | None, ...]:
        _ = ctx.saved_tensors
        shard = None if whole is None else _Local.apply(whole, ctx.layout.transposed())
        return shard, *[None] * (len(ctx.needs_input_grad) - 1)
