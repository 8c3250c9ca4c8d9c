"""Runs molecular dynamics in `lax.scan`, with a torch force field that is fused into the loop."""

import os
import pathlib
import time

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import torch

import crossgrad as cg

TIME_STEP = 0.005


class ForceField(torch.nn.Module):
    """A Lennard-Jones potential, and a small network over the distances that corrects it."""

    def __init__(self):
        super().__init__()
        self.register_buffer("centres", torch.linspace(0.8, 2.5, 8))
        layers = torch.nn.Linear(8, 16), torch.nn.SiLU(), torch.nn.Linear(16, 1)
        self.correction = torch.nn.Sequential(*layers)

    def forward(self, positions):
        """The energy and the forces. Like most force fields, it takes its own gradient."""
        positions.requires_grad_()
        first, second = torch.triu_indices(*[len(positions)] * 2, 1, device=positions.device)
        distances = (positions[first] - positions[second]).norm(dim=-1, keepdim=True)
        features = torch.exp(-4 * (distances - self.centres) ** 2)
        energy = (4 * (distances**-12 - distances**-6) + 0.1 * self.correction(features)).sum()
        return energy, -torch.autograd.grad(energy, positions, create_graph=True)[0]


def simulation(field, steps):
    """Velocity Verlet. The result gives the potential and the kinetic energy after each step."""

    def advance(state, _):
        positions, speeds, forces = state
        speeds += TIME_STEP / 2 * forces
        positions += TIME_STEP * speeds
        potential, forces = field(positions)
        speeds += TIME_STEP / 2 * forces
        return (positions, speeds, forces), (potential, (speeds**2).sum() / 2)

    @jax.jit
    def run(positions):
        start = positions, jnp.zeros_like(positions), field(positions)[1]
        return jax.lax.scan(advance, start, length=steps)[1]

    return run


def main(steps=5000, folder=pathlib.Path("build/examples")):
    torch.manual_seed(0)
    net = cg.wrap_module(ForceField(), source="jax", route="fused")
    run = simulation(lambda positions: net.apply(net.params, net.state, positions)[0], steps)
    lattice = 1.2 * np.indices((2, 2, 4)).reshape(3, -1).T
    positions = jnp.asarray(lattice + np.random.default_rng(0).normal(0, 0.03, lattice.shape))

    jax.block_until_ready(run(positions))
    start = time.perf_counter()
    potential, kinetic = np.asarray(run(positions))
    print(f"{(time.perf_counter() - start) / steps * 1e6:.0f} µs for each step of 16 atoms")

    figure, axes = plt.subplots(layout="constrained")
    times, total = TIME_STEP * np.arange(steps), potential + kinetic
    axes.plot(times, kinetic, label="kinetic")
    axes.plot(times, total - total[0], label="change of the total")
    axes.set(xlabel="time", ylabel="energy", title="A torch force field in lax.scan")
    axes.legend()
    folder.mkdir(parents=True, exist_ok=True)
    figure.savefig(folder / "molecular_dynamics.png")
    print("Saved", folder / "molecular_dynamics.png")
    return kinetic, total


if __name__ == "__main__":
    main()
