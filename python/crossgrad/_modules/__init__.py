"""`wrap_module`: a whole model, trained by another framework's optimizer.

Each kind of model has one `Functional` form, and each source one way to present a `Bridge`. Both
are in the `modules.py` of the framework's adapter, as `functional(module)` and `present(bridge)`.
"""

from __future__ import annotations

from typing import Any

from .._runtime import registry
from .._wrap import FrameworkName
from .bridge import Bridge, support_of
from .stateless import StatelessModel


def wrap_module(module: object, source: FrameworkName) -> Any:
    """Makes a model of one framework trainable from the framework `source`.

    Args:
        module: A `torch.nn.Module`, a built Keras model or layer, a `tf.Module`, a Flax NNX
            module, an Equinox module, or a pair of an Equinox module and its `eqx.nn.State`.
        source: The framework that calls and trains it, as a name or a module.

    Returns:
        For torch a `torch.nn.Module`, and for TF a Keras layer, both with `write_back()`. For any
        other source, an object with `params`, `state`, `write_back(params, state)` and
        `apply(params, state, *args, **kwargs) -> (out, state)`. It has weights of its own, and
        those of `module` stay as they are until `write_back`.
    """
    name = registry.resolve(source, "source").adapter.name
    support = support_of(name)
    if hasattr(support, "is_native") and support.is_native(module):
        return module
    return getattr(support, "present", StatelessModel)(Bridge(module, name))
