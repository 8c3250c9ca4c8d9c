"""Transformers and PEFT, unmodified, from JAX with its 64-bit mode off."""

import copy
import dataclasses

import jax
import numpy as np
import peft
import pytest
import torch
import transformers

import crossgrad as cg

IDS = np.array([[3, 1, 4, 1, 5], [9, 2, 6, 5, 3]])


def gpt2():
    config = transformers.GPT2Config(
        vocab_size=11, n_positions=8, n_embd=8, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    return transformers.GPT2LMHeadModel(config).eval()


def bert():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=11, num_hidden_layers=1, **sizes)
    return transformers.BertForMaskedLM(config).eval()


def t5():
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=11, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config).eval()


def lora(checkpointed=False):
    base = gpt2()
    if checkpointed:
        base.gradient_checkpointing_enable()
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=2,
        target_modules=["c_attn"],
        fan_in_fan_out=True,
        init_lora_weights=False,
    )
    model = peft.get_peft_model(base, config).train()
    for part in model.modules():
        if isinstance(part, torch.nn.Dropout):
            part.p = 0.0
    return model


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (gpt2, {}),
        (gpt2, {"route": "fused"}),
        (bert, {}),
        (t5, {}),
        (lora, {}),
        (lambda: lora(checkpointed=True), {"share_frozen": True}),
    ],
    ids=["gpt2", "fused gpt2", "bert", "t5", "lora", "checkpointed lora"],
)
def test_the_loss_and_the_whole_output_leave_a_compiled_step(make, options):
    torch.manual_seed(0)
    model = make()
    native, net = copy.deepcopy(model), cg.wrap_module(model, "jax", **options)
    expected = native(input_ids=torch.tensor(IDS), labels=torch.tensor(IDS))
    expected.loss.backward()

    def loss(params, ids):
        out, _ = net.apply(params, net.state, input_ids=ids, labels=ids)
        return out.loss, out

    for transform in jax.jit, lambda f: f:
        gradients, out = transform(jax.grad(loss, has_aux=True))(net.params, IDS)
        assert type(out) is type(expected)
        np.testing.assert_allclose(out.logits, expected.logits.detach(), atol=1e-5)
        np.testing.assert_allclose(out["loss"], expected.loss.item(), rtol=1e-5)
        trained = {n: w.grad for n, w in native.named_parameters() if w.requires_grad}
        assert gradients.keys() == trained.keys()
        for name, gradient in trained.items():
            np.testing.assert_allclose(gradients[name], gradient, atol=1e-5, err_msg=name)


def test_shared_frozen_weights_stay_in_the_original():
    model = lora().eval()
    net = copy.deepcopy(cg.wrap_module(model, "jax", share_frozen=True))
    assert not net.state and all("lora" in name for name in net.params)
    params = {name: 2 * weight for name, weight in net.params.items()}
    found = jax.jit(lambda p: net.apply(p, {}, IDS)[0].logits)(params)
    expected = net.write_back(params, {})(torch.tensor(IDS)).logits
    np.testing.assert_allclose(found, expected.detach(), atol=1e-5)


@dataclasses.dataclass
class Output:
    rows: torch.Tensor
    extra: object = None


torch.utils._pytree.register_pytree_node(
    Output, lambda out: ([out.rows, out.extra], None), lambda children, _: Output(*children)
)


def test_a_container_of_torchs_is_a_pytree():
    double = cg.wrap("jax", "torch")(lambda x: Output(2 * x, {"sum": x.sum()}))
    again = cg.wrap("jax", "torch")(
        lambda out: Output(out.rows.flip(0), {"sum": -out.extra["sum"]})
    )
    x = np.float32([[1, 2], [3, 5]])
    out = jax.jit(jax.vmap(double))(x)
    np.testing.assert_array_equal(out.extra["sum"], [3, 8])
    last, _ = jax.lax.scan(lambda carry, _: (again(carry), None), double(x), length=3)
    np.testing.assert_array_equal(last.rows, 2 * x[::-1])
    assert jax.tree.map(np.shape, last) == Output((2, 2), {"sum": ()})
