"""`wrap_module`: a whole model, trained by another framework's optimizer."""

from __future__ import annotations

from typing import Any

from .._runtime import registry
from .._wrap import FrameworkName, Route, check_route
from .bridge import Bridge
from .stateless import StatelessModel


def wrap_module(module: object, source: FrameworkName, *, route: Route = "auto") -> Any:
    """Makes a model of one framework trainable from the framework `source`.

    The result has weights of its own, copied once. Those of `module` stay as they are until
    `write_back`, which returns the model, or a new one if it is immutable. The result can be
    pickled and deep-copied if the model can.

    Args:
        module: A `torch.nn.Module`, a built Keras model or layer, a `tf.Module`, a Flax NNX
            module, an Equinox module, a pair of an Equinox module and its `eqx.nn.State`, or a
            model that the `Models` of a registered adapter knows.
        source: The framework that calls and trains it, as for `wrap`.
        route: How the model runs, as for `wrap`. A fused model has one more entry in its `state`,
            `"random key"`, from which it draws.

    Returns:
        For torch a `torch.nn.Module`, and for TF a Keras layer, both with `write_back()`; a model
            that is one already is returned as it is. For a registered adapter, what its
            `Models.present` makes. For any other source, an object with `params`, `state`,
            `apply(params, state, *args, training=None, **kwargs) -> (out, state)` and
            `write_back(params, state)`.

    Raises:
        TypeError: If `module` is no kind of model that crossgrad knows.
        ValueError: If it has not made its weights yet.

    Examples:
        >>> import crossgrad as cg, jax, jax.numpy as jnp, torch
        >>> model = torch.nn.Linear(2, 1, bias=False)
        >>> net = cg.wrap_module(model, source="jax")
        >>> loss = lambda params: net.apply(params, net.state, jnp.array([3.0, 4.0]))[0].sum()
        >>> jax.grad(loss)(net.params)
        {'weight': Array([[3., 4.]], dtype=float32)}
        >>> net.write_back({"weight": jnp.ones((1, 2))}, net.state).weight.data
        tensor([[1., 1.]])
    """
    check_route(route)
    adapter = registry.resolve(source, "source").adapter
    if adapter.models.is_native(module):
        return module
    bridge = Bridge(module, adapter.name, route=route)
    presented = adapter.models.present(bridge)
    return StatelessModel(bridge) if presented is None else presented
