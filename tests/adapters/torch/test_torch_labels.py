"""int32 arguments reach the operators that insist on int64."""

import jax
import numpy as np
import pytest
import tensorflow as tf
import torch
import torch.nn.functional as F

import crossgrad as cg

X = np.linspace(-1, 2, 12, dtype="float32").reshape(3, 4) ** 2
LABELS = np.array([3, 0, 2], "int32")
criterion = torch.nn.CrossEntropyLoss(reduction="none")
BODIES = {
    "function": F.cross_entropy,
    "module": lambda x, y: criterion(x, y),
    "keyword": lambda x, y: F.nll_loss(x.sin(), target=y.flip(0)),
    "one_hot": lambda x, y: F.one_hot(y, 4) * x.cumsum(1),
    "take": lambda x, y: x.take(2 * y + 1) * x.take_along_dim(y[:, None], 1),
    "in place": lambda x, y: (x * x).index_fill_(1, y[:2], 5.0),
}


def native(body, labels=LABELS):
    x = torch.tensor(X, requires_grad=True)
    loss = body(x, torch.tensor(labels).long()).sin().sum()
    return loss.item(), torch.autograd.grad(loss, x)[0].numpy()


@pytest.mark.parametrize("way", ["eager", "callback", "fused"])
@pytest.mark.parametrize("name", BODIES)
def test_from_jax(name, way):
    wrapped = cg.wrap("jax", "torch", route="fused" if way == "fused" else "callback")(BODIES[name])
    loss = lambda x, y: jax.numpy.sin(wrapped(x, y)).sum()
    compiled = (lambda f: f) if way == "eager" else jax.jit
    step, forward = compiled(jax.value_and_grad(loss)), compiled(loss)
    for labels in LABELS, LABELS[::-1].copy():
        value, gradient = native(BODIES[name], labels)
        np.testing.assert_allclose([forward(X, labels), step(X, labels)[0]], value, rtol=1e-5)
        np.testing.assert_allclose(step(X, labels)[1], gradient, atol=1e-5)


def test_from_tf_and_in_a_batch():
    expected = F.cross_entropy(torch.tensor(X), torch.tensor(LABELS).long(), reduction="none")
    loss = cg.wrap(target="torch")(F.cross_entropy)
    np.testing.assert_allclose(jax.vmap(loss)(X, LABELS), expected, rtol=1e-6)
    found = tf.function(loss)(tf.constant(X), tf.constant(LABELS))
    np.testing.assert_allclose(found, expected.mean(), rtol=1e-6)


def test_the_body_still_sees_int32():
    body = lambda x, y: (F.cross_entropy(x, y), str(y.dtype))
    assert cg.wrap("jax", "torch")(body)(X, LABELS)[1] == "torch.int32"
