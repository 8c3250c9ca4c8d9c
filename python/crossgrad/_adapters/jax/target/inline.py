"""Makes a compiled CPU program run on the calling thread.

The runtime waits for the results at once, so a hop to XLA's worker and back only adds two
wake-ups, which cost more than a small program does. XLA runs a program inline if it has a host
callback, even one that it never calls.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from ...._protocol import Array
from .. import private

_inline_p = Primitive("crossgrad_inline")
_inline_p.def_impl(lambda array: array)
_inline_p.def_abstract_eval(lambda aval: aval)


def _lower_on_cpu(ctx: Any, operand: Any) -> list[Any]:
    private.add_host_callback(ctx.module_context, print)
    return [operand]


mlir.register_lowering(_inline_p, lambda _, operand: [operand])
mlir.register_lowering(_inline_p, _lower_on_cpu, "cpu")


def inline(given: Iterable[Array | None]) -> list[Array | None]:
    """The results of a program that is being traced, with the first array marked."""
    results = list(given)
    first = next((i for i, result in enumerate(results) if result is not None), None)
    # A program with a callback cannot go into the persistent cache.
    if first is not None and not jax.config.jax_compilation_cache_dir:
        results[first] = _inline_p.bind(results[first])
    return results
