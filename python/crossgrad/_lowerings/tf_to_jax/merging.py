"""Makes one program with open lengths of its translations at a few fixed ones."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp

from ..._protocol import Array
from ..._protocol.fusion import FusionError, OpenSpec, Program, Step, Value
from ..._runtime.fusion.fitting import UnfitError


class Merger:
    """Each method takes the versions of one part. `number` gives JAX's symbol for some numbers."""

    def __init__(
        self, number: Callable[[Sequence[Any]], Any], refusal: Callable[[Step], FusionError]
    ) -> None:
        self._number, self._refusal = number, refusal
        self._values: dict[Value, tuple[Sequence[Value], Value]] = {}

    def program(self, versions: Sequence[Program]) -> Program:
        inputs = self._merged([x.inputs for x in versions])
        steps = list(map(self._step, zip(*(x.steps for x in versions))))
        if len({len(x.steps) for x in versions}) > 1:
            raise UnfitError
        constants = {}
        for value in versions[0].constants:
            twins, merged = self._values[value]
            try:
                constants[merged] = self._array([x.constants[v] for x, v in zip(versions, twins)])
            except (UnfitError, KeyError):
                reader = next((s for s in versions[0].steps if value in s.args), None)
                raise self._refusal(reader) if reader else UnfitError from None
        return Program(inputs, constants, steps, self._merged([x.outputs for x in versions]))

    def _step(self, versions: Sequence[Step]) -> Step:
        try:
            parts = self._merged([(x.operator, x.args, x.kwargs, x.results) for x in versions])
        except UnfitError:
            raise self._refusal(versions[0]) from None
        operator, args, kwargs, results = parts
        return Step(operator, args, kwargs, results, versions[0].line)

    def _value(self, versions: Sequence[Value]) -> Value:
        first = versions[0]
        if first not in self._values:
            spec = OpenSpec(*self._merged([(x.spec.shape, x.spec.dtype) for x in versions]))
            self._values[first] = versions, Value(spec, first.layout)
        twins, merged = self._values[first]
        if twins != versions:
            raise UnfitError
        return merged

    def _array(self, versions: Sequence[Array]) -> Array:
        first = versions[0]
        if len({(x.shape, x.tobytes()) for x in versions}) == 1:
            return first
        entries = self._merged([x.ravel().tolist() for x in versions])
        return jnp.stack([jnp.asarray(x).astype(first.dtype) for x in entries]).reshape(first.shape)

    def _merged(self, versions: Sequence[Any]) -> Any:
        first = versions[0]
        if len(set(map(type, versions))) > 1:
            raise UnfitError
        if isinstance(first, Value):
            return self._value(versions)
        if isinstance(first, Program):
            return self.program(versions)
        if isinstance(first, dict):
            return dict(self._merged([list(x.items()) for x in versions]))
        if not isinstance(first, list | tuple):
            return self._number(versions)
        if len(set(map(len, versions))) > 1:
            raise UnfitError
        return type(first)(map(self._merged, zip(*versions)))
