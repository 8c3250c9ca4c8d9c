"""Under `torch.vmap` alone a call is a plain one on the batch, and a jitted body stays compiled."""

import jax
import jax.numpy as jnp
import pytest
import torch
from jax.experimental import io_callback

import crossgrad as cg
from support import assert_close


def random(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).requires_grad_()


def layer(math, x, weight, power=2):
    return math.sin(x @ weight) ** power


MAPS = {
    "rows": (lambda f: torch.vmap(f, (0, None)), (5, 3), (3, 2)),
    "columns": (lambda f: torch.vmap(f, (1, 2), 1), (3, 5), (3, 2, 5)),
    "nested": (lambda f: torch.vmap(torch.vmap(f, (0, None)), (1, 0)), (5, 4, 3), (4, 3, 2)),
    "outer": (lambda f: torch.vmap(torch.vmap(f, (None, 0)), (0, None)), (5, 3), (4, 3, 2)),
    "unmapped": (lambda f: lambda x, w: torch.vmap(lambda s: s * f(x, w))(x), (3,), (3, 2)),
}


@pytest.mark.parametrize("is_plain", [True, False], ids=["arrays", "tree"])
@pytest.mark.parametrize("name", MAPS)
def test_a_batch_has_the_derivatives_of_torch(name, is_plain):
    mapped, *shapes = MAPS[name]
    wrap = cg.wrap("torch", "jax")
    fn = wrap(jax.jit(lambda x, weight: layer(jnp, x, weight)))
    if not is_plain:
        body = lambda tree, power, scale: layer(jnp, tree["x"], tree["w"], int(power)) * scale
        of_tree = wrap(jax.jit(body, static_argnums=1))
        fn = lambda x, weight: of_tree({"x": x, "w": weight}, 2, 1.0)
    arrays = [random(n, *shape) for n, shape in enumerate(shapes)]

    def derivatives(fn):
        out = mapped(fn)(*arrays)
        seed = random(2, *out.shape)
        plain = torch.autograd.grad(out, arrays, seed, retain_graph=True)
        rows = torch.autograd.grad(
            out, arrays, random(3, 2, *out.shape), True, is_grads_batched=True
        )
        first = torch.autograd.grad(out, arrays, seed, create_graph=True)
        return [out, *plain, *rows, *torch.autograd.grad(first, [*arrays, seed], arrays)]

    native = derivatives(lambda x, weight: layer(torch, x, weight))
    for _ in range(2):
        assert_close(derivatives(fn), native)


def test_an_empty_batch_is_tracked():
    out = torch.vmap(cg.wrap("torch", "jax")(jax.jit(jnp.cumsum)))(random(0, 0, 3))
    assert out.shape == (0, 3) and out.requires_grad


def test_a_jitted_body_is_vectorised_once(monkeypatch):
    fn, x = torch.vmap(cg.wrap("torch", "jax")(jax.jit(jnp.cumsum))), random(0, 5, 3)
    fn(x).sum().backward()
    monkeypatch.setattr(jax, "vmap", lambda *_: pytest.fail("It is vectorised again."))
    assert_close(fn(x), x.cumsum(1))


def test_a_jitted_body_that_cannot_be_vectorised_is_looped():
    seen = []

    @cg.wrap("torch", "jax")
    @jax.jit
    def body(x):
        io_callback(lambda value: seen.append(float(value)), None, x, ordered=True)
        return 2 * x

    for _ in range(2):
        assert torch.vmap(body)(torch.arange(3.0)).tolist() == [0, 2, 4]
    jax.effects_barrier()
    assert seen == [0, 1, 2] * 2


def test_an_error_leaves_the_batch_as_it_was():
    broken = cg.wrap("torch", "jax")(jax.jit(lambda x: x.reshape(7)))

    def recover(x):
        with pytest.raises(TypeError, match="reshape"):
            broken(x)
        return x.sum()

    assert torch.vmap(recover)(torch.ones(2, 3)).tolist() == [3, 3]


def test_an_edit_of_the_batch_is_noticed():
    x = random(0, 5, 3) * 1
    out = torch.vmap(cg.wrap("torch", "jax")(jax.jit(lambda x: x * x)), 1)(x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        out.sum().backward()
