"""The bodies that the fused route is timed on, each written for torch and for JAX."""

import dataclasses
import importlib
from collections.abc import Callable

import numpy as np

from workloads import normal

HEADS = 4


@dataclasses.dataclass
class Body:
    """`function(math)` is the body, given `torch` or `jax.numpy`. Its first input is the data."""

    function: Callable
    inputs: list[np.ndarray]


def small(device):
    return Body(lambda math: lambda x: math.sin(x) * x, [normal(0, 1024)])


def layers(device):
    def function(math):
        def body(x, *weights):
            for weight, bias in zip(weights[::2], weights[1::2]):
                x = math.tanh(x @ weight + bias)
            return x

        return body

    pairs = ((normal(n, 64, 64, scale=0.125), normal(n + 9, 64, scale=0.1)) for n in (1, 2, 3))
    return Body(function, [normal(0, 32, 64), *(array for pair in pairs for array in pair)])


def block_in_torch(x, gain, shift, mixer, merger, gain2, shift2, up, down):
    functional = importlib.import_module("torch.nn.functional")
    linear, width = functional.linear, x.shape[-1:]
    mixed = linear(functional.layer_norm(x, width, gain, shift), mixer)
    heads = mixed.unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
    attended = functional.scaled_dot_product_attention(*heads, is_causal=True)
    x = x + linear(attended.transpose(1, 2).flatten(2), merger)
    hidden = linear(functional.layer_norm(x, width, gain2, shift2), up)
    return x + linear(functional.gelu(hidden), down)


def block_in_jax(x, gain, shift, mixer, merger, gain2, shift2, up, down):
    jax = importlib.import_module("jax")

    def normalised(x):
        return (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)

    mixed = (normalised(x) * gain + shift) @ mixer.T
    queries, keys, values = mixed.reshape(*x.shape[:2], 3, HEADS, -1).transpose(2, 0, 3, 1, 4)
    scores = queries @ keys.mT / keys.shape[-1] ** 0.5
    scores = jax.numpy.where(jax.numpy.tri(x.shape[1], dtype=bool), scores, -np.inf)
    x = x + (jax.nn.softmax(scores) @ values).swapaxes(1, 2).reshape(x.shape) @ merger.T
    hidden = (normalised(x) * gain2 + shift2) @ up.T
    return x + jax.nn.gelu(hidden, approximate=False) @ down.T


def block(batch, length, width):
    def matrix(seed, rows, columns):
        return normal(seed, rows * width, columns * width, scale=(columns * width) ** -0.5)

    gain, shift, gain2, shift2 = (n % 2 + normal(n, width, scale=0.1) for n in (1, 2, 3, 4))
    first = gain, shift, matrix(5, 3, 1), matrix(6, 1, 1)
    second = gain2, shift2, matrix(7, 4, 1), matrix(8, 1, 4)
    return Body(
        lambda math: block_in_torch if math.__name__ == "torch" else block_in_jax,
        [normal(0, batch, length, width), *first, *second],
    )


def small_block(device):
    return block(2, 32, 64)


def large_block(device):
    return block(4, 256, 128) if device == "cpu" else block(8, 1024, 512)


def energy(device):
    """Of 16 atoms, by a network over their distances."""

    def function(math):
        def body(positions, centres, hidden, last):
            distances = math.sqrt(((positions[:, None] - positions) ** 2).sum(-1) + 0.1)
            features = math.exp(-((distances[..., None] - centres) ** 2))
            return (math.tanh(features @ hidden) @ last).sum()

        return body

    weights = normal(1, 8, 16, scale=0.3), normal(2, 16, scale=0.1)
    return Body(function, [normal(0, 16, 3), np.linspace(0, 3, 8, dtype="float32"), *weights])
