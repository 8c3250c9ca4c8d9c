"""autograd as the caller. A call and each of its derivatives are one primitive."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from autograd.extend import defjvp_argnums, defvjp_argnums, primitive

from ..._core import Node, Op
from ..._protocol import Array, Derivatives, Mask, Source
from ..._runtime.derivatives import derive, marked, spread
from .boxes import conjugated, is_box, typed_like, values_of


class AutogradSource(Source):
    def bind(self, op: Op, arrays: list[Array]) -> Sequence[Array]:
        active = list(map(is_box, arrays))
        results, node = op.run(list(map(values_of, arrays)), active)
        if node is None:
            return results
        return _attach(_Run(op.tracking(active), node, results, node.differentiable), arrays)

    def is_differentiating(self, array: Array) -> bool:
        return is_box(array)

    is_lost_abroad = is_differentiating


class _Run(NamedTuple):
    op: Op
    node: Node
    results: Sequence[Array]
    differentiable: Mask


@primitive
def _results(*operands: Array, run: _Run) -> tuple[Array, ...]:
    return tuple(marked(run.results, run.differentiable))


def _attach(run: _Run, operands: Sequence[Array]) -> list[Array]:
    boxed = _results(*operands, run=run)
    found = spread((boxed[i] for i in range(len(boxed))), run.differentiable)
    return [plain if box is None else box for plain, box in zip(run.results, found)]


def _apply(node: Node, op: Op, operands: list[Array]) -> list[Array]:
    results = op.apply(node, list(map(values_of, operands)))
    return _attach(_Run(op, node, results, [True] * len(results)), operands)


def _typed(seeds: Derivatives, primals: Sequence[Array]) -> list[Array | None]:
    return [None if seed is None else typed_like(seed, x) for seed, x in zip(seeds, primals)]


def _vjp(
    positions: Sequence[int], boxed: Any, operands: Sequence[Array], options: dict[str, _Run]
) -> Callable[[Any], list[Array]]:
    run = options["run"]
    wanted = [i in positions for i in range(len(operands))]

    def pull(cotangents: Any) -> list[Array]:
        given = [cotangents[i] for i in range(len(boxed))]
        # autograd fills in zeros for unused results, which would make a NaN of an infinite slope.
        if any(used := [is_box(seed) or values_of(seed).any() for seed in given]):
            given = spread(marked(given, used), used)
        seeds = list(map(conjugated, _typed(spread(given, run.differentiable), run.results)))
        found = derive(run.op, "vjp", operands, seeds, wanted, functools.partial(_apply, run.node))
        return list(map(conjugated, marked(found, wanted)))

    return pull


def _jvp(
    positions: Sequence[int],
    tangents: Sequence[Array],
    boxed: Any,
    operands: Sequence[Array],
    options: dict[str, _Run],
) -> tuple[Array, ...]:
    run = options["run"]
    seeds = _typed(spread(tangents, [i in positions for i in range(len(operands))]), operands)
    apply = functools.partial(_apply, run.node)
    found = derive(run.op, "jvp", operands, seeds, run.differentiable, apply)
    return tuple(marked(found, run.differentiable))


defvjp_argnums(_results, _vjp)
defjvp_argnums(_results, _jvp)
