"""A wrapped call composes with JAX's transforms as native code does."""

import functools

import pytest
from bodies import W, X, dropout, native_curve, wrap, wrapped_curve
from cells import FIRST_ORDER, cells, directions, from_source, to_target

from support import JAX, PAIRS, TORCH, assert_close, ramp

SECTION = "JAX as source"
FROM_JAX = from_source(JAX)


def loss(fn):
    return lambda x, w: (fn(x, w) * w).sum()


def rows(x):
    return x * ramp(4, 1)


def linearize(jax, fn, x, w):
    out, push = jax.linearize(fn, x, w)
    return out, push(w, x), push(x, w), jax.linear_transpose(push, x, w)(w)


def scan(jax, fn, x, w):
    def total(x, w):
        last, steps = jax.lax.scan(lambda x, w: (fn(x, w),) * 2, x, rows(w))
        return (last * w).sum() + steps.sum()

    return jax.value_and_grad(total, (0, 1))(x, w)


def while_loop(jax, fn, x, w):
    step = lambda state: (state[0] + 1, fn(state[1], w))
    run = lambda x: jax.lax.while_loop(lambda state: state[0] < 2, step, (0, x))[1]
    return jax.jvp(run, (x,), (w,))


def cond(jax, fn, x, w):
    branch = lambda x, w: jax.lax.cond(x[0] > 0, fn, lambda x, w: x * w, x, w)
    return [jax.value_and_grad(loss(branch))(x, w) for x in (x, -x)]


def vmap_of_cond(jax, fn, x, w):
    branch = lambda x, w: jax.lax.cond(x[0] > 0.15, fn, lambda x, w: x * w, x, w)
    return jax.vmap(jax.grad(loss(branch)), (0, None))(rows(x), w)


def grad_of_vmap(jax, fn, x, w):
    batched = jax.vmap(fn, (1, None))
    return jax.value_and_grad(loss(batched), (0, 1))(rows(x).T, w)


def nested_vmap(jax, fn, x, w):
    return jax.vmap(jax.vmap(fn, (0, None)), (None, 0), 1)(rows(x), rows(w)[:2])


TRANSFORMS = {
    "`grad`": lambda jax, fn, x, w: jax.value_and_grad(loss(fn), (0, 1))(x, w),
    "`jvp`": lambda jax, fn, x, w: jax.jvp(fn, (x, w), (w, x)),
    "`linearize`, `linear_transpose`": linearize,
    "`vmap`, nested": nested_vmap,
    "`grad` of `vmap`": grad_of_vmap,
    "`vmap` of `grad`": lambda jax, fn, x, w: jax.vmap(jax.grad(loss(fn), 1), (0, None))(
        rows(x), w
    ),
    "`jacrev`": lambda jax, fn, x, w: jax.jacrev(fn, (0, 1))(x, w),
    "`jacfwd`": lambda jax, fn, x, w: jax.jacfwd(fn, (0, 1))(x, w),
    "`checkpoint`": lambda jax, fn, x, w: jax.grad(loss(jax.checkpoint(fn)), (0, 1))(x, w),
}

# JAX compiles these with or without `jit`.
STAGED = {
    "`grad` and `jvp` of `jit`": lambda jax, fn, x, w: [
        jax.grad(loss(jax.jit(fn)))(x, w),
        jax.jvp(jax.jit(fn), (x, w), (w, x)),
    ],
    "`scan`": scan,
    "`while_loop`": while_loop,
    "`cond`": cond,
    "`vmap` of `cond`": vmap_of_cond,
}


def hessian(jax, fn, x, w):
    return jax.hessian(loss(fn))(x, w)


def apply(transform, fn, jit):
    run = functools.partial(transform, JAX.module, fn)
    return (JAX.compile(run) if jit else run)(JAX.array(X), JAX.array(W))


@functools.cache
def native(transform):
    return apply(transform, native_curve(JAX), jit=True)


@cells(
    SECTION, "{transform}", FROM_JAX, transform=TRANSFORMS, how=["eager", "jit"], fused="on request"
)
def test_transforms(source, target, transform, how):
    assert_close(apply(transform, wrapped_curve(source, target), how == "jit"), native(transform))


@cells(SECTION, "{transform}", FROM_JAX, transform=STAGED, fused="on request")
def test_transforms_that_stage(source, target, transform):
    assert_close(apply(transform, wrapped_curve(source, target), jit=False), native(transform))


@cells(SECTION, "`hessian`", FROM_JAX, how=["eager", "jit"], limits=FIRST_ORDER, fused="on request")
def test_hessian(source, target, how):
    assert_close(apply(hessian, wrapped_curve(source, target), how == "jit"), native(hessian))


@directions(FROM_JAX, fused="on request")
def test_an_empty_batch(source, target):
    batched = JAX.module.vmap(wrapped_curve(source, target), (0, None))
    assert_close(batched(JAX.array(ramp(0, 3)), JAX.array(W)), ramp(0, 3))


@directions(from_source(JAX, pairs=PAIRS))
def test_a_body_that_cannot_be_vectorised_is_looped(source, target):
    def branching(x):
        assert tuple(x.shape) == (3,)
        return x * x if target.numpy(target.stop_gradient(x))[0] > 0.15 else -x

    wrapped, batch = wrap(source, target)(branching), JAX.array(rows(X))
    native = lambda x: JAX.where(x[0] > 0.15, x * x, -x)
    vmap = JAX.module.vmap
    expected = JAX.derivative("reverse", vmap(native), batch)
    assert_close(JAX.derivative("reverse", vmap(wrapped), batch), expected)


@directions(from_source(JAX, pairs=to_target(TORCH)))
def test_a_batch_is_one_run_of_a_target_that_can_vectorise(source, target):
    runs = []
    batched = JAX.module.vmap(wrap(source, target)(lambda x: runs.append(x.shape) or x * x))
    batched(JAX.array(ramp(256, 3)))
    runs.clear()
    assert_close(batched(JAX.array(ramp(256, 3))), ramp(256, 3) ** 2)
    assert runs == [(3,)]


@directions(from_source(JAX, pairs=to_target(TORCH)))
def test_a_body_that_adds_in_place_under_jit(source, target):
    wrapped, x = wrap(source, target)(lambda x: x.add_(10)), JAX.array(X)
    step = JAX.compile(lambda x: (wrapped(x), 2 * x))
    for _ in range(3):
        assert_close([wrapped(x), step(x), x], [X + 10, (X + 10, 2 * X), X])


@directions(FROM_JAX)
def test_residuals_outlive_donated_buffers(source, target):
    wrapped = wrapped_curve(source, target)

    def gradient(fn):
        forward = JAX.compile(lambda x, w: JAX.vjp(fn, 2 * x, w), donate_argnums=0)
        _, pullback = forward(JAX.array(X), JAX.array(W))
        forward(JAX.array(W), JAX.array(X))
        return pullback(JAX.array(W))

    assert_close(gradient(wrapped), gradient(native_curve(JAX)))


def mapped_by_scan(jax, fn):
    return lambda rows: jax.lax.map(fn, rows)


def mapped_by_vmap(jax, fn):
    return jax.vmap(fn)


def rematerialised(jax, fn):
    return jax.checkpoint(lambda rows: jax.numpy.stack([fn(row) * row for row in rows]) / rows)


@directions(from_source(JAX, pairs=PAIRS))
@pytest.mark.parametrize("transform", [mapped_by_scan, rematerialised, mapped_by_vmap])
def test_each_rows_gradient_uses_that_rows_mask(source, target, transform):
    noisy = wrap(source, target)(lambda x: dropout(target, x))
    fn = transform(JAX.module, noisy)
    ones = JAX.array(ramp(2, 64, start=1, step=0))
    out, (gradient,) = JAX.derivative("reverse", JAX.compile(fn), ones)
    assert_close(gradient, out * JAX.seeds(out))
    assert out[0].tolist() != out[1].tolist()


@directions(from_source(JAX, pairs=PAIRS), fused="on request")
def test_batches_of_trees_with_integers_and_constants(source, target):
    def body(f, tree, w):
        return f.take(tree["x"], tree["at"]), tree["at"] + tree["at"], w * w, f.array([7])

    def step(fn, x, w):
        at = JAX.array([[2, 0], [1, 1], [0, 2], [2, 2]], "int32")
        batched = lambda x, w: JAX.module.vmap(fn, (0, None))({"x": x, "at": at}, w)
        total = lambda x, w: sum((out * out).sum() for out in batched(x, w))
        return batched(x, w), JAX.module.grad(total, (0, 1))(x, w)

    x, w = JAX.array(rows(X)), JAX.array(W)
    wrapped = wrap(source, target)(functools.partial(body, target))
    assert_close(step(wrapped, x, w), step(functools.partial(body, JAX), x, w))


@directions(from_source(JAX, pairs=PAIRS), fused="on request")
def test_python_numbers_are_differentiated(source, target):
    import jax

    cube = wrap(source, target)(lambda x: x * x * x)
    assert jax.grad(cube)(2.0) == jax.vjp(cube, 2.0)[1](1.0)[0] == 12
    assert jax.jvp(cube, (2.0,), (1.0,)) == (8, 12)
    assert_close(jax.vmap(lambda x: jax.jvp(cube, (x,), (1.0,))[1])(JAX.array(X)), 3 * X * X)
