"""`torch.cond`, as both of its branches and a choice between their results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ....._core import Tree
from ....._protocol import Array
from ....._runtime.fusion.programs import found_in, mapped


def chosen(
    flag: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], operands: Sequence[Any]
) -> Any:
    if not isinstance(flag, torch.Tensor):
        return (if_true if flag else if_false)(*operands)
    flag = flag.reshape(()).bool()
    tree, first = _branch(flag, if_true, operands)
    second = _branch(~flag, if_false, operands)[1]
    if [x.shape for x in first] != [x.shape for x in second]:
        raise ValueError("the branches of torch.cond give different shapes")
    return tree.build([torch.where(flag, x, y) for x, y in zip(first, second)])


def _branch(is_taken: Array, function: Callable[..., Any], operands: Any) -> tuple[Tree, Any]:
    with _Gate(is_taken):
        return Tree.flatten(function(*operands))


class _Gate(torch.overrides.TorchFunctionMode):
    """Lets gradients out of a branch only if it is taken, since those of the other may be NaN."""

    def __init__(self, is_taken: Array) -> None:
        super().__init__()
        self._is_taken = is_taken
        self._inside: dict[int, tuple[Array, Array]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = mapped((args, kwargs or {}), torch.Tensor, self._gated)
        results = chosen(*args) if func is torch.ops.higher_order.cond else func(*args, **kwargs)
        self._inside.update((id(x), (x, x)) for x in found_in(results, torch.Tensor))
        return results

    def _gated(self, tensor: Array) -> Array:
        if id(tensor) not in self._inside and tensor.requires_grad:
            with torch.enable_grad():
                gated = torch.where(self._is_taken, tensor, tensor.detach())
            self._inside[id(tensor)] = tensor, gated
        return self._inside.get(id(tensor), (tensor, tensor))[1]


class TakenBranches(torch.overrides.TorchFunctionMode):
    """Runs `torch.cond` as an `if`, where torch would compile it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.ops.higher_order.cond:
            return func(*args, **(kwargs or {}))
        with self:
            return chosen(bool(args[0]), *args[1:])
