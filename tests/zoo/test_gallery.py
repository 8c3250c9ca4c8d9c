"""The programs of docs/gallery, against their native twins. Only `make test-zoo` runs this."""

import os

import numpy as np
import pytest
import twins

import crossgrad as cg

pytestmark = [
    pytest.mark.skipif(os.environ.get("CROSSGRAD_TEST_ZOO") != "all", reason="It is slow"),
    pytest.mark.filterwarnings("ignore:Numba will use object mode"),
    pytest.mark.filterwarnings("error::crossgrad.ConstantWeightWarning"),
]

# Per program: the steps to train for, and the part of the first loss that may be left then.
TRAINED = {
    "mjx_policy": (25, 0.3),
    "warp_policy": (40, 0.02),
    "neural_ode": (60, 0.05),
    "lora_optax": (15, 0.3),
    "mitsuba_textures": (30, 0.5),
}


@pytest.fixture
def samplers(x64):
    pytest.importorskip("pymc", reason="It needs Python 3.12")
    return twins.program("decoder_posterior")


def assert_alike(steps, tolerance):
    native, *_ = steps.values()
    expected = native()
    assert all(abs(array).max() > 0 for array in expected)
    for label in [label for label in steps if label.startswith("crossgrad")] * 2:
        for got, want in zip(steps[label](), expected, strict=True):
            limit = tolerance * abs(want).max()
            np.testing.assert_allclose(
                got, want, rtol=0, atol=limit, equal_nan=False, err_msg=label, strict=True
            )


@pytest.mark.parametrize("name", ["mjx_policy", "warp_policy", "lora_optax", "mitsuba_textures"])
def test_the_loss_and_gradients_are_the_native_ones(name):
    assert_alike(getattr(twins, name)(), 1e-5)


def test_the_neural_ode_has_the_native_loss_and_gradients(x64):
    assert_alike(twins.neural_ode(), 1e-9)


@pytest.mark.parametrize("name", TRAINED)
def test_training_makes_progress(name, tmp_path):
    steps, left = TRAINED[name]
    losses = twins.program(name).main(steps, tmp_path)
    assert losses[-1] < left * losses[0], losses
    assert (tmp_path / f"{name}.png").stat().st_size > 1000


@pytest.mark.parametrize("name", ["numpyro_decoder", "pymc_decoder"])
def test_the_log_density_and_its_gradient_are_the_native_ones(name, samplers):
    assert_alike(getattr(twins, name)(), 1e-12)


def test_both_samplers_find_the_posterior(samplers, tmp_path):
    """The reference weighs draws from the prior, in torch alone."""
    import torch

    codes = torch.tensor(np.random.default_rng(0).normal(size=(1_000_000, samplers.LATENTS)))
    images = torch.cat(list(map(samplers.train_decoder(), codes.split(10_000))))
    errors = (images - torch.tensor(samplers.DIGITS[0]))[:, : samplers.SEEN] / samplers.NOISE
    weights = (-0.5 * errors.square().sum(1)).softmax(0)
    assert 1 / weights.square().sum() > 10_000
    mean, covariance = (weights @ codes).numpy(), codes.T.cov(aweights=weights).numpy()

    before = cg.stats()["residuals"]
    for name, draws in samplers.main(3000, tmp_path).items():
        # In units of the posterior's own spread, where 3,000 draws leave an error of about 0.03.
        whitened = (draws - mean) @ np.linalg.cholesky(np.linalg.inv(covariance))
        np.testing.assert_allclose(whitened.mean(0), 0, atol=0.15, err_msg=name)
        np.testing.assert_allclose(np.cov(whitened.T), np.eye(len(mean)), atol=0.2, err_msg=name)
    assert cg.stats()["residuals"] - before < 10
    assert (tmp_path / "decoder_posterior.png").stat().st_size > 1000
