"""The table of rules, and what a rule is told about its step.

A rule takes an `Out`, the operands as tensors, and the primitive's parameters by keyword. Its
results are cast to the step's dtypes. A primitive without one is expanded in JAX first.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch

from ..._protocol import Array
from ..._protocol.fusion import FusionError, Program, Step
from ..._runtime.fusion import blame
from .dtypes import CARRIERS

Function: TypeAlias = Callable[..., Any]
F = TypeVar("F", bound=Function)

ADD_A_RULE = "add one with crossgrad.register_lowering"
NESTING = {"scan", "while", "cond"}


class Rule(NamedTuple):
    function: Function
    numbers: Sequence[int] = ()
    """The operands that may be Python's numbers, each for an array that is filled with it."""
    is_pointwise: bool = False
    """Its operands broadcast, and so may its result."""
    overflows: bool = False
    """Its result may leave the range of an unsigned type."""
    unless: Callable[[Step], bool] = lambda step: False
    """The steps that are expanded instead."""


RULES: dict[str, Rule] = {}
EXPANSIONS: dict[str, Function] = {}
"""Functions of JAX, which say what a primitive does in simpler ones."""

UNIQUE: dict[str, Callable[[Out, list[Array], list[Array]], list[Array | None]]] = {}
"""Given a step's operands and results, each puts `None` for those that JAX may choose otherwise."""


def rule(*names: str, **options: Any) -> Callable[[F], F]:
    def add(function: F) -> F:
        RULES.update(dict.fromkeys(names, Rule(function, **options)))
        return function

    return add


def expansion(*names: str) -> Callable[[F], F]:
    def add(function: F) -> F:
        EXPANSIONS.update(dict.fromkeys(names, function))
        return function

    return add


@dataclasses.dataclass
class Out:
    step: Step
    shapes: list[tuple[Any, ...]]
    device: torch.device
    call: Callable[[Program, Sequence[Array]], list[Array]]
    """Runs a program among the parameters."""
    is_traced: bool
    is_mapped: bool
    """Whether the program runs under `torch.vmap`."""

    @property
    def shape(self) -> tuple[Any, ...]:
        return self.shapes[0]

    @property
    def type(self) -> str:
        """JAX's name for the first result's dtype."""
        return str(self.step.results[0].spec.dtype)

    @property
    def dtype(self) -> torch.dtype:
        return CARRIERS[self.type]

    @property
    def operand_type(self) -> str:
        return operand_type(self.step)

    def arange(self, count: Any, axis: int = 0, rank: int = 1) -> Array:
        shape = [count if n == axis % rank else 1 for n in range(rank)]
        return reshaped(torch.arange(count, device=self.device), shape)

    def refusal(self, case: str) -> FusionError:
        cause = f"there is no rule for {self.step.operator} {case}"
        return blame.refusal(cause, self.step.line, ADD_A_RULE)


def operand_type(step: Step) -> str:
    return str(step.args[0].spec.dtype)


def is_number(value: object) -> bool:
    return not isinstance(value, torch.Tensor)


def is_same(left: Any, right: Any) -> bool:
    """Whether two lengths are equal, without making an open one guard on that."""
    difference = left - right
    return left == right if type(difference) is int else str(difference) == "0"


def has_shape(x: Array, shape: Sequence[Any]) -> bool:
    return x.ndim == len(shape) and all(map(is_same, x.shape, shape))


def reshaped(x: Array, shape: Sequence[Any]) -> Array:
    return x if has_shape(x, shape) else x.reshape(tuple(shape))


def permuted(x: Array, axes: Sequence[int]) -> Array:
    return x if list(axes) == list(range(x.ndim)) else x.permute(tuple(axes))


def inverse(axes: Sequence[int]) -> list[int]:
    return sorted(range(len(axes)), key=axes.__getitem__)


def other_axes(rank: int, *taken: int) -> list[int]:
    return [axis for axis in range(rank) if axis not in taken]


def cast(x: Array, dtype: torch.dtype) -> Array:
    return x if x.dtype == dtype else x.to(dtype)
