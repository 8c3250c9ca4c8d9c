"""Lets a traced derivative use what its call has computed.

A derivative's steps begin with those of its call. torch would keep both, since it merges no node
of the forward pass alone with one that the backward pass needs, and no constants.
"""

from __future__ import annotations

import collections
import hashlib
import sys
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from ...._runtime.fusion.programs import found_in, mapped
from .surroundings import outside


def recorder() -> object | None:
    """What is recording torch's operators into a graph."""
    fx = sys.modules.get("torch.fx.experimental.proxy_tensor")
    return fx and fx.get_proxy_mode()


class Reuse(TorchFunctionMode):
    """Notes what one operation computes. Each result of `earlier` stands in at most once."""

    def __init__(self, earlier: Reuse | None) -> None:
        self._recorder = recorder()
        self._made: dict[Hashable, list[Any]] = collections.defaultdict(list)
        is_same_graph = earlier is not None and earlier._recorder is self._recorder
        spare = earlier._made if earlier is not None and is_same_graph else {}
        self._spare = {key: entries[::-1] for key, entries in spare.items()}

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = args, kwargs or {}
        # A loop's or a branch's functions say nothing of what they do.
        if any(map(callable, args)):
            return func(*args, **given[1])
        key = func, repr(mapped(given, torch.Tensor | np.ndarray, _identity))
        if spare := self._spare.get(key):
            result, state, _ = entry = spare.pop()
            if _state(result) == state:
                self._made[key].append(entry)
                return result
        before = _state(given)
        result = _constant(*given) if func is torch.tensor else func(*args, **given[1])
        if _state(result) and _state(given) == before:
            # The arguments are kept, so that no other tensor gets the `id` of one.
            self._made[key].append((result, _state(result), given))
        return result


def _identity(array: Any) -> object:
    if isinstance(array, np.ndarray):
        return array.dtype, array.shape, hashlib.blake2b(array.tobytes()).digest()
    return "tensor", id(array), None if array.is_inference() else array._version


def _state(nest: Any) -> list[object]:
    return list(map(_identity, found_in(nest, torch.Tensor)))


def _constant(args: Any, kwargs: Any) -> Any:
    """Made in the trace, it would be copied to its device on each step."""
    with outside():
        tensor = torch.tensor(*args, **kwargs)
    return torch.ops.aten.lift_fresh(tensor)
