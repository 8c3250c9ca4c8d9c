"""Unmodified JAX models in torch's compiler and exporter, beside JAX's own loss and gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from jax_bodies_for_torch import Calls, exactly, fuse, placed, slow

import crossgrad as cg
from support import DEVICE, TORCH, ramp, run_function

pytestmark = [slow, pytest.mark.usefixtures("fresh_dynamo", "quick_collections")]
MODES = {
    "compiled": lambda module, _: torch.compile(module, backend="aot_eager", fullgraph=True),
    "exported": lambda module, inputs: torch.export.export(module, tuple(inputs)).module(),
}
each_mode = pytest.mark.parametrize("mode", MODES)
TOKENS = np.random.default_rng(0).integers(0, 11, (2, 6))


def assert_alike(found, expected):
    """Up to the rounding of the largest, since some gradients cancel."""
    scale = max(np.abs(x).max() for x in expected)
    for got, want in zip(found, expected, strict=True):
        np.testing.assert_allclose(TORCH.numpy(got), want, rtol=1e-4, atol=1e-5 * scale)


def assert_loss_as_jax(loss, arrays, mode):
    inputs = [placed(x).requires_grad_() for x in arrays]
    found = MODES[mode](Calls(fuse(loss)), inputs)(*inputs)
    with exactly():
        expected, gradients = jax.jit(jax.value_and_grad(lambda xs: loss(*xs)))(arrays)
    assert_alike([found], [expected])
    assert_alike(torch.autograd.grad(found, inputs), gradients)


class Transformer(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.embed, self.dropout = nnx.Embed(11, 8, rngs=rngs), nnx.Dropout(0.25, rngs=rngs)
        self.first, self.second = nnx.LayerNorm(8, rngs=rngs), nnx.RMSNorm(8, rngs=rngs)
        self.attend = nnx.MultiHeadAttention(2, 8, dropout_rate=0.25, decode=False, rngs=rngs)
        self.up, self.down = nnx.Linear(8, 16, rngs=rngs), nnx.Linear(16, 8, rngs=rngs)

    def __call__(self, tokens):
        x = self.embed(tokens)
        x += self.attend(self.first(x), mask=nnx.make_causal_mask(tokens))
        x += self.dropout(self.down(nnx.gelu(self.up(self.second(x)))))
        return -jnp.take_along_axis(
            nnx.log_softmax(self.embed.attend(x))[:, :-1], tokens[:, 1:, None], -1
        ).mean()


@each_mode
@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
def test_a_flax_transformer(mode, training):
    own, tokens = Transformer(), torch.tensor(TOKENS, device=DEVICE)
    own.train() if training else own.eval()
    model = cg.wrap_module(nnx.clone(own), "torch", route="fused").to(DEVICE)
    step, losses = MODES[mode](model, [tokens]), set()
    weights = {name.removeprefix("_orig_mod."): x for name, x in step.named_parameters()}
    for _ in range(2):
        with exactly():
            expected, gradients = nnx.jit(nnx.value_and_grad(Transformer.__call__))(own, TOKENS)
        gradients = {".".join(path): x[...] for path, x in nnx.to_flat_state(gradients)}
        assert_alike([loss := step(tokens)], [expected])
        found = torch.autograd.grad(loss, [*weights.values()])
        assert_alike(found, [gradients.pop(name) for name in weights])
        assert not gradients
        losses.add(loss.item())
    assert len(losses) == 1 + training


ARM = """
<mujoco>
  <option timestep="0.01" iterations="1" ls_iterations="4"/>
  <worldbody>
    <geom type="plane" size="1 1 0.1"/>
    <body pos="0 0 0.25">
      <joint name="shoulder" axis="0 1 0" damping="0.1"/>
      <geom type="capsule" fromto="0 0 0 0.2 0 0" size="0.02" contype="0" conaffinity="0"/>
      <body pos="0.2 0 0">
        <joint name="elbow" axis="0 1 0" range="-20 20"/>
        <geom type="sphere" pos="0.2 0 0" size="0.05"/>
      </body>
    </body>
  </worldbody>
  <actuator><motor joint="shoulder"/><motor joint="elbow"/></actuator>
</mujoco>
"""


@each_mode
def test_an_mjx_step(mode):
    mujoco, mjx = pytest.importorskip("mujoco"), pytest.importorskip("mujoco.mjx")
    model = mjx.put_model(mujoco.MjModel.from_xml_string(ARM))
    data = mjx.make_data(model)

    def loss(qpos, qvel, ctrl):
        after = mjx.step(model, data.replace(qpos=qpos, qvel=qvel, ctrl=ctrl))
        return (after.qpos * after.qvel * ramp(2)).sum()

    # The sphere touches the floor, and the elbow is past its limit.
    assert_loss_as_jax(loss, list(np.float32([[0.4, 0.38], [0.3, -0.2], [0.1, 0.5]])), mode)


def diffrax_solve(start, rates):
    diffrax = pytest.importorskip("diffrax")
    term = diffrax.ODETerm(lambda time, y, rates: jnp.sin(rates @ y) - y)
    solution = diffrax.diffeqsolve(term, diffrax.Heun(), 0.0, 1.0, 0.25, start, rates, max_steps=8)
    return (solution.ys[0] * ramp(2)).sum()


@each_mode
def test_a_diffrax_solve_names_the_callback_inside_it(mode):
    pytest.importorskip("diffrax")
    with pytest.raises(
        cg.FusionError, match=r"(?s)pure_callback is a callback.*EQX_ON_ERROR.*diffeqs"
    ):
        assert_loss_as_jax(diffrax_solve, [ramp(2), ramp(2, 2)], mode)


def solve_in_each_mode():
    arrays = [ramp(2), ramp(2, 2)]
    assert_loss_as_jax(diffrax_solve, arrays, "compiled")
    # Its loop has a custom_vjp.
    with pytest.raises(cg.FusionError, match="cannot be exported with its gradient"):
        assert_loss_as_jax(diffrax_solve, arrays, "exported")
    inputs = list(map(placed, arrays))
    program = MODES["exported"](Calls(fuse(diffrax_solve)), inputs)
    assert_alike([program(*inputs)], [diffrax_solve(*arrays)])


def test_a_diffrax_solve_fuses_with_the_remedy():
    pytest.importorskip("diffrax")
    run_function(solve_in_each_mode, env={"EQX_ON_ERROR": "nan"}, timeout=280)
