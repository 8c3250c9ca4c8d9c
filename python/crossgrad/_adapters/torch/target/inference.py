"""Runs a torch body on fake tensors, which have shapes and no memory."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ...._core import Body, Spec
from ...._protocol import Array, Derivatives, Mask
from .. import private
from .labels import widening
from .modes import recording, takes_gradients


def infer(
    body: Body, specs: Sequence[Spec], device: int | None, known: Derivatives, active: Mask
) -> list[Spec] | None:
    """`None` if the body needs values. Operators on nothing but known tensors run for real."""
    mode = fake_mode()
    if mode is None:
        return None
    place = "cpu" if device is None else f"cuda:{device}"
    try:
        with mode:
            inputs = [
                torch.empty(spec.shape, dtype=getattr(torch, spec.dtype), device=place)
                if array is None
                else array
                for spec, array in zip(specs, known)
            ]
        with quietly(), contextlib.nullcontext() if device is None else _no_foreign_kernels():
            outputs = run_trial(body, inputs, active)
        is_dense = all(output.layout is torch.strided for output in outputs)
        return [Spec(output.shape, output.dtype) for output in outputs] if is_dense else None
    except Exception:  # If the body is at fault, a run on real tensors says so.
        return None


@contextlib.contextmanager
def _no_foreign_kernels() -> Iterator[None]:
    """Stops native code from outside torch as it allocates, before it reads a fake's address."""
    depth = 0

    class Functions(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            nonlocal depth
            depth += 1
            try:
                return func(*args, **(kwargs or {}))
            finally:
                depth -= 1

    class Operators(private.dispatch_mode):  # type: ignore[valid-type, misc]
        def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            if not depth and func.__name__.startswith(("empty", "zeros")):
                raise NotImplementedError("a kernel needs real tensors")
            return func(*args, **(kwargs or {}))

    with Functions(), Operators():
        yield


def run_trial(body: Body, inputs: list[Array], active: Mask) -> list[Array]:
    # A compiler may learn only later that it must differentiate the call.
    if not takes_gradients(body) and not any(active):
        with torch.no_grad(), widening(inputs):
            return body(*inputs)
    tracked = [takes_gradients(body) or flag for flag in active]
    with recording(), widening(inputs):
        return body(*(_tracked(x) if flag else x for x, flag in zip(inputs, tracked)))


def _tracked(array: Array) -> Array:
    """The same memory, as a tensor that requires a gradient and may be written to."""
    is_inexact = array.is_floating_point() or array.is_complex()
    return _Tracked.apply([array], torch.empty(0, requires_grad=True)) if is_inexact else array


class _Tracked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: list[Array], anchor: Array) -> Array:
        return hidden[0].data

    @staticmethod
    def backward(ctx: Any, cotangent: Array) -> tuple[None, None]:
        return None, None


def fake_mode(shape_env: Any = None) -> Any:
    make, config = private.fake_mode, private.patch_config
    if make is None or config is None:
        return None
    # Else a kernel from outside torch would be handed a null pointer.
    with config(fake_tensor_allow_unsafe_data_ptr_access=False):
        make = _on_real_devices(make)
        return make(allow_non_fake_inputs=True, allow_fallback_kernels=False, shape_env=shape_env)


@functools.cache
def _on_real_devices(mode: type) -> type:
    """In torch 2.11, a mode that fakes a missing GPU crashes once its first thread has ended."""
    return type(mode.__name__, (mode,), {"avoid_device_init": False})


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """torch logs each operator that fails on fake tensors, with its traceback."""
    logger, refuse = logging.getLogger("torch._subclasses.fake_tensor"), lambda _: False
    logger.addFilter(refuse)
    try:
        yield
    finally:
        logger.removeFilter(refuse)
