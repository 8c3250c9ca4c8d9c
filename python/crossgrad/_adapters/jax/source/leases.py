"""Keeps JAX's cache of abstract results from holding a call, by public means.

The cache holds an equation's parameters strongly, except jaxprs, and drops an entry when one of
those dies. So each equation gets an empty jaxpr of its own, which the rules never see.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.interpreters import ad, batching


def attach(primitive: Any) -> None:
    """Gives a lease to each equation of a primitive whose rules are all in place."""
    bind, empty = primitive.bind, jax.make_jaxpr(lambda: ())().jaxpr
    primitive.bind = lambda *args, **params: bind(*args, **params | {"lease": empty.replace()})
    primitive.impl = _unleased(primitive.impl)
    primitive.abstract_eval = _unleased(primitive.abstract_eval)
    for rules in ad.primitive_jvps, ad.primitive_transposes, batching.fancy_primitive_batchers:
        if primitive in rules:
            rules[primitive] = _unleased(rules[primitive])


def _unleased(rule: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(rule)
    def without_lease(*args: Any, lease: object = None, **params: Any) -> Any:
        return rule(*args, **params)

    return without_lease
