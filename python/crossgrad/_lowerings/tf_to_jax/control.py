"""Loops and branches."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax import lax

from ..._protocol import Array
from .table import Out, rule


@rule("while")
def _while(out: Out, *initial: Array) -> list[Array]:
    condition, body = out.regions
    # XLA carries what a loop only reads. Left out, it is neither batched nor copied with the rest.
    pairs = zip(body.program.inputs, body.program.outputs)
    moving = [n for n, (before, after) in enumerate(pairs) if before is not after]

    def whole(carried: list[Array]) -> list[Array]:
        placed = dict(zip(moving, carried))
        return [placed.get(n, x) for n, x in enumerate(initial)]

    def advance(carried: list[Array]) -> list[Array]:
        results = body(*whole(carried))
        return [results[n] for n in moving]

    start = [initial[n] for n in moving]
    return whole(lax.while_loop(lambda carried: condition(*whole(carried))[0], advance, start))


@rule("if")
def _if(out: Out, flag: Array) -> Any:
    return lax.cond(flag, *out.regions)


@rule("case")
def _case(out: Out, index: Array) -> Any:
    # JAX would take the first branch for a negative index.
    return lax.switch(jnp.where(index < 0, len(out.regions) - 1, index), out.regions)
