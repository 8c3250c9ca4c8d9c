"""Traces a JAX body, and its derivatives, into programs of JAX's primitives."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ....._core import Recipe
from ....._protocol import Array, FlatFunction, Mask
from ....._protocol.fusion import AnySpec, Program, Step, Tracer, Witness
from ....._runtime.derivatives import marked, spread
from ....._runtime.fusion import blame, programs, sizes
from ..run import Linear, once
from .equations import program_of


class JaxTracer(Tracer):
    """Each step's operator is an `Equation`. A key is its data, with its type as `layout`."""

    def __init__(self, device: int | None) -> None:
        self.device = device
        self.settings = jax.config.jax_threefry_partitionable, jax.config.jax_default_prng_impl

    def trace(self, function: FlatFunction, recipe: Recipe, specs: Sequence[AnySpec]) -> Program:
        for mode, wrt, of in recipe.derivatives:
            function = functools.partial(_derive, function, mode, wrt, of)
        function = functools.partial(_in_own_width, function, jax.enable_x64.value)
        with jax.enable_x64(True):
            closed = jax.make_jaxpr(lambda *arrays: function(*arrays))(*self.structs(specs))
        if any(isinstance(constant, jax.core.Tracer) for constant in closed.consts):
            cause = "it closes over an array of an outer JAX trace"
            raise blame.refusal(cause, "", "pass the array as an argument")
        return self.program_of(closed)

    def structs(self, specs: Sequence[AnySpec]) -> list[Any]:
        """With JAX's symbols for the lengths that are open."""
        names = sizes.names(specs)
        known = dict(zip(names, jax.export.symbolic_shape(", ".join(names))))
        limits = {"max": jax.core.max_dim, "min": jax.core.min_dim}
        resolved = (sizes.resolved(spec, known, **limits) for spec in specs)
        return [jax.ShapeDtypeStruct(spec.shape, spec.dtype) for spec in resolved]

    def program_of(self, jaxpr: Any) -> Program:
        """For a jaxpr among the parameters of an equation."""
        return program_of(jaxpr)

    def purified(self, program: Program) -> Program:
        return programs.pruned(program)

    def expand(self, step: Step, function: Callable[..., Any] | None = None) -> Program | None:
        if function is None:
            return None
        with jax.enable_x64(True):
            closed = jax.make_jaxpr(functools.partial(function, **step.operator.params))(
                *(value.layout for value in step.args)
            )
        return programs.pruned(program_of(closed, step.line))

    def run(self, program: Program, inputs: Sequence[Array], witness: Witness) -> list[Array]:
        wanted = [step for step in program.steps if witness.wants(step)]

        def observed(*arrays: Array) -> Any:
            seen = dict.fromkeys(wanted, ([], []))

            def apply(step: Step, operands: list[Array]) -> list[Array]:
                results: list[Array] = step.operator.bind(step, operands)
                if step in seen:
                    seen[step] = operands, results
                return results

            return programs.evaluate(program, arrays, apply), list(seen.values())

        with jax.enable_x64(True):
            outputs, seen = jax.jit(observed)(*inputs)
        for step, (operands, results) in zip(wanted, seen):
            witness.see(step, operands, results)
        return list(outputs)

    def for_real(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def at_full_width(self) -> contextlib.AbstractContextManager[object]:
        block: contextlib.AbstractContextManager[object] = jax.enable_x64(True)
        return block

    def placed(self, array: Array) -> Array:
        return array


def _derive(function: FlatFunction, mode: str, wrt: Mask, of: Mask, *arrays: Array) -> list[Array]:
    inputs, seeds = arrays[: len(wrt)], arrays[len(wrt) :]
    if mode == "vjp":
        return marked(once(Linear.vjp, function, inputs, wrt, spread(seeds, of)), wrt)
    return marked(once(Linear.jvp, function, inputs, wrt, spread(seeds, wrt)), of)


def _in_own_width(function: FlatFunction, has_64_bits: bool, *arrays: Array) -> list[Array]:
    """Without 64 bits, the body gets integers in 32. One that does not fit spoils every result."""
    taken, fits = list(arrays), []
    for n, array in enumerate(arrays):
        with jax.enable_x64(has_64_bits):
            dtype = jax.dtypes.canonicalize_dtype(array.dtype)
        if dtype != array.dtype and not jnp.issubdtype(dtype, jnp.integer):
            cause = f"an argument is {array.dtype}, which JAX lacks while jax_enable_x64 is off"
            raise blame.refusal(cause, "", "turn jax_enable_x64 on, cast the argument")
        if dtype != array.dtype:
            taken[n] = array.astype(dtype)
            fits.append((taken[n] == array).all())
    with jax.enable_x64(has_64_bits):
        results = function(*taken)
    if not fits:
        return results
    is_valid = functools.reduce(jnp.logical_and, fits)
    return [jnp.where(is_valid, y, programs.poison(y.dtype)) for y in results]
