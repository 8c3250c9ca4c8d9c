"""TensorFlow bodies in `jax.export`, with symbolic lengths. `make test-operators` runs more."""

import jax
import pytest
import tensorflow as tf
from tf_modes import some
from tf_operations import assert_alike, in_jax, in_tensorflow, sampled

import crossgrad as cg

fuse = cg.wrap("jax", "tf", route="fused")


def exported(body, *shapes):
    """Stored with its VJP, and loaded again."""
    scope = jax.export.SymbolicScope()
    specs = (jax.export.symbolic_shape(shape, scope=scope) for shape in shapes)
    program = jax.export.export(jax.jit(fuse(body)))(
        *(jax.ShapeDtypeStruct(shape, "float32") for shape in specs)
    )
    return jax.export.deserialize(program.serialize(vjp_order=1)).call


def centred(x, w):
    return tf.reshape(tf.sin(x - tf.reduce_mean(x, 0)) * w / tf.cast(tf.size(x), x.dtype), [-1])


def attention(q, k):
    return tf.nn.softmax(tf.matmul(q, k, transpose_b=True)) @ k


def convolution(x, kernel):
    pooled = tf.nn.max_pool2d(tf.nn.conv2d(x, kernel, 1, "SAME"), 2, 2, "VALID")
    return tf.reshape(pooled, [tf.shape(x)[0], -1])


def looped(x):
    step = lambda n, y: (n + 1, tf.cond(n > 0, lambda: tf.sin(y) * x[:, ::-1], lambda: y + x))
    return tf.while_loop(lambda n, _: n < 3, step, (0, x))[1]


BODIES = {
    "mean": (centred, "b, 3", "3"),
    "two lengths": (attention, "b, 2, 3", "b, n, 3"),
    "convolution": (convolution, "b, 4, 4, 2", "3, 3, 2, 2"),
    "loop": (looped, "b, 3"),
    "scan": (lambda x: tf.scan(lambda a, b: tf.sin(a) * b, tf.transpose(x)), "b, 3"),
    "parts": (lambda x: tf.concat([x[:, 1:] * x[0, :2], x[:, :2] ** 2], 0), "b, 3"),
    "gather": (lambda x: tf.gather(x, [2, 0, 2], axis=1) * x, "b, 3"),
    "ones": (lambda x: tf.ones(tf.shape(x)) / (2 + tf.reduce_max(x * x, 0)), "b, 3"),
    "draw": (lambda x: x * tf.random.stateless_uniform(tf.shape(x), tf.argsort(x[0, :2])), "b, 3"),
    "cross entropy": (tf.nn.softmax_cross_entropy_with_logits, "b, 3", "b, 3"),
}


@pytest.mark.parametrize("name", some(BODIES, "mean"))
def test_one_export_serves_every_length(name):
    body, *shapes = BODIES[name]
    call = exported(body, *shapes)
    for lengths in {"b": 1, "n": 4}, {"b": 130, "n": 1}:
        arrays = sampled([eval(f"({shape},)", lengths) for shape in shapes])
        results, cotangents, slopes = in_tensorflow(body, arrays)
        assert_alike(in_jax(call, arrays, cotangents), results + slopes)


def count(x):
    return tf.shape(x)[0]


THRESHOLDS = {
    "long slice": (lambda x: x[:1000], r"StridedSlice.*x\[:1000"),
    "short slice": (lambda x: x[:5], r"StridedSlice.*x\[:5"),
    "minimum": (lambda x: x * tf.cast(tf.minimum(count(x), 999), "float32"), "Minimum.*999"),
    "quotient": (lambda x: x * tf.cast(count(x) // 999, "float32"), "FloorDiv.*999"),
    "branch": (lambda x: tf.cond(count(x) == 7, lambda: x, lambda: -x), "Equal.*== 7"),
    "root": (lambda x: x / tf.sqrt(tf.cast(count(x), "float32")), "Sqrt.*tf.sqrt"),
    "squeeze": (lambda x: tf.squeeze(x), "Squeeze.*tf.squeeze"),
    "fixed index": (lambda x: tf.gather(x, [5]), "GatherV2.*tf.gather"),
    "stride": (lambda x: x[::2], "no product of the open"),
}


@pytest.mark.parametrize("name", some(THRESHOLDS, "long slice", "minimum", "fixed index"))
def test_a_body_that_treats_some_lengths_apart_is_refused(name):
    body, words = THRESHOLDS[name]
    with pytest.raises(cg.FusionError, match=f"(?s)cannot be fused.*{words}"):
        exported(body, "b, 3")


def test_vmap_opens_the_batch_of_any_body():
    body, rows = lambda x: tf.cumsum(x[::2]) * x[1], jax.export.symbolic_shape("b, 5")
    program = jax.export.export(jax.jit(jax.vmap(fuse(body))))
    call, (x,) = program(jax.ShapeDtypeStruct(rows, "float32")).call, sampled([(2, 5)])
    assert_alike([call(x)], [tf.map_fn(body, x)])
