"""Fused JAX bodies under `torch.export`, and whole models in torch."""

import copy

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from jax_bodies_for_torch import (
    Calls,
    assert_as_jax,
    assert_halves,
    branched,
    exactly,
    flip,
    flipped,
    fuse,
    halved,
    mixed,
    on_request,
    placed,
    recurrent,
    scanned,
    tensor,
)
from torch.testing import assert_close

import crossgrad as cg
from support import DEVICE, ramp, run_script

pytestmark = pytest.mark.usefixtures("fresh_dynamo", "quick_collections")
both_tracers = pytest.mark.parametrize("strict", [False, *on_request(True)])


def exported(function, *tensors, **options):
    return torch.export.export(Calls(function), tensors, **options)


def stopped(x, w):
    return jnp.sin(jax.lax.stop_gradient(x) @ w) * x


def library_rules(x, w):
    return jax.nn.softmax(jax.nn.relu(x @ w - 1)) + jax.nn.softplus(x) * np.arange(3.0)


@both_tracers
@pytest.mark.parametrize(
    "body", [branched, *on_request(library_rules, stopped, scanned, recurrent)]
)
def test_values_and_gradients(body, strict):
    x, w = tensor(2, 3), tensor(3, 3)
    assert_as_jax(exported(fuse(body), x, w, strict=strict).module(), body, x, w)


def from_zeros(x, w):
    """A loop whose carry starts untracked, with a counter and a branch."""

    def step(n, h):
        h, scale = jax.lax.cond(n % 2, lambda: (h, n), lambda: (jnp.tanh(0.2 * h @ w + x[1]), 1))
        return h * scale

    return jax.lax.fori_loop(-2, 4, step, jnp.zeros(3))


def test_a_loop_gives_the_gradient_of_any_one_input():
    x, w = tensor(2, 3), tensor(3, 3)
    program = exported(fuse(from_zeros), x, w).module()
    assert_as_jax(lambda w: program(x.detach(), w), lambda w: from_zeros(ramp(2, 3), w), w)


def test_a_gradient_through_a_while_loop_is_refused():
    function = jax.custom_jvp(halved)
    function.defjvps(lambda tangent, y, x: tangent * (y / x))
    with pytest.raises(cg.FusionError, match="cannot be exported with its gradient"):
        exported(fuse(function), tensor(2))


def kinked(x):
    edges = [jnp.abs(x), jnp.maximum(x, 0), jnp.clip(x, 0, 6), jax.lax.clamp(0.0, x, 6.0)]
    layers = jax.nn.relu, jax.nn.relu6, jax.nn.softplus, jax.nn.log_sigmoid, jax.nn.leaky_relu
    return jnp.stack([*edges, *(layer(x) for layer in layers), x * x.max()])


def test_the_slopes_at_kinks_are_jaxs():
    x = placed([0, 6, -1, 6]).requires_grad_()
    assert_as_jax(exported(fuse(kinked), x).module(), kinked, x)


def test_a_rule_that_acts_only_at_zero_is_refused():
    ramp_up = jax.custom_jvp(lambda x: jnp.where(x > 0, x, 0))
    ramp_up.defjvps(lambda tangent, _, x: jnp.where(x >= 0, tangent, 0))
    with pytest.raises(cg.FusionError, match="differs from the slope of the body at 0"):
        exported(fuse(ramp_up), tensor(3))


def test_a_loop_runs_as_long_as_the_data_says():
    assert_halves(exported(fuse(halved), tensor(2).detach()).module())


@jax.custom_vjp
def clip(x):
    return x


clip.defvjp(lambda x: (x, None), lambda _, gradient: (jnp.clip(gradient, -50, 50),))


@jax.custom_jvp
def rounded(x):
    return jnp.round(x)


rounded.defjvp(lambda primals, tangents: (rounded(*primals), *tangents))


@pytest.mark.parametrize(
    ("rule", "strict"), [(flip, 1), (clip, 0), *on_request((flip, 0), (rounded, 0))]
)
def test_a_derivative_that_the_format_cannot_hold_is_refused(rule, strict):
    with pytest.raises(cg.FusionError, match=r"args\[0\] that differs.*no_grad"):
        exported(fuse(lambda x: rule(x) * 2), tensor(3), strict=bool(strict))


def test_so_it_is_warned_of_for_an_input_that_is_not_tracked():
    with pytest.warns(match=r"args\[0\] that differs.*no_grad"):
        exported(fuse(flip), tensor(3).detach())


@both_tracers
def test_a_program_for_inference_gives_no_wrong_gradient(strict):
    x, w = tensor(2, 3), tensor(3, 3)
    with torch.no_grad():
        program = exported(fuse(flipped), x, w, strict=strict)
    for module in program.module(), program.run_decompositions().module():
        with pytest.raises(NotImplementedError, match="derivative"):
            module(x, w).sum().backward()
        fixed = x.detach()
        assert_as_jax(lambda w: module(fixed, w), lambda w: flipped(ramp(2, 3), w), w)  # noqa: B023


def test_vmap_inside():
    function, x, w = torch.vmap(fuse(stopped), (0, None)), tensor(2, 3), tensor(3, 3)
    assert_as_jax(exported(function, x, w).module(), stopped, x, w)


def test_a_custom_gradient_that_the_module_takes_itself_is_refused():
    function = fuse(flipped)
    force = torch.func.grad(lambda x, w: function(x, w).sum())
    with pytest.raises(cg.FusionError, match="cannot be exported with its gradient"):
        exported(force, tensor(2, 3).detach(), tensor(3, 3).detach())


@both_tracers
def test_a_dynamic_batch(strict):
    body, shapes = mixed(jnp), [({0: torch.export.Dim("batch")}, None)]
    options = {"strict": strict, "dynamic_shapes": shapes}
    program = exported(fuse(body), tensor(2, 3), tensor(3, 3), **options).module()
    assert_as_jax(program, body, tensor(5, 3), tensor(3, 3))


@both_tracers
@pytest.mark.parametrize(("route", "compiler"), [("callback", jax.jit), ("auto", lambda f: f)])
def test_a_callback_is_refused(route, compiler, strict):
    function = cg.wrap("torch", "jax", route=route)(compiler(lambda x: jnp.sin(x)))
    with pytest.raises(cg.FusionError, match='route="fused"'):
        exported(function, tensor(3), strict=strict)


@both_tracers
def test_auto_fuses_a_jitted_body_only_for_export(strict):
    function, x, w = cg.wrap("torch", "jax")(jax.jit(mixed(jnp))), tensor(2, 3), tensor(3, 3)
    assert_as_jax(exported(function, x, w, strict=strict).module(), mixed(jnp), x, w)
    before, y = cg.stats()["nodes"], function(x, w)
    assert cg.stats()["nodes"] == before + 1 and y.requires_grad


class Flax(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.linear, self.norm = nnx.Linear(3, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.dropout(jnp.tanh(self.norm(self.linear(x))))


def equinox():
    return eqx.nn.MLP(3, 2, 4, 1, jnp.tanh, key=jax.random.key(0))


def trained(model, x, prepare):
    model.to(DEVICE)
    step, optimizer = prepare(model), torch.optim.SGD(model.parameters(), 0.1)
    outputs = []
    for _ in range(3):
        optimizer.zero_grad()
        outputs.append(step(x))
        (outputs[-1] * tensor(*outputs[-1].shape).cos()).sum().backward()
        optimizer.step()
    return outputs, model.state_dict()


PREPARED = {
    "eager": lambda model: model,
    "compiled": lambda model: torch.compile(model, backend="aot_eager", fullgraph=True),
}


@pytest.mark.parametrize("mode", ["compiled", *on_request("eager")])
@pytest.mark.parametrize(("build", "shape"), [(equinox, (3,)), *on_request((Flax, (4, 3)))])
def test_a_model_trains_as_it_does_by_callback(build, shape, mode):
    x = tensor(*shape).detach().sin()
    found = trained(cg.wrap_module(build(), "torch", route="fused"), x, PREPARED[mode])
    with exactly():
        expected = trained(cg.wrap_module(build(), "torch"), x, PREPARED["eager"])
    assert_close(found, expected, rtol=1e-4, atol=1e-4)


LOAD = """
    import sys
    sys.modules.update(crossgrad=None, jax=None, jaxlib=None, flax=None)
    import torch

    x, expected = torch.load(f"{sys.argv[1]}/expected.pt")
    for name, steps in expected.items():
        model = torch.export.load(f"{sys.argv[1]}/{name}.pt2").module()
        for step in steps:
            y, weights = model(x), dict(model.named_parameters())
            gradients = torch.autograd.grad(y, list(weights.values()), y.detach().cos())
            found = y, dict(zip(weights, gradients))
            torch.testing.assert_close(found, step, rtol=1e-4, atol=1e-4)
    print(*expected)
"""


def test_a_saved_model_needs_neither_crossgrad_nor_jax(tmp_path):
    x, expected = tensor(4, 3).detach().sin(), {}
    for name, training, strict in ("training", True, False), *on_request(("strict", False, True)):
        model = cg.wrap_module(Flax(), "torch", route="fused").to(DEVICE).train(training)
        torch.export.save(torch.export.export(model, (x,), strict=strict), tmp_path / f"{name}.pt2")
        model, expected[name] = copy.deepcopy(model), []
        for _ in range(2):
            y, weights = model(x), dict(model.named_parameters())
            gradients = torch.autograd.grad(y, list(weights.values()), y.detach().cos())
            expected[name].append((y.detach(), dict(zip(weights, gradients))))
    torch.save((x, expected), tmp_path / "expected.pt")
    assert run_script(LOAD, tmp_path).split() == list(expected)
