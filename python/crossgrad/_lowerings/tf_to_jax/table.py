"""The table of rules for StableHLO's operations.

A rule takes an `Out`, the operands, and by keyword those attributes that it names. An operand that
is a constant is a NumPy array.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import jax.numpy as jnp

from ..._protocol import Array
from ..._protocol.fusion import Program, Step

Rule: TypeAlias = Callable[..., Any]
R = TypeVar("R", bound=Rule)

RULES: dict[str, Rule] = {}
"""By an operation's name without its dialect, or by the target of a custom call."""


def rule(*names: str) -> Callable[[R], R]:
    def add(function: R) -> R:
        RULES.update(dict.fromkeys(names, function))
        return function

    return add


@dataclasses.dataclass(eq=False)
class Region:
    """A function inside an operation. Its program's last inputs are what it closes over."""

    program: Program
    closure: list[Array]
    evaluate: Callable[[Program, list[Array]], list[Array]]

    def __call__(self, *arrays: Array) -> list[Array]:
        return self.evaluate(self.program, [*arrays, *self.closure])

    @property
    def only_step(self) -> Step | None:
        steps = self.program.steps
        return steps[0] if len(steps) == 1 and not self.closure else None


@dataclasses.dataclass
class Out:
    step: Step
    regions: list[Region]
    may_round: bool
    """Whether products may use TF32."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.step.results[-1].spec.shape)

    @property
    def dtype(self) -> Any:
        return jnp.dtype(self.step.results[-1].spec.dtype)
