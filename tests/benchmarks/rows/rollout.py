"""The gradient of a loss over a rollout in MJX, beside JAX's own. It needs `mujoco-mjx`."""

import importlib.util

import numpy as np

import bare_transforms as bare
import crossgrad as cg
from harness import Baseline, Figure, Row, require_equal, time_steps
from kits import kit
from workloads import normal

STEPS = 100
CART_POLE = """
<mujoco>
  <option timestep="0.01"/>
  <default><geom contype="0" conaffinity="0"/><joint damping="0.05"/></default>
  <worldbody>
    <body>
      <joint name="rail" type="slide" axis="1 0 0"/>
      <geom type="box" size="0.2 0.1 0.05" mass="1"/>
      <body>
        <joint axis="0 1 0"/>
        <geom type="capsule" fromto="0 0 0 0 0 -0.6" size="0.04" mass="0.1"/>
      </body>
    </body>
  </worldbody>
  <actuator><motor joint="rail" gear="10"/></actuator>
</mujoco>
"""


def rollout_loss(jax):
    import mujoco
    from mujoco import mjx

    model = mjx.put_model(mujoco.MjModel.from_xml_string(CART_POLE))
    start = mjx.make_data(model)

    def step(data, control):
        data = mjx.step(model, data.replace(ctrl=control))
        return data, data.qpos[0] ** 2 + jax.numpy.cos(data.qpos[1])

    return lambda controls: jax.lax.scan(step, start, controls)[1].mean()


def measure(settings):
    caller, callee = kit("torch", settings.device), kit("jax", settings.device)
    jax, controls = callee.jax, normal(0, STEPS, 1)
    loss = jax.jit(rollout_loss(jax))
    own, array = jax.jit(jax.value_and_grad(loss)), callee.array(controls)
    wrapped = cg.wrap("torch", "jax")(loss)
    steps = {
        "own": callee.step(lambda: own(array)),
        "": caller.reverse_step(wrapped, [controls], np.float32(1)),
        "no checks": caller.reverse_step(bare.scaling(own), [controls], np.float32(1)),
    }
    # The gradient moves into the forward program after a few steps, which are compared too.
    for _ in range(3):
        require_equal(steps)
    times = time_steps(settings, steps)
    baseline = Baseline("jit(value_and_grad)", times.pop("own"), 1.25)
    return [Figure("µs", samples, [baseline], side) for side, samples in times.items()]


IS_INSTALLED = importlib.util.find_spec("mujoco") is not None
ROWS = [Row("rollout/torch-jax", measure, devices=("cpu",))] if IS_INSTALLED else []
