"""MACE, a published force field, on a given neighbour list. `make test-operators` installs it."""

import copy

import jax
import numpy as np
import pytest
import torch

import crossgrad as cg

ATOMS = 5


def build():
    modules = pytest.importorskip("mace.modules", reason="make test-operators installs MACE")
    from e3nn import o3

    torch.manual_seed(0)
    return modules.MACE(
        r_max=4.0,
        num_bessel=4,
        num_polynomial_cutoff=5,
        max_ell=2,
        interaction_cls=modules.RealAgnosticResidualInteractionBlock,
        interaction_cls_first=modules.RealAgnosticInteractionBlock,
        num_interactions=2,
        num_elements=2,
        hidden_irreps=o3.Irreps("4x0e + 4x1o"),
        MLP_irreps=o3.Irreps("4x0e"),
        radial_MLP=[8],
        atomic_energies=np.array([-1.0, -3.0]),
        avg_num_neighbors=ATOMS - 1.0,
        atomic_numbers=[1, 8],
        correlation=2,
        gate=torch.nn.functional.silu,
    )


def molecule():
    pairs = np.argwhere(~np.eye(ATOMS, dtype=bool)).T
    return {
        "positions": np.random.default_rng(0).uniform(-1, 1, (ATOMS, 3)).astype("float32"),
        "node_attrs": np.eye(2, dtype="float32")[np.arange(ATOMS) % 2],
        "edge_index": pairs,
        "shifts": np.zeros((pairs.shape[1], 3), "float32"),
        "unit_shifts": np.zeros((pairs.shape[1], 3), "float32"),
        "cell": np.zeros((3, 3), "float32"),
        "batch": np.zeros(ATOMS, "int64"),
        "ptr": np.array([0, ATOMS]),
    }


def loss_of(result):
    """The model finds the forces itself, by `torch.autograd.grad`."""
    return result["energy"].sum() + ((result["forces"] - 0.3) ** 2).sum()


@pytest.mark.parametrize("training", [False, True], ids=["eval", "train"])
def test_the_loss_and_every_gradient_are_torchs(training):
    model = build().train(training)
    twin, net = copy.deepcopy(model), cg.wrap_module(model, "jax", route="fused")

    def loss(params, data):
        return loss_of(net.apply(params, net.state, data, True)[0])

    with jax.enable_x64(True):
        value, gradients = jax.jit(jax.value_and_grad(loss))(net.params, molecule())
    expected = loss_of(twin({key: torch.tensor(x) for key, x in molecule().items()}, True))
    weights = [twin.get_parameter(key) for key in gradients]
    slopes = torch.autograd.grad(expected, weights, materialize_grads=True)
    np.testing.assert_allclose(value, expected.item(), rtol=2e-5)
    for (key, gradient), slope in zip(gradients.items(), slopes):
        limit = 1e-4 * np.abs(slope.numpy()).max(initial=0)
        np.testing.assert_allclose(gradient, slope, rtol=0, atol=limit, err_msg=key)
