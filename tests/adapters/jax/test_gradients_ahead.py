"""A scalar loss whose gradient is taken in the forward program keeps every derivative of JAX's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import crossgrad as cg
from crossgrad._adapters.jax.target import ahead
from support import assert_close

X = np.array([0.3, -1.2, 0.7, 0.0], np.float32)
WARM = 5


@jax.custom_vjp
def clipped(x):
    return x


clipped.defvjp(lambda x: (x, None), lambda _, cotangent: (jnp.clip(cotangent, -0.05, 0.05),))


def chain(x):
    return jnp.sin(x) * x[::-1] + x


def loss(x):
    return (chain(x[:3]) ** 2).sum()


def tracked(values=X):
    return torch.tensor(values, requires_grad=True)


def gradient_of(body, values, seed=1.0):
    return np.asarray(jax.vjp(body, values)[1](np.float32(seed))[0])


@pytest.fixture(autouse=True)
def any_body_is_large(monkeypatch):
    monkeypatch.setattr(ahead, "_MANY_RESIDUALS", 1)


@pytest.fixture
def taken(monkeypatch):
    """For each call that might have taken its gradient at once, whether it did."""
    seen, call = [], ahead.Ahead.__call__

    def spy(self, *leaves):
        outcome = call(self, *leaves)
        seen.append(getattr(outcome[2], "_guessed", None) is not None)
        return outcome

    monkeypatch.setattr(ahead.Ahead, "__call__", spy)
    return seen


def warmed(body, seed=1.0, **options):
    wrapped = cg.wrap("torch", "jax", **options)(jax.jit(body))
    for _ in range(WARM):
        wrapped(tracked()).backward(torch.tensor(seed))
    return wrapped


@pytest.mark.parametrize("usual", [1.0, -0.25])
@pytest.mark.parametrize("body", [loss, lambda x: loss(clipped(x))], ids=["linear", "clipped"])
def test_every_cotangent_gives_the_gradient_of_jax(taken, body, usual):
    x = tracked(X + 0.25)
    out = warmed(body, usual)(x)
    assert taken[-1]
    assert_close(out, body(X + 0.25))
    for seed in usual, 0.0, 0.01, 300.0, np.inf, np.nan, usual:
        (gradient,) = torch.autograd.grad(out, x, torch.tensor(seed), retain_graph=True)
        np.testing.assert_allclose(gradient, gradient_of(body, X + 0.25, seed), 1e-4)
        gradient.fill_(7)


def second_order(fn, x):
    (gradient,) = torch.autograd.grad(fn(x), x, create_graph=True)
    return torch.autograd.grad(gradient, x, x.detach())[0]


@pytest.mark.parametrize(
    ("ours", "native"),
    [
        (lambda f, x: torch.func.jvp(f, (x,), (x,))[1], lambda: jax.jvp(loss, (X,), (X,))[1]),
        (lambda f, x: torch.func.jacrev(f)(x), lambda: jax.grad(loss)(X)),
        (lambda f, x: torch.func.hessian(f)(x), lambda: jax.hessian(loss)(X)),
        (second_order, lambda: jax.hessian(loss)(X) @ X),
    ],
    ids=["forward", "batched", "hessian", "second"],
)
def test_other_derivatives_follow_a_gradient_taken_at_once(taken, ours, native):
    found = ours(warmed(loss), tracked())
    assert taken[-1]
    assert_close(found.detach().numpy(), np.asarray(native()))


def test_further_arguments_results_and_shapes(taken):
    def body(tree, power, scale):
        y = chain(tree["x"] * tree["fixed"])
        return y, {"loss": (y**power).sum() * scale, "count": y.argmax()}

    wrapped = cg.wrap("torch", "jax")(jax.jit(body, static_argnums=1))
    for step, values in enumerate([X] * WARM + [X[:3], X]):
        x, scale, is_last = tracked(values), 1.0 + step, step > WARM
        y, rest = wrapped({"x": x, "fixed": torch.tensor(values[::-1] + 1)}, 2, scale)
        (rest["loss"] + y[0] if is_last else rest["loss"]).backward()

        def native(x, values=values, scale=scale, is_last=is_last):
            y, rest = body({"x": x, "fixed": values[::-1] + 1}, 2, scale)
            return rest["loss"] + is_last * y[0]

        assert_close(x.grad.numpy(), gradient_of(native, values))
    assert taken[-2:] == [True, True]


def test_no_gradient_is_taken_for_calls_that_lack_a_backward_pass(taken):
    wrapped = warmed(loss)
    del taken[:]
    for _ in range(4):
        wrapped(tracked())
        wrapped(tracked()).backward()
    assert taken == [True, *[False] * 7]


def test_no_gradient_is_taken_while_the_cotangent_varies(taken):
    wrapped = cg.wrap("torch", "jax")(jax.jit(loss))
    for step in range(2 * WARM):
        (wrapped(tracked()) * step).backward()
    assert taken and not any(taken)


def test_several_calls_may_come_before_their_backward_pass(taken):
    wrapped = cg.wrap("torch", "jax")(jax.jit(loss))
    for _ in range(WARM + 1):
        x, y = tracked(), tracked(X / 2)
        (wrapped(x) + wrapped(y)).backward()
    assert taken[-2:] == [True, True]
    assert_close([x.grad.numpy(), y.grad.numpy()], [gradient_of(loss, v) for v in (X, X / 2)])


@pytest.mark.parametrize("is_pure", [False, True], ids=["effect", "callback"])
@pytest.mark.parametrize("where", ["forward", "backward"])
def test_other_code_runs_once_and_in_its_own_pass(where, is_pure):
    log = []

    def noted(x, name):
        def note(value):
            log.append(name)
            return value

        if name == where and is_pure:
            return jax.pure_callback(note, x, x)
        if name == where:
            jax.debug.callback(note, x)
        return x

    rule = jax.custom_vjp(lambda x: x)
    rule.defvjp(lambda x: (noted(x, "forward"), None), lambda _, c: (noted(c, "backward"),))
    wrapped = warmed(lambda x: loss(rule(x)))
    jax.effects_barrier()
    assert log == [where] * WARM
    out = wrapped(tracked())
    jax.effects_barrier()
    assert len(log) == WARM + (where == "forward")
    (2 * out).backward()
    jax.effects_barrier()
    assert len(log) == WARM + 1


def test_a_loop_without_reverse_mode_keeps_its_forward_mode():
    def body(x):
        return loss(x) * jax.lax.while_loop(lambda y: y < 5, lambda y: y * 2, x[0])

    wrapped, x = cg.wrap("torch", "jax")(jax.jit(body)), torch.tensor(X)
    for _ in range(WARM):
        with pytest.raises(ValueError, match="while_loop"):
            wrapped(tracked()).backward()
    for _ in range(WARM):
        tangent = torch.func.jvp(wrapped, (x,), (x,))[1]
        assert_close(tangent, jax.jvp(body, (X,), (X,))[1])


def test_a_late_derivative_is_of_the_function_that_ran(taken):
    scale = [2.0]
    x = tracked()
    out = warmed(lambda x: loss(x) * scale[0])(x)
    assert taken[-1]
    scale[0] = 5.0
    jax.clear_caches()
    (3 * out).backward()
    assert_close(x.grad.numpy(), gradient_of(loss, X, 6.0))


def test_an_ordered_body_keeps_its_two_passes(taken):
    warmed(loss, ordered=True)
    assert not taken
