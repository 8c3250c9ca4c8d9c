"""A tensor's node in Dr.Jit's derivative graph. The C++ API stands in for each of these."""

from __future__ import annotations

from collections.abc import Sequence

import drjit as dr

from ..._protocol import Array
from .arrays import nonzero_tensor
from .private import native


class PublicNodes:
    def branch(self, tensor: Array) -> Array:
        """The same values, at a new node with one edge from the tensor's."""
        return type(tensor)(tensor.array * 1, tensor.shape)

    def derivative(self, tensor: Array) -> Array | None:
        """What the node holds; `None` if nothing has reached it."""
        return nonzero_tensor(dr.grad(tensor.array), tensor.shape)

    def seed(self, tensor: Array, seed: Array) -> None:
        dr.set_grad(tensor.array, seed.array)

    def clear(self, tensors: Sequence[Array]) -> None:
        dr.clear_grad(tensors)

    def enqueue(self, tensors: Sequence[Array], upstream: bool) -> None:
        dr.enqueue(dr.ADMode.Backward if upstream else dr.ADMode.Forward, tensors)


NODES = native or PublicNodes()
