"""Takes a typed random key through frameworks that have no such dtype."""

from __future__ import annotations

import functools
from typing import Any

import jax
import numpy as np

from ... import _stored
from ..._protocol import Array, Container


class RandomKey:
    """A JAX key outside JAX. It is a key again when it crosses back.

    Attributes:
        data: Its uint32 words, as `jax.random.key_data` gives them, in the framework at hand.
        impl: Its generator, as `jax.random.key_impl` gives it.
    """

    __slots__ = ("data", "impl")
    _crossgrad_reaches = ("data",)

    def __init__(self, data: Any, impl: Any) -> None:
        self.data, self.impl = data, impl

    def __repr__(self) -> str:
        return f"RandomKey({self.data!r}, {self.impl!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return _stored.Named("random key"), (self.data, self.impl)

    def _crossgrad_fingerprint(self) -> str:
        return repr(self.impl)

    def split(self) -> Container:
        return [self.data], functools.partial(_rebuild, self.impl)


def stand_in(array: Array) -> RandomKey | None:
    if isinstance(array.dtype, np.dtype) or not _is_key(array.dtype):
        return None
    return RandomKey(jax.random.key_data(array), jax.random.key_impl(array))


def _is_key(dtype: Any) -> bool:
    return bool(jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key))


def _rebuild(impl: Any, children: list[Any]) -> Any:
    (data,) = children
    if isinstance(data, jax.Array) and data.dtype == np.uint32:
        return jax.random.wrap_key_data(data, impl=impl)
    return RandomKey(data, impl)
