"""Runs a prepared program on tensors, whether they are real, batched or traced."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import jax
import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from ..._protocol import Array
from ..._protocol.fusion import Program, Step, Value
from ..._runtime.fusion import blame, programs, sizes
from . import dtypes
from .table import Out, has_shape, is_number


class Run:
    """`constants` keeps the real tensors of a program's arrays from one run to the next."""

    def __init__(
        self, device: torch.device, constants: dict[int, Array], is_mapped: bool = False
    ) -> None:
        self.device, self._is_mapped = device, is_mapped
        self._is_traced = get_proxy_mode() is not None or type(torch.empty(0)) is not torch.Tensor
        self._constants = {} if self._is_traced else constants
        self._lengths: dict[str, Any] = {}

    def call(self, program: Program, arrays: Sequence[Array]) -> list[Array]:
        specs = [value.spec for value in program.inputs]
        run = self
        if lengths := sizes.bound(specs, [x.shape for x in arrays]):
            run = copy.copy(self)
            run._lengths = self._lengths | lengths
        results = programs.evaluate(program, arrays, run._apply, run._constant)
        return [run._tensor(y, value) for y, value in zip(results, program.outputs)]

    def on_numpy(self, program: Program, arrays: Sequence[Any]) -> list[Any]:
        specs = (value.spec for value in program.inputs)
        tensors = [dtypes.from_numpy(x, spec.dtype, self.device) for x, spec in zip(arrays, specs)]
        results = zip(self.call(program, tensors), program.outputs)
        return [dtypes.to_numpy(y, value.spec.dtype) for y, value in results]

    def out(self, step: Step) -> Out:
        shapes = [*map(self._shape, step.results)]
        return Out(step, shapes, self.device, self.call, self._is_traced, self._is_mapped)

    def _constant(self, array: Any) -> Any:
        if not array.ndim:
            return dtypes.number(array, array.dtype.name)
        if id(array) not in self._constants:
            with torch.inference_mode(False):
                tensor = dtypes.from_numpy(array, array.dtype.name, self.device)
            # Under a transform of `torch.func`, a new tensor is wrapped for that one alone.
            self._constants[id(array)] = (
                tensor if self._is_traced else torch.func.debug_unwrap(tensor)
            )
        return self._constants[id(array)]

    def _apply(self, step: Step, arrays: list[Any]) -> list[Array]:
        rule, params, count = step.operator.rule, step.operator.params, len(step.args)
        numbers = () if rule.is_pointwise and all(map(is_number, arrays)) else rule.numbers
        operands = [
            x if n in numbers else self._tensor(x, value, rule.is_pointwise)
            for n, (x, value) in enumerate(zip(arrays, step.args))
        ]
        if self._lengths:
            params = {name: self._resolved(param) for name, param in params.items()}
        if step.kwargs:
            params = params | {"captured": arrays[count:]}
        out = self.out(step)
        results = rule.function(out, *operands, **params)
        results = results if isinstance(results, list | tuple) else [results]
        if len(results) != len(step.results):
            raise _misfit(step, f"{len(results)} results, not {len(step.results)}")
        return [self._fitted(step, *each) for each in zip(results, step.results, out.shapes)]

    def _fitted(self, step: Step, y: Array, value: Value, shape: tuple[Any, ...]) -> Array:
        rule = step.operator.rule
        y = dtypes.carried(y, value.spec.dtype)
        y = dtypes.wrapped(y, value.spec.dtype) if rule.overflows else y
        if has_shape(y, shape):
            return y
        if not rule.is_pointwise and not self._lengths:
            raise _misfit(step, f"the shape {tuple(y.shape)}, not {shape}")
        return y.expand(shape)

    def _tensor(self, x: Any, value: Value, may_broadcast: bool = False) -> Array:
        if not is_number(x):
            return x
        shape = () if may_broadcast else self._shape(value)
        return torch.full(shape, x, dtype=dtypes.CARRIERS[value.spec.dtype], device=self.device)

    def _shape(self, value: Value) -> tuple[Any, ...]:
        shape = value.spec.shape
        return tuple(map(self._length, shape)) if self._lengths else shape

    def _length(self, size: Any) -> Any:
        try:
            return sizes.value_of(size, self._lengths, max=torch.sym_max, min=torch.sym_min)
        except KeyError:
            raise blame.refusal(f"no array tells the length {size}", "") from None

    def _resolved(self, param: Any) -> Any:
        if type(param) in (tuple, list):
            return tuple(map(self._resolved, param))
        if not jax.export.is_symbolic_dim(param):
            return param
        return self._length(sizes.spec_of([param], "bool").shape[0])


def _misfit(step: Step, what: str) -> Exception:
    cause = f"the rule for {step.operator} gives {what}"
    return blame.refusal(cause, step.line, "correct it with crossgrad.register_lowering")
