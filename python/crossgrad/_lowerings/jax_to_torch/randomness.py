"""`jax.random`, bit for bit. A key is its data, and JAX's own generators say what to hash."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ..._protocol import Array
from .table import Out, expansion, rule

_WORD = 0xFFFFFFFF
_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = 0x1BD11BDA


@rule("threefry2x32", is_pointwise=True, overflows=True)
def _threefry(out: Out, key0: Array, key1: Array, x: Array, y: Array) -> tuple[Array, Array]:
    """Salmon and others' Threefry-2x32 of 20 rounds. Only `y` rotates, and so needs its mask."""
    keys = key0, key1, key0 ^ key1 ^ _PARITY
    x, y = x + key0, (y + key1) & _WORD
    for block in range(1, 6):
        for count in _ROTATIONS[(block - 1) % 2]:
            x = x + y
            y = (((y << count) | (y >> (32 - count))) ^ x) & _WORD
        x, y = x + keys[block % 3], (y + (keys[(block + 1) % 3] + block)) & _WORD
    return x, y


@rule("iota_2x32_shape", overflows=True)
def _counters(out: Out, **_: Any) -> tuple[Array, Array]:
    counts = out.arange(math.prod(out.shape)).reshape(out.shape)
    return counts >> 32, counts


def _generator(keys: Array) -> Any:
    """JAX shows it only as a parameter."""
    wrap = functools.partial(jax.random.wrap_key_data, impl=jax.random.key_impl(keys))
    return jax.make_jaxpr(wrap)(jax.random.key_data(keys)).eqns[-1].params["impl"]


def _for_each(function: Callable[..., Array], rank: int) -> Callable[..., Array]:
    return functools.reduce(lambda inner, _: jax.vmap(inner), range(rank), function)


@expansion("random_seed")
def _seed(seeds: Array, *, impl: Any) -> Array:
    return _for_each(impl.seed, seeds.ndim)(seeds)


@expansion("random_split")
def _split(keys: Array, *, shape: Any, **_: Any) -> Array:
    split = _generator(keys).split
    return _for_each(lambda key: split(key, shape), keys.ndim)(jax.random.key_data(keys))


@expansion("random_fold_in")
def _fold_in(keys: Array, messages: Array) -> Array:
    shape = jnp.broadcast_shapes(keys.shape, messages.shape)
    data = jax.random.key_data(keys)
    data = jnp.broadcast_to(data, (*shape, *data.shape[keys.ndim :]))
    return _for_each(_generator(keys).fold_in, len(shape))(data, jnp.broadcast_to(messages, shape))


@expansion("random_bits")
def _bits(keys: Array, *, bit_width: int, shape: Any, num_streams: int = 1, **_: Any) -> Array:
    streams = {"num_streams": num_streams} if num_streams != 1 else {}
    draw = functools.partial(_generator(keys).random_bits, **streams)
    return _for_each(lambda key: draw(key, bit_width, shape), keys.ndim)(jax.random.key_data(keys))


@expansion("raw_bits")
def _raw_bits(keys: Array, *, shape: Any, **_: Any) -> Array:
    draw = _generator(keys).raw_bits
    return _for_each(lambda key: draw(key, shape), keys.ndim)(jax.random.key_data(keys))
