"""No variable of a body is left on memory that its caller can edit."""

import numpy as np
import pytest
import tensorflow as tf
import torch

import crossgrad as cg
from support import JAX, assert_close, ramp

DATA = ramp(2, 16)
READS = {
    "identity": tf.identity,
    "read_value": lambda v: v.read_value(),
    "reshape": lambda v: tf.reshape(v, [-1]),
    "row": lambda v: v[1],
}
forms = pytest.mark.parametrize("form", [lambda fn: fn, tf.function], ids=["eager", "graph"])
tracking = pytest.mark.parametrize("tracked", [False, True])


@forms
@tracking
@pytest.mark.parametrize("read", READS)
def test_editing_a_returned_read(form, tracked, read):
    variable = tf.Variable(DATA, trainable=False)
    wrapped = cg.wrap("torch", "tf")(form(lambda x: (2 * x, READS[read](variable))))
    for _ in range(3):
        _, value = wrapped(torch.ones(3, requires_grad=tracked))
        assert_close(value, READS[read](tf.Variable(DATA, trainable=False)))
        value.detach().add_(1)
        assert_close(variable.numpy(), DATA)


@forms
@tracking
def test_editing_an_assigned_argument_or_result(form, tracked):
    last, doubled = tf.Variable(0 * DATA, trainable=False), tf.Variable(0 * DATA, trainable=False)

    @cg.wrap("torch", "tf")
    @form
    def remember(x):
        last.assign(x)
        out = 2 * x
        doubled.assign(out)
        return out

    for step in range(3):
        x = torch.tensor(DATA + step, requires_grad=tracked)
        out = remember(x)
        if tracked:
            assert_close(torch.autograd.grad(out, x, torch.tensor(DATA)), [2 * DATA])
        x.detach().zero_()
        out.detach().zero_()
        assert_close([last.numpy(), doubled.numpy()], [DATA + step, 2 * (DATA + step)])


@forms
def test_an_assignment_that_only_a_later_call_makes(form):
    best = tf.Variable(DATA, trainable=False)

    @cg.wrap("torch", "tf")
    @form
    def keep_lowest(x):
        if tf.reduce_sum(x) < tf.reduce_sum(best):
            best.assign(x)
        return 2 * x

    for offset in (1, 2, -1, 3):
        x = torch.tensor(DATA + offset)
        keep_lowest(x)
        x.fill_(np.nan)
    assert_close(best.numpy(), DATA - 1)


def test_a_variable_that_the_body_makes_of_its_argument():
    made = []
    x = torch.tensor(DATA)
    cg.wrap("torch", "tf")(lambda x: made.append(tf.Variable(x, trainable=False)))(x)
    x.zero_()
    assert_close(made[0].numpy(), DATA)


def test_a_variable_that_only_a_later_call_uses():
    best = tf.Variable(DATA, trainable=False)

    @cg.wrap("torch", "tf")
    def keep_negative(x):
        if tf.reduce_max(x) < 0:
            best.assign(x)
        return 2 * x

    for sign in 1, -1:
        x = torch.tensor(sign * DATA)
        keep_negative(x)
        x.fill_(np.nan)
    assert_close(best.numpy(), -DATA)


@pytest.mark.parametrize("effect", ["none", "assigns", "draws"])
def test_a_trial_on_values_shows_what_the_body_does(effect):
    jax, total = JAX.module, tf.Variable(DATA, trainable=False)
    effects = {
        "none": lambda x: x + total,
        "assigns": lambda x: total.assign_add(x) + 0,
        "draws": lambda x: x + tf.random.uniform(x.shape),
    }
    act = effects[effect]
    wrapped = cg.wrap("jax", "tf")(lambda x: act(tf.constant(x.numpy())))
    assert bool(jax.make_jaxpr(wrapped)(JAX.array(DATA)).effects) == (effect != "none")
    assert_close(total.numpy(), DATA)
