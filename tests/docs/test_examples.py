"""Runs each example in docs/examples at a small size."""

import copy
import inspect
import pathlib
import runpy
import types

import pytest

FOLDER = pathlib.Path(__file__).parents[2] / "docs" / "examples"


def loss_falls(factor):
    return lambda losses: losses[-1] < factor * losses[0]


def energy_is_kept(energies):
    kinetic, total = energies
    return kinetic.max() > 1 and abs(total - total[0]).max() < 0.01 * kinetic.max()


# Per example: the arguments of its `main`, and what must hold for the result. One that takes a
# `folder` must save a picture there under its own name.
EXAMPLES = {
    "resnet_optax": ({"steps": 6, "batch": 8, "seen": 8, "held_out": 8}, loss_falls(0.9)),
    "soft_prompt": ({"steps": 3}, loss_falls(0.8)),
    "scipy_solver": ({"steps": 100, "points": 12}, loss_falls(0.01)),
    "molecular_dynamics": ({"steps": 300}, energy_is_kept),
}


def load(name):
    return types.SimpleNamespace(**runpy.run_path(str(FOLDER / f"{name}.py")))


@pytest.mark.parametrize("name", EXAMPLES)
def test_example(name, tmp_path):
    (sizes, holds), main = EXAMPLES[name], load(name).main
    saves = "folder" in inspect.signature(main).parameters
    result = main(**sizes, **{"folder": tmp_path} if saves else {})
    assert holds(result), result
    assert not saves or (tmp_path / f"{name}.png").stat().st_size > 1000


def test_an_exported_model_is_served_without_torch(tmp_path):
    assert load("export_serving").main(steps=100, folder=tmp_path) > 0.95


def test_three_sgd_steps_of_resnet_match_native_torch(x64):
    """In float64: in float32, one rounding moves native torch itself by a percent of a step."""
    import optax
    import torch

    example = load("resnet_optax")
    images, _, labels, _ = example.load_data()
    images = images.astype("float64")
    batches = [(images[start : start + 8], labels[start : start + 8]) for start in (0, 8, 16)]
    model = example.load_model().double()
    native, initial = copy.deepcopy(model).train(), copy.deepcopy(model.state_dict())

    example.fine_tune(model, optax.sgd(0.01), batches)
    optimizer = torch.optim.SGD(native.parameters(), 0.01)
    for x, y in batches:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(native(torch.tensor(x)), torch.tensor(y)).backward()
        optimizer.step()

    # The steps are small beside the weights, so each error is held to the size of the change.
    for name, expected in native.state_dict().items():
        change = (expected - initial[name]).double().norm()
        assert (model.state_dict()[name] - expected).double().norm() < 1e-8 * change, name


def test_scipy_minimizes_through_three_frameworks():
    example = load("minimize")
    result, fitted = example.main()
    assert result.success
    assert {name: float(value) for name, value in fitted.items()} == pytest.approx(
        example.TRUTH, abs=0.02
    )
