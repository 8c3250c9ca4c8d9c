"""The demo learns, and takes the steps that the same model takes in torch alone."""

import copy
import itertools
import pathlib
import runpy
import types

import pytest
import torch
import torch.nn.functional as F

DEMO = pathlib.Path(__file__).parents[2] / "docs" / "examples" / "digits.py"


@pytest.fixture(scope="module")
def demo():
    return types.SimpleNamespace(**runpy.run_path(str(DEMO)))


class InTorch(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.encoder, self.weights = copy.deepcopy((model.encoder, model.weights))

    def forward(self, images):
        features, weights = self.encoder(images), self.weights
        return (F.silu(features @ weights["gate"]) * (features @ weights["value"])) @ weights["out"]


def test_the_first_steps_match_torch(demo):
    torch.manual_seed(0)
    images, _, labels, _ = demo.load()
    mixed = demo.Classifier()
    native = InTorch(mixed)
    steps = zip(
        demo.train(mixed, demo.cross_entropy, images, labels),
        demo.train(native, F.cross_entropy, images, labels),
        strict=True,
    )
    for loss, expected in itertools.islice(steps, 5):
        assert loss == pytest.approx(expected, rel=1e-5)
        # Adam would hide a gradient of the wrong scale.
        for ours, theirs in zip(mixed.parameters(), native.parameters(), strict=True):
            assert (ours.grad - theirs.grad).norm() < 1e-3 * theirs.grad.norm()


def test_the_demo_checks_both_modes_and_learns(demo, capsys):
    assert demo.main() >= 0.95
    assert "passed in torch: order 1, forward and reverse mode" in capsys.readouterr().out
