"""Whole models on the fused route. `make test-operators` runs the larger ones too."""

import copy
import os
import pickle

import jax
import numpy as np
import pytest
import torch
from torch import nn

import crossgrad as cg
from support import assert_close, assert_same, ramp
from zoo.architectures import ARCHITECTURES, Architecture, floats, torchvision


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True)

    def forward(self, x):
        return self.layers(x)[0]


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        block = lambda a, b, norm: nn.Sequential(nn.Conv2d(a, b, 3, padding=1), norm, nn.ReLU(True))
        self.down, self.middle = block(3, 4, nn.BatchNorm2d(4)), block(4, 8, nn.GroupNorm(2, 8))
        self.up, self.last = nn.ConvTranspose2d(8, 4, 2, 2), nn.Conv2d(16, 2, 1)

    def forward(self, x):
        fine = self.down(x)
        coarse = self.middle(nn.functional.max_pool2d(fine, 2))
        smooth = nn.functional.interpolate(coarse, scale_factor=2, mode="bilinear")
        return self.last(torch.cat([fine, self.up(coarse), smooth], 1))


MODELS = {
    "lstm": Architecture(Recurrent, {"x": floats(3, 3)}),
    "unet": Architecture(UNet, {"x": floats(3, 8, 8)}),
    "resnet18": torchvision(lambda models: models.resnet18(num_classes=5), 64),
    **{name: ARCHITECTURES[name] for name in ["gpt2", "llama", "bert", "esm", "timm_vit"]},
}
NAMES = list(MODELS) if os.environ.get("CROSSGRAD_TEST_OPERATORS") == "all" else ["unet", "llama"]


def without_dropout(model):
    """The two frameworks draw different numbers."""
    for part in model.modules():
        for name, value in vars(part).items():
            if type(value) is float and ("dropout" in name or name == "p"):
                setattr(part, name, 0.0)
    return model


def in_64_bits(inputs):
    return {
        key: torch.tensor(x, dtype=torch.float64 if x.dtype.kind == "f" else None)
        for key, x in inputs.items()
    }


def clear_of_kinks(model, draw):
    """Rounding takes a ReLU's input across zero, in torch too, and that moves every gradient."""
    model, gaps = copy.deepcopy(model).double(), []
    kinks = [part for part in model.modules() if isinstance(part, nn.ReLU)]
    for part in kinks:
        part.register_forward_pre_hook(lambda _, inputs: gaps.append(inputs[0].abs().min().item()))

    def least_gap(inputs):
        gaps.clear()
        with torch.no_grad():
            model(**in_64_bits(inputs))
        return min(gaps)

    return max((draw() for _ in range(50)), key=least_gap) if kinks else draw()


@pytest.mark.parametrize("training", [False, True], ids=["eval", "train"])
@pytest.mark.parametrize("name", NAMES)
def test_the_loss_gradients_and_state_are_torchs(name, training):
    architecture, rng = MODELS[name], np.random.default_rng(1)
    torch.manual_seed(0)
    model = without_dropout(architecture.build()).train(training)
    for weight in model.parameters():
        weight.data += 0.05 * torch.randn_like(weight)
    inputs = clear_of_kinks(
        model, lambda: {k: make(rng) for k, make in architecture.inputs.items()}
    )
    # In 64 bits, so that torch's own rounding does not count.
    twin, net = copy.deepcopy(model).double(), cg.wrap_module(model, "jax", route="fused")

    def loss_of(result, convert):
        output = result if architecture.output is None else getattr(result, architecture.output)
        weights = np.random.default_rng(0).uniform(0.5, 1.5, output.shape).astype("float32")
        return (convert(weights) * (output + 1) ** 2).mean()

    def loss(params, inputs):
        result, state = net.apply(params, net.state, **inputs)
        return loss_of(result, np.asarray), state

    (value, state), gradients = jax.jit(jax.value_and_grad(loss, has_aux=True))(net.params, inputs)
    expected = loss_of(twin(**in_64_bits(inputs)), torch.tensor)
    weights = dict(twin.named_parameters())
    slopes = torch.autograd.grad(
        expected, [weights[key] for key in gradients], materialize_grads=True
    )
    np.testing.assert_allclose(value, expected.item(), rtol=2e-5)
    floor = 1e-6 * max(slope.abs().max().item() for slope in slopes)
    for (key, gradient), slope in zip(gradients.items(), slopes):
        limit = 1e-4 * slope.abs().max().item() + floor
        np.testing.assert_allclose(gradient, slope, rtol=0, atol=limit, err_msg=key)
    for key, buffer in twin.named_buffers():
        np.testing.assert_allclose(state[key], buffer, rtol=1e-4, atol=1e-5, err_msg=key)
    assert all(type(x) in (torch.Tensor, nn.Parameter) for x in model.state_dict().values())


def test_statistics_advance_and_masks_are_new_on_each_step():
    torch.manual_seed(0)
    model = nn.Sequential(nn.BatchNorm1d(16), nn.Dropout(0.25))
    twin, net = copy.deepcopy(model[0]), cg.wrap_module(model, "jax", route="fused")

    @jax.jit
    def step(state, x):
        out, pull, state = jax.vjp(lambda p: net.apply(p, state, x), net.params, has_aux=True)
        return out, pull(x)[0]["0.bias"], state

    state, masks = net.state, []
    for index in range(3):
        x = np.random.default_rng(index).standard_normal((32, 16)).astype("float32")
        out, slope, state = step(state, x)
        masks.append(np.asarray(out) != 0)
        assert_close(out, twin(torch.tensor(x)).detach().numpy() * masks[-1] / 0.75)
        assert_close(slope, (x * masks[-1]).sum(0) / 0.75)
    assert all(0.65 < mask.mean() < 0.85 for mask in masks)
    assert len({mask.tobytes() for mask in masks}) == 3
    net.write_back(net.params, state)
    assert_close(list(model[0].buffers()), list(twin.buffers()))


def test_each_dropout_has_its_own_mask_and_a_seed_repeats_them():
    class Twice(nn.Module):
        def forward(self, x):
            return [nn.functional.dropout(x, 0.5, self.training) for _ in range(2)]

    def masks(seed, **mode):
        torch.manual_seed(seed)
        net = cg.wrap_module(Twice(), "jax", route="fused")
        return [np.asarray(x) for x in net.apply({}, net.state, ramp(64), **mode)[0]]

    first = masks(0)
    assert_same(masks(0), first)
    assert (first[0] != first[1]).any() and (first[0] != masks(1)[0]).any()
    assert_same(masks(0, training=False), [ramp(64)] * 2)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:`torch.jit.script`")
@pytest.mark.parametrize("route", ["callback", "fused"])
def test_a_model_with_a_scripted_part(route):
    model = nn.Sequential(torch.jit.script(nn.Sequential(nn.Linear(3, 2), nn.Tanh())))
    net, x = cg.wrap_module(model, "jax", route=route), ramp(4, 3)
    gradients = jax.jit(jax.grad(lambda p: (net.apply(p, net.state, x)[0] ** 2).sum()))(net.params)
    model(torch.tensor(x)).square().sum().backward()
    for key, weight in model.named_parameters():
        assert_close(gradients[key], weight.grad)


def test_a_pickled_model_is_still_fused():
    net = cg.wrap_module(nn.Linear(2, 3), "jax", route="fused")
    again = pickle.loads(pickle.dumps(net))
    apply = jax.jit(lambda x: again.apply(again.params, again.state, x)[0])
    assert "custom_call" not in apply.lower(ramp(2)).as_text()
    assert_close(apply(ramp(2)), net.apply(net.params, net.state, ramp(2))[0])
    assert_same(again.state["random key"], net.state["random key"])
