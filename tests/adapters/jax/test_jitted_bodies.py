"""A jitted body's two passes are compiled once, and save no more than they need."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.experimental import io_callback

import crossgrad as cg
from support import JAX, TORCH, assert_close, run_script

LARGE = np.sin(np.arange(1 << 16, dtype=np.float32)).reshape(256, 256)


@jax.custom_vjp
def sevenfold_slope(x):
    return x


sevenfold_slope.defvjp(lambda x: (x, None), lambda _, cotangent: (7 * cotangent,))


def layers(x):
    return jnp.tanh(jnp.tanh(x).T) + x


def scanned(x):
    return jax.lax.scan(lambda carry, _: (jnp.tanh(carry.T), None), x, length=2)[0]


@pytest.mark.parametrize(
    "body", [layers, scanned, lambda x: sevenfold_slope(layers(x))], ids=["plain", "scan", "rule"]
)
def test_large_bodies_have_the_derivatives_of_jax(body):
    wrapped = cg.wrap("torch", "jax")(jax.jit(body))
    x, seed = TORCH.array(LARGE), np.cos(3 * LARGE)
    _, pullback = jax.vjp(body, LARGE)
    gradient = torch.func.vjp(wrapped, x)[1](TORCH.array(seed))[0]
    assert_close(gradient.numpy(), JAX.numpy(pullback(seed)[0]))
    tangent = torch.func.jvp(wrapped, (x,), (TORCH.array(seed),))[1]
    assert_close(tangent.numpy(), JAX.numpy(jax.vjp(pullback, seed)[1]((seed,))[0]))


def test_tanh_saves_one_array():
    wrapped = cg.wrap("torch", "jax")(jax.jit(lambda x: jnp.tanh(x).sum()))
    x = TORCH.array(LARGE).requires_grad_()
    before = {id(array): array for array in jax.live_arrays()}
    loss = wrapped(x)
    new = [array for array in jax.live_arrays() if id(array) not in before]
    # The shared argument, and the result of tanh.
    assert sum(array.shape == LARGE.shape for array in new) == 2
    loss.backward()
    assert_close(x.grad.numpy(), 1 - np.tanh(LARGE) ** 2)


def test_each_tanh_layer_saves_one_array():
    def deep(tanh, x, weight):
        return tanh(tanh(tanh(x @ weight) @ weight) @ weight).sum(0)

    wrapped = cg.wrap("torch", "jax")(jax.jit(lambda x, weight: deep(jnp.tanh, x, weight)))
    arrays = [TORCH.array(values).requires_grad_() for values in (LARGE, LARGE.T / 256)]
    before = {id(array): array for array in jax.live_arrays()}
    out = wrapped(*arrays)
    new = [array for array in jax.live_arrays() if id(array) not in before]
    # The two arguments count too.
    assert sum(array.shape == LARGE.shape for array in new) <= 3 + 2
    native, seed = deep(torch.tanh, *arrays), TORCH.array(LARGE[1])
    assert_close(torch.autograd.grad(out, arrays, seed), torch.autograd.grad(native, arrays, seed))


def test_an_effect_happens_once_a_call():
    calls = []

    @cg.wrap("torch", "jax")
    @jax.jit
    def body(x):
        io_callback(lambda: calls.append(1), None)
        return layers(x).sum()

    for _ in range(2):
        body(TORCH.array(LARGE).requires_grad_()).backward()
    jax.effects_barrier()
    assert calls == [1, 1]


def test_numbers_vary_without_a_new_trace_unless_they_are_static():
    traces = []

    def body(x, power, scale):
        traces.append(power)
        return x**power * scale

    wrapped = cg.wrap("torch", "jax")(jax.jit(body, static_argnums=1))
    x = torch.tensor(2.0, requires_grad=True)
    slopes = [torch.autograd.grad(wrapped(x, *at), x)[0] for at in [(2, 1.0), (2, 3.0), (3, 1.0)]]
    assert slopes == [4, 12, 12]
    assert traces == [2, 3]


def test_a_donated_argument_stays_the_callers():
    wrapped = cg.wrap("torch", "jax")(jax.jit(lambda x: 2 * x + 1, donate_argnums=0))
    x = torch.ones(1024)
    assert wrapped(x).eq(3).all() and x.eq(1).all()


@pytest.mark.parametrize("compile", [jax.jit, lambda body: body], ids=["jitted", "plain"])
def test_an_unused_result_adds_no_nan(compile):
    wrapped = cg.wrap("torch", "jax")(compile(lambda x: (2 * x, jnp.sqrt(x))))
    x = torch.zeros(2, requires_grad=True)
    wrapped(x)[0].sum().backward()
    assert x.grad.tolist() == [2, 2]


def test_a_jitted_body_may_hold_a_wrapped_call():
    run_script("""
        import jax, torch, crossgrad as cg

        cube = cg.wrap("jax", "torch")(lambda x: x**3)
        for inner in cube, jax.vmap(cube):
            wrapped = cg.wrap("torch", "jax")(jax.jit(inner))
            x = torch.tensor([1.0, 2.0], requires_grad=True)
            wrapped(x).sum().backward()
            assert x.grad.tolist() == [3, 12]
            assert torch.func.jvp(wrapped, (x,), (x,))[1].tolist() == [3, 24]
    """)


def test_a_new_wrapper_or_cleared_caches_see_a_changed_closure():
    scale = [2.0]
    body, x = jax.jit(lambda x: x * scale[0]), torch.tensor([1.0, -3.0], requires_grad=True)
    wrapped = cg.wrap("torch", "jax")(body)
    assert wrapped(x).tolist() == [2.0, -6.0]
    scale[0] = 5.0
    body.clear_cache()
    assert cg.wrap("torch", "jax")(body)(x).tolist() == [5.0, -15.0]
    jax.clear_caches()
    assert torch.autograd.grad(wrapped(x), x, x.detach())[0].tolist() == [5.0, -15.0]


@pytest.mark.parametrize("compile", [jax.jit, lambda body: body], ids=["jitted", "plain"])
def test_a_transpose_gives_jax_one_input_to_look_up(monkeypatch, compile):
    """Its time would otherwise grow with the square of the number of leaves."""
    counts, transpose = [], jax.linear_transpose
    spy = lambda fn, *inputs: counts.append(len(inputs)) or transpose(fn, *inputs)
    monkeypatch.setattr(jax, "linear_transpose", spy)
    wrapped = cg.wrap("torch", "jax")(compile(lambda a, b, c: (b, 3 * a[::-1], jnp.ones(2))))
    leaves, seed = [torch.ones(2, requires_grad=True) for _ in range(3)], torch.tensor([1.0, 2.0])
    outputs = wrapped(*leaves)
    gradients = torch.autograd.grad(outputs[:2], leaves, [seed, seed], retain_graph=True)
    assert [gradient.tolist() for gradient in gradients] == [[6, 3], [1, 2], [0, 0]]
    assert not torch.stack(torch.autograd.grad(outputs[2], leaves, seed)).any()
    assert counts == [1, 1]
