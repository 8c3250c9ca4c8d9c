"""An Adam step of LoRA on a model of distilgpt2's size, with Optax and in torch."""

import concurrent.futures
import multiprocessing

import numpy as np

from harness import Baseline, Figure, Row, Step, require_equal, time_steps
from memory import ENVIRONMENT, host_peak

OVER_OWN_TIME, OVER_OWN_PEAK = 1.15, 1.3
IDS = np.random.default_rng(0).integers(0, 50257, (2, 32))
# The steps are compared by their losses, which must therefore stay the same.
RATE = 1e-12


def adapted():
    import peft
    import torch
    import transformers

    torch.manual_seed(0)
    base = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6))
    config = peft.LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True)
    return peft.get_peft_model(base, config).eval()


def in_torch(model):
    import torch

    optimizer = torch.optim.Adam([w for w in model.parameters() if w.requires_grad], RATE)
    ids = torch.tensor(IDS)

    def start():
        optimizer.zero_grad()
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        return loss.detach()

    return Step(start, lambda _: None, lambda loss: [loss.numpy()])


def in_jax(model):
    import jax
    import optax

    import crossgrad as cg

    net, optimizer = cg.wrap_module(model, "jax", share_frozen=True), optax.adam(RATE)
    carried = [net.params, net.state, optimizer.init(net.params)]

    @jax.jit
    def step(params, state, moments, ids):
        def loss(params):
            out, new_state = net.apply(params, state, input_ids=ids, labels=ids)
            return out.loss, new_state

        (value, state), gradients = jax.value_and_grad(loss, has_aux=True)(params)
        updates, moments = optimizer.update(gradients, moments)
        return value, optax.apply_updates(params, updates), state, moments

    def start():
        value, *carried[:] = step(*carried, IDS)
        return value, carried

    return Step(start, jax.block_until_ready, lambda result: [np.asarray(result[0])])


SIDES = {"own": in_torch, "crossgrad": in_jax}


def peak(side):
    """From after the imports, so the model, the trace and the first steps all count."""
    import jax
    import optax  # noqa: F401
    import peft  # noqa: F401
    from transformers import GPT2LMHeadModel  # noqa: F401

    jax.devices()

    def train():
        step = SIDES[side](adapted())
        for _ in range(3):
            step.run()

    return host_peak(train)


def measure_peak(settings):
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        own, ours = pool.map(peak, SIDES)
    return [Figure("MB", [ours], [Baseline("target's own", [own], OVER_OWN_PEAK)])]


def measure_time(settings):
    steps = {side: make(adapted()) for side, make in SIDES.items()}
    require_equal(steps)
    times = time_steps(settings, steps)
    return [
        Figure("µs", times["crossgrad"], [Baseline("target's own", times["own"], OVER_OWN_TIME)])
    ]


ROWS = [
    Row("lora/step", measure_time, devices=("cpu",)),
    Row("lora/peak", measure_peak, devices=("cpu",), environment=ENVIRONMENT),
]
