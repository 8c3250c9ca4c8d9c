"""Keeps calls that draw or share state in program order, by an ordered effect of JAX.

Any effect costs a program `jit`'s fast dispatch, so other calls declare none.
"""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.experimental
from jax.extend.core import no_effects
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from ...._core import Op
from ...._runtime import ordering
from .. import private
from .primitives import TOKEN, Role, calls_in


def _ordered_effect() -> Any:
    """JAX grants rights to types of effects, and its own two ordered ones have all that we need."""

    def both() -> None:
        jax.debug.callback(print, ordered=True)
        jax.experimental.io_callback(print, None, ordered=True)

    kinds = sorted(map(type, jax.make_jaxpr(both)().effects), key=str)
    return type("WrappedCall", tuple(kinds), {"__str__": lambda _: "crossgrad"})()


ORDER = _ordered_effect()


def of_call(op: Op, role: Role, has_results: bool) -> Any:
    if role.replays:
        return no_effects
    if ordering.announce(op.footprint):
        # JAX prunes a program before it lowers it, and that must reach the earlier readers again.
        for forget in private.forget_pruned, private.forget_pruned_jits:
            if forget is not None:
                forget()
    return {ORDER} if ordering.is_ordered(op.footprint) or not has_results else no_effects


def is_ordered(equation: Any) -> bool:
    """Whether an equation has our effect, or will have once it is brought up to date."""
    first_runs = (op for op, role in calls_in(equation) if not role.replays)
    return ORDER in equation.effects or any(ordering.is_ordered(op.footprint) for op in first_runs)


def brought_up_to_date(call: Any) -> Any:
    """A call that was traced before the writer of what it reads, now with its effect."""
    if ORDER in call.effects or not is_ordered(call):
        return call
    return call.replace(effects={*call.effects, ORDER})


@dataclasses.dataclass(frozen=True)
class _Lowered:
    """A call in the program that is being lowered, which lists them with its callbacks."""

    op: Op
    has_token: bool

    def __call__(self) -> None:
        pass


def lower_in_order(
    lower: Callable[..., Any], ctx: Any, operands: Sequence[Any], op: Op, has_results: bool
) -> Sequence[Any]:
    """Lowers a first run's custom call, with the program's token through it if it is ordered."""
    is_wanted = ordering.is_ordered(op.footprint) or not has_results
    has_token = is_wanted and ORDER in ctx.tokens_in.effects()
    if is_wanted:
        _warn_of_races(ctx.module_context.host_callbacks, _Lowered(op, has_token))
    if not has_token:
        return list(lower(ctx, *operands))
    with_token = ctx.replace(avals_in=[TOKEN, *ctx.avals_in], avals_out=[TOKEN, *ctx.avals_out])
    token, *results = lower(with_token, ctx.tokens_in.get(ORDER), *_fenced(ctx, operands))
    ctx.set_tokens_out(ctx.tokens_in.update_tokens(mlir.TokenSet({ORDER: token})))
    return _fenced(ctx, results)


def _fenced(ctx: Any, values: Sequence[Any]) -> list[Any]:
    """On a GPU, XLA would fuse the call with the slices around it, and abort at the token."""
    if values and "cuda" in ctx.module_context.platforms:
        return list(stablehlo.OptimizationBarrierOp(values).results)
    return list(values)


def _warn_of_races(kept: list[Any], call: _Lowered) -> None:
    """A reader may have been traced before its writer, where JAX did not look at it again."""
    for other in kept:
        if isinstance(other, _Lowered) and call.has_token != other.has_token:
            reader, writer = (other.op, call.op) if call.has_token else (call.op, other.op)
            if ordering.disturbs(writer.footprint, reader.footprint):
                warnings.warn(
                    f"{reader.name} can read what {writer.name} writes, but was traced before that "
                    f"was known, so the two may run in either order. Wrap {reader.name} with "
                    "ordered=True.",
                    RuntimeWarning,
                    stacklevel=1,
                )
    kept.append(call)
