"""Fused JAX bodies in eager torch, and under `torch.func`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax_bodies_for_torch import (
    ROWS,
    RUNS_ALL,
    assert_as_jax,
    branched,
    flipped,
    fuse,
    halved,
    mixed,
    on_request,
    placed,
    scanned,
    tensor,
)
from torch import func
from torch.autograd import forward_ad, functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import crossgrad as cg
from support import DEVICE

FUSED, OWN = fuse(mixed(jnp)), mixed(torch)


def rows_of(x):
    return torch.stack([x, x.cos(), 2 * x])


def dual(f, x, w):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(f(x, forward_ad.make_dual(w, w.cos()))))


def third_order(f, x, w):
    y = f(x, w)
    for _ in range(3):
        (y,) = torch.autograd.grad((y * y.cos()).sum(), x, create_graph=True)
    return y


def gradients(y, *inputs):
    return y, torch.autograd.grad(y, inputs, y.detach().cos())


def over_both(f):
    return func.vmap(func.vmap(f, (None, 0)), (1, None))


TRANSFORMS = {
    "backward": lambda f, x, w: gradients(f(x, w), x, w),
    "one input": lambda f, x, w: gradients(f(x.detach(), w), w),
    "dual": dual,
    "third order": third_order,
    "grad": lambda f, x, w: func.grad(lambda x: f(x, w).square().sum())(x),
    "jvp": lambda f, x, w: func.jvp(f, (x, w), (x.cos(), w.cos())),
    "jacrev": lambda f, x, w: func.jacrev(f, (0, 1))(x, w),
    "jacfwd": lambda f, x, w: func.jacfwd(f, (0, 1))(x, w),
    "hessian": lambda f, x, w: func.hessian(f)(x, w),
    "backward of vmap": lambda f, x, w: gradients(
        over_both(f)(rows_of(x).movedim(0, 1), rows_of(w)[:2]), x, w
    ),
    "jvp of vmap": lambda f, x, w: func.jvp(
        lambda w: func.vmap(f, (0, None))(rows_of(x), w), (w,), (w.cos(),)
    ),
    "vmap of grad": lambda f, x, w: func.vmap(func.grad(lambda w, x: f(x, w).sum()), (None, 0))(
        w, rows_of(x)
    ),
    "vectorized": lambda f, x, w: functional.jacobian(f, (x, w), vectorize=True),
    "jvp by two vjps": lambda f, x, w: functional.jvp(f, (x, w), (x.cos(), w.cos())),
    "checkpoint": lambda f, x, w: gradients(checkpoint(f, x, w, use_reentrant=False), x, w),
    "strided": lambda f, x, w: gradients(f(x.repeat(1, 2)[:, ::2], w[0].expand(3, 3).T), x, w),
}
QUICK = ["backward", "dual", "hessian", "backward of vmap", "vectorized", "strided"]


@pytest.mark.parametrize("name", TRANSFORMS if RUNS_ALL else QUICK)
def test_transform(name):
    x, w = tensor(2, 3), tensor(3, 3)
    found, expected = (TRANSFORMS[name](f, x, w) for f in (FUSED, OWN))
    assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("body", [flipped, *on_request(scanned, branched)])
def test_the_derivative_is_jaxs(body):
    assert_as_jax(fuse(body), body, tensor(2, 3), tensor(3, 3))


@pytest.mark.parametrize("name", ["vmap of grad", *on_request("checkpoint", "dual")])
def test_a_first_call_is_traced_outside_the_callers_modes(name):
    x, w = tensor(2, 3), tensor(3, 3)
    with torch.autocast(DEVICE):
        found = TRANSFORMS[name](fuse(mixed(jnp)), x, w)
    assert_close(found, TRANSFORMS[name](OWN, x, w), rtol=1e-4, atol=1e-4)


def test_each_row_of_a_batch_takes_its_own_branches():
    assert_close(func.vmap(fuse(halved))(placed(ROWS)), placed(jax.vmap(halved)(ROWS)))


def test_a_result_shares_no_memory():
    table = np.arange(3, dtype="float32")
    function = fuse(lambda x: (x, x[0], jnp.asarray(table), *[x * 2] * 2, jnp.zeros((2, 3)) + x[0]))
    x = tensor(2, 3)
    expected = [y.detach().clone() for y in function(x)]
    results = function(x)
    for result in results:
        result.view(-1).add_(1)
    assert_close([y - 1 for y in results], expected)
    assert_close(list(function(x)), expected)


def test_an_edited_input_is_noticed():
    x = tensor(2, 3) * 1
    y = FUSED(x, tensor(3, 3))
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_inference_mode_leaves_nothing_behind():
    function, w = fuse(lambda x, w: x @ w * np.arange(3.0)), tensor(3, 3)
    with torch.inference_mode():
        x = function(tensor(2, 3), w)
    assert_close(gradients(function(x, w), w), gradients(x.clone() @ w * placed(range(3)), w))


def test_a_complex_gradient_has_torchs_convention():
    z = torch.complex(tensor(3), tensor(3).cos()).detach().requires_grad_()
    body = lambda z: z * z[0] * (1 + 2j)
    assert_close(gradients(fuse(body)(z), z), gradients(body(z), z))
    assert_close(func.jvp(fuse(body), (z,), (z.cos(),)), func.jvp(body, (z,), (z.cos(),)))


def test_integers_have_no_derivative():
    x, places = tensor(4), placed([3, 1, 1]).long()
    picked, best = fuse(lambda x, places: (x[places] ** 2, x.argmax()))(x, places)
    assert best.item() == x.argmax().item() and not best.requires_grad
    assert_close(gradients(picked, x), gradients(x[places] ** 2, x))


def test_a_refusal_names_the_line():
    with pytest.raises(cg.FusionError, match=r"(?s)cannot be fused.*x.sum\(\) > 0"):
        fuse(lambda x: x if x.sum() > 0 else -x)(tensor(3))


def test_a_sparse_tensor_is_refused():
    with pytest.raises(TypeError, match=r"args\[0\] is sparse"):
        fuse(jnp.sin)(placed(np.eye(2)).to_sparse())
