"""A wrapped call among the features of torch's autograd, against the same code in torch."""

import threading
import time

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.autograd import forward_ad, functional
from torch.utils.checkpoint import checkpoint

import crossgrad as cg
from crossgrad._adapters.torch import private
from support import PUBLIC_ONLY, assert_close, assert_same, held, ramp

pytestmark = pytest.mark.usefixtures("x64", "quick_collections")
to_jax = cg.wrap("torch", "jax")
func = torch.func


def curve(f, x, w):
    return f.sin(x * w) * (x * x).sum()


def mixed(f, x, w):
    """Beside a differentiable result: an integer one, a constant, an argument and a string."""
    return curve(f, x, w), x.argmax(), f.ones(2, dtype=x.dtype), x, "text"


def there_and_back(x, w):
    return jnp.cos(cg.wrap("jax", "torch")(lambda x, w: curve(torch, x, w))(x * x, w))


BODIES = {
    "plain": (to_jax(lambda x, w: curve(jnp, x, w)), lambda x, w: curve(torch, x, w)),
    "nested": (to_jax(there_and_back), lambda x, w: curve(torch, x * x, w).cos()),
}
CURVE, NATIVE = BODIES["plain"]


def tensor(**options):
    return torch.tensor(ramp(3, dtype="float64", **options))


def arguments():
    return tensor(), tensor(start=1.1, step=-0.4)


def leaves():
    return tuple(argument.requires_grad_() for argument in arguments())


def loss(fn):
    return lambda x, w: (fn(x, w) ** 2 * w).sum()


def tangent(fn, x, w):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(fn(forward_ad.make_dual(x, w), w)).tangent


def gradient(fn, x, w):
    return torch.autograd.grad(loss(fn)(x, w), x, create_graph=True)[0]


def forward_over_reverse(fn, x, w):
    return tangent(lambda x, w: torch.autograd.grad(loss(fn)(x, w), x)[0], x.requires_grad_(), w)


def reverse_over_forward(fn, x, w):
    return gradient(lambda x, w: tangent(fn, x, w), x.requires_grad_(), w)


def third_order(fn, x, w):
    second = lambda x, w: gradient(lambda x, w: gradient(fn, x, w), x, w)
    return gradient(second, x.requires_grad_(), w)


def backward_through_func(fn, x, w):
    batch = torch.stack([x, -x]).requires_grad_()
    torch.vmap(func.grad(loss(fn)), (0, None))(batch, w.requires_grad_()).sin().sum().backward()
    return batch.grad, w.grad


def func_vjp_twice(fn, x, w):
    pullback = func.vjp(fn, x, w)[1]
    return pullback(w), pullback(x)


def beside_another_threads_level(fn, x, w):
    entered, done = threading.Event(), threading.Event()

    def hold():
        with forward_ad.dual_level():
            entered.set()
            done.wait(60)

    thread = threading.Thread(target=hold)
    thread.start()
    try:
        entered.wait(60)
        return torch.autograd.grad(fn(x.requires_grad_(), w), x, w), func.grad(loss(fn))(x, w)
    finally:
        done.set()
        thread.join()


TRANSFORMS = {
    "duals": tangent,
    "forward over reverse": forward_over_reverse,
    "reverse over forward": reverse_over_forward,
    "third order": third_order,
    "func.hessian": lambda fn, x, w: func.hessian(loss(fn), (0, 1))(x, w),
    "func.jacrev twice": lambda fn, x, w: func.jacrev(func.jacrev(fn, 1))(x, w),
    "func.jacfwd twice": lambda fn, x, w: func.jacfwd(func.jacfwd(fn, 1))(x, w),
    "func.vjp twice": func_vjp_twice,
    "backward through func": backward_through_func,
    "another thread's level": beside_another_threads_level,
}
LEGACY_BATCHING = {
    "jacobian": lambda fn, x, w: functional.jacobian(fn, (x, w), vectorize=True),
    "forward jacobian": lambda fn, x, w: functional.jacobian(
        fn, (x, w), vectorize=True, strategy="forward-mode"
    ),
    "hessian": lambda fn, x, w: functional.hessian(loss(fn), (x, w), vectorize=True),
    "forward hessian": lambda fn, x, w: functional.hessian(
        loss(fn), (x, w), vectorize=True, outer_jacobian_strategy="forward-mode"
    ),
    "gradient of a jacobian": lambda fn, x, w: gradient(
        lambda x, w: functional.jacobian(lambda x: fn(x, w), x, create_graph=True, vectorize=True),
        x.requires_grad_(),
        w,
    ),
}


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize("body", BODIES)
def test_transforms(body, name):
    assert_close(*(TRANSFORMS[name](fn, *arguments()) for fn in BODIES[body]))


@pytest.mark.parametrize("name", LEGACY_BATCHING)
def test_legacy_batching(name):
    transform = LEGACY_BATCHING[name]
    if private.is_legacy_batched is None:
        with pytest.raises(TypeError, match="Use torch.func.jacrev"):
            transform(CURVE, *arguments())
    else:
        assert_close(transform(CURVE, *arguments()), transform(NATIVE, *arguments()))


def test_torchs_own_checks():
    body = to_jax(lambda x, w: mixed(jnp, x, w)[:4])
    batched = {"check_batched_grad": private.is_legacy_batched is not None, "fast_mode": True}
    assert torch.autograd.gradcheck(
        body, leaves(), check_forward_ad=True, check_batched_forward_grad=True, **batched
    )
    assert torch.autograd.gradgradcheck(body, leaves(), check_fwd_over_rev=True, **batched)


def test_results_without_a_derivative():
    def by_duals(fn, x, w):
        with forward_ad.dual_level():
            *outputs, text = fn(forward_ad.make_dual(x, w), w)
            pairs = [forward_ad.unpack_dual(output) for output in outputs]
        assert text == "text"
        assert pairs[1].tangent is None
        return [(p, torch.zeros_like(p) if t is None else t) for p, t in pairs]

    def by_func(fn, x, w):
        return func.jvp(lambda x: fn(x, w)[:4], (x,), (w,))

    pair = to_jax(lambda x, w: mixed(jnp, x, w)), lambda x, w: mixed(torch, x, w)
    for transform in (by_duals, by_func):
        assert_close(*(transform(fn, *arguments()) for fn in pair))


def test_only_tracked_inputs_need_a_rule():
    product = cg.wrap("torch", "numpy", vjp=lambda args, out, seed: (seed * args[1], None))(
        lambda x, w: x * w
    )
    x, w = arguments()
    assert_close(func.grad(lambda x: product(x, w).sum())(x), w)
    assert_close(func.jacrev(product)(x, w), w.diag())


# A tuple's weight cannot be passed across, and is reached through an anchor.
@pytest.mark.parametrize("holder", [list, tuple])
def test_weights_that_a_nested_body_closes_over_under_vmap(holder):
    weights = holder([torch.nn.Parameter(torch.tensor(2.0))])
    inner = cg.wrap("drjit", "torch")(lambda x: x * weights[0])
    batched, x = torch.vmap(cg.wrap("torch", "drjit")(lambda x: inner(x * x))), torch.ones(2, 3)
    if holder is tuple and PUBLIC_ONLY:
        with pytest.raises(NotImplementedError, match="weights that the body closes over"):
            batched(x)
        x.requires_grad_()
    batched(x).sum().backward()
    assert weights[0].grad == 6


@pytest.mark.parametrize("holder", [list, tuple])
def test_weights_that_a_nested_body_closes_over_beside_a_tangent(holder):
    weights = holder([torch.nn.Parameter(torch.tensor([2.0, 3.0]))])
    inner = cg.wrap("drjit", "torch")(lambda x: x.flip(0) * weights[0])
    outer, x = cg.wrap("torch", "drjit")(lambda x: inner(x * x)), torch.tensor([1.0, 4.0])
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, torch.tensor([1.0, -1.0]))
        out, tangent = forward_ad.unpack_dual(outer(dual))
        if holder is tuple:
            with pytest.raises(NotImplementedError, match="weights that the body closes over"):
                torch.vmap(outer)(dual[None])
        else:
            assert forward_ad.unpack_dual(torch.vmap(outer)(dual[None]))[1].tolist() == [[-16, 6]]
    assert tangent.tolist() == [-16, 6]
    out.backward(torch.tensor([1.0, 5.0]))
    assert weights[0].grad.tolist() == [16, 5]


def noise(draw):
    runs = []

    @to_jax
    def noisy(x):
        runs.append(draw(3))
        return jnp.sin(x * runs[-1])

    return noisy, runs


def checkpointed_model(fn, reentrant):
    inner = lambda x: fn(x).exp() * fn(x)
    outer = lambda x: checkpoint(inner, fn(x), use_reentrant=reentrant).square()
    return lambda x: checkpoint(outer, x, use_reentrant=reentrant)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_replays_the_bodys_draws(reentrant):
    noisy, runs = noise(np.random.rand)
    x, w = leaves()
    np.random.seed(0)
    out = checkpointed_model(noisy, reentrant)(x)
    draws = iter(runs[:3])
    expected = checkpointed_model(lambda x: (x * torch.tensor(next(draws))).sin(), False)
    with torch.no_grad():
        assert_close(out, expected(x))
    for _ in range(2):
        out.backward(w, retain_graph=True)

    first, second, third = (lambda x, n=n: (x * torch.tensor(runs[n])).sin() for n in range(3))
    native = (second(first(x)).exp() * third(first(x))).square()
    assert_close(x.grad, 2 * torch.autograd.grad(native, x, w)[0])
    assert np.random.rand() == np.random.RandomState(0).rand(10)[-1]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_that_cannot_replay_raises(reentrant):
    noisy, _ = noise(lambda *shape: np.full(*shape, time.perf_counter_ns() % 1000003))
    out = checkpoint(noisy, leaves()[0], use_reentrant=reentrant)
    with pytest.raises(RuntimeError, match="noisy: activation checkpointing"):
        out.sum().backward()


def test_a_checkpoint_frees_the_residuals():
    before = held()["nodes"]
    x, w = leaves()
    out = checkpoint(CURVE, x, w, use_reentrant=False)
    assert held(collect=False)["nodes"] == before + (private.saved_tensor_hooks is None)
    second = lambda out: torch.autograd.grad(gradient(lambda *_: out, x, w).sum(), w)
    assert_close(second(out), second(NATIVE(x, w)))


def test_autocast_leaves_the_body_its_dtypes():
    matrix = torch.tensor(ramp(3, 3), requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        low, high = to_jax(lambda a, b: (a + a, b @ b))(matrix @ matrix, matrix)
        gradients = torch.autograd.grad(high.sum(), matrix)
    assert low.dtype == torch.bfloat16
    native = matrix @ matrix
    assert_close([high, gradients], [native, torch.autograd.grad(native.sum(), matrix)])


def test_an_inference_tensor_beside_a_tracked_one():
    x, w = leaves()
    with torch.inference_mode():
        frozen = to_jax(lambda w: w + 0)(w)
    assert not frozen.requires_grad
    out = CURVE(x, frozen)
    with torch.inference_mode():
        frozen.zero_()
    assert_close(torch.autograd.grad(out, x, w), torch.autograd.grad(NATIVE(x, w), x, w))


@pytest.mark.parametrize("edited", ["input", "output"])
def test_an_edit_in_place_is_never_missed(edited):
    x = leaves()[0] * 1
    out = to_jax(lambda x: jnp.exp(x) * x)(x)
    (x if edited == "input" else out).mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_a_second_backward_pass_needs_retain_graph():
    x, w = leaves()
    before = held()["nodes"]
    out = CURVE(x, w)
    first = torch.autograd.grad(out, x, w, retain_graph=True)
    assert_same(torch.autograd.grad(out, x, w), first)
    assert held(collect=False)["nodes"] == before + (private.keeps_graph is None)
    with pytest.raises(RuntimeError, match="second time"):
        out.sum().backward()


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
def test_tracers_that_would_record_a_constant_are_refused():
    sine, x = to_jax(jnp.sin), torch.ones(3)
    with pytest.raises(NotImplementedError, match=r"sin: .*Use torch\.func\.jvp"):
        func.linearize(sine, x)
    if hasattr(torch.jit, "trace"):
        with pytest.raises(NotImplementedError, match="as a constant"):
            torch.jit.trace(lambda x: sine(x), x)


def test_a_sparse_gradient_of_a_body_crosses_as_a_dense_one():
    def lookup(table):
        return torch.nn.functional.embedding(torch.tensor([0, 0, 2]), table, sparse=True)

    table = torch.ones(3, 1, requires_grad=True)
    to_jax(cg.wrap("jax", "torch")(lookup))(table).sum().backward()
    assert table.grad.tolist() == [[2], [0], [1]]


def test_a_body_that_is_differentiable_once_has_no_second_derivative():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        @torch.autograd.function.once_differentiable
        def backward(ctx, cotangent):
            return 2 * ctx.saved_tensors[0] * cotangent

    fn = to_jax(cg.wrap("jax", "torch")(lambda x: (Square.apply(x) + x**3).sum()))
    assert func.grad(fn)(torch.ones(2)).tolist() == [5, 5]
    with pytest.raises(NotImplementedError, match="once_differentiable"):
        func.jacrev(func.grad(fn))(torch.ones(2))
