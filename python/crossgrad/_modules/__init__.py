"""`wrap_module`: a whole model, trained by another framework's optimizer."""

from __future__ import annotations

from typing import Any

from .. import _keras
from .._runtime import registry
from .._wrap import FrameworkName, Route, check_route
from .bridge import Bridge
from .stateless import StatelessModel


def wrap_module(
    module: object,
    source: FrameworkName,
    *,
    out: object = None,
    copy: bool | None = None,
    route: Route = "auto",
    share_frozen: bool = False,
) -> Any:
    """Makes a model of one framework trainable from the framework `source`.

    The result has weights of its own, copied once. Those of `module` stay as they are until
    `write_back`, which returns the model, or a new one if it is immutable. The result can be
    pickled and deep-copied if the model can.

    Args:
        module: A `torch.nn.Module`, a built Keras model or layer, a `tf.Module`, a Flax NNX
            module, an Equinox module, a pair of an Equinox module and its `eqx.nn.State`, a pair
            of a Linen module or a transformed Haiku function and the result of its `init`, or a
            model that the `Models` of a registered adapter knows.
        source: The framework that calls and trains it, as for `wrap`. `"keras"` asks for a layer
            on whichever backend Keras runs.
        out: The result of the model's own call, as for `wrap`. That of other methods is inferred.
        copy: As for `wrap`. It applies to the weights too.
        route: How the model runs, as for `wrap`. A fused model has one more entry in its `state`,
            `"random key"`, from which it draws.
        share_frozen: A torch model computes with its own frozen weights. They are neither copied
            nor among the result's weights, which suits an adapter on a large model.

    Returns:
        For torch a `torch.nn.Module`, and for TF and Keras a Keras layer, both with the model's
            methods and parts, and with `write_back()`; a model that is one already is returned as
            it is. For a registered adapter, what its `Models.present` makes. For any other source,
            an object with `params`, `state`,
            `apply(params, state, *args, training=None, **kwargs) -> (out, state)`, `method(name)`
            and `write_back(params, state)`.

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
    for_keras = registry.is_keras(source)
    if _keras.is_layer(module) if for_keras else adapter.models.is_native(module):
        return module
    bridge = Bridge(module, adapter.name, None, route, out, copy, share_frozen)
    if for_keras:
        from .._keras.layer import WrappedLayer

        return WrappedLayer(bridge)
    presented = adapter.models.present(bridge)
    return StatelessModel(bridge) if presented is None else presented
