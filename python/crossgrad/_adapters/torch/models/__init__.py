"""`torch.nn.Module`s: as the model that is wrapped, and as what a torch caller gets."""

from __future__ import annotations

import torch

from ...._keras import is_layer
from ...._protocol import Bridge, Functional, Models


class TorchModels(Models):
    def functional(self, model: object) -> Functional | None:
        if is_layer(model, "torch"):
            from ...._keras.form import KerasForm

            return KerasForm(model)
        from .form import TorchForm

        return TorchForm(model) if self.is_native(model) else None

    def is_native(self, model: object) -> bool:
        return isinstance(model, torch.nn.Module)

    def present(self, bridge: Bridge) -> object:
        from .module import WrappedModule

        return WrappedModule(bridge)
