"""Keeps JAX's rules for loops from changing how often an ordered call runs.

They take no notice of effects. Before JAX 0.12.2, differentiation moves out of a `scan`
whatever does not depend on the iteration. `iterations` has the derivative of a `while_loop`.
"""

from __future__ import annotations

import functools
import sys
import traceback
import types
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive, Var, jaxpr_as_fun
from jax.extend.core.primitives import scan_p, while_p
from jax.interpreters import batching
from jax.interpreters import partial_eval as pe

from .. import private
from . import effects, iterations
from .primitives import call_p

Rule = Callable[..., Any]

# An equation with one more operand, which seems to change in each iteration.
_tied_p = Primitive("crossgrad_tied")
_tied_p.multiple_results = True


@_tied_p.def_effectful_abstract_eval
def _tied_avals(*_: Any, equation: Any) -> Any:
    def by_position(effect: Any) -> Any:
        operand = getattr(effect, "input", None)
        return effect.replace(equation.invars.index(operand)) if type(operand) is Var else effect

    return [v.aval for v in equation.outvars], set(map(by_position, equation.effects))


def _with(jaxpr: Any, invars: list[Any], equations: list[Any]) -> Any:
    inner = jaxpr.jaxpr
    inner = inner.replace(
        invars=invars, eqns=equations, debug_info=inner.debug_info.with_unknown_names()
    )
    return jaxpr.replace(jaxpr=inner)


def _tied(body: Any) -> Any:
    iteration = Var(jax.core.ShapedArray((), np.int32))

    def tie(equation: Any) -> Any:
        if not effects.is_ordered(equation):
            return equation
        operands = [*equation.invars, iteration]
        return equation.replace(primitive=_tied_p, invars=operands, params={"equation": equation})

    return _with(body, [*body.jaxpr.invars, iteration], list(map(tie, body.eqns)))


def _untied(body: Any) -> Any:
    def untie(tied: Any) -> Any:
        if tied.primitive is not _tied_p:
            return tied
        equation = tied.params["equation"]
        return equation.replace(invars=tied.invars[:-1], outvars=tied.outvars, effects=tied.effects)

    return _with(body, body.jaxpr.invars[:-1], list(map(untie, body.eqns)))


def _has_order(jaxpr: Any) -> bool:
    return any(map(effects.is_ordered, jaxpr.eqns))


def _hoist(body: Any, *arguments: Any) -> Any:
    if not _has_order(body):
        return private.hoist_from_scan(body, *arguments)
    rest, *hoisted = private.hoist_from_scan(_tied(body), *arguments)
    return _untied(rest), *hoisted


def _hoist_in_checkpoint(body: Any, varying: list[bool], *arguments: Any) -> Any:
    hoisted, rest, *others = private.split_jaxpr(_tied(body), [*varying, True], *arguments)
    return hoisted, _untied(rest), *others


def _split_scan(rule: Rule, careful: Rule, *arguments: Any) -> Any:
    return (careful if effects.is_ordered(arguments[-1]) else rule)(*arguments)


def _careful_copy(rule: Any) -> Rule:
    """A checkpoint's rule for `scan`, which hoists with a function that other rules use too."""
    tools = {**vars(rule.__globals__["pe"]), "partial_eval_jaxpr_nounits": _hoist_in_checkpoint}
    return types.FunctionType(
        rule.__code__, {**rule.__globals__, "pe": types.SimpleNamespace(**tools)}
    )


def _refuse_hoisting(trace: Any, *tracers: Any, **params: Any) -> Any:
    op, role = params["op"], params["role"]
    # An eager call has not been traced, and so has no footprint.
    has_effects = op.footprint is not None and op.footprint.has_effects
    if has_effects and not role.replays and all(t.is_known() for t in tracers):
        names = {frame.f_code.co_name for frame, _ in traceback.walk_stack(None)}
        if names & {"_scan_known_hoisting", "_scan_partial_eval_custom"}:
            raise NotImplementedError(
                f"{op.name}: JAX would move this call out of its scan, and preventing that needs "
                "private entry points, which this JAX lacks. Pass the body something "
                "that changes in each iteration."
            )
    return trace.default_process_primitive(call_p, tracers, params)


def _batch_while(rule: Rule, axis: Any, arrays: Any, dims: Any, **params: Any) -> Any:
    """With an ordered effect in a batched condition, JAX would go on with rows that have ended."""
    if not _has_order(params["cond_jaxpr"]) or all(dim is None for dim in dims):
        return rule(axis, arrays, dims, **params)
    middle = params["cond_nconsts"]
    start = middle + params["body_nconsts"]

    def loop(*operands: Any) -> Any:
        def tested(carry: Any) -> Any:
            return jaxpr_as_fun(params["cond_jaxpr"])(*operands[:middle], *carry)[0], list(carry)

        def step(state: Any) -> Any:
            return tested(jaxpr_as_fun(params["body_jaxpr"])(*operands[middle:start], *state[1]))

        return jax.lax.while_loop(lambda state: state[0], step, tested(operands[start:]))[1]

    results = jax.vmap(loop, tuple(dims), axis_name=axis.name)(*arrays)
    return results, [0] * len(results)


def register() -> None:
    splits, batchers = pe.custom_partial_eval_rules, batching.fancy_primitive_batchers
    splits[while_p] = functools.partial(iterations.split, splits[while_p])
    batchers[while_p] = functools.partial(_batch_while, batchers[while_p])
    if private.leaves_scans_whole:
        return
    if private.hoist_from_scan is None or private.split_jaxpr is None:
        splits[call_p] = _refuse_hoisting
        return
    module = sys.modules[private.hoist_from_scan.__module__]
    setattr(module, private.hoist_from_scan.__name__, _hoist)
    rule = pe.partial_eval_jaxpr_custom_rules[scan_p]
    pe.partial_eval_jaxpr_custom_rules[scan_p] = functools.partial(
        _split_scan, rule, _careful_copy(rule)
    )
