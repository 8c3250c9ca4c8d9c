"""Lets the operators that insist on int64 take the int32 that other frameworks count in."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F

from ...._core import Body
from ...._protocol import Array
from ...._runtime.reach import Reach

WIDENS = "needs int64"

# By the position and the keyword of their indices.
_LOSSES = "cross_entropy nll_loss multi_margin_loss multilabel_margin_loss"
_SCATTERS = "gather scatter scatter_add scatter_reduce index_copy index_fill index_reduce"
_OPERATORS = {
    (0, "input"): "one_hot",
    (1, "target"): _LOSSES,
    (1, "index"): "take put",
    (1, "indices"): "take_along_dim max_unpool1d max_unpool2d max_unpool3d",
    (2, "index"): _SCATTERS,
}
_PLACES = {
    function: place
    for place, names in _OPERATORS.items()
    for name in names.split()
    for owner in (torch, torch.Tensor, F)
    for suffix in ("", "_")
    if (function := getattr(owner, name + suffix, None)) is not None
}
_STEMS = ("loss", "unpool", *(name for names in _OPERATORS.values() for name in names.split()))


class Widening(torch.overrides.TorchFunctionMode):
    has_widened = False

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _PLACES:
            position, keyword = _PLACES[func]
            args = [self._wide(x) if n == position else x for n, x in enumerate(args)]
            kwargs = {k: self._wide(x) if k == keyword else x for k, x in (kwargs or {}).items()}
        return func(*args, **(kwargs or {}))

    def _wide(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or value.dtype != torch.int32:
            return value
        self.has_widened = True
        return value.long()


def widening(inputs: Iterable[Array]) -> contextlib.AbstractContextManager[object]:
    """A block in which to trace a body."""
    return Widening() if _has_int32(inputs) else contextlib.nullcontext()


def run(body: Body, inputs: list[Array]) -> list[Array]:
    """A mode slows each operator and switches off torch's fast paths, so few bodies get it."""
    if (known := body.lessons.get(WIDENS)) is False:
        return body(*inputs)
    if not known and not (_has_int32(inputs) and _may_need_it(body)):
        body.lessons[WIDENS] = False
        return body(*inputs)
    with Widening() as mode:
        outputs = body(*inputs)
    body.lessons[WIDENS] = known or mode.has_widened
    return outputs


def _has_int32(inputs: Iterable[Array]) -> bool:
    return any(array.dtype == torch.int32 for array in inputs)


def _may_need_it(body: Body) -> bool:
    found = Reach(body.roots)
    values = [*found.snapshot.objects, *found.snapshot.leaves]
    functions = (x for x in values if type(x) in (type(F.nll_loss), type(torch.take)))
    names = {*found.names, *(type(x).__name__ for x in values), *(x.__name__ for x in functions)}
    return any(stem in name.lower() for name in names for stem in _STEMS)
