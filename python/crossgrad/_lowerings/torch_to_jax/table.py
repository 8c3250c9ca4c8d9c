"""The table of rules, and what a rule is told about its step.

A rule takes an `Out` and then the operator's own arguments, with JAX's arrays for tensors. Its
results are cast to the step's dtypes. It may return `NotImplemented`, to have torch decompose the
step instead.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import torch
from jax import lax

from ..._protocol import Array
from ..._protocol.fusion import Step, Value
from ..._runtime.fusion.programs import found_in

Rule: TypeAlias = Callable[..., Any]
R = TypeVar("R", bound=Rule)

RULES: dict[str, Rule] = {}
"""By an operator's name, such as `aten.max`, or by that of one overload, as in `aten.max.dim`."""

AMBIGUOUS: dict[str, tuple[int, ...]] = {}
"""For an operator, the results that have several right values, as eigenvectors have two signs."""

LIMITS = {"max": jax.core.max_dim, "min": jax.core.min_dim}
"""For lengths that may be open."""


def rule(*names: str) -> Callable[[R], R]:
    """A name is ATen's, unless it starts with `prims.`."""

    def add(function: R) -> R:
        RULES.update(dict.fromkeys(map(qualified, names), function))
        return function

    return add


def qualified(name: str) -> str:
    return name if name.startswith("prims.") else f"aten.{name}"


@dataclasses.dataclass
class Out:
    step: Step
    require: Callable[[Array], None]
    """Makes the program's results NaN unless all these flags are set, where torch would raise."""
    key: Callable[[], Array]
    """A random key of this step's own."""
    call: Callable[..., Any]
    """`call(function, *args)` lowers what a function of torch makes of JAX's arrays."""
    may_round: tuple[bool, bool]
    """Whether products, and convolutions, may use TF32."""

    @functools.cached_property
    def shapes(self) -> list[tuple[int, ...]]:
        return [value.spec.shape for value in found_in(self.step.results)]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.shapes[0]

    @functools.cached_property
    def dtype(self) -> Any:
        return jnp.dtype(found_in(self.step.results)[0].spec.dtype)

    def precision(self, is_convolution: bool = False) -> Any:
        return lax.Precision.DEFAULT if self.may_round[is_convolution] else lax.Precision.HIGHEST

    def is_contiguous(self) -> bool:
        """Whether torch would find the first argument to lie row by row."""
        value = self.step.args[0]
        meta = torch.empty_strided(value.spec.shape, value.layout.strides, device="meta")
        return bool(meta.is_contiguous())

    def common_dtype(self) -> Any:
        """What torch promotes the first two arguments to."""
        left, right = (_on_meta(x) if isinstance(x, Value) else x for x in self.step.args[:2])
        return jnp.dtype(str(torch.result_type(left, right)).removeprefix("torch."))


def _on_meta(value: Value) -> Any:
    shape = (1,) * min(len(value.spec.shape), 1)
    return torch.empty(shape, dtype=getattr(torch, value.spec.dtype), device="meta")


def working(dtype: Any) -> Any:
    """torch computes in float32 what it stores in fewer bits."""
    is_short = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
    return jnp.dtype("float32") if is_short else dtype


def cast(value: Any, dtype: Any) -> Array:
    if not hasattr(value, "astype"):
        value = jnp.asarray(value)
    if jnp.iscomplexobj(value) and not jnp.issubdtype(dtype, jnp.complexfloating):
        value = value != 0 if dtype == jnp.bool_ else jnp.real(value)
    value = jnp.asarray(value)
    is_short = jnp.issubdtype(dtype, jnp.integer) and jnp.dtype(dtype).itemsize < 4
    # torch wraps a float around, where XLA would saturate.
    is_wrapped = is_short and jnp.issubdtype(value.dtype, jnp.floating)
    return (value.astype(jnp.int32) if is_wrapped else value).astype(dtype)


def axis_of(x: Array, dim: int) -> int:
    return dim % max(x.ndim, 1)


def axes_of(x: Array, dims: int | Iterable[int] | None) -> tuple[int, ...]:
    """To torch, no dimension at all means every one."""
    dims = [dims] if isinstance(dims, int) else list(dims or range(x.ndim))
    return tuple(dim % x.ndim for dim in dims) if x.ndim else ()


def repeated(values: int | Sequence[int], count: int) -> tuple[int, ...]:
    """An option with one entry for each spatial axis."""
    values = [values] if isinstance(values, int) else list(values)
    return tuple(values * count if len(values) == 1 else values)
