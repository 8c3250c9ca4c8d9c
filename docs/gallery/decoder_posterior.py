"""Infers the hidden half of a digit with NumPyro and with PyMC, over one torch decoder."""

import pathlib

import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import pymc as pm
import torch
from sklearn.datasets import load_digits

import crossgrad as cg

DIGITS = load_digits().data / 16
LATENTS, SEEN, NOISE = 4, 32, 0.3


def train_decoder(steps=1000):
    """The decoder of a variational autoencoder, which has not seen the first digit."""
    torch.manual_seed(0)
    images, encoder = torch.tensor(DIGITS[1:]), torch.nn.Linear(64, 2 * LATENTS).double()
    decoder = torch.nn.Sequential(
        torch.nn.Linear(LATENTS, 64), torch.nn.Tanh(), torch.nn.Linear(64, 64), torch.nn.Sigmoid()
    ).double()
    optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], 0.01)
    for _ in range(steps):
        batch = images[torch.randint(len(images), (128,))]
        mean, log_scale = encoder(batch).chunk(2, 1)
        error = (decoder(mean + log_scale.exp() * torch.randn_like(mean)) - batch) / NOISE
        divergence = mean**2 + (2 * log_scale).exp() - 2 * log_scale
        optimizer.zero_grad()
        (error.square().sum() + divergence.sum()).backward()
        optimizer.step()
    return decoder.requires_grad_(False)


def numpyro_model(decode, pixels):
    code = numpyro.sample("code", numpyro.distributions.Normal().expand([LATENTS]))
    numpyro.sample("pixels", numpyro.distributions.Normal(decode(code)[:SEEN], NOISE), obs=pixels)


def pymc_model(decode, pixels):
    with pm.Model() as model:
        code = pm.Normal("code", shape=LATENTS)
        pm.Normal("pixels", decode(code)[:SEEN], NOISE, observed=pixels)
    return model


def sample_numpyro(decode, pixels, draws):
    sampler = numpyro.infer.MCMC(
        numpyro.infer.NUTS(numpyro_model), num_warmup=500, num_samples=draws, progress_bar=False
    )
    sampler.run(jax.random.key(0), decode, pixels)
    return np.array(sampler.get_samples()["code"])


def sample_pymc(decode, pixels, draws):
    with pymc_model(decode, pixels):
        found = pm.sample(draws, tune=500, chains=1, cores=1, random_seed=0, progressbar=False)
    return found.posterior["code"].values[0]


def main(draws=2000, folder=pathlib.Path("build/gallery")):
    numpyro.enable_x64()
    decoder, pixels = train_decoder(), DIGITS[0, :SEEN]
    codes = {
        "NumPyro": sample_numpyro(cg.wrap("jax", "torch", route="fused")(decoder), pixels, draws),
        "PyMC": sample_pymc(cg.wrap("pytensor", "torch")(decoder), pixels, draws),
    }

    images = {"digit": DIGITS[0], "seen": np.where(np.arange(64) < SEEN, DIGITS[0], np.nan)}
    images |= {name: decoder(torch.tensor(found)).mean(0) for name, found in codes.items()}
    figure, axes = plt.subplots(
        1, 5, figsize=(8, 2.2), width_ratios=[1, 1, 1, 1, 2], layout="constrained"
    )
    for panel, (name, image) in zip(axes, images.items()):
        panel.imshow(image.reshape(8, 8), cmap="gray_r", vmin=0, vmax=1)
        panel.set(title=name, xticks=[], yticks=[])
    for name, found in codes.items():
        axes[-1].hist(found[:, 0], 30, histtype="step", density=True, label=name)
    axes[-1].set(title="The first latent", yticks=[])
    axes[-1].legend(fontsize="small")
    folder.mkdir(parents=True, exist_ok=True)
    figure.savefig(folder / "decoder_posterior.png", dpi=90)
    return codes


if __name__ == "__main__":
    main()
