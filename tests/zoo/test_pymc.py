"""PyMC samples over a torch or JAX likelihood. Only `make test-zoo` runs this."""

import os

import numpy as np
import pytest

import crossgrad as cg
from support import JAX

pytestmark = [
    pytest.mark.skipif(os.environ.get("CROSSGRAD_TEST_ZOO") != "all", reason="It is slow"),
    pytest.mark.filterwarnings("ignore:Numba will use object mode"),
]

RANDOM = np.random.default_rng(0)
FEATURES = RANDOM.normal(size=(20, 2)) @ np.array([[1.0, 0.6], [0.0, 0.8]])
OBSERVED = FEATURES @ np.array([1.5, -0.5]) + RANDOM.normal(size=20)


def log_likelihood(weights, features, observed):
    return -0.5 * ((features @ weights - observed) ** 2).sum()


@pytest.mark.parametrize("target", ["torch", "jax"])
def test_a_linear_model_finds_its_known_posterior(target, x64):
    pm = pytest.importorskip("pymc", reason="It needs Python 3.12")
    with pm.Model(coords={"feature": ["a", "b"]}):
        weights = pm.Normal("weights", dims="feature")
        body = JAX.compile(log_likelihood) if target == "jax" else log_likelihood
        likelihood = cg.wrap("pytensor", target)(body)
        pm.Potential("likelihood", likelihood(weights, pm.Data("features", FEATURES), OBSERVED))
        found = pm.sample(1000, tune=500, chains=2, cores=1, random_seed=0, progressbar=False)
    draws = found.posterior["weights"].values.reshape(-1, 2)
    covariance = np.linalg.inv(np.eye(2) + FEATURES.T @ FEATURES)
    # In units of the posterior's own spread, where 2,000 draws leave an error of about 0.04.
    whitened = (draws - covariance @ FEATURES.T @ OBSERVED) @ np.linalg.cholesky(
        np.linalg.inv(covariance)
    )
    np.testing.assert_allclose(whitened.mean(0), 0, atol=0.15)
    np.testing.assert_allclose(np.cov(whitened.T), np.eye(2), atol=0.2)
    assert "tree_depth" in found.sample_stats
    assert cg.stats()["residuals"] < 10
