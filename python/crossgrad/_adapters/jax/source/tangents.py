"""JAX's tangents, of which some are symbolic zeros."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from ...._protocol import Array


def concrete(values: Sequence[Any]) -> tuple[Array, ...]:
    """Outside `jit`, a transform hands on a Python number as it is."""
    return tuple(jnp.asarray(x) if isinstance(x, int | float | complex) else x for x in values)


def is_moving(tangents: Sequence[Any]) -> list[bool]:
    return [type(t) is not ad.Zero and t.dtype != jax.dtypes.float0 for t in concrete(tangents)]


def seeds_of(tangents: Sequence[Any]) -> list[Array | None]:
    return [t if flag else None for t, flag in zip(concrete(tangents), is_moving(tangents))]


def zero_for(value: Any) -> Any:
    return ad.Zero(jax.typeof(value).to_tangent_aval())
