"""Idioms of torch that read a value or keep state, and options that change between calls."""

import copy
import dataclasses
import os

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from fused_bodies import X, fuse
from torch import nn
from torch.utils.checkpoint import checkpoint

import crossgrad as cg
from support import DEVICE, assert_close, assert_same, ramp


def picked(x):
    table = x[:, None] * x.flip(0)
    first, last = x.argmax(), x.argmin() - 4
    table[None, last, 1:] = x[first] * x[1:]
    table[first].clamp_(max=5)
    table[last][0] += 1
    return table[..., first] + table[first, last] + table[x.new_tensor([0, 2]).long(), last].sum()


def renormed(x):
    peak = x.max()
    scale = peak.item()
    scale += 1
    return x * peak / scale


IDIOMS = {
    "index by a value": picked,
    "item": renormed,
    "distribution": lambda x: torch.distributions.Normal(x, x.exp(), True).log_prob(x.flip(0)),
    "weight norm": lambda x: torch._weight_norm(x.view(2, 2), x[:2, None].exp(), 0).flatten(),
    "shifts": lambda x: x * ((x.long().abs() << 3) >> 1),
}


@pytest.mark.parametrize("name", IDIOMS)
def test_the_value_and_the_gradient_are_torchs(name):
    x, seed = torch.tensor(X, requires_grad=True), ramp(4)
    expected = IDIOMS[name](x)
    value, pull = jax.vjp(fuse(IDIOMS[name]), X)
    assert_close([value, *pull(seed)], [expected, *torch.autograd.grad(expected, x, x.new(seed))])


def test_what_torch_would_refuse_spoils_the_result():
    density = fuse(lambda x: torch.distributions.Exponential(x, validate_args=True).log_prob(x * x))
    quotient = fuse(lambda a, b: (a // b).float())
    numbers = jax.numpy.array([7, -4])
    assert_same(jax.jit(quotient)(numbers, numbers - 2), np.array([1, 0], "float32"))
    assert np.isnan(quotient(numbers, numbers + 4)).all() and np.isnan(density(X)).all()


class Drawing(nn.Module):
    def __init__(self, draw):
        super().__init__()
        self.draw = draw

    def forward(self, x):
        return self.draw(x)


def drawn(draw):
    net = cg.wrap_module(Drawing(draw), "jax", route="fused")
    return lambda x: net.apply(net.params, net.state, x)[0]


def test_a_checkpoint_in_the_body_repeats_its_masks():
    inner = lambda x: F.dropout(x, 0.5) * x
    model = drawn(lambda x: F.dropout(checkpoint(inner, x, use_reentrant=False), 0.5))
    value, pull = jax.vjp(model, np.ones(256, "float32"))
    assert_close(pull(np.ones(256, "float32"))[0], 2 * value)
    assert 0.15 < (value > 0).mean() < 0.35


def test_choices_follow_their_weights():
    weights = np.array([0.6, 0, 0.1, 0.3], "float32")
    many, apart = drawn(lambda p: [p.multinomial(2000, True), p.multinomial(3)])(weights)
    np.testing.assert_allclose(np.bincount(many) / 2000, weights, atol=0.04)
    assert sorted(apart.tolist()) == [0, 2, 3]


def test_a_generator_of_the_bodys_own_is_refused():
    own = lambda x: torch.randn(4, device=x.device, generator=torch.Generator(x.device))
    with pytest.raises(cg.FusionError, match="generator of its own"):
        drawn(own)(X)


def test_an_encoder_in_evaluation_takes_a_padding_mask():
    layer = nn.TransformerEncoderLayer(4, 2, 4, 0.0, batch_first=True)
    model, mask = nn.TransformerEncoder(layer, 1).eval(), np.array([[False, False, True]])
    net, x = cg.wrap_module(copy.deepcopy(model), "jax", route="fused"), np.sin(ramp(1, 3, 4))
    found = net.apply(net.params, net.state, x, src_key_padding_mask=mask)[0]
    assert_close(found, model(torch.tensor(x), src_key_padding_mask=torch.tensor(mask)))


def test_a_count_may_be_kept_but_not_used():
    counts = {"logged": 0, "used": 0}

    def logs(x):
        counts["logged"] += 1
        return x * 2

    def warms_up(x):
        counts["used"] += 1
        return x * (2 if counts["used"] > 1000 else 1)

    assert_close(fuse(logs)(X), 2 * X)
    with pytest.raises(cg.FusionError, match="previous call has stored"):
        fuse(warms_up)(X)


def test_changes_that_torch_does_not_count_are_seen(monkeypatch):
    scale = torch.ones(4, device=DEVICE)
    fused = fuse(lambda x: x * scale * int(os.environ["FACTOR"]))
    for factor in 1, 2:
        monkeypatch.setenv("FACTOR", str(factor))
        assert_close(fused(X), factor * X)
    scale.data = scale * 3
    assert_close(fused(X), 6 * X)
    if DEVICE == "cpu":
        scale.numpy()[:] = 4
        assert_close(fused(X), 8 * X)


@pytest.mark.skipif(DEVICE != "cpu", reason="On a GPU this raises")
def test_a_call_keeps_the_constants_that_it_saw():
    scale, shift = torch.ones(4), np.ones(4, "float32")
    fused = fuse(lambda x: x * x * scale + x * torch.tensor(shift))

    def twice(x):
        first = fused(x)
        scale.mul_(2)
        shift[:] = 5
        return (first + fused(x)).sum()

    assert_close(jax.jit(jax.value_and_grad(twice))(X), ((3 * X * X + 6 * X).sum(), 6 * X + 6))


def test_the_callers_inference_mode_does_not_matter():
    with torch.inference_mode():
        assert_close(jax.grad(fuse(lambda x: (x * x).sum()))(X), 2 * X)


def test_a_token_past_the_end_spoils_the_gradient_too():
    rows = fuse(lambda table, tokens: F.embedding(tokens, table, padding_idx=0).sum())
    slope = jax.jit(jax.grad(rows))
    assert_same(slope(ramp(3, 1), np.array([0, 2, 2])), np.array([[0], [0], [2]], "float32"))
    assert np.isnan(slope(ramp(3, 1), np.array([0, 2, 3]))).all()


@pytest.mark.skipif(DEVICE != "cpu", reason="TensorFlow is not tested on a GPU")
def test_auto_keeps_an_argument_live_that_may_change():
    import tensorflow as tf

    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Options:
        rate: float

    scaled = cg.wrap("tf", "jax")(jax.jit(lambda x, a, b, c: x * a["rate"] * b.rate * c[0]))
    table, options = {"rate": 1.0}, Options(1.0)
    step = tf.function(lambda x: scaled(x, table, options, (2.0,)), jit_compile=True)
    with cg.trace() as trace:
        assert_close(step(X), 2 * X)
    assert any("args[1] may change" in (event.why or "") for event in trace.events)
    table["rate"], options.rate = 3.0, 5.0
    assert_close(step(X), 30 * X)
