"""Another framework's model as a `torch.nn.Module`."""

from __future__ import annotations

from typing import Any

import torch

from .... import _stored
from ...._protocol import Bridge, Weights
from .. import private
from ..source import checkpointing

_RANK_STRIDE = 0x9E3B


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
        self.register_load_state_dict_pre_hook(_stored.Named("torch checkpoint hook"))

    def __reduce_ex__(self, protocol: Any) -> Any:
        # Parametrizations and FSDP swap in classes of their own, which decide for themselves.
        if type(self) is not WrappedModule:
            return super().__reduce_ex__(protocol)
        return _stored.blank, (_stored.Named("torch module"),), self.__getstate__()

    def forward(self, *args: Any, training: bool | None = None, **kwargs: Any) -> Any:
        weights = self._weights()
        training = self.training if training is None else training
        if not self._state:
            return self._bridge(weights, training, args, kwargs)[0]
        is_recomputed = False
        if not torch.compiler.is_compiling() and checkpointing.may_be_active():
            state, is_recomputed = checkpointing.recall(self, lambda: self._lent_state(weights))
        else:
            state = self._lent_state(weights)
        out, updates = self._bridge(weights | state, training, args, kwargs)
        for name, value in () if is_recomputed else updates.items():
            if name in self._bridge.form.seeds and (rank := _data_parallel_rank()):
                value = _shifted(value, -rank)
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

    @property
    def _state(self) -> list[str]:
        return [name for name, _, _, is_state in self._places if is_state]

    def _lent_state(self, weights: Weights) -> Weights:
        """Copies, since the backward pass may read the old state after a buffer has the new one."""
        state = {name: weights[name].clone() for name in self._state}
        seeds = self._bridge.form.seeds
        # DDP gives every rank the first one's buffers, and would give it the same random numbers.
        if seeds and (rank := _data_parallel_rank()):
            state |= {name: _shifted(state[name], rank) for name in seeds if name in state}
        return state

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


def _data_parallel_rank() -> int:
    """This process's place among the replicas of the DDP model that is running, or 0."""
    if not torch.distributed.is_available() or not torch.distributed.is_initialized():
        return 0
    if private.active_ddp is None:
        return int(torch.distributed.get_rank())
    model = private.active_ddp()
    return 0 if model is None else torch.distributed.get_rank(model.process_group)


def _shifted(seed: torch.Tensor, rank: int) -> torch.Tensor:
    """Another stream's seed, far from those of neighbouring seeds. A negative rank undoes it."""
    words = seed.view(torch.int32 if seed.element_size() == 4 else torch.int64)
    return (words + rank * _RANK_STRIDE).view(seed.dtype)


def check_checkpoint(module: WrappedModule, state_dict: Any, prefix: str, *_: object) -> None:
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
