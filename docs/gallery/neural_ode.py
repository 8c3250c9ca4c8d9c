"""Fits a torch vector field to a damped pendulum's paths, through diffrax's adaptive solver."""

import pathlib

import diffrax
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import torch
from tqdm import trange

import crossgrad as cg

TIMES = jnp.linspace(0, 3, 16)


def integrate(field, start):
    return diffrax.diffeqsolve(
        diffrax.ODETerm(lambda time, y, args: field(y)),
        diffrax.Tsit5(),
        t0=TIMES[0],
        t1=TIMES[-1],
        dt0=0.1,
        y0=start,
        saveat=diffrax.SaveAt(ts=TIMES),
        stepsize_controller=diffrax.PIDController(rtol=1e-3, atol=1e-5),
    ).ys


torch.manual_seed(0)
network = torch.nn.Sequential(torch.nn.Linear(2, 64), torch.nn.Tanh(), torch.nn.Linear(64, 2))


@cg.wrap(source="jax", target="torch", route="fused")
def field(y):
    return network(y)


@cg.wrap(source="torch", target="jax")
@jax.jit
def solve(start):
    return integrate(field, start)


def pendulum(y):
    return jnp.stack([y[:, 1], -2 * jnp.sin(y[:, 0]) - 0.3 * y[:, 1]], 1)


def observe(count=64):
    starts = jax.random.uniform(jax.random.key(0), (count, 2), minval=-1.5, maxval=1.5)
    return cg.convert(integrate(pendulum, starts), "torch")


def loss_of(observed):
    return (solve(observed[0]) - observed).square().mean()


def train(observed, steps):
    optimizer, losses = torch.optim.Adam(network.parameters(), 0.02), []
    for _ in trange(steps, desc="torch → diffrax → torch"):
        loss = loss_of(observed)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main(steps=200, folder=pathlib.Path("build/gallery")):
    observed = observe()
    losses = train(observed, steps)

    paths = solve(observed[0]).detach()
    figure, (left, right) = plt.subplots(1, 2, figsize=(8, 3), layout="constrained")
    left.plot(paths[:, :5, 0], paths[:, :5, 1])
    left.plot(observed[:, :5, 0], observed[:, :5, 1], "k.", markersize=3)
    left.set(xlabel="angle", ylabel="angular velocity", title="Learned paths, and the data")
    right.semilogy(losses)
    right.set(xlabel="step", ylabel="squared error")
    folder.mkdir(parents=True, exist_ok=True)
    figure.savefig(folder / "neural_ode.png", dpi=90)
    return losses


if __name__ == "__main__":
    main()
