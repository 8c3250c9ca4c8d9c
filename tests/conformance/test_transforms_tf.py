"""A wrapped call composes with TensorFlow's graphs and transforms as native code does."""

import functools

import numpy as np
from bodies import W, X, native_curve, scaling_rules, wrap, wrapped_curve
from cells import XLA, cells, from_source

from support import MODES, TF, assert_close, ramp

SECTION = "TensorFlow as source"
FROM_TF = from_source(TF)
COMPILERS = {"`tf.function`": TF.compile, "`jit_compile=True`": XLA.compile}
EVERYWHERE = {"eager": lambda fn: fn, **COMPILERS}


@cells(
    SECTION, "{compiler}, both modes", FROM_TF, compiler=COMPILERS, mode=MODES, fused="on request"
)
def test_derivatives_inside_and_outside_the_function(source, target, compiler, mode):
    wrapped, primals = wrapped_curve(source, target), (TF.array(X), TF.array(W))
    expected = TF.derivative(mode, native_curve(TF), *primals)
    by_keyword = lambda x, w: wrapped(w=w, x=x)
    assert_close(TF.derivative(mode, compiler(by_keyword), *primals), expected)

    seeds = TF.seeds(primals)

    def inside(*primals):
        if mode == "forward":
            return TF.jvp(by_keyword, primals, seeds)
        out, pullback = TF.vjp(by_keyword, *primals)
        return out, pullback(seeds[0])

    assert_close(compiler(inside)(*primals), expected)


def jacobian(tf, fn, x, w):
    with tf.GradientTape() as tape:
        tape.watch([x, w])
        out = fn(x, w)
    return tape.jacobian(out, [x, w])


def vectorized_map(tf, fn, x, w):
    batched = lambda rows, w: tf.vectorized_map(lambda x: fn(x, w), rows)
    out, pullback = TF.vjp(batched, x * ramp(4, 1), w)
    return out, pullback(tf.constant(ramp(4, 3)))


def control_flow(tf, fn, x, w):
    def step(count, x):
        return count + 1, tf.cond(count > 0, lambda: fn(x, w), lambda: x * w)

    run = lambda x: tf.while_loop(lambda count, _: count < 3, step, (0, x), maximum_iterations=3)[1]
    out, pullback = TF.vjp(run, x)
    return out, pullback(w)


TRANSFORMS = {
    "`tape.jacobian`": jacobian,
    "`vectorized_map`": vectorized_map,
    "`while_loop`, `cond`": control_flow,
}


@functools.cache
def native(transform):
    return transform(TF.module, native_curve(TF), TF.array(X), TF.array(W))


@cells(
    SECTION, "{transform}", FROM_TF, transform=TRANSFORMS, compiler=EVERYWHERE, fused="on request"
)
def test_transforms(source, target, transform, compiler):
    wrapped = wrapped_curve(source, target)
    run = compiler(lambda x, w: transform(TF.module, wrapped, x, w))
    assert_close(run(TF.array(X), TF.array(W)), native(transform))


@cells(SECTION, "Unknown batch dimensions", FROM_TF, compiler=COMPILERS, fused="on request")
def test_static_shapes_survive(source, target, compiler):
    wrapped = wrapped_curve(source, target)

    def step(x):
        out, pullback = TF.vjp(wrapped, x, x + 1)
        assert (out.shape.as_list(), out.dtype) == ([None, 3], x.dtype)
        return out, pullback(x)

    compiled = compiler(step, input_signature=[TF.module.TensorSpec([None, 3])])
    for size in (4, 1):
        x = TF.array(ramp(size, 3))
        out, pullback = TF.vjp(native_curve(TF), x, x + 1)
        assert_close(compiled(x), (out, pullback(x)))


@cells(SECTION, "A body that returns nothing", FROM_TF, compiler=COMPILERS)
def test_a_body_that_returns_nothing_still_runs(source, target, compiler):
    seen = []
    log = wrap(source, target)(lambda x: seen.append(x + 0))
    step = compiler(lambda x: (log(x), 2 * x)[1])
    step(TF.array(X))
    seen.clear()
    assert_close(step(TF.array(W)), 2 * W)
    assert_close(seen, [W])


@cells(SECTION, "`tf.data` maps", FROM_TF, fused="on request")
def test_dataset_maps(source, target):
    batches = TF.module.data.Dataset.from_tensor_slices(ramp(5, 3)).batch(2)
    mapped = batches.map(wrap(source, target)(lambda x: 3 * x), num_parallel_calls=2)
    assert mapped.element_spec.shape.as_list() == [None, 3]
    assert_close(np.concatenate(list(mapped)), 3 * ramp(5, 3))


def fit(activation, jit_compile):
    keras = TF.module.keras
    start = keras.initializers.Constant(ramp(3, 2) / 4)
    dense = keras.layers.Dense(2, kernel_initializer=start)
    model = keras.Sequential([keras.Input((3,)), dense, keras.layers.Lambda(activation)])
    model.compile(keras.optimizers.SGD(0.01), "mse", jit_compile=jit_compile)
    model.fit(ramp(5, 3), ramp(5, 2), batch_size=2, shuffle=False, verbose=0)
    return model.get_weights()


@functools.cache
def native_fit():
    return fit(lambda x: 3 * x, jit_compile=False)


@cells(
    SECTION,
    "Keras `fit`, with a short last batch",
    FROM_TF,
    how=["graph", "xla"],
    fused="on request",
)
def test_keras_fit(source, target, how):
    triple = wrap(source, target, **scaling_rules(target, 3))(lambda x: 3 * x)
    assert_close(fit(triple, jit_compile=how == "xla"), native_fit())
