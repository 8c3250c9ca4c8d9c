"""`torch.nn.Module`s: as the model that is wrapped, and as what a torch caller gets."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch

from ..._modules.bridge import Bridge
from ..._modules.functional import Functional, Weights, has_parameter
from . import private, transforms
from .replica import Substitution

# The GPU's kernel for many copies lacks some of the other types.
_COPIED_TOGETHER = (torch.float32, torch.float16, torch.bfloat16, torch.int32, torch.int64)


def functional(module: object) -> Functional | None:
    return _TorchForm(module) if is_native(module) else None


def is_native(module: object) -> bool:
    return isinstance(module, torch.nn.Module)


def present(bridge: Bridge) -> WrappedModule:
    return WrappedModule(bridge)


class _TorchForm(Functional):
    def __init__(self, module: Any) -> None:
        self.module, self.name, self.training = module, type(module).__name__, module.training
        self.roles = {
            name: "trained" if weight.requires_grad else "frozen"
            for name, weight in module.named_parameters()
        }
        for name, _ in module.named_buffers():
            self.roles[name] = "state"
        for name, weight in self.read().items():
            if torch.nn.parameter.is_lazy(weight):
                raise ValueError(
                    f'{self.name}: "{name}" has no shape yet. Call the model once before '
                    "wrap_module."
                )
        self.dtypes = {name: buffer.dtype for name, buffer in module.named_buffers()}
        self.takes_training = has_parameter(module.forward, "training")
        self.substitution = Substitution(module, self.read())

    def read(self) -> Weights:
        found = dict(self.module.named_parameters()) | dict(self.module.named_buffers())
        return {name: found[name] for name in self.roles}

    def mode(self, training: bool | None) -> Hashable:
        return training, self.substitution.flags(training)

    def apply(
        self, weights: Weights, mode: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, Weights]:
        training, flags = mode
        if self.takes_training and training is not None:
            kwargs = {**kwargs, "training": training}
        # Modules write to their buffers, and BatchNorm's kernel does so without saying.
        buffers = _writable(weights, self.dtypes)
        # An RNN, which runs in place, repacks its weights on a GPU without changing them.
        watched = () if self.substitution.in_place else weights.keys() - buffers.keys()
        versions = {n: weights[n]._version for n in watched if not weights[n].is_inference()}
        out, buffers = self.substitution.call(weights | buffers, flags, args, kwargs)
        for name, version in versions.items():
            if weights[name]._version != version:
                raise ValueError(
                    f'{self.name}: the call wrote to the parameter "{name}". Keep what a call '
                    "changes in a buffer, or change the parameter between steps."
                )
        return out, {name: buffer.detach() for name, buffer in buffers.items()}

    def write_back(self, weights: Weights) -> object:
        with self.substitution.lock, torch.no_grad():
            for name, own in self.read().items():
                own.copy_(weights[name])
        return self.module


def _writable(weights: Weights, dtypes: dict[str, Any]) -> Weights:
    """Copies of the buffers. An integer that the source has narrowed has its own type again."""
    is_transformed = transforms.are_active(weights.values()) or transforms.may_have_tangents()
    together = private.copy_each is not None and not is_transformed
    copies: Weights = {}
    groups: dict[Hashable, list[str]] = {}
    for name, own in dtypes.items():
        buffer = weights[name]
        dtype = buffer.dtype if buffer.is_floating_point() else own
        if together and buffer.dtype in _COPIED_TOGETHER and not buffer.requires_grad:
            copies[name] = torch.empty_like(buffer, dtype=dtype)
            groups.setdefault((buffer.dtype, dtype, buffer.get_device()), []).append(name)
        else:
            copies[name] = buffer.detach().to(dtype, copy=True)
    # A kernel for each would keep the GPU waiting for the model's first one.
    for names in groups.values():
        private.copy_each([copies[name] for name in names], [weights[name] for name in names])
    return copies


class WrappedModule(torch.nn.Module):
    """Another framework's model, with its weights as parameters and its state as buffers."""

    def __init__(self, bridge: Bridge) -> None:
        super().__init__()
        self._bridge = bridge
        # Per weight: its name, the modules that lead to it, its name there, and if it is state.
        self._places: list[tuple[str, tuple[str, ...], str, bool]] = []
        for name, value in bridge.initial_weights().items():
            *path, leaf = name.split(".")
            owner: Any = self
            # The tables take names that are also a module's methods, such as "apply" or "type".
            for part in path:
                owner = owner._modules.setdefault(part, torch.nn.Module())
            role = bridge.roles[name]
            if role == "state":
                owner._buffers[leaf] = value
            else:
                owner._parameters[leaf] = torch.nn.Parameter(value, role == "trained")
            self._places.append((name, tuple(path), leaf, role == "state"))
        self.train(bridge.form.training is not False)
        self.register_load_state_dict_pre_hook(_check_checkpoint)

    def forward(self, *args: Any, training: bool | None = None, **kwargs: Any) -> Any:
        weights = self._weights()
        given = dict(weights)
        for name, _, _, is_state in self._places:
            if is_state:
                # The backward pass may read the old state after the buffer has the new one.
                given[name] = weights[name].clone()
        training = self.training if training is None else training
        out, updates = self._bridge(given, training, args, kwargs)
        for name, value in updates.items():
            weights[name].copy_(value.detach())
        return out

    def write_back(self) -> Any:
        """Copies the weights into the original model, and returns it.

        An Equinox model is immutable, so the result is a new one.
        """
        return self._bridge.write_back(self._weights())

    def load_state_dict(self, state_dict: Any, strict: bool = True, assign: bool = False) -> Any:
        # torch itself loads whatever fits before it reports what does not.
        _check(self._bridge, self._bridge.renamed(state_dict)[0], partial=not strict)
        return super().load_state_dict(state_dict, strict, assign)

    def extra_repr(self) -> str:
        return f"{self._bridge.name} in {self._bridge.target}"

    def _weights(self) -> Weights:
        weights = {}
        for name, path, leaf, is_state in self._places:
            owner: Any = self
            for part in path:
                owner = owner._modules[part]
            table = owner._buffers if is_state else owner._parameters
            # Pruning and parametrizations turn a parameter into a computed attribute.
            weights[name] = table[leaf] if leaf in table else getattr(owner, leaf)
        return weights


def _check_checkpoint(module: WrappedModule, state_dict: Any, prefix: str, *_: object) -> None:
    """Runs for an enclosing module's `load_state_dict` too, which does not tell if it is strict."""
    own = {key.removeprefix(prefix): v for key, v in state_dict.items() if key.startswith(prefix)}
    (renamed,) = module._bridge.renamed(own)
    _check(module._bridge, renamed, partial=True)
    for key in own:
        del state_dict[prefix + key]
    state_dict.update({prefix + key: value for key, value in renamed.items()})


def _check(bridge: Bridge, state_dict: Any, partial: bool) -> None:
    try:
        bridge.check(state_dict, bridge.specs, "the state_dict", partial)
    except (TypeError, ValueError) as error:
        # The type that torch raises for a checkpoint that does not fit.
        raise RuntimeError(str(error)) from None
