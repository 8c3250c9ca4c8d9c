"""Traces a JAX body, and its derivatives, into programs of JAX's primitives."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.extend.core
import jax.numpy as jnp

from ....._core import Recipe
from ....._protocol import Array, FlatFunction, Mask
from ....._protocol.fusion import AnySpec, Program, Step, Tracer, Witness
from ....._runtime.derivatives import marked, spread
from ....._runtime.fusion import blame, programs, sizes
from ... import private
from ...expectations import lowered_function
from ..run import Linear, once
from . import equations, trials, weights

_SAMPLERS = {"random_gamma": "draw_gamma", "random_poisson": "draw_poisson"}
_SAMPLERS |= {"random_gamma_grad": "gamma_slope"}
_NEEDS_DATA = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)
_WIDE = {"int64", "uint64", "float64", "complex128"}


class JaxTracer(Tracer):
    """Each step's operator is an `Equation`. A key is its data, with its type as `layout`."""

    def __init__(self, device: int | None) -> None:
        self.device = device
        self.settings = jax.config.jax_threefry_partitionable, jax.config.jax_default_prng_impl

    def trace(self, function: FlatFunction, recipe: Recipe, specs: Sequence[AnySpec]) -> Program:
        roots = getattr(function, "roots", ())
        for mode, wrt, of in recipe.derivatives:
            function = functools.partial(_derive, function, mode, wrt, of)
        function = functools.partial(_in_own_width, function, jax.enable_x64.value)
        try:
            with jax.enable_x64(True), jax.threefry_partitionable(self.settings[0]):
                closed = _jaxpr_of(function, self.structs(specs))
        except _NEEDS_DATA as error:
            cause = "Python reads a value that depends on the data, as `if` does"
            remedy = "choose with jnp.where or lax.cond"
            raise blame.refusal(cause, blame.line_of(error), remedy) from error
        except Exception as error:
            if weights.is_refused_write(error):
                cause = "it writes to a variable that it closes over"
                raise blame.refusal(cause, blame.line_of(error), weights.REMEDY) from error
            raise
        if any(isinstance(constant, jax.core.Tracer) for constant in closed.consts):
            cause = "it closes over an array of an outer JAX trace"
            raise blame.refusal(cause, "", "pass the array as an argument")
        weights.refuse_trainable(roots, equations.constants_of(closed))
        with jax.enable_x64(True):
            return _program_of(closed)

    def structs(self, specs: Sequence[AnySpec]) -> list[Any]:
        """With JAX's symbols for the lengths that are open."""
        names = sizes.names(specs)
        known = dict(zip(names, jax.export.symbolic_shape(", ".join(names))))
        limits = {"max": jax.core.max_dim, "min": jax.core.min_dim}
        resolved = (sizes.resolved(spec, known, **limits) for spec in specs)
        return [jax.ShapeDtypeStruct(spec.shape, spec.dtype) for spec in resolved]

    def program_of(self, jaxpr: Any) -> Program:
        """For a jaxpr among the parameters of an equation."""
        return equations.nested_program(jaxpr)

    def purified(self, program: Program) -> Program:
        return programs.pruned(program)

    def expand(self, step: Step, function: Callable[..., Any] | None = None) -> Program | None:
        """Without `function`, it takes JAX's own definition, if that is written in Python."""
        primitive = step.operator.primitive
        function = function or _written_in_python(primitive)
        if function is None:
            return None
        values = (*step.args, *step.results)
        is_wide = jax.enable_x64.value or any(v.spec.dtype in _WIDE for v in values)
        with jax.enable_x64(is_wide), jax.threefry_partitionable(self.settings[0]):
            function = functools.partial(function, **step.operator.params)
            return _program_of(_jaxpr_of(function, [v.layout for v in step.args]), step.line)

    def run(self, program: Program, inputs: Sequence[Array], witness: Witness) -> list[Array]:
        with jax.enable_x64(True), self.for_real():
            return trials.run(program, inputs, witness)

    @contextlib.contextmanager
    def for_real(self) -> Iterator[None]:
        with jax.default_device(self._place), jax.threefry_partitionable(self.settings[0]):
            yield

    def at_full_width(self) -> contextlib.AbstractContextManager[object]:
        block: contextlib.AbstractContextManager[object] = jax.enable_x64(True)
        return block

    def placed(self, array: Array) -> Array:
        return jax.device_put(array, self._place)

    @functools.cached_property
    def _place(self) -> Any:
        """JAX needs no GPU of its own to be lowered for one."""
        if self.device is not None and jax.default_backend() == "gpu":
            return jax.local_devices()[self.device]
        return jax.local_devices(backend="cpu")[0]


def _jaxpr_of(function: Callable[..., Any], avals: Sequence[Any]) -> Any:
    # A new function has no trace in JAX's caches.
    closed = jax.make_jaxpr(lambda *arrays: function(*arrays))(*avals)
    if getattr(closed, "is_high", False):
        closed = jax.jit(jax.extend.core.jaxpr_as_fun(closed)).trace(*avals).lojax.jaxpr
    is_shared = any(isinstance(constant, jax.Ref) for constant in closed.consts)
    if _has_own_references(closed) and not is_shared and private.drop_references is not None:
        closed = private.drop_references(closed)
    return closed


def _has_own_references(closed: Any) -> bool:
    return any(type(effect).__name__ == "InternalMutableArrayEffect" for effect in closed.effects)


def _program_of(closed: Any, line: str = "") -> Program:
    if private.drop_dead_code is not None:
        used = [True] * len(closed.out_avals)
        pruned = private.drop_dead_code(closed.jaxpr, used, instantiate=True)[0]
        closed = jax.extend.core.ClosedJaxpr(pruned, closed.consts)
    program = equations.program_of(closed, line)
    for step, own in equations.all_steps(program.steps):
        if "callback" in str(step.operator):
            raise equations.callback_refusal(str(step.operator), step.operator.params, own)
    return program


def _written_in_python(primitive: Any) -> Any:
    """The function behind a primitive's lowering, or else the one that runs it eagerly."""
    if getattr(primitive, "to_lojax", None) and "hi_primitive" in primitive.name:
        return primitive.to_lojax
    if (load := _SAMPLERS.get(primitive.name)) and (sampler := getattr(private, load)):
        return lambda *arrays, out_sharding=None, **params: sampler(*arrays, **params)
    if private.lowerings is not None and (found := lowered_function(private.lowerings, primitive)):
        return found
    # Most eager rules only compile the primitive itself.
    is_compiled = getattr(primitive.impl, "func", None) is getattr(jax.lax.add_p.impl, "func", 0)
    return None if is_compiled else primitive.impl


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
