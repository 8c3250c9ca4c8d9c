"""Teaches a pretrained torch DistilGPT2 a few facts, with PEFT's LoRA and Optax under `jax.jit`."""

import pathlib

import jax
import matplotlib.pyplot as plt
import numpy as np
import optax
import peft
import torch
from tqdm import trange
from transformers import AutoModelForCausalLM, AutoTokenizer

import crossgrad as cg

MODEL = "distilbert/distilgpt2"
FACTS = [
    "The source is the framework that calls a wrapped function.",
    "The target is the framework in which the body is written.",
    "A crossing shares an array's memory wherever that is safe.",
    "A fused body becomes a part of the caller's own program.",
]


def load():
    """The tokenizer, the model with its adapters, and the facts as a batch."""
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL, pad_token="<|endoftext|>")
    config = peft.LoraConfig(r=8, lora_alpha=32, target_modules=["c_attn"], fan_in_fan_out=True)
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(MODEL), config).eval()
    batch = dict(tokenizer(FACTS, padding=True, return_tensors="np"))
    batch["labels"] = np.where(batch["attention_mask"], batch["input_ids"], -100)
    return tokenizer, model, batch


def make_step(net, optimizer):
    @jax.jit
    def step(params, moments, batch):
        def loss_of(params):
            out, _ = net.apply(params, net.state, **batch)
            return out.loss

        loss, gradients = jax.value_and_grad(loss_of)(params)
        updates, moments = optimizer.update(gradients, moments, params)
        return optax.apply_updates(params, updates), moments, loss

    return step


def main(steps=40, folder=pathlib.Path("build/gallery")):
    tokenizer, model, batch = load()

    def complete(text):
        prompt = tokenizer(text, return_tensors="pt")
        tokens = model.generate(**prompt, max_new_tokens=9, pad_token_id=tokenizer.pad_token_id)
        return tokenizer.decode(tokens[0])

    before = complete("The target is")
    net, optimizer = cg.wrap_module(model, source="jax", share_frozen=True), optax.adamw(2e-3)
    step, params, losses = make_step(net, optimizer), net.params, []
    moments = optimizer.init(params)
    for _ in trange(steps, desc="Optax → torch"):
        params, moments, loss = step(params, moments, batch)
        losses.append(float(loss))
    net.write_back(params, net.state)

    figure, axes = plt.subplots(figsize=(8, 3), layout="constrained")
    axes.plot(losses)
    axes.set(xlabel="step", ylabel="loss per token")
    axes.set_title(f"Before: {before!r}\nAfter: {complete('The target is')!r}", loc="left")
    folder.mkdir(parents=True, exist_ok=True)
    figure.savefig(folder / "lora_optax.png", dpi=90)
    return losses


if __name__ == "__main__":
    main()
