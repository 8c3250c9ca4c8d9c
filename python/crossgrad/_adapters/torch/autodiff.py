"""Derivatives for `gradcheck`, by dual tensors and `autograd.grad`."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import torch
from torch.autograd import forward_ad

from ..._protocol import Array, Autodiff, Derivatives, FlatFunction, Values


@dataclasses.dataclass(frozen=True)
class TorchAutodiff(Autodiff):
    create_graph: bool = False
    functional: bool = False
    """Whether JVPs go through `torch.func`, which alone can nest them."""

    def dtype(self, array: Array) -> str | None:
        inexact = array.is_floating_point() or array.is_complex()
        return str(array.dtype).removeprefix("torch.") if inexact else None

    def read(self, array: Array) -> Values:
        wide = torch.complex128 if array.is_complex() else torch.float64
        values: Values = array.detach().to_dense().to("cpu", wide).numpy(force=True)
        return values

    @torch.inference_mode(False)
    def make(self, values: Values, like: Array) -> Array:
        # A function that differentiates inside needs its arguments tracked, as the caller's were.
        tracked = like.requires_grad and not self.functional
        return torch.tensor(values, dtype=like.dtype, device=like.device, requires_grad=tracked)

    def copy(self, array: Array) -> Array:
        return array.clone()

    @torch.inference_mode(False)
    def call(self, fn: FlatFunction, inputs: Sequence[Array]) -> Sequence[Array]:
        return fn(*inputs)

    @torch.inference_mode(False)
    def jvp(
        self, fn: FlatFunction, inputs: Sequence[Array], tangents: Sequence[Array]
    ) -> Derivatives:
        if self.functional:
            return list(torch.func.jvp(fn, tuple(inputs), tuple(tangents))[1])
        with forward_ad.dual_level():
            outputs = fn(*map(forward_ad.make_dual, inputs, tangents))
            return [forward_ad.unpack_dual(output).tangent for output in outputs]

    @torch.inference_mode(False)
    @torch.enable_grad()
    def vjp(
        self, fn: FlatFunction, inputs: Sequence[Array], cotangents: Sequence[Array]
    ) -> Derivatives:
        inputs = [x if x.requires_grad else x.requires_grad_() for x in inputs]
        tracked = [pair for pair in zip(fn(*inputs), cotangents) if pair[0].requires_grad]
        if not tracked:
            return [None] * len(inputs)
        outputs, seeds = zip(*tracked)
        return list(
            torch.autograd.grad(
                outputs, inputs, seeds, create_graph=self.create_graph, allow_unused=True
            )
        )

    def nested(self, mode: str) -> tuple[Autodiff, Autodiff]:
        if mode == "forward":
            return TorchAutodiff(functional=True), TorchAutodiff(functional=True)
        return self, TorchAutodiff(create_graph=True)
