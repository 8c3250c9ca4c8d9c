"""Random bits from a key and a counter."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._protocol import Array
from .table import Out, rule

_MULTIPLIERS = np.uint64(0xD2511F53), np.uint64(0xCD9E8D57)
_KEY_STEPS = np.uint32(0x9E3779B9), np.uint32(0xBB67AE85)
_ROUNDS = 10


def _halves(x: Array) -> tuple[Array, Array]:
    return x.astype(jnp.uint32), (x >> 32).astype(jnp.uint32)


def _advanced(state: Array, steps: Array) -> tuple[Array, Array]:
    low = state[1] + steps
    return low, state[2] + (low < state[1]).astype(jnp.uint64)


def _philox(state: Array, blocks: int) -> Array:
    """Four words for each of the next values of the counter."""
    keys = _halves(state[0])
    words = [
        half for part in _advanced(state, lax.iota(jnp.uint64, blocks)) for half in _halves(part)
    ]
    for _ in range(_ROUNDS):
        first, second = (
            _halves(x.astype(jnp.uint64) * m) for x, m in zip(words[::2], _MULTIPLIERS)
        )
        words = [second[1] ^ words[1] ^ keys[0], second[0], first[1] ^ words[3] ^ keys[1], first[0]]
        keys = keys[0] + _KEY_STEPS[0], keys[1] + _KEY_STEPS[1]
    return jnp.stack(words, 1).reshape(-1)


@rule("rng_bit_generator")
def _bits(out: Out, state: Array, *, rng_algorithm: str) -> Any:
    # JAX's own primitive would draw all rows of a `vmap` from the first one's key.
    state, count = jnp.asarray(state), math.prod(out.shape)
    if rng_algorithm == "THREE_FRY" and state.shape == (2,):
        options = out.shape, out.dtype, lax.RandomAlgorithm.RNG_THREE_FRY
        draw = jax.custom_batching.sequential_vmap(lambda x: lax.rng_bit_generator(x, *options))
        return draw(state)
    if rng_algorithm == "THREE_FRY" or state.shape != (3,):
        return NotImplemented
    is_wide = out.dtype.itemsize == 8
    blocks = -(-count // (2 if is_wide else 4))
    words = _philox(state, blocks)
    if is_wide:
        words = words[::2].astype(jnp.uint64) | words[1::2].astype(jnp.uint64) << 32
    moved = jnp.stack([state[0], *_advanced(state, jnp.asarray(blocks).astype(jnp.uint64))])
    # JAX could not prove that a slice of an open length fits.
    words = lax.pad(words, words.dtype.type(0), [(0, count - words.size, 0)])
    return moved, words.astype(out.dtype).reshape(out.shape)
