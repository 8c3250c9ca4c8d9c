"""A compiled call shares XLA's own buffers where that is safe."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import crossgrad as cg
from support import assert_close


def gradient_of(body):
    wrapped = cg.wrap("jax", "torch")(body)
    return jax.jit(jax.grad(lambda x: wrapped(x).sum()))


def test_a_recorded_call_shares_from_its_second_step():
    seen = []

    def body(x):
        seen.append(x.data_ptr())
        return torch.sin(x) * x

    step, shared = gradient_of(body), []
    for i in range(3):
        x = jnp.arange(4.0) + i
        assert_close(np.asarray(step(x)), np.asarray(jnp.sin(x) + x * jnp.cos(x)))
        shared.append(seen[-1] == x.unsafe_buffer_pointer())
    assert shared == [False, True, True]


def test_what_a_body_keeps_stays_valid():
    kept = []
    wrapped = cg.wrap("jax", "torch")(lambda x: kept.append(x) or x * x)
    step = jax.jit(jax.grad(lambda x: wrapped(x + 1).sum()))
    for i in range(3):
        step(jnp.full(4, float(i)))
    assert [x.tolist() for x in kept[-3:]] == [[1.0] * 4, [2.0] * 4, [3.0] * 4]


@pytest.mark.filterwarnings("ignore:.*ordered=True")
def test_a_body_may_start_to_keep_its_arguments():
    kept = []
    step = jax.jit(cg.wrap("jax", "torch")(lambda x: (x[0] >= 7 and kept.append(x)) or x * x))
    for value in 1.0, 1.0, 7.0, 8.0, 1.0:
        step(jnp.full(2, value)).block_until_ready()
    assert [x.tolist() for x in kept] == [[7, 7], [8, 8]]


@pytest.mark.filterwarnings("ignore:.*ordered=True")
def test_a_body_that_starts_to_keep_an_argument_out_of_reach_is_told():
    kept = []
    keep = itertools.repeat(kept.append).__next__
    step = jax.jit(cg.wrap("jax", "torch")(lambda x: (keep()(x) if x[0] == 7 else None) or x * x))
    step(jnp.ones(4)).block_until_ready()
    with pytest.raises(Exception, match="copy=True"):
        step(7 * jnp.ones(4)).block_until_ready()
    kept.clear()
    assert step(jnp.full(4, 3.0)).tolist() == [9.0] * 4


def test_inputs_that_move_between_the_passes_are_copied():
    runs = []

    def unrolled(cell):
        return jax.jit(jax.grad(lambda x: jax.lax.scan(lambda c, _: (cell(c), 0), x, length=3)[0]))

    step = unrolled(cg.wrap("jax", "torch")(lambda x: runs.append(1) or torch.sin(x) * x))
    for x in 0.5, 1.0, 1.5:
        assert_close(np.asarray(step(x)), np.asarray(unrolled(lambda x: jnp.sin(x) * x)(x)))
    assert len(runs) == 3 * 3
