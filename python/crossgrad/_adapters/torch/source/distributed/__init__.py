"""A wrapped call in a job of `torch.distributed`: on `DTensor`s, or under `fully_shard`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence

import torch

from ....._core import Op
from ....._protocol import Array
from . import fsdp

MODULE = "torch.distributed.tensor"
"""Until it is imported, there are neither."""


def is_dtensor(array: Array) -> bool:
    return isinstance(array, getattr(sys.modules.get(MODULE), "DTensor", ()))


def bind(
    plain: Callable[[Op, list[Array]], Sequence[Array]], op: Op, arrays: list[Array]
) -> Sequence[Array] | None:
    """The call's results, or `None` if it is an ordinary call. `plain` comes back here."""
    if not torch.distributed.is_initialized():
        return None
    if any(map(is_dtensor, arrays)):
        from . import dtensors

        return dtensors.bind(plain, op, arrays)
    return fsdp.bind(plain, op, arrays)


def fuse(op: Op, arrays: list[Array]) -> Sequence[Array]:
    if MODULE in sys.modules and any(map(is_dtensor, arrays)):
        from . import dtensors

        return dtensors.bind(fuse, op, arrays)
    results = op.fuse(arrays)
    assert results is not None
    return results
