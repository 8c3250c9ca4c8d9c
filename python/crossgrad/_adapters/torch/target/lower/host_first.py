"""Keeps made-up data from failing an assertion on a GPU, which would end all work on it."""

from __future__ import annotations

from typing import Any

import torch

from ....._runtime.fusion.programs import found_in, mapped
from ... import private

_Mode: Any = private.dispatch_mode or object
_ASSERTING = ("binary_cross_entropy", "multinomial", "bernoulli", "poisson", "normal", "_assert")


class HostFirst(_Mode):
    """Tries each operator that takes indices or probabilities on the host, where it raises."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = found_in((args, kwargs), torch.Tensor)
        if any(tensor.is_cuda for tensor in tensors) and _may_assert(func, tensors):
            copies = mapped((args, kwargs), torch.Tensor, lambda x: x.to("cpu", copy=True))
            try:
                func(*copies[0], **copies[1])
            except RuntimeError as error:
                if not isinstance(error, NotImplementedError) and "not impl" not in str(error):
                    raise
        return func(*args, **kwargs)


def _may_assert(func: Any, tensors: list[Any]) -> bool:
    if func.namespace != "aten" or func.is_view or torch.Tag.pointwise in func.tags:
        return False
    has_indices = any(x.dtype in (torch.int32, torch.int64, torch.bool) for x in tensors)
    return has_indices or func.__name__.startswith(_ASSERTING)
