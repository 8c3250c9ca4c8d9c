"""Runs and differentiates JAX bodies."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from ... import _replay
from ..._core import Body, Spec
from ..._protocol import Array, FlatFunction, Linearization, Mask, Target
from . import jitted
from .arrays import spec_of
from .run import JaxRun, Linear, linearize


class JaxTarget(Target):
    def call(self, body: Body, inputs: list[Array]) -> list[Array]:
        run = jitted.run(body, inputs, [False] * len(inputs))
        return body(*inputs) if run is None else run.outputs

    def linearize(
        self, body: Body, inputs: list[Array], active: Mask, collect: bool
    ) -> tuple[list[Array], Linearization]:
        run = jitted.run(body, inputs, active)
        if run is None:
            drawn_from = _replay.random_state()
            outputs, slope = linearize(body, inputs, active)
            linear = Linear(inputs, outputs, active)
            run = JaxRun(body, inputs, outputs, linear, slope, drawn_from)
        return run.outputs, run

    def vectorize(self, fn: FlatFunction, mapped: Mask, body: Body) -> FlatFunction:
        vectorized: FlatFunction = jax.vmap(fn, tuple(0 if flag else None for flag in mapped))
        return vectorized

    def infer(self, body: Body, specs: Sequence[Spec]) -> Sequence[Spec] | None:
        # Tracing changes what a plain Python body means.
        if not _is_jitted(body.function):
            return None
        shapes = [jax.ShapeDtypeStruct(spec.shape, spec.dtype) for spec in specs]
        return [spec_of(shape) for shape in jax.eval_shape(lambda *xs: body(*xs), *shapes)]

    def reads_on_one_stream(self, function: Callable[..., Any]) -> bool:
        return _is_jitted(function) and not jax.config.jax_disable_jit

    def settings(self) -> object:
        return jax.enable_x64.value, jax.default_matmul_precision.value

    @contextlib.contextmanager
    def under(self, settings: Any) -> Iterator[None]:
        with jax.enable_x64(settings[0]), jax.default_matmul_precision(settings[1]):
            yield


def _is_jitted(function: object) -> bool:
    """What `isinstance(function, jax.stages.Wrapped)` says, but quickly."""
    return hasattr(function, "lower") and hasattr(function, "trace")
