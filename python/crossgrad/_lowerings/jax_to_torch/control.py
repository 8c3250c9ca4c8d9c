"""Loops and branches: Python's own on real tensors, and torch's operators for them in a trace."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..._protocol import Array
from ..._protocol.fusion import Program, Value
from . import exported
from .dtypes import CARRIERS
from .table import NESTING, UNIQUE, Out, rule

_MAX_UNROLLED_STEPS = 128
"""A compiler fuses an unrolled scan, but its time grows with the steps."""


def _fresh(arrays: Sequence[Array]) -> tuple[Array, ...]:
    """torch's operators take no aliases, and want the same strides on every path."""
    return tuple(x.clone(memory_format=torch.contiguous_format) for x in arrays)


def is_batched(x: Array) -> bool:
    return torch.func.debug_unwrap(x) is not x


@rule("platform_index", is_pointwise=True)
def _platform_index(out: Out, *, platforms: Any) -> Array:
    return torch.full((), branch_for(out.device.type, platforms), device=out.device)


def branch_for(platform: str, platforms: Sequence[Sequence[str] | None]) -> int:
    return next(n for n, names in enumerate(platforms) if names is None or platform in names)


# JAX checks a program on the CPU if it has no GPU.
UNIQUE["platform_index"] = lambda out, operands, ys: ys if out.device.type == "cpu" else [None]


@rule("cond")
def _cond(
    out: Out, index: Array, *operands: Array, branches: Any, captured: Any = (), **_: Any
) -> Sequence[Array]:
    def among(first: int, last: int, index: Array, *arrays: Array) -> Sequence[Array]:
        if first == last:
            results = out.call(branches[first], arrays)
            return _fresh([*map(exported.encoded, results)] if is_exported else results)
        middle = (first + last) // 2
        halves = (functools.partial(among, *ends) for ends in [(first, middle), (middle + 1, last)])
        choose = torch.ops.higher_order.cond
        return tuple(choose(index <= middle, *map(_plain_function, halves), (index, *arrays)))

    arrays, is_exported = [*operands, *captured], torch.compiler.is_exporting()
    if is_batched(index):
        results = out.call(branches[0], arrays)
        for n, branch in enumerate(branches[1:], 1):
            results = [
                torch.where(index >= n, *ys) for ys in zip(out.call(branch, arrays), results)
            ]
        return results
    if not out.is_traced:
        return out.call(branches[min(max(int(index), 0), len(branches) - 1)], arrays)
    chosen = among(0, len(branches) - 1, *_fresh([index, *arrays]))
    return [*map(exported.decoded, chosen, _dtypes(out.step.results))] if is_exported else chosen


def _dtypes(values: Sequence[Value]) -> list[torch.dtype]:
    return [CARRIERS[value.spec.dtype] for value in values]


def _plain_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """torch's tracer reads a function's name and code."""
    return lambda *arrays: function(*arrays)


@dataclasses.dataclass
class _Loop:
    """Its functions take the `count` arrays that it carries, and then the shared ones."""

    holds: Callable[..., Array]
    advance: Callable[..., Sequence[Array]]
    count: int
    is_traced: bool

    def __call__(self, *arrays: Array) -> tuple[Array, ...]:
        carry, shared = arrays[: self.count], arrays[self.count :]
        if self.is_traced:
            return tuple(
                torch.ops.higher_order.while_loop(
                    lambda *given: self.holds(*given).clone(),
                    lambda *given: _fresh(self.advance(*given)),
                    _fresh(carry),
                    _fresh(shared),
                )
            )
        while self.holds(*carry, *shared):
            carry = tuple(self.advance(*carry, *shared))
        return carry

    def over_rows(self, dims: tuple[int | None, ...]) -> _Loop:
        """It goes on while any row does, and leaves the others as they are."""

        def advance(*arrays: Array) -> list[Array]:
            holds = self.holds(*arrays)
            return [torch.where(holds, *pair) for pair in zip(self.advance(*arrays), arrays)]

        def holds(*arrays: Array) -> Array:
            return torch.vmap(self.holds, dims)(*arrays).any()

        return dataclasses.replace(self, holds=holds, advance=torch.vmap(advance, dims))


class _Batched(torch.autograd.Function):
    """`torch.vmap` has no rule for a loop."""

    @staticmethod
    def forward(loop: _Loop, *arrays: Array) -> tuple[Array, ...]:
        return _fresh(loop(*arrays))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def vmap(info: Any, dims: tuple[Any, ...], loop: _Loop, *arrays: Array) -> Any:
        carry = [
            x.expand(info.batch_size, *x.shape) if dim is None else x.movedim(dim, 0)
            for x, dim in zip(arrays[: loop.count], dims[1:])
        ]
        rows = loop.over_rows((*[0] * loop.count, *dims[1 + loop.count :]))
        return _Batched.apply(rows, *carry, *arrays[loop.count :]), (0,) * loop.count


@rule("while")
def _while(
    out: Out,
    *operands: Array,
    cond_jaxpr: Program,
    cond_nconsts: int,
    body_jaxpr: Program,
    body_nconsts: int,
    captured: Any = (),
    **_: Any,
) -> Sequence[Array]:
    count, consts = len(out.shapes), cond_nconsts + body_nconsts

    def call(program: Program, own: slice, *arrays: Array) -> list[Array]:
        carry, shared = arrays[:count], arrays[count:]
        return out.call(program, [*shared[own], *carry, *shared[consts:]])

    def holds(*arrays: Array) -> Array:
        return call(cond_jaxpr, slice(cond_nconsts), *arrays)[0]

    def advance(*arrays: Array) -> list[Array]:
        return call(body_jaxpr, slice(cond_nconsts, consts), *arrays)

    loop = _Loop(holds, advance, count, out.is_traced)
    # torch's own derivative of this loop, which an exported program would take, is unreliable.
    arrays = [x.detach() for x in (*operands[consts:], *operands[:consts], *captured)]
    results: Sequence[Array] = _Batched.apply(loop, *arrays) if out.is_mapped else loop(*arrays)
    return results


@rule("scan")
def _scan(
    out: Out,
    *operands: Array,
    jaxpr: Program,
    length: Any,
    reverse: bool,
    captured: Any = (),
    **_: Any,
) -> Sequence[Array]:
    # A carry keeps its rank, and what is scanned loses an axis.
    pairs = zip(out.step.args, jaxpr.inputs), zip(out.step.results, jaxpr.outputs)
    unscanned, count = (sum(len(a.spec.shape) == len(b.spec.shape) for a, b in p) for p in pairs)
    start = unscanned - count
    consts, carry, xs = operands[:start], operands[start:unscanned], operands[unscanned:]

    is_flat = not any(str(step.operator) in NESTING for step in jaxpr.steps)
    is_short = type(length) is int and (
        length < 2 or (is_flat and length * (len(jaxpr.steps) + 1) <= _MAX_UNROLLED_STEPS)
    )
    if is_short or not out.is_traced:
        rows = []
        for n in reversed(range(length)) if reverse else range(length):
            results = out.call(jaxpr, [*consts, *carry, *(x[n] for x in xs), *captured])
            carry = tuple(results[:count])
            rows.append(results[count:])
        if not rows:
            return *carry, *(torch.zeros(shape, device=out.device) for shape in out.shapes[count:])
        return *carry, *map(torch.stack, zip(*(rows[::-1] if reverse else rows)))

    # The operator needs something to carry and something to scan.
    carried = carry or (torch.zeros((), device=out.device),)
    scanned = [x.flip(0) if reverse else x for x in xs] or [out.arange(length)]

    def advance(*arrays: Array) -> list[Array]:
        own, rest = arrays[: len(carried)], arrays[len(carried) :]
        row, shared = rest[: len(xs)], rest[len(scanned) :]
        results = out.call(jaxpr, [*shared[:start], *own[:count], *row, *shared[start:]])
        return list(_fresh([*own[count:], *results]))

    given = list(_fresh(carried)), list(_fresh(scanned)), _fresh([*consts, *captured])
    if torch.compiler.is_exporting():
        dtypes = [x.dtype for x in carried] + _dtypes(jaxpr.outputs[count:])
        results = exported.scan(advance, *given, dtypes)
    else:
        results = torch.ops.higher_order.scan(advance, *given)
    return *results[:count], *(y.flip(0) if reverse else y for y in results[len(carried) :])
