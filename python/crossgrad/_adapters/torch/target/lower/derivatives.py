"""What a recipe makes of a torch function, by torch's own autograd."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch

from ....._core import Recipe
from ....._protocol import Array, FlatFunction, Mask
from ....._runtime.derivatives import marked


def derived(function: FlatFunction, recipe: Recipe) -> FlatFunction:
    def call(*arrays: Array) -> list[Array]:
        # A body may write to its arguments, and a copy costs nothing in the program.
        return function(*(array.clone() for array in _tracked(arrays, recipe.active)))

    result: FlatFunction = call
    for n, (mode, wrt, of) in enumerate(recipe.derivatives, 1):
        result = functools.partial(_derive, result, mode, wrt, of, n < len(recipe.derivatives))
    return result


def _tracked(arrays: Sequence[Array], mask: Mask) -> list[Array]:
    """New nodes for the marked arrays, so that a derivative is with respect to this use alone."""

    def track(array: Array) -> Array:
        return array.view_as(array) if array.requires_grad else array.detach().requires_grad_()

    return [track(array) if flag else array for array, flag in zip(arrays, mask)]


def _derive(
    function: FlatFunction, mode: str, wrt: Mask, of: Mask, is_followed: bool, *arrays: Array
) -> list[Array]:
    inputs, seeds = _tracked(arrays[: len(wrt)], wrt), arrays[len(wrt) :]
    outputs, inputs = marked(function(*inputs), of), marked(inputs, wrt)
    if mode == "vjp":
        return _pulled(outputs, inputs, seeds, is_followed)
    # A VJP is linear in its cotangents, and its transpose is the JVP.
    cotangents = [torch.zeros_like(output, requires_grad=True) for output in outputs]
    return _pulled(_pulled(outputs, inputs, cotangents, True), cotangents, seeds, is_followed)


def _pulled(
    outputs: Sequence[Array], inputs: Sequence[Array], seeds: Sequence[Array], is_followed: bool
) -> list[Array]:
    live = [output.requires_grad for output in outputs]
    found = torch.autograd.grad(
        marked(outputs, live),
        inputs,
        marked(seeds, live),
        retain_graph=True,
        create_graph=is_followed,
        allow_unused=True,
    )
    zeros = (torch.zeros_like(x.detach()) if y is None else y for x, y in zip(inputs, found))
    return list(zeros)
