"""PyTensor code builds a graph, and so cannot be a body."""

from __future__ import annotations

from ..._core import Body
from ..._protocol import Array, Target


class NoTarget(Target):
    def call(self, body: Body, inputs: list[Array]) -> list[Array]:
        raise NotImplementedError(
            f"{body.name}: PyTensor can only be the source. Compile the graph and its gradient "
            'with pytensor.function, and wrap them with target="numpy" and a vjp= rule.'
        )
