"""Trains a torch policy to fly drones to targets against the wind, through a Warp simulation."""

import pathlib

import matplotlib.pyplot as plt
import torch
import warp as wp
from tqdm import trange

import crossgrad as cg

FRAMES = 30


@wp.struct
class State:
    position: wp.array(dtype=wp.vec2)
    velocity: wp.array(dtype=wp.vec2)
    dt: float


@wp.kernel
def advance(state: State, thrust: wp.array(dtype=wp.vec2), after: State):
    drone = wp.tid()
    wind = wp.vec2(-1.0 - 2.0 * state.position[drone][1], 0.0)
    airspeed = state.velocity[drone] - wind
    force = 10.0 * thrust[drone] - wp.vec2(0.0, 9.8) - 0.3 * wp.length(airspeed) * airspeed
    velocity = state.velocity[drone] + state.dt * force
    after.velocity[drone] = velocity
    after.position[drone] = state.position[drone] + state.dt * velocity


def at_rest(count):
    state = State()
    state.position = wp.zeros(count, dtype=wp.vec2, requires_grad=True)
    state.velocity = wp.zeros(count, dtype=wp.vec2, requires_grad=True)
    state.dt = 0.05
    return state


@cg.wrap(source="torch", target="warp")
def step(state, thrust):
    after = at_rest(len(thrust))
    wp.launch(advance, len(thrust), inputs=[state, thrust.view(wp.vec2)], outputs=[after])
    return after


def rollout(policy, targets):
    """The drones' positions in each frame."""
    state, path = cg.convert(at_rest(len(targets)), "torch"), []
    for _ in range(FRAMES):
        thrust = policy(torch.cat([state.position, state.velocity, targets], 1))
        state = step(state, thrust)
        path.append(state.position)
    return torch.stack(path)


def loss_of(policy, targets):
    return (rollout(policy, targets)[-10:] - targets).square().sum(-1).mean()


def make_policy():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(6, 64), torch.nn.Tanh(), torch.nn.Linear(64, 2))


def draw_targets(count):
    return torch.rand(count, 2) * torch.tensor([4.0, 2.0]) - torch.tensor([2.0, 0.0])


def main(steps=200, folder=pathlib.Path("build/gallery")):
    wp.set_device("cpu")
    policy, losses = make_policy(), []
    optimizer = torch.optim.Adam(policy.parameters(), 0.01)
    for _ in trange(steps, desc="torch → Warp"):
        loss = loss_of(policy, draw_targets(64))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())

    targets = draw_targets(8)
    with torch.no_grad():
        paths = rollout(policy, targets)
    figure, (left, right) = plt.subplots(1, 2, figsize=(8, 3), layout="constrained")
    left.plot(paths[..., 0], paths[..., 1])
    left.scatter(*targets.T, marker="x", color="black", zorder=3)
    left.set(xlabel="m", ylabel="m", title="Flights to new targets")
    right.semilogy(losses)
    right.set(xlabel="step", ylabel="squared miss (m²)")
    folder.mkdir(parents=True, exist_ok=True)
    figure.savefig(folder / "warp_policy.png", dpi=90)
    return losses


if __name__ == "__main__":
    main()
