"""A call under `torch.vmap` and no other transform, as a plain call on the whole batch.

torch's own way to the `vmap` rule of an `autograd.Function` takes longer than a small step.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ...._core import Op
from ...._protocol import Array
from .. import private
from . import transforms


def bind(op: Op, arrays: list[Array]) -> Sequence[Array] | None:
    """The results, or `None` if the general way is needed."""
    if (functorch := private.functorch) is None or private.as_batch is None:
        return None
    if transforms.may_have_tangents() or _is_distributed():
        return None
    stack = functorch.get_interpreter_stack()
    for transform in stack:
        if transform.key() != functorch.TransformType.Vmap:
            return None
        # An empty batch has no run, and yet its results must be tracked.
        if not private.as_batch(transform).batchSize():
            return None
    level = stack[-1].level()
    pairs = [private.unwrap_batched(array, level) for array in arrays]
    mapped = [axis is not None for _, axis in pairs]
    suspended = private.pop_transform()
    try:
        if True not in mapped:
            return op.bind(arrays)
        wholes = [array.movedim(axis, 0) if axis else array for array, axis in pairs]
        results = op.batched(mapped)[0].bind(wholes)
    finally:
        private.push_transform(suspended)
    return [private.wrap_batched(result, 0, level) for result in results]


def _is_distributed() -> bool:
    return bool(torch.distributed.is_available() and torch.distributed.is_initialized())
