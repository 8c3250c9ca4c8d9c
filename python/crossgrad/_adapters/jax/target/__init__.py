"""Runs and differentiates JAX bodies."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax

from ...._core import Body, Spec, same_values
from ...._protocol import (
    Array,
    Derivatives,
    FlatFunction,
    Linearization,
    Mask,
    Symbolic,
    SymbolicShape,
    Target,
)
from ...._protocol.fusion import Tracer
from ...._runtime import footprint
from ...._runtime.tickets import Ticket
from ..arrays import spec_of
from ..donation import may_donate
from . import jitted, symbolic
from .run import JaxRun, Linear, linearize

_trace_key = jax.make_user_context()


class JaxTarget(Target):
    def call(self, body: Body, inputs: list[Array]) -> list[Array]:
        run = jitted.run(body, inputs, [False] * len(inputs))
        return body(*inputs) if run is None else run.outputs

    def linearize(
        self, body: Body, inputs: list[Array], active: Mask, collect: bool
    ) -> tuple[list[Array], Linearization]:
        run = jitted.run(body, inputs, active)
        if run is None:
            ticket = Ticket(body.roots, is_checkpoint=False)
            outputs, slope = linearize(body, inputs, active)
            linear = Linear(inputs, outputs, active)
            run = JaxRun(body, inputs, outputs, linear, slope, ticket)
        return run.outputs, run

    _shortcut = staticmethod(jitted.connect)

    def vectorize(self, fn: FlatFunction, mapped: Mask, body: Body) -> FlatFunction:
        vectorized: FlatFunction = jax.vmap(fn, tuple(0 if flag else None for flag in mapped))
        return vectorized

    def infer_call(
        self,
        body: Body,
        specs: Sequence[Spec],
        device: int | None,
        known: Derivatives,
        active: Mask,
    ) -> Sequence[Spec] | None:
        is_jitted = _is_jitted(body.function)

        def flat(*traced: Array) -> list[Array]:
            if is_jitted:
                return body(*traced)
            # What a plain body computes from constants stays concrete, as in its real run.
            with jax.ensure_compile_time_eval():
                return body(*(x if value is None else value for x, value in zip(traced, known)))

        shapes = [jax.ShapeDtypeStruct(spec.shape, spec.dtype) for spec in specs]
        try:
            traced = jax.make_jaxpr(flat)(*shapes)
        except Exception:
            if is_jitted:
                raise
            return None  # It needs values, or is at fault. A real run tells which.
        if traced.effects:
            footprint.note_write(id(body.function))
        return [spec_of(aval) for aval in traced.out_avals]

    def save_state(self, value: Any) -> Callable[[], object] | None:
        if not isinstance(value, jax.Ref) or isinstance(value, jax.core.Tracer):
            return None
        with jax.core.eval_context():
            saved = value[...]

        def restore() -> bool:
            with jax.core.eval_context():
                if differs := not same_values([value[...]], [saved]):
                    value[...] = saved
            return differs

        return restore

    def _marks_weight(self, value: object) -> bool:
        """Whether this object says of the array inside it that it is trained."""
        nnx = sys.modules.get("flax.nnx")
        return nnx is not None and issubclass(type(value), nnx.Param)

    def cached_apart(self, key: Hashable) -> contextlib.AbstractContextManager[object]:
        block: contextlib.AbstractContextManager[object] = _trace_key((_trace_key.value, key))
        return block

    def infer_symbolic(self, body: Body, inputs: Symbolic) -> list[SymbolicShape] | None:
        return symbolic.infer(body, inputs)

    def _is_compiled(self, function: Callable[..., Any]) -> bool:
        return _is_jitted(function)

    def _tracer(self, device: int | None) -> Tracer:
        from .lower import JaxTracer

        return JaxTracer(device)

    def reads_on_one_stream(self, function: Callable[..., Any]) -> bool:
        return _is_jitted(function) and not jax.config.jax_disable_jit and not may_donate(function)

    def settings(self) -> object:
        return jax.enable_x64.value, jax.default_matmul_precision.value

    @contextlib.contextmanager
    def under(self, settings: Any) -> Iterator[None]:
        with jax.enable_x64(settings[0]), jax.default_matmul_precision(settings[1]):
            yield


def _is_jitted(function: object) -> bool:
    """What `isinstance(function, jax.stages.Wrapped)` says, but quickly."""
    return hasattr(function, "lower") and hasattr(function, "trace")
