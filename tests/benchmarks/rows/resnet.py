"""ResNet-18 in training mode through `wrap_module`, beside torch's own step and wrap-torch2jax."""

import copy
import functools
import importlib.util

import numpy as np

from harness import Row, Step, require_equal
from kits import kit
from rows.steps import OVER_OWN, beside_own

IMAGES = {"cpu": (16, 3, 64, 64), "cuda": (256, 3, 224, 224)}
# What the steps are compared by: the last layer's gradient, which rounding does not blur.
CHECKED = "fc.weight"


def resnet_steps(device):
    import jax
    import timm
    import torch

    import crossgrad as cg

    in_torch, in_jax = kit("torch", device), kit("jax.jit", device)
    torch.manual_seed(0)
    model = timm.create_model("resnet18", zero_init_last=False).to(device)
    shape, random = IMAGES[device], np.random.default_rng(0)
    images, seed = (random.standard_normal(s, "float32") for s in (shape, (shape[0], 1000)))
    names, weights = zip(*model.named_parameters())
    own_batch = in_torch.array(images), in_torch.array(seed)
    batch = in_jax.array(images), in_jax.array(seed)

    def own():
        return torch.autograd.grad(model(own_batch[0]), weights, own_batch[1])

    net = cg.wrap_module(copy.deepcopy(model), "jax")

    def compiled(apply):
        @jax.jit
        def step(params, state, images, seed):
            _, pullback, state = jax.vjp(lambda p: apply(p, state, images), params, has_aux=True)
            return pullback(seed)[0], state

        start = functools.partial(step, net.params, net.state, *batch)
        return Step(start, jax.block_until_ready, lambda result: [in_jax.numpy(result[0][CHECKED])])

    checked = names.index(CHECKED)
    steps = {"own": Step(own, in_torch.wait, lambda result: [in_torch.numpy(result[checked])])}
    steps["crossgrad"] = compiled(net.apply)
    if importlib.util.find_spec("wrap_torch2jax"):
        steps["peer"] = compiled(peer(copy.deepcopy(model), own_batch[0]))
    require_equal(steps, 1e-2 if device == "cuda" else 1e-4)
    return steps


def measure(settings):
    steps = resnet_steps(settings.device)
    return beside_own(settings, steps, "wrap-torch2jax", OVER_OWN[settings.device])


def peer(model, images):
    """It has no place for state, so it is spared the running statistics."""
    import torch
    import wrap_torch2jax

    torch.func.replace_all_batch_norm_modules_(model)
    params = {name: weight.detach() for name, weight in model.named_parameters()}
    call = wrap_torch2jax.torch2jax(
        lambda params, x: torch.func.functional_call(model, params, x),
        params,
        images,
        nondiff_argnums=(1,),
    )
    return lambda params, state, images: (call(params, images), state)


ROWS = [Row("resnet/jax.jit-torch", measure)]
