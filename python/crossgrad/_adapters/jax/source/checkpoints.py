"""Makes `jax.checkpoint` replay a call, in both of JAX's implementations.

The first run keeps a ticket in place of its residuals. The recomputation takes that ticket, draws
the same numbers, has no effects, and is checked against the first run.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend.core import Var, jaxpr_as_fun, no_effects, set_current_trace
from jax.extend.core.primitives import remat_p, while_p
from jax.interpreters import partial_eval as pe

from ...._core import KEY, Op
from ...._protocol import Array
from ...._runtime import ordering, recomputation
from .. import private
from . import effects
from .primitives import Role, call_p, calls_in, closed, inner_equations

Rule = Callable[..., Any]


class _CannotSplitError(Exception):
    """A loop of unknown length has nowhere to keep the tickets of its calls."""


def _replay_of(role: Role) -> Role:
    return Role(role.keyed, replays=True)


def _can_be_replayed(call: Any) -> bool:
    op, results = call.params["op"], len(call.outvars) - call.params["role"].extras
    if not results or not recomputation.can_be_repeated(op, results):
        return False
    # The devices of a mesh run the body at the same time, on the same generators and objects.
    return not ordering.is_ordered(op.footprint) or call.outvars[0].aval.sharding.mesh.size <= 1


def _split_call(saveable: Rule, unknown: Any, instantiated: Any, equation: Any) -> Any:
    """The parts of a call that come in the first pass and in the recomputation."""
    role, count = equation.params["role"], len(equation.outvars)
    missing = _missing(equation, instantiated)
    if any(unknown):
        return None, equation, [True] * count, [True] * count, missing
    policy = saveable(call_p, *(v.aval for v in equation.invars), **equation.params)
    is_saved = policy is True or type(policy).__name__ == "SaveableType"
    if is_saved or not _can_be_replayed(equation):
        return equation, None, [False] * count, [False] * count, []
    if role.replays:
        return equation, equation, [False] * count, [True] * count, missing
    results = equation.outvars[: count - role.records]
    ticket = equation.outvars[-1] if role.records else Var(_key_like(results[0].aval))
    first = equation.replace(
        params={**equation.params, "role": role._replace(records=True)}, outvars=[*results, ticket]
    )
    again = equation.replace(
        params={**equation.params, "role": _replay_of(role)},
        invars=[ticket, *equation.invars],
        outvars=results,
        effects=no_effects,
    )
    return first, again, [False] * count, [True] * count, [ticket, *missing]


def _missing(equation: Any, instantiated: Sequence[bool]) -> list[Any]:
    pairs = zip(equation.invars, instantiated, strict=True)
    return [v for v, done in pairs if isinstance(v, Var) and not done]


def _key_like(aval: Any) -> Any:
    """The type of a key that varies over a mesh as `aval` does."""
    sharding = aval.sharding.update(spec=(None,))
    return aval.update(shape=KEY.shape, dtype=jnp.dtype(KEY.dtype), sharding=sharding)


def _split_while(rule: Rule, saveable: Rule, unknown: Any, instantiated: Any, loop: Any) -> Any:
    """Keeps the results of a loop with calls, in place of running it again."""
    if not any(calls_in(loop)):
        return rule(saveable, unknown, instantiated, loop)
    if any(unknown):
        raise _CannotSplitError
    return loop, None, [False] * len(loop.outvars), [False] * len(loop.outvars), []


def _split_region(rule: Rule, trace: Any, *tracers: Any, jaxpr: Any, **params: Any) -> Any:
    try:
        return rule(trace, *tracers, jaxpr=jaxpr, **params)
    except _CannotSplitError:
        with set_current_trace(trace):
            return jaxpr_as_fun(closed(jaxpr))(*tracers)


def _remat3_call(_: Any, *operands: Array, op: Op, role: Role, **lease: object) -> Any:
    """The first run's results, what it leaves, and the recomputation from that."""
    if role.replays:
        again = functools.partial(call_p.bind, op=op, role=role)
        return again(*operands), (), lambda _, *given: again(*given)
    *results, ticket = call_p.bind(*operands, op=op, role=role._replace(records=True))

    def replay(ticket: Array, *given: Array) -> list[Array]:
        replayed = call_p.bind(ticket, *given, op=op, role=_replay_of(role))
        return [*replayed, *[ticket] * role.records]

    return [*results, *[ticket] * role.records], ticket, replay


def _remat3_call_with_closure(*arguments: Any, **params: Any) -> Any:
    """Older versions find what the first run leaves in the closure of its recomputation."""
    results, ticket, replay = _remat3_call(*arguments, **params)
    return results, functools.partial(replay, ticket)


def _would_run_twice(equation: Any) -> bool:
    """Whether `jax_remat3` would repeat the effects of a call, for want of a rule on the way."""
    region = equation.params.get("_prim")
    if isinstance(region, private.remat3_region):
        # An inner checkpoint that is still there has passed this test. Older ones have no rule.
        return "remat" not in vars(type(region)) and any(map(effects.is_ordered, region.jaxpr.eqns))
    if equation.primitive is call_p:
        return not equation.params["role"].replays and not _can_be_replayed(equation)
    if region is None and equation.primitive in private.remat3_rules:
        return any(map(_would_run_twice, inner_equations(equation)))
    unrepeatable = (not recomputation.can_be_repeated(op, 1) for op, _ in calls_in(equation))
    return effects.is_ordered(equation) or any(unrepeatable)


def _enter_remat3(enter: Rule, region: Any, *arguments: Any) -> Any:
    if any(map(_would_run_twice, region.jaxpr.eqns)):
        return jaxpr_as_fun(closed(region.jaxpr))(*arguments)
    return enter(region, *arguments)


def _refuse_remat3(bind: Rule, trace: Any, *arguments: Any) -> Any:
    op = arguments[-1]["op"]
    if type(trace).__name__ == "RematTrace" and op.footprint.has_effects:
        raise NotImplementedError(
            f"{op.name}: under jax_remat3, replaying a body that draws or has state needs private "
            "entry points which this JAX lacks. Turn jax_remat3 off."
        )
    return bind(trace, *arguments)


def register() -> None:
    splits, regions = pe.partial_eval_jaxpr_custom_rules, pe.custom_partial_eval_rules
    splits[call_p] = _split_call
    splits[while_p] = functools.partial(_split_while, splits[while_p])
    regions[remat_p] = functools.partial(_split_region, regions[remat_p])
    region = private.remat3_region
    if private.remat3_rules is None or private.remat3_trace is None or region is None:
        call_p.bind_with_trace = functools.partial(_refuse_remat3, call_p.bind_with_trace)
        return
    passes_residuals = "res" in private.remat3_trace.process_primitive.__code__.co_varnames
    private.remat3_rules[call_p] = _remat3_call if passes_residuals else _remat3_call_with_closure
    enter = region.__call__
    region.__call__ = lambda self, *arguments: _enter_remat3(enter, self, *arguments)
