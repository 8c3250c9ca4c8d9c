"""Bridges from torch to JAX that check nothing, and so bound what any bridge can reach.

They know only dense float32 arrays on the CPU, and use the frameworks' private entry points. A
body has one argument, and one result.
"""

import itertools

_numbers = itertools.count()


def _crossings():
    import jax
    import torch
    from jaxlib import _jax

    device = jax.devices()[0]
    return (
        lambda x: _jax.dlpack_managed_tensor_to_buffer(torch._C._to_dlpack(x), device, None),
        lambda x: torch._C._from_dlpack(_jax.buffer_to_dlpack_managed_tensor(x)),
    )


def _passes(body):
    """From tensors to tensors. The backward program repeats the body, and so needs no residuals."""
    import jax

    from crossgrad._adapters.jax.target.inline import inline

    to_jax, to_torch = _crossings()
    forward = jax.jit(lambda x: inline([body(x)])[0])
    backward = jax.jit(lambda x, seed: inline(jax.vjp(body, x)[1](seed))[0])
    return (
        lambda x: to_torch(forward(to_jax(x))),
        lambda x, seed: to_torch(backward(to_jax(x), to_jax(seed))),
    )


def _function(run, pull):
    import torch

    class Bare(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return run(x)

        @staticmethod
        def backward(ctx, seed):
            return pull(*ctx.saved_tensors, seed)

    return Bare


def eager(body):
    import torch

    return vars(torch._C._FunctionBase)["apply"].__get__(None, _function(*_passes(body)))


def compilable(body):
    """Two operators, whose kernels the dispatcher calls with no layer between."""
    import torch

    space = f"bare{next(_numbers)}"
    library = torch.library.Library(space, "DEF")
    schemas = {"run": "(Tensor x) -> Tensor", "pull": "(Tensor x, Tensor seed) -> Tensor"}
    for (name, schema), kernel in zip(schemas.items(), _passes(body), strict=True):
        library.define(name + schema)
        library.impl(name, kernel, "CPU")
        library.impl(name, torch.library.fallthrough_kernel, "Autograd")
        library.impl(name, lambda x, *_: torch.empty_like(x), "Meta")
    operators = getattr(torch.ops, space)
    function = _function(operators.run.default, operators.pull.default)
    function.library = library
    return function.apply


def mappable(apply):
    """For one `torch.vmap` over the first axis. `apply` takes the whole batch."""
    import torch

    functorch = torch._C._functorch

    def call(x):
        level, suspended = functorch.maybe_get_level(x), functorch.pop_dynamic_layer_stack()
        result = apply(functorch.get_unwrapped(x))
        functorch.push_dynamic_layer_stack(suspended)
        return functorch._add_batch_dim(result, 0, level)

    return call


def scaling(value_and_grad):
    """For a scalar loss. It takes the gradient with the value, and multiplies it by the seed."""
    import torch

    to_jax, to_torch = _crossings()

    class Bare(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            loss, ctx.gradient = map(to_torch, value_and_grad(to_jax(x)))
            return loss

        backward = staticmethod(lambda ctx, seed: seed * ctx.gradient)

    return Bare.apply


def passing_on():
    """A function of many tensors that returns them, and so does not even leave torch."""
    import torch

    class Bare(torch.autograd.Function):
        forward = staticmethod(lambda ctx, *tensors: tuple(x.detach() for x in tensors))
        backward = staticmethod(lambda ctx, *seeds: seeds)

    return Bare.apply
