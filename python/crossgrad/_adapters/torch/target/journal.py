"""Undoes a body's in-place writes, such as those to BatchNorm's statistics."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from ...._runtime import footprint
from ...._runtime.contents import note_setting
from ...._runtime.restorers import attributes_restorer
from .. import private

_SMALL = 1 << 12
_Mode: Any = private.dispatch_mode or object

note_setting(torch.get_default_dtype, torch.set_default_dtype)


class _Journal(_Mode):
    """Saves each older storage before the first write to it."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.saved: list[tuple[Any, Any]] = []
        # Storages that were saved, or made inside the block.
        self.known: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        schema = getattr(func, "_schema", None)
        if schema is None:
            return func(*args, **kwargs)
        given = dict(zip((a.name for a in schema.arguments), args, strict=False)) | kwargs
        if draws(func, given):
            footprint.note_draw()
        normalises = given.get("training", given.get("use_input_stats", True))
        for argument in schema.arguments:
            # The normalisation kernels update their statistics without declaring it.
            declared = argument.alias_info is not None and argument.alias_info.is_write
            if declared or (normalises and argument.name in ("running_mean", "running_var")):
                for storage in _storages(given.get(argument.name)):
                    if storage.data_ptr() not in self.known:
                        self.known.add(storage.data_ptr())
                        footprint.note_write(storage.data_ptr())
                        self.saved.append((storage, storage.clone()))
        result = func(*args, **kwargs)
        if all(output.alias_info is None for output in schema.returns):
            self.known.update(storage.data_ptr() for storage in _storages(result))
        return result

    def undo(self) -> None:
        # A storage has no version counter, so graphs that saved these tensors stay valid.
        for storage, contents in self.saved:
            if storage.nbytes() == contents.nbytes():
                storage.copy_(contents)


def _storages(value: object) -> Iterator[Any]:
    for tensor in value if isinstance(value, tuple | list) else (value,):
        if _has_storage(tensor):
            yield tensor.untyped_storage()


def _has_storage(tensor: Any) -> bool:
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout is not torch.strided:
        return False
    try:
        return bool(tensor.data_ptr()) and not tensor.is_quantized and not tensor.is_nested
    except RuntimeError:  # Symbolic zeros have none, nor have the tensors of a transform.
        return False


def place(tensor: Any) -> int:
    return next((storage.data_ptr() for storage in _storages(tensor)), id(tensor))


def draws(func: Any, given: dict[str, Any]) -> bool:
    """Fake tensors leave the generator as it was. Attention and RNNs draw only for dropout."""
    is_off = any(given.get(name, 1) == 0 for name in ("train", "training", "dropout"))
    has_rate = "dropout_p" in (argument.name for argument in func._schema.arguments)
    is_idle = is_off or (has_rate and not given.get("dropout_p"))
    return torch.Tag.nondeterministic_seeded in func.tags and not is_idle


def saver(tensor: Any) -> Callable[[], bool]:
    """Undoes what no operator shows: a new `.data` or `.grad`, and a lazy module's building."""
    if (cls := type(tensor)) not in (torch.Tensor, torch.nn.Parameter) and not is_lazy(tensor):
        return bool
    with _unrecorded():
        return _unrecorded()(_saver(tensor, cls))


@contextlib.contextmanager
def _unrecorded() -> Iterator[None]:
    """A trace around the sandbox must not take this for the body's work."""
    if private.dispatch_depth is None or not private.dispatch_depth():
        yield
        return
    with private.outside_modes(), private.outside_functions():
        yield


def _saver(tensor: Any, cls: type) -> Callable[[], bool]:
    data, tracked = tensor.data, tensor.requires_grad
    grad = tensor.grad if tensor.is_leaf else None
    is_dense = not is_lazy(tensor) and _has_storage(data)
    # A write through `.numpy()` passes no operator either, and is mostly to a small tensor.
    is_small = is_dense and data.is_cpu and data.nbytes <= _SMALL
    contents = data.clone() if is_small or (is_dense and not private.dispatch_mode) else None

    restore_attributes = attributes_restorer(tensor)

    def restore() -> bool:
        restore_attributes()
        is_built = type(tensor) is not cls
        changed = is_built or (is_dense and not (_has_storage(tensor) and tensor.is_set_to(data)))
        if changed:
            tensor.data, tensor.__class__ = data, cls
        if contents is not None and differs(data, contents):
            changed = True
            data.data.copy_(contents)
        if tensor.is_leaf and (tensor.grad is not grad or tensor.requires_grad != tracked):
            changed |= tensor.grad is not grad
            tensor.requires_grad, tensor.grad = tracked, grad
        return changed

    return restore


def differs(left: Any, right: Any) -> bool:
    """Whether the bits differ, so that a NaN equals itself."""
    bits = (x.detach().resolve_conj().resolve_neg().reshape(-1).contiguous() for x in (left, right))
    # A lone element counts as contiguous with any stride, and `view` needs a last one of 1.
    return not torch.equal(*(x.unsqueeze(-1).view(torch.uint8) for x in bits))


def uncompiled() -> contextlib.AbstractContextManager[object]:
    """A block in which functions under `torch.compile` run as they are written."""
    if "torch._dynamo" not in sys.modules:
        return contextlib.nullcontext()
    stance: contextlib.AbstractContextManager[object] = torch.compiler.set_stance("force_eager")
    return stance


@contextlib.contextmanager
def journal(commit: bool) -> Iterator[None]:
    writes, undo = _Journal(), True
    try:
        with uncompiled(), writes if private.dispatch_mode else contextlib.nullcontext():
            yield
        undo = not commit
    finally:
        if undo:
            writes.undo()
