"""Linearizes a `while_loop` with ordered calls without running them again.

JAX's own linear part runs the whole loop anew, since a loop of unknown length has nowhere to keep
its residuals. Here each iteration leaves them on the host.
"""

from __future__ import annotations

import collections
import functools
import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Var, jaxpr_as_fun, set_current_trace

from ...._protocol import Array
from ...._runtime.probes import refusal
from .. import private
from ..arrays import is_inexact
from . import effects
from .primitives import calls_in

_BUDGET, _OVERHEAD = 1 << 28, 1 << 8
"""The bytes that one loop's runs may hold beside the latest, and what an array counts for more."""
_HANDLES = 1 << 24
_HANDLE = jax.ShapeDtypeStruct((), np.float32)


class _Shelf:
    """The residuals of one loop's latest runs, each under a handle, by iteration."""

    def __init__(self, name: str) -> None:
        self._name, self._handles, self._lock = name, itertools.count(), threading.Lock()
        self._runs: dict[int, list[list[Array]]] = {}
        self._sizes: collections.Counter[int] = collections.Counter()

    def put(self, handle: Array, residuals: Sequence[Array]) -> Array:
        """Adds an iteration to a run. The handle 0 begins one."""
        copies, run = (
            list(map(np.array, residuals)),
            int(handle) or 1 + next(self._handles) % _HANDLES,
        )
        with self._lock:
            if not handle:
                self._runs[run] = []
                while self._sizes.total() > _BUDGET:
                    del self._runs[oldest := next(iter(self._sizes))], self._sizes[oldest]
            if run in self._runs:
                self._runs[run].append(copies)
                self._sizes[run] += sum(copy.nbytes + _OVERHEAD for copy in copies)
        return np.float32(run)

    def get(self, specs: Sequence[Any], handle: Array, iteration: Array) -> list[Array]:
        # Under `vmap`, a row goes on until all have ended, and drops what it then computes.
        if not handle:
            return [np.zeros(spec.shape, spec.dtype) for spec in specs]
        if (run := self._runs.get(int(handle))) is None:
            raise RuntimeError(
                f"{self._name}: this run of a while_loop is too old to be differentiated. Apply "
                "its linearization sooner, or use jax.jvp."
            )
        return run[min(int(iteration), len(run) - 1)]


# A handle is a float, so that its tangent can be the handle of the residuals' tangents.
@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _put(shelf: _Shelf, handle: Array, residuals: list[Array]) -> Array:
    return jax.pure_callback(shelf.put, _HANDLE, handle, residuals, vmap_method="sequential")


@_put.defjvp
def _put_jvp(shelf: _Shelf, primals: Any, tangents: Any) -> Any:
    moving = [t for x, t in zip(primals[1], tangents[1], strict=True) if is_inexact(x)]
    return _put(shelf, *primals), _put(shelf, tangents[0], moving)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _get(shelf: _Shelf, specs: tuple[Any, ...], handle: Array, iteration: Array) -> Any:
    get = functools.partial(shelf.get, specs)
    return jax.pure_callback(get, list(specs), handle, iteration, vmap_method="sequential")


@_get.defjvp
def _get_jvp(shelf: _Shelf, specs: tuple[Any, ...], primals: Any, tangents: Any) -> Any:
    moving = iter(_get(shelf, tuple(filter(is_inexact, specs)), tangents[0], primals[1]))
    found = [next(moving) if is_inexact(s) else np.zeros(s.shape, jax.dtypes.float0) for s in specs]
    return _get(shelf, specs, *primals), found


def split(rule: Callable[..., Any], trace: Any, *tracers: Any, **params: Any) -> Any:
    """The rule for partial evaluation: a loop over what is known, and one over the rest."""
    test, body = params["cond_jaxpr"], params["body_jaxpr"]
    ordered = [e for e in (*test.eqns, *body.eqns) if effects.ORDER in e.effects]
    unknown = [not tracer.is_known() for tracer in tracers]
    if not ordered or all(unknown) or not any(unknown):
        return rule(trace, *tracers, **params)
    name = next((op.name for equation in ordered for op, _ in calls_in(equation)), "crossgrad")
    if private.split_jaxpr is None:
        raise refusal(f"{name}: a derivative of this while_loop", "partial_eval_jaxpr_nounits")
    middle, start = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    moving, settled = unknown[start:], None
    while moving != settled:
        settled = moving
        known_body, linear_body, moving, avals = private.split_jaxpr(
            body, unknown[middle:start] + settled, settled
        )
    known_test, _, (is_test_unknown,), _ = private.split_jaxpr(
        test, unknown[:middle] + moving, False
    )
    if is_test_unknown:
        return rule(trace, *tracers, **params)

    def known(part: Sequence[Any], flags: Sequence[bool]) -> list[Array]:
        return [x.pval.get_known() for x, flag in zip(part, flags, strict=True) if not flag]

    test_constants = known(tracers[:middle], unknown[:middle])
    constants, count = known(tracers[middle:start], unknown[middle:start]), moving.count(False)
    # A residual that is one of the loop's constants, as a weight is, needs no keeping.
    given = dict(zip(known_body.jaxpr.invars, constants, strict=False))
    fixed = [given.get(v) if type(v) is Var else None for v in known_body.jaxpr.outvars[count:]]
    varying = [n for n, x in enumerate(fixed) if x is None]
    specs = tuple(jax.ShapeDtypeStruct(avals[n].shape, avals[n].dtype) for n in varying)
    shelf = _Shelf(name)

    def step(state: Any) -> Any:
        results = jaxpr_as_fun(known_body)(*constants, *state[2])
        kept = [results[count + n] for n in varying]
        return _put(shelf, state[0], kept), state[1] + 1, results[:count]

    def linear_step(iteration: Array, carry: list[Array]) -> Any:
        found = dict(zip(varying, _get(shelf, specs, handle, iteration), strict=True))
        residuals = (found.get(n, x) for n, x in enumerate(fixed))
        others = itertools.compress(tracers[middle:start], unknown[middle:start])
        return jaxpr_as_fun(linear_body)(*residuals, *others, *carry)

    first = np.float32(0), np.int32(0), known(tracers[start:], moving)
    handle, length, results = jax.lax.while_loop(
        lambda state: jaxpr_as_fun(known_test)(*test_constants, *state[2])[0], step, first
    )
    with set_current_trace(trace):
        carry = [trace.instantiate_const(x) for x in itertools.compress(tracers[start:], moving)]
        # With a count that seems unknown, JAX leaves this loop whole, and `_get` its rule.
        zero = trace.instantiate_const(trace.to_jaxpr_tracer(jnp.int32(0)))
        tangents = jax.lax.fori_loop(zero, length, linear_step, carry)
    parts = iter(results), iter(tangents)
    return [next(parts[flag]) for flag in moving]
