"""A few replayed steps with outstanding calls, for compute-sanitizer."""

import jax
import jax.numpy as jnp
import torch
from replay_bodies import wrapped

f, g = wrapped("jax", "torch"), wrapped("torch", "cupy")
step = jax.jit(jax.grad(lambda x, w: jax.lax.scan(lambda x, _: (f(x, w), 0), x, length=3)[0].sum()))
x = torch.ones(4, 4, device="cuda", requires_grad=True)
for _ in range(3):
    step(jnp.ones((3, 4)), jnp.eye(4)).block_until_ready()
    with torch.cuda.stream(torch.cuda.Stream()):
        y = g(g(x, x), x)
        y.sum().backward()
    torch.cuda.synchronize()
