"""TensorFlow's operations and Keras's layers, each with the shapes of its arguments."""

import jax
import keras
import numpy as np
import tensorflow as tf
from keras import layers

import crossgrad as cg

M, SQUARE, IMAGE, VOLUME, SERIES = (3, 4), (2, 3, 3), (2, 6, 5, 4), (1, 4, 5, 4, 2), (2, 5, 3)
ROWS = np.array([2, 0, 2, 1], "int32")
PLACES = np.array([[2, 1], [0, 3], [1, 1]], "int32")
INDEX, SEED = np.array(-2, "int32"), np.array([-7, 11], "int32")


def named(space, names, *arguments, through=lambda x: x):
    """The functions of one module, whose first argument goes `through` another."""
    return {
        name: (lambda x, *rest, name=name: getattr(space, name)(through(x), *rest), *arguments)
        for name in names.split()
    }


def positive(x):
    return tf.sigmoid(x) * 0.9 + 0.05


def definite(x):
    return tf.matmul(x, x, adjoint_b=True) + tf.eye(x.shape[-1], dtype=x.dtype)


def parts(z):
    return tf.math.real(z), tf.math.imag(z)


def whole(x):
    return tf.cast(x * 20, tf.int32)


def through(dtype, function):
    return lambda *arrays: tf.cast(function(*(tf.cast(x, dtype) for x in arrays)), tf.float32)


def rebuilt_from_svd(x):
    values, left, right = tf.linalg.svd(x)
    return values, tf.matmul(left * values[..., None, :] ** 2, right, adjoint_b=True)


def rebuilt_from_eigh(x):
    values, vectors = tf.linalg.eigh(definite(x))
    return values, tf.matmul(vectors / values[..., None, :], vectors, adjoint_b=True)


def batch_norm(is_training):
    def normalize(x, scale, offset):
        moments = (None, None) if is_training else (tf.stop_gradient(offset), tf.ones(4) * 2)
        return tf.compat.v1.nn.fused_batch_norm(
            x, scale, offset, *moments, is_training=is_training
        )[0]

    return normalize, IMAGE, (4,), (4,)


def drawn(draw, *arguments, **options):
    return lambda x, seed: x * tf.cast(draw([3, 4], seed, *arguments, **options), x.dtype), M, SEED


def resized(method):
    return lambda x: tf.image.resize(x, (9, 4), method), IMAGE


def written_in_a_loop(x):
    step = lambda n, rows: (n + 1, rows.write(n, tf.sin(x[n]) * x[n - 1]))
    return tf.while_loop(lambda n, _: n < 3, step, (0, tf.TensorArray(x.dtype, 3)))[1].stack()


OPERATIONS = {
    **named(tf.math, "abs negative sign floor ceil round rint square exp expm1 sin cos tan", M),
    **named(tf.math, "sinh cosh tanh asinh atan sigmoid log_sigmoid softplus erf erfc", M),
    **named(tf.math, "log log1p sqrt rsqrt reciprocal asin acos atanh", M, through=positive),
    **named(tf.math, "lgamma erfinv ndtri", M, through=positive),
    **named(tf.math, "bessel_i0e bessel_i1e l2_normalize zero_fraction", M),
    **named(
        tf.nn, "relu relu6 elu selu gelu silu leaky_relu softsign softmax log_softmax l2_loss", M
    ),
    **named(tf.math, "add subtract multiply divide maximum minimum atan2 floormod", M, (4,)),
    **named(tf.math, "squared_difference divide_no_nan multiply_no_nan less equal", M, (3, 1)),
    **named(tf.math, "pow", M, M, through=positive),
    "xlogy": (lambda x, y: tf.math.xlogy(x, positive(y)), M, M),
    "acosh": (lambda x: tf.acosh(x * x + 1.5), M),
    "igamma": (lambda x: tf.math.igamma(2.5, positive(x)), M),
    "clip_by_value": (lambda x: tf.clip_by_value(x, -0.5, 0.3), M),
    "clip_by_norm": (lambda x: tf.clip_by_norm(x, 1.0), M),
    "where": (lambda x, y: tf.where((x > 0) ^ (y < 0), x * y, y), M, (4,)),
    "integers": (lambda x: (whole(x) // 7, whole(x) % -3, whole(x) ** 2, abs(whole(x))), M),
    "bitwise": (lambda x: tf.bitwise.right_shift(~whole(x) ^ 5, 2) & 77, M),
    "bitcast": (lambda x: tf.bitcast(x, tf.uint8), M),
    "bfloat16": (through(tf.bfloat16, lambda x: x * tf.constant([1, 2, 4, 0.5], x.dtype)), M),
    "float16": (through(tf.float16, lambda x: tf.reduce_max(x, 1)), M),
    "float64": (through(tf.float64, lambda x: (x + 1e8) - 1e8), M),
    "complex": (lambda x, y: parts(tf.exp(tf.complex(x, y)) * [1j, 2, 3 - 1j, 4]), M, M),
    "angle": (lambda x, y: (tf.math.angle(z := tf.complex(x, y)), tf.abs(z)), M, M),
    **named(tf.math, "reduce_sum reduce_mean reduce_prod reduce_max reduce_min", M),
    **named(tf.math, "reduce_logsumexp reduce_std reduce_variance reduce_euclidean_norm", M),
    **named(tf.math, "argmax argmin cumsum cumprod cumulative_logsumexp count_nonzero", M),
    "reduce_all": (lambda x: (tf.reduce_all(x > -1, 0), tf.reduce_any(x > 1, 1)), M),
    "cumsum backwards": (lambda x: tf.cumsum(x, 1, exclusive=True, reverse=True), M),
    "moments": (lambda x: tf.nn.moments(x, [0, 2]), IMAGE),
    "top_k": (lambda x: tuple(tf.math.top_k(x, 2)), M),
    "sort": (lambda x: (tf.sort(x, 0), tf.argsort(x, direction="DESCENDING")), M),
    "searchsorted": (lambda x, y: tf.searchsorted(tf.sort(x), y), M, M),
    **named(tf, "transpose norm zeros_like stop_gradient unstack", M),
    "reshape": (lambda x: tf.squeeze(tf.reshape(x, [tf.shape(x)[1], 1, -1]), 1), M),
    "concat": (lambda x, y: (tf.concat([x, y], 1), tf.stack([x, y], -1)), M, M),
    "split": (lambda x: tf.split(x, [1, 3], 1), M),
    "tile": (lambda x: tf.tile(x, [2, 3]), M),
    "repeat": (lambda x: tf.repeat(x, [2, 0, 1], 0), M),
    "broadcast_to": (lambda x: tf.broadcast_to(x, [2, 3, 4]), (3, 1)),
    "reverse": (lambda x: tf.reverse(x, [1]), M),
    "roll": (lambda x, n: tf.roll(x, n, 1), M, INDEX),
    "pad": (lambda x: tf.pad(x, [[1, 0], [2, 1]], constant_values=3), M),
    "mirror_pad": (lambda x: tf.pad(x, [[1, 0], [2, 1]], "REFLECT"), M),
    "strided_slice": (lambda x: x[1, ::-2, None, ..., 1:3], IMAGE),
    "index": (lambda x, n: (x[n], x[..., n, 1:3], x[:, None, n + 1]), IMAGE, INDEX),
    "slice": (lambda x, n: tf.slice(x, [1, -n], [2, 2]), M, INDEX),
    "gather": (lambda x, at: tf.gather(x, at, axis=1), M, ROWS),
    "batched gather": (lambda x, at: tf.gather(x, at, batch_dims=1), M, PLACES),
    "gather_nd": (tf.gather_nd, M, PLACES),
    "embedding_lookup": (tf.nn.embedding_lookup, M, ROWS),
    "fixed mask": (lambda x: tf.boolean_mask(x, [True, False, True]), M),
    "one_hot": (lambda x, at: tf.one_hot(at - 1, 3) @ x, M, ROWS),
    "scatter_nd": (lambda x, at: tf.scatter_nd(at[:, None], x, [3, 2]), (4, 2), ROWS),
    **named(tf, "tensor_scatter_nd_update tensor_scatter_nd_add", M, PLACES, (3,)),
    **named(tf, "tensor_scatter_nd_sub tensor_scatter_nd_max", M, PLACES, (3,)),
    "unsorted_segment_sum": (
        lambda x, at: tf.math.unsorted_segment_sum(x, at - 1, 3),
        (4, 2),
        ROWS,
    ),
    "unsorted_segment_max": (lambda x, at: tf.math.unsorted_segment_max(x, at, 3), (4, 2), ROWS),
    "segment_mean": (lambda x: tf.math.segment_mean(x, [0, 0, 2]), M),
    "dynamic_stitch": (lambda x, y: tf.dynamic_stitch([[0, 2, 4], [5, 1, 3]], [x, y]), M, M),
    "reverse_sequence": (lambda x, n: tf.reverse_sequence(x, n, 1, 0), (4, 3), ROWS),
    "sequence_mask": (lambda n: tf.sequence_mask(n, 3), ROWS),
    "depth_to_space": (lambda x: tf.nn.depth_to_space(x, 2), IMAGE),
    "matmul": (lambda x, y: tf.matmul(x, y, transpose_a=True), M, (3, 2)),
    "batched matmul": (tf.matmul, SQUARE, M),
    "einsum": (lambda x, y: tf.einsum("bij,bkj->kib", x, y), SQUARE, SERIES),
    "tensordot": (lambda x, y: tf.tensordot(x, y, [[0, 2], [0, 1]]), SERIES, SQUARE),
    "cross": (tf.linalg.cross, SQUARE, SQUARE),
    **named(tf.linalg, "diag diag_part trace det pinv", SQUARE),
    **named(tf.linalg, "cholesky inv logdet eigvalsh", SQUARE, through=definite),
    **named(tf.linalg, "solve triangular_solve", SQUARE, SQUARE, through=definite),
    "slogdet": (lambda x: tuple(tf.linalg.slogdet(x)), SQUARE),
    "band_part": (lambda x: tf.linalg.band_part(x, 1, 0), M),
    "set_diag": (tf.linalg.set_diag, M, (3,)),
    "lu": (lambda x: tuple(tf.linalg.lu(tf.stop_gradient(x))), SQUARE),
    "singular values": (lambda x: tf.linalg.svd(x, compute_uv=False), M),
    "expm": (lambda x: tf.linalg.expm(tf.stop_gradient(3 * x)), SQUARE),
    "qr": (lambda x: tuple(tf.linalg.qr(x)), (4, 3)),
    "svd": (rebuilt_from_svd, (4, 3)),
    "eigh": (rebuilt_from_eigh, SQUARE),
    "fft": (lambda x, y: parts(tf.signal.ifft(tf.signal.fft2d(tf.complex(x, y)))), M, M),
    "rfft": (lambda x: tf.signal.irfft(tf.signal.rfft(x) ** 2), M),
    "dct": (tf.signal.dct, M),
    "stft": (lambda x: parts(tf.signal.stft(x, 8, 4)), (2, 24)),
    "conv1d": (lambda x, k: tf.nn.conv1d(x, k, 2, "SAME"), SERIES, (2, 3, 4)),
    "conv2d": (lambda x, k: tf.nn.conv2d(x, k, (2, 1), "SAME"), IMAGE, (3, 2, 4, 3)),
    "conv3d": (lambda x, k: tf.nn.conv3d(x, k, [1] * 5, "VALID"), VOLUME, (2, 3, 2, 2, 3)),
    "atrous_conv2d": (lambda x, k: tf.nn.atrous_conv2d(x, k, 2, "SAME"), IMAGE, (3, 2, 4, 3)),
    "max_pool": (lambda x: tf.nn.max_pool2d(x, 3, 2, "SAME"), IMAGE),
    "avg_pool": (lambda x: tf.nn.avg_pool2d(x, (3, 2), 2, "SAME"), IMAGE),
    "max_pool3d": (lambda x: tf.nn.max_pool3d(x, 2, 1, "VALID"), VOLUME),
    "local_response_normalization": (tf.nn.local_response_normalization, IMAGE),
    "bias_add": (tf.nn.bias_add, IMAGE, (4,)),
    "fused_batch_norm": batch_norm(True),
    "frozen batch_norm": batch_norm(False),
    "bilinear": resized("bilinear"),
    "nearest": resized("nearest"),
    "rgb_to_grayscale": (tf.image.rgb_to_grayscale, SERIES),
    "cross entropy": (
        lambda x, y: tf.nn.softmax_cross_entropy_with_logits(tf.nn.softmax(y), x),
        M,
        M,
    ),
    "sparse cross entropy": (tf.nn.sparse_softmax_cross_entropy_with_logits, ROWS, (4, 3)),
    "sigmoid cross entropy": (tf.nn.sigmoid_cross_entropy_with_logits, M, M),
    "stateless_uniform": drawn(tf.random.stateless_uniform),
    "stateless float64": drawn(tf.random.stateless_uniform, dtype=tf.float64),
    "stateless_normal": drawn(tf.random.stateless_normal),
    "stateless integers": drawn(tf.random.stateless_uniform, -5, 90, tf.int32),
    "compiled draw": drawn(tf.function(tf.random.stateless_truncated_normal, jit_compile=True)),
    "cond": (lambda x: tf.cond(x[0, 0] > 0, lambda: tf.sin(x) * x, lambda: x[::-1] ** 2), M),
    "switch_case": (lambda x, n: tf.switch_case(n, [lambda: x, lambda: tf.exp(x)]), M, INDEX),
    "TensorArray": (written_in_a_loop, M),
    "scan": (lambda x: tf.scan(lambda a, b: tf.sin(a) * b, x), M),
    "map_fn": (lambda x: tf.map_fn(tf.nn.softmax, x), M),
    "vectorized_map": (lambda x: tf.vectorized_map(lambda y: y * tf.reduce_sum(y), x), M),
}

LAYERS = {
    "Dense": (lambda: layers.Dense(5, "gelu"), SERIES),
    "EinsumDense": (lambda: layers.EinsumDense("abc,cde->abde", (5, 2, 3), bias_axes="e"), SERIES),
    "Embedding": (lambda: layers.Embedding(3, 5), ROWS),
    "Conv1D": (lambda: layers.Conv1D(4, 2, padding="causal", dilation_rate=2), SERIES),
    "Conv2D": (lambda: layers.Conv2D(4, 3, 2, "same"), IMAGE),
    "Conv2DTranspose": (lambda: layers.Conv2DTranspose(3, 3, 2), IMAGE),
    "DepthwiseConv2D": (lambda: layers.DepthwiseConv2D(3, depth_multiplier=2), IMAGE),
    "SeparableConv1D": (lambda: layers.SeparableConv1D(4, 2), SERIES),
    "MaxPooling1D": (layers.MaxPooling1D, SERIES),
    "GlobalAveragePooling2D": (layers.GlobalAveragePooling2D, IMAGE),
    "UpSampling2D": (layers.UpSampling2D, IMAGE),
    "BatchNormalization": (layers.BatchNormalization, IMAGE),
    "LayerNormalization": (layers.LayerNormalization, SERIES),
    "GroupNormalization": (lambda: layers.GroupNormalization(2), IMAGE),
    "PReLU": (layers.PReLU, SERIES),
    "Dropout": (lambda: layers.Dropout(0.4), IMAGE),
    "GaussianNoise": (lambda: layers.GaussianNoise(0.5), SERIES),
    "SimpleRNN": (lambda: layers.SimpleRNN(4, return_sequences=True), SERIES),
    "GRU": (lambda: layers.GRU(4, dropout=0.25), SERIES),
    "LSTM": (lambda: layers.Bidirectional(layers.LSTM(2, return_sequences=True)), SERIES),
    "MultiHeadAttention": (lambda: layers.MultiHeadAttention(2, 4, dropout=0.25), SERIES, SERIES),
}


def sampled(arguments, seed=0):
    random = np.random.default_rng(seed)
    made = (random.standard_normal(x).astype("f4") if type(x) is tuple else x for x in arguments)
    return list(made)


def in_tensorflow(function, arrays, weights=()):
    """The results, a cotangent for each that takes one, and the gradients."""
    tensors = [tf.constant(x) for x in arrays]
    sources = [x for x in tensors if x.dtype.is_floating] + [w.value for w in weights]
    with tf.GradientTape() as tape:
        tape.watch(sources)
        results = tf.nest.flatten(function(*tensors))
        floats = [tf.identity(y) for y in results if y.dtype.is_floating]
    cotangents = sampled([tuple(y.shape) for y in floats], 1)
    if not (floats and sources):
        return results, cotangents, [np.zeros(x.shape) for x in sources]
    slopes = tape.gradient(floats, sources, list(map(tf.constant, cotangents)), "zero")
    return results, cotangents, list(map(tf.convert_to_tensor, slopes))


def in_jax(function, arrays, cotangents):
    def both(arrays):
        def floats(*moving):
            given = iter(moving)
            results = function(*(next(given) if x.dtype.kind == "f" else x for x in arrays))
            results = jax.tree.leaves(results)
            return [y for y in results if y.dtype.kind == "f"], results

        _, pull, results = jax.vjp(
            floats, *(x for x in arrays if x.dtype.kind == "f"), has_aux=True
        )
        return [*results, *pull(cotangents)]

    return jax.jit(both)(arrays)


def assert_alike(found, expected):
    expected = list(map(np.asarray, expected))
    scale = (
        max(np.abs(x).max(initial=0) for x in expected if x.dtype.kind == "f")
        if any(x.dtype.kind == "f" for x in expected)
        else 0
    )
    for x, y in zip(found, expected, strict=True):
        assert x.shape == y.shape
        limit = 2e-5 * np.abs(y).max(initial=0) + 1e-6 * scale if y.dtype.kind == "f" else 0
        np.testing.assert_allclose(np.asarray(x), y, rtol=0, atol=limit, equal_nan=False)


def compare_operation(name):
    function, *arguments = OPERATIONS[name]
    arrays = sampled(arguments)
    results, cotangents, slopes = in_tensorflow(function, arrays)
    fused = cg.wrap("jax", "tf", route="fused")(function)
    assert_alike(in_jax(fused, arrays, cotangents), results + slopes)


def compare_model(model, arrays):
    """In training: the result, each gradient and the next state."""
    model(*arrays)
    net = cg.wrap_module(model, "jax", route="fused")
    trained, others = model.trainable_variables, {v.path: v for v in model.variables}
    results, cotangents, slopes = in_tensorflow(
        lambda *x: model(*x, training=True), arrays, trained
    )
    paths = [variable.path for variable in trained]

    def apply(*flat):
        params = dict(zip(paths, flat[len(arrays) :]))
        return net.apply(params, net.state, *flat[: len(arrays)], training=True)

    flat = arrays + [net.params[path] for path in paths]
    assert_alike(in_jax(lambda *x: apply(*x)[0], flat, cotangents), results + slopes)
    state = jax.jit(apply)(*flat)[1]
    assert_alike(list(state.values()), [others[path].numpy() for path in state])


def compare_layer(name):
    build, *arguments = LAYERS[name]
    keras.utils.set_random_seed(0)
    compare_model(build(), sampled(arguments))
