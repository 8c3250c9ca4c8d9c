"""A wrapped call composes with torch's compiler and transforms as native code does."""

import pytest
from bodies import W, X, dropout, native_curve, refused, wrap, wrapped_curve
from cells import FIRST_ORDER, cells, directions, from_source

from support import (
    DEVICE,
    DRJIT,
    PAIRS,
    PUBLIC_ONLY,
    RULE_TARGETS,
    TF,
    TORCH,
    assert_close,
    assert_same,
    ramp,
)

SECTION = "torch as source"
FROM_TORCH = from_source(TORCH)
pytestmark = pytest.mark.usefixtures("fresh_dynamo")


def loss(fn):
    return lambda x, w: (fn(x, w) * w).sum()


def rows(x):
    return x * x.new_tensor([[0.3], [0.5], [0.7], [0.9]])


def vmap_of_grad(func, fn, x, w):
    return func.vmap(func.grad(loss(fn), (0, 1)), (0, None))(rows(x), w)


def grad_of_vmap(func, fn, x, w):
    return func.grad(loss(func.vmap(fn, (1, None))), (0, 1))(rows(x).T, w)


def nested_vmap(func, fn, x, w):
    return func.vmap(func.vmap(fn, (0, None)), (None, 0), 1)(rows(x), rows(w)[:2])


FUNCTIONAL = {
    "`func.grad`": lambda func, fn, x, w: func.grad_and_value(loss(fn), (0, 1))(x, w),
    "`func.jvp`": lambda func, fn, x, w: func.jvp(fn, (x, w), (w, x)),
    "`func.vmap`, nested": nested_vmap,
    "`vmap` of `grad`": vmap_of_grad,
    "`grad` of `vmap`": grad_of_vmap,
    "`func.jacrev`": lambda func, fn, x, w: func.jacrev(fn, (0, 1))(x, w),
    "`func.jacfwd`": lambda func, fn, x, w: func.jacfwd(fn, (0, 1))(x, w),
}


def check(transform, fn, namespace):
    expected = transform(namespace, native_curve(TORCH), TORCH.array(X), TORCH.array(W))
    assert_close(transform(namespace, fn, TORCH.array(X), TORCH.array(W)), expected)


@cells(SECTION, "{transform}", FROM_TORCH, transform=FUNCTIONAL, fused="on request")
def test_functional_transforms(source, target, transform):
    check(transform, wrapped_curve(source, target), TORCH.module.func)


@cells(SECTION, "`func.hessian`", FROM_TORCH, limits=FIRST_ORDER, fused="on request")
def test_hessian(source, target):
    hessian = lambda func, fn, x, w: func.hessian(loss(fn))(x, w)
    check(hessian, wrapped_curve(source, target), TORCH.module.func)


@cells(
    SECTION,
    "`create_graph=True`, then `backward`",
    FROM_TORCH,
    limits=FIRST_ORDER,
    fused="on request",
)
def test_a_gradient_penalty(source, target):
    def penalty(torch, fn, x, w):
        out = fn(x.requires_grad_(), w.requires_grad_())
        (gradient,) = torch.autograd.grad((out * out).sum(), x, create_graph=True)
        (gradient * gradient).sum().backward()
        return x.grad, w.grad

    check(penalty, wrapped_curve(source, target), TORCH.module)


def checkpointed(torch, fn, x, w):
    from torch.utils.checkpoint import checkpoint

    for reentrant in (False, True):
        twice = lambda x, w: fn(fn(x, w).sin(), w)
        checkpoint(twice, x.requires_grad_(), w, use_reentrant=reentrant).backward(w)
    return x.grad


def batched_gradients(torch, fn, x, w):
    jacobian = torch.autograd.functional.jacobian
    modes = "reverse-mode", "forward-mode"
    return [jacobian(fn, (x, w), vectorize=True, strategy=mode) for mode in modes]


def jvp_by_two_vjps(torch, fn, x, w):
    return torch.autograd.functional.jvp(fn, (x, w), (w, x))


def inference_mode(torch, fn, x, w):
    with torch.inference_mode():
        out = fn(fn(x.requires_grad_(), w * 1), w)
    assert not out.requires_grad
    return out, fn(out, w)


AUTOGRAD = {
    "Activation checkpointing": checkpointed,
    "`is_grads_batched=True`, `vectorize=True`": batched_gradients,
    "`autograd.functional.jvp`": jvp_by_two_vjps,
    "`inference_mode`": inference_mode,
}


@cells(SECTION, "{transform}", FROM_TORCH, transform=AUTOGRAD, fused="on request")
def test_autograd_features(source, target, transform):
    if PUBLIC_ONLY and transform is jvp_by_two_vjps and target in (DRJIT, *RULE_TARGETS):
        with refused(NotImplementedError, "private entry points", "Use torch.func.jvp"):
            check(transform, wrapped_curve(source, target), TORCH.module)
        return
    check(transform, wrapped_curve(source, target), TORCH.module)


@cells(SECTION, "Autocast", from_source(TORCH, pairs=PAIRS), fused="on request")
def test_autocast(source, target):
    def step(square):
        matrix = TORCH.array(ramp(3, 3)).requires_grad_()
        with TORCH.module.autocast(DEVICE, TORCH.module.float16):
            out = square(matrix @ matrix)
        out.backward(TORCH.seeds(out))
        return out, matrix.grad

    assert_same(step(wrap(source, target)(lambda x: x + x)), step(lambda x: x + x))


def check_compiled(fn, sizes, **options):
    model = lambda fn: lambda x, w: fn(fn(x.cos(), w), x) * w
    compiled = TORCH.compile(model(fn), **options)
    for size in sizes:
        primals = TORCH.array(ramp(size, 3) / size), TORCH.array(ramp(size, 3, step=-0.1))
        expected = TORCH.derivative("reverse", model(native_curve(TORCH)), *primals)
        leaves = [primal.requires_grad_() for primal in primals]
        out = compiled(*leaves)
        assert_close([out, TORCH.module.autograd.grad(out, leaves, TORCH.seeds(out))], expected)


@cells(SECTION, "`torch.compile(fullgraph=True)`, dynamic shapes", FROM_TORCH, fused="on request")
def test_dynamic_shapes(source, target):
    check_compiled(wrapped_curve(source, target), [2, 4, 5], dynamic=True)


@cells(SECTION, "`torch.compile(fullgraph=True)`, Inductor", FROM_TORCH, fused="on request")
def test_inductor(source, target):
    check_compiled(wrapped_curve(source, target), [2, 2], backend="inductor")


@directions(FROM_TORCH, fused="on request")
def test_compiled_calls_without_gradients(source, target):
    wrapped = wrapped_curve(source, target)
    compiled = TORCH.compile(lambda x, w: wrapped(w=w, x=x) + 1)
    with TORCH.module.no_grad():
        check(lambda _, fn, x, w: fn(x, w), lambda x, w: compiled(x, w) - 1, None)


COMPILED = {name: FUNCTIONAL[name] for name in ("`func.grad`", "`func.jvp`", "`vmap` of `grad`")}


@cells(
    SECTION,
    "`torch.func` inside `torch.compile`",
    FROM_TORCH,
    transform=COMPILED,
    fused="on request",
)
def test_transforms_inside_compiled_code(source, target, transform):
    wrapped, func = wrapped_curve(source, target), TORCH.module.func
    compiled = TORCH.compile(lambda x, w: transform(func, wrapped, x, w))
    x, w = TORCH.array(X), TORCH.array(W)
    assert_close(compiled(x, w), transform(func, native_curve(TORCH), x, w))


@directions(from_source(TORCH, pairs=PAIRS))
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_uses_the_first_runs_mask(source, target, reentrant):
    from torch.utils.checkpoint import checkpoint

    if target is TF:
        # Without a global seed, TF's draws come from kernel state that nothing can replay.
        TF.module.random.set_seed(0)
    noisy = wrap(source, target)(lambda x: dropout(target, x))
    x = TORCH.array(ramp(64, start=1, step=0)).requires_grad_()
    out = checkpoint(lambda x: noisy(x) * x, x, use_reentrant=reentrant)
    if PUBLIC_ONLY and target is TF:
        # TF has no public way to read its random state.
        with refused(RuntimeError, "checkpointing ran the body again", "random state"):
            out.backward(TORCH.seeds(out))
        return
    out.backward(TORCH.seeds(out))
    assert_close(x.grad, 2 * out * TORCH.seeds(out))
