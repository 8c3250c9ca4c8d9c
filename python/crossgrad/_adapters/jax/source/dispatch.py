"""Gives `jit`'s fast dispatch back to a program with ordered calls, where that is safe.

JAX passes an ordered effect's token from each program to the next, in Python, which costs more than
a small step, and a GPU program that fails leaves a token that fails all later ones. On one device a
program has made its calls when its dispatch returns, so it can start from a token of its own.
"""

from __future__ import annotations

import sys
import weakref
from typing import Any

import jax
from jax.extend.core import Primitive, new_jaxpr_eqn, no_effects
from jax.interpreters import mlir

from .. import private
from .effects import ORDER

_begin_p = Primitive("crossgrad_begin")
_begin_p.multiple_results = True
_begin_p.def_abstract_eval(list)
_begun: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def _lower_begin(ctx: Any) -> list[Any]:
    ctx.set_tokens_out(mlir.TokenSet.create([ORDER]))
    return []


def _has_mesh(jaxpr: Any) -> bool:
    inner = jax.extend.core.subjaxprs(jaxpr)
    return any("mesh" in equation.params for equation in jaxpr.eqns) or any(map(_has_mesh, inner))


def _with_own_token(program: Any) -> Any:
    if set(program.effects) != {ORDER}:
        return program
    if program not in _begun:
        if _has_mesh(program.jaxpr):
            return program
        begin = new_jaxpr_eqn([], [], _begin_p, {}, no_effects)
        inner = program.jaxpr.replace(eqns=[begin, *program.eqns], effects=no_effects)
        _begun[program] = program.replace(jaxpr=inner)
    return _begun[program]


def _prune(*arguments: Any) -> Any:
    program, *others = private.prune_program(*arguments)
    return _with_own_token(program), *others


def register() -> None:
    if private.prune_program is not None:
        mlir.register_lowering(_begin_p, _lower_begin, cacheable=False)
        sys.modules["jax._src.interpreters.pxla"]._dce_jaxpr = _prune  # type: ignore[attr-defined]
