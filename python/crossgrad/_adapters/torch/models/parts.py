"""The submodules of another framework's model, as `torch.nn.Module`s."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.weight_norm import WeightNorm

from .... import _stored
from ...._protocol.models import Path
from ...._runtime import members

WEIGHT_HOOKS = (BasePruningMethod, WeightNorm)
"""Hooks that only compute a weight, and so can run without a call of their part."""


def _with_warning(register: Callable[..., Any]) -> Callable[..., Any]:
    # An error would break the tools that hook every submodule to print a summary.
    def method(self: Part, hook: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(hook, WEIGHT_HOOKS):
            warnings.warn(
                f"{members.label(self._whole()._bridge.name, self._path)}: a hook on this part "
                "runs only when you call the part itself, and not when the model does. Hook the "
                "whole model, or change the original and wrap that again.",
                stacklevel=2,
            )
        return register(self, hook, *args, **kwargs)

    return method


class Facade(torch.nn.Module):
    """Offers the methods, parts and settings of what lies at `_path` in the original model."""

    _path: Path = ()

    def _whole(self) -> Any:
        raise NotImplementedError

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_"):
                raise
        return self._member(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(vars(self).get("_modules", {}).get(name), Part) and not isinstance(
            value, Part
        ):
            raise AttributeError(
                f"{members.label(self._whole()._bridge.name, (*self._path, name))} cannot be "
                "replaced here. Replace it in the original model, and wrap that again."
            )
        super().__setattr__(name, value)

    def __getitem__(self, key: Any) -> Any:
        return self._member(members.item(key))

    def _member(self, step: Any) -> Any:
        whole, path = self._whole(), (*self._path, step)
        value, runs = whole._bridge._find(path)
        if not runs:
            return value
        # A sequence of layers keeps them in a list of its own.
        near = [part for child in self.children() for part in (child, *child.children())]
        for part in near:
            if isinstance(part, Part) and part._original() is value:
                return part
        return members.Member(whole._bridge._find, whole._enter, path)


class Part(Facade):
    """It holds its own weights, but runs as a part of the whole, which may share some of them."""

    register_forward_hook = _with_warning(Facade.register_forward_hook)
    register_forward_pre_hook = _with_warning(Facade.register_forward_pre_hook)
    register_full_backward_hook = _with_warning(Facade.register_full_backward_hook)
    register_full_backward_pre_hook = _with_warning(Facade.register_full_backward_pre_hook)

    def __init__(self, whole: torch.nn.Module, path: Path) -> None:
        super().__init__()
        # In a tuple, or it would be a submodule.
        self._owner, self._path, self._has_own_mode = (whole,), path, False

    def __reduce_ex__(self, protocol: Any) -> Any:
        if type(self) is not Part:
            return super().__reduce_ex__(protocol)
        return _stored.blank, (_stored.Named("torch part"),), self.__getstate__()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._whole()._enter(self._path, args, kwargs)

    def train(self, mode: bool = True) -> Part:
        self._has_own_mode = True
        super().train(mode)
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        is_torchs = name.startswith("_") or name in vars(self) or name == "training"
        if not is_torchs and members.is_setting(value) and hasattr(self._original(), name):
            raise AttributeError(
                f"{members.label(self._whole()._bridge.name, (*self._path, name))} cannot be set "
                "here. Set it in the original model, and wrap that again."
            )
        super().__setattr__(name, value)

    def __len__(self) -> int:
        return len(self._original())

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        return members.iterate(self, self._original())

    def _whole(self) -> Any:
        return self._owner[0]

    def _original(self) -> Any:
        """`None` where the names of the weights are no paths."""
        try:
            return self._whole()._bridge._find(self._path)[0]
        except (AttributeError, LookupError, TypeError):
            return None
