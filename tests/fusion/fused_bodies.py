"""Bodies that a translator of the forward pass gets wrong, and what the tests of them share."""

import jax
import numpy as np
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import crossgrad as cg

X = np.array([0.25, -1.5, 2.75, 0.875], "float32")
WEIGHTS = np.array([1.0, -0.5, 0.25, 2.0], "float32")
fuse = cg.wrap("jax", "torch", route="fused")


def custom(forward, backward, decorate=lambda rule: rule):
    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return forward(x)

        @staticmethod
        @decorate
        def backward(ctx, gradient):
            return backward(*ctx.saved_tensors, gradient)

    return Custom.apply


rounded = custom(torch.round, lambda x, gradient: gradient)
clipped = custom(torch.clone, lambda x, gradient: gradient.clamp(-0.1, 0.1))
sine_once = custom(
    torch.sin, lambda x, gradient: gradient * x.cos(), torch.autograd.function.once_differentiable
)


def doubled_by_a_hook(x):
    y = x.cumsum(0) * x
    if y.requires_grad:
        y.register_hook(lambda gradient: 2 * gradient)
    return y * x


def with_a_constant_factor(x):
    with torch.no_grad():
        factor = x.exp()
    return factor * x.cumsum(0) * x


def written_through_views(x):
    y = x.cumsum(0) * x
    y[1:3].mul_(3)
    y.view(2, 2)[0, 0] = 5
    return y * x


def filled_into_zeros(x):
    out = x.new_zeros(2, 2)
    row = out[1]
    out[0] = x[:2] * x[2:]
    out[1] += x[1:3].sin()
    return out.t().flatten() * x + row.sum()


def force(x):
    x = x if x.requires_grad else x.detach().requires_grad_()
    return torch.autograd.grad((x.sin() * x.cumsum(0)).sum(), x, create_graph=True)[0]


def writing_its_argument(x):
    return F.relu(x, inplace=True).cumsum(0) ** 2


def branching_on_constants(x):
    steps = torch.arange(4)
    scale = steps.sum().item() if (steps >= 0).all() else 0
    return torch.cat([x[steps % 2 == 0], x[steps.tolist()[1::2]]]) * x * scale


BODIES = {
    "straight through": lambda x: rounded(x).cumsum(0) ** 2 * x,
    "hook": doubled_by_a_hook,
    "no_grad": with_a_constant_factor,
    "views": written_through_views,
    "zeros": filled_into_zeros,
    "checkpoint": lambda x: checkpoint(lambda y: y.sin() * y.cumsum(0), x, use_reentrant=False),
    "force": force,
    "kinks": lambda x: ((x - 0.25).relu() + (x + 1.5).abs() + x.clamp(max=0.875)) * x.cumsum(0),
    "argument": writing_its_argument,
    "constants": branching_on_constants,
    "item": lambda x: x.cumsum(0) * x * x.sum().item(),
    "float64": lambda x: (((x.double() + 1e8) - 1e8) * x.cumsum(0)).float(),
    "int64": lambda x: x * x.cumsum(0) * ((torch.arange(4, device=x.device) + 70000) ** 2 / 2**32),
    "complex": lambda x: torch.fft.ifft(torch.fft.fft(x) ** 2 * 1j).imag,
}


def orders_in_torch(body):
    """The value, the gradient, the Jacobian and the Hessian."""
    x, functional = torch.tensor(X), torch.autograd.functional
    run = lambda x: body(x.clone())
    loss = lambda x: run(x) @ torch.tensor(WEIGHTS)
    derivatives = functional.jacobian(loss, x), functional.jacobian(run, x)
    return [run(x).detach(), *derivatives, functional.hessian(loss, x)]


def orders_in_jax(fn):
    loss = lambda x: fn(x) @ WEIGHTS
    return [fn, jax.grad(loss), jax.jacfwd(fn), jax.hessian(loss)]
