"""Trains a torch policy to steer a two-link arm to targets, through MuJoCo's MJX."""

import functools
import pathlib

import jax
import matplotlib.pyplot as plt
import mujoco
import torch
from mujoco import mjx
from tqdm import trange

import crossgrad as cg

ARM = """
<mujoco>
  <option timestep="0.02" gravity="0 0 -2"/>
  <default>
    <joint axis="0 1 0" damping="0.3" armature="0.02"/>
    <geom type="capsule" fromto="0 0 0 0.3 0 0" size="0.02" contype="0" conaffinity="0"/>
  </default>
  <worldbody>
    <body>
      <joint name="shoulder"/><geom/>
      <body pos="0.3 0 0"><joint name="elbow"/><geom/><site pos="0.3 0 0"/></body>
    </body>
  </worldbody>
  <actuator><motor joint="shoulder" gear="2"/><motor joint="elbow" gear="2"/></actuator>
</mujoco>
"""
MODEL = mjx.put_model(mujoco.MjModel.from_xml_string(ARM))
FRAMES = 30


@functools.cache
def at_rest(count):
    data = mjx.make_data(MODEL).replace(qpos=jax.numpy.array([0.5, -1.5]))
    return jax.vmap(lambda: data, axis_size=count)()


@cg.wrap(source="torch", target="jax")
@jax.jit
@jax.vmap
def step(data):
    return mjx.step(MODEL, data)


def rollout(policy, targets):
    """The hand's position in each frame."""
    data, path = cg.convert(at_rest(len(targets)), "torch"), []
    for _ in range(FRAMES):
        torques = policy(torch.cat([data.qpos, 0.1 * data.qvel, 5 * targets], 1))
        data = step(data.replace(ctrl=torques))
        path.append(data.site_xpos[:, 0, ::2])
    return torch.stack(path)


def loss_of(policy, targets):
    return (rollout(policy, targets)[-10:] - targets).square().sum(-1).mean()


def make_policy():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(6, 64), torch.nn.Tanh(), torch.nn.Linear(64, 2))


def draw_targets(count):
    return torch.rand(count, 2) * torch.tensor([0.3, 0.6]) + torch.tensor([0.2, -0.3])


def main(steps=100, folder=pathlib.Path("build/gallery")):
    policy, losses = make_policy(), []
    optimizer = torch.optim.Adam(policy.parameters(), 0.01)
    for _ in trange(steps, desc="torch → MJX"):
        loss = loss_of(policy, draw_targets(32))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())

    targets = draw_targets(32)
    with torch.no_grad():
        paths = rollout(policy, targets)
    figure, (left, right) = plt.subplots(1, 2, figsize=(8, 3), layout="constrained")
    left.plot(paths[:, :8, 0], paths[:, :8, 1])
    left.scatter(*targets[:8].T, marker="x", color="black", zorder=3)
    left.set(xlabel="m", ylabel="m", title="The hand's paths to new targets")
    right.semilogy(losses)
    right.set(xlabel="step", ylabel="squared miss (m²)")
    folder.mkdir(parents=True, exist_ok=True)
    figure.savefig(folder / "mjx_policy.png", dpi=90)
    return losses


if __name__ == "__main__":
    main()
