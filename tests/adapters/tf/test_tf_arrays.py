"""TensorFlow's own kinds of arrays and containers."""

import collections

import numpy as np
import pytest
import tensorflow as tf
import torch

import crossgrad as cg
from crossgrad._adapters.tf import arrays
from support import assert_close, assert_same, ramp


@cg.wrap("tf", "torch")
def cube(x):
    return x**3


def test_a_later_assignment_to_a_variable_does_not_reach_the_backward_pass():
    variable = tf.Variable(ramp(3))
    with tf.GradientTape() as tape:
        out = cube(variable)
    variable.assign_add(tf.ones(3))
    assert_close(tape.gradient(out, variable), 3 * ramp(3) ** 2)


def test_indexed_slices_cross_as_dense_arrays():
    slices = tf.IndexedSlices(tf.constant([[1.0], [2.0]]), tf.constant([2, 2]), tf.constant([3, 1]))
    assert_close(cube(slices), np.array([[0], [0], [27]]))
    x = torch.tensor(ramp(3), requires_grad=True)
    cg.wrap("torch", "tf")(lambda x: tf.gather(x, [2, 0, 2]))(x).backward(torch.tensor([1, 2, 4.0]))
    assert_close(x.grad, np.array([2, 0, 5]))


REFUSED = {
    "string": lambda: tf.constant(["a"]),
    "resource": lambda: tf.Variable(1.0).handle,
    "variant": lambda: tf.data.experimental.to_variant(tf.data.Dataset.range(2)),
    "qint8": lambda: tf.constant([1], tf.qint8),
    "SparseTensor": lambda: tf.sparse.from_dense([1.0, 0.0]),
    "RaggedTensor": lambda: tf.ragged.constant([[1.0], []]),
}


@pytest.mark.parametrize("kind", REFUSED)
def test_what_is_no_dense_array_gets_an_error(kind):
    value = REFUSED[kind]()

    def on_a_tape(x):
        with tf.GradientTape():
            return cube(x)

    for call in (cube, on_a_tape, tf.function(lambda x: cube(x), autograph=False)):
        with pytest.raises(TypeError, match=rf"(?s)cube.*args\[0\].*{kind}"):
            call(value)
    with pytest.raises(TypeError, match=kind):
        cg.wrap("torch", "tf")(lambda x: (x, value))(torch.ones(2, requires_grad=True))


def test_a_masked_array_is_refused_in_a_graph():
    with pytest.raises(TypeError, match=r"(?si)args\[0\].*mask"):
        tf.function(lambda: cube(np.ma.masked_less(ramp(3), 0.4)), autograph=False)()


def test_a_symbolic_tensor_cannot_be_converted():
    with pytest.raises(TypeError, match="symbolic"):
        tf.function(lambda x: cg.convert(x, "torch"), autograph=False)(tf.ones(2))


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2"])
def test_float8_keeps_its_bits(name):
    original = torch.tensor([[0.5, -3.0], [12.0, 0.0]]).to(getattr(torch, name))
    there = cg.convert(original, "tf")
    assert there.dtype.name == name
    assert_same(tf.cast(there, tf.float32), original.float())
    back = cg.convert(there, "torch")
    assert back.dtype == original.dtype
    assert_same(back.view(torch.uint8), original.view(torch.uint8))


def test_a_float8_derivative_is_an_error():
    x = torch.ones(2).to(torch.float8_e5m2).requires_grad_()
    out = cg.wrap("torch", "tf")(lambda x: 2 * tf.cast(x, tf.float32))(x)
    with pytest.raises(NotImplementedError, match=r"args\[0\].*float8"):
        out.sum().backward()


class Masked(tf.experimental.ExtensionType):
    values: tf.Tensor
    mask: tf.Tensor
    scale: float


class Pair:
    def __init__(self, left, right):
        self.left, self.right = left, right

    def __tf_flatten__(self):
        return (), (self.left, self.right)

    @classmethod
    def __tf_unflatten__(cls, metadata, children):
        return cls(*children)


def test_structures_that_tf_knows():
    @cg.wrap("tf", "torch")
    def body(masked, pair, named):
        masked_values = masked.values * masked.mask * masked.scale
        return Pair(masked_values * named["b"][0], pair.left * pair.right), masked

    module, x = tf.Module(), tf.constant(ramp(3))
    module.named = {"b": [tf.Variable(5.0)]}
    with tf.GradientTape() as tape:
        tape.watch(x)
        pair, masked = body(Masked(x, [True, False, True], 2.0), Pair(x, x), module.named)
        total = pair.left + pair.right + masked.values
    assert (type(pair), type(masked)) == (Pair, Masked)
    gradients = tape.gradient(total, [x, module.named["b"][0]])
    assert_close(gradients, [np.array([11, 1, 11]) + 2 * ramp(3), 2 * ramp(3)[::2].sum()])


def test_int32_tensors_that_claim_a_gpu_are_exported_from_the_host(monkeypatch):
    labels, values = tf.constant([1, 2]), tf.constant([1, 2], tf.int64)
    exported = []
    monkeypatch.setattr(arrays, "_to_dlpack", exported.append)
    gpu = "/job:localhost/replica:0/task:0/device:GPU:0"
    for device, moved in ((labels.device, False), (gpu, True)):
        with monkeypatch.context() as patch:
            patch.setattr(type(labels), "device", device)
            arrays.TensorFlowArrays().export(labels, None)
            arrays.TensorFlowArrays().export(values, None)
        assert (exported[-2] is not labels, exported[-1] is not values) == (moved, False)
        assert exported[-2].backing_device.endswith("CPU:0")
        assert_same(exported[-2], labels)


def test_a_user_string_is_a_leaf_though_tensorflow_takes_it_for_a_sequence():
    text = collections.UserString("ab")
    assert cg.wrap("tf", "numpy")(lambda x, label: label)(tf.ones(1), text) is text
