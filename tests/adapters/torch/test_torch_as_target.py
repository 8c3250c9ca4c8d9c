"""What is particular to torch bodies."""

import types

import jax
import jax.numpy as jnp
import torch

import crossgrad as cg


def test_a_hook_that_clips_gradients_leaves_the_tangent_alone():
    @cg.wrap("jax", "torch")
    def body(x):
        doubled = 2 * x
        doubled.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
        return doubled * x

    x = jnp.array([1.0, 2.0, 3.0])
    assert jax.jvp(body, (x,), (x,))[1].tolist() == [4, 16, 36]


def test_a_namespace_is_a_container():
    body = cg.wrap("jax", "torch")(lambda given: types.SimpleNamespace(y=given.x.square(), tag="t"))
    assert jax.grad(lambda x: body(types.SimpleNamespace(x=x)).y)(3.0) == 6


def test_a_layer_initialises_itself_from_real_data_and_not_from_shape_inference():
    class Centre(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.mean, self.is_set = torch.nn.Parameter(torch.zeros(())), False

        def forward(self, x):
            if not self.is_set:
                self.mean.data.copy_(x.mean())
                self.is_set = True
            return x - self.mean

    centre = jax.jit(cg.wrap("jax", "torch")(Centre()))
    assert centre(jnp.array([2.0, 4.0])).tolist() == [-1, 1]
