"""Another framework's model as a `torch.nn.Module`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from .... import _stored
from ...._core import Tree
from ...._protocol import Bridge, Weights
from ...._protocol.models import Entry, Path
from ...._runtime.forms import Composite
from ...._runtime.members import path_of
from ..source import checkpointing, transforms
from . import seeds
from .parts import WEIGHT_HOOKS, Facade, Part


class WrappedModule(Facade):
    """Another framework's model, with its weights as parameters and its state as buffers."""

    def __init__(self, bridge: Bridge) -> None:
        super().__init__()
        self._bridge = bridge
        # Per weight: its name, the modules that lead to it, its name there, and if it is state.
        self._places: list[tuple[str, tuple[str, ...], str, bool]] = []
        made_up = bridge.form.made_up_seeds if isinstance(bridge.form, Composite) else ()
        for name, value in bridge.initial_weights().items():
            *path, leaf = name.split(".")
            owner, role = self._part(tuple(path)), bridge.roles[name]
            if role == "state":
                owner._buffers[leaf] = value.random_() if name in made_up else value
            else:
                owner._parameters[leaf] = torch.nn.Parameter(value, role == "trained")
            self._places.append((name, tuple(path), leaf, role == "state"))
        self._find_switches()
        self.train(bridge.form.training is not False)
        self.register_load_state_dict_pre_hook(_stored.Named("torch checkpoint hook"))

    def __reduce_ex__(self, protocol: Any) -> Any:
        # Parametrizations and FSDP swap in classes of their own, which decide for themselves.
        if type(self) is not WrappedModule:
            return super().__reduce_ex__(protocol)
        return _stored.blank, (_stored.Named("torch module"),), self.__getstate__()

    def __setstate__(self, state: Any) -> None:
        super().__setstate__(state)
        # The parts in an older file are plain modules.
        if "_switches" not in state:
            for _, path, _, _ in self._places:
                self._part(path)
            self._find_switches()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._enter((), args, kwargs)

    def train(self, mode: bool = True) -> WrappedModule:
        super().train(mode)
        for name in self._switches:
            self._at(path_of(name))._has_own_mode = False
        return self

    def _whole(self) -> Any:
        return self

    def _part(self, path: tuple[str, ...]) -> Any:
        owner: Any = self
        # The tables take names that are also a module's methods, such as "apply" or "type".
        for depth, name in enumerate(path, 1):
            if not isinstance(old := owner._modules.get(name), Part):
                owner._modules[name] = Part(self, path[:depth])
                vars(owner._modules[name]).update(
                    {"training": self.training} if old is None else vars(old)
                )
            owner = owner._modules[name]
        return owner

    def _at(self, path: Sequence[str]) -> Any:
        owner: Any = self
        for step in path:
            owner = owner._modules[step]
        return owner

    def _find_switches(self) -> None:
        """Lists the parts whose modes matter, even if only to refuse them."""
        form = self._bridge.form
        own = form.switches if isinstance(form, Composite) else None
        self._are_switches_refused = own is None
        every = [name for name, _ in self.named_modules() if name]
        self._switches = every if own is None else list(own)
        for name in self._switches:
            self._part(path_of(name))

    def _modes(self) -> tuple[tuple[str, bool], ...]:
        modes = []
        for name in self._switches:
            part = self._at(path_of(name))
            if part.training != self.training and self._are_switches_refused:
                raise NotImplementedError(
                    f'{self._bridge.name}: "{name}" has no mode of its own, since the model takes '
                    "its mode as an argument. Call train() or eval() on the whole model."
                )
            if part.training != self.training or getattr(part, "_has_own_mode", False):
                modes.append((name, part.training))
        return () if self._are_switches_refused else tuple(modes)

    def _enter(self, path: Path, args: Any, kwargs: dict[str, Any]) -> Any:
        weights, kwargs = self._weights(), dict(kwargs)
        training = kwargs.pop("training", None)
        training = self.training if training is None else training
        entry = Entry(path, self._modes() if training == self.training else ())
        if not self._state:
            return self._bridge._enter(entry, weights, training, args, kwargs)[0]
        is_eager, is_recomputed = not torch.compiler.is_compiling(), False
        if is_eager and self._bridge.form.seeds and transforms.are_active(_tensors(args, kwargs)):
            return self._enter_transformed(entry, weights, training, args, kwargs)
        rank = seeds.rank_offset() if self._bridge.form.seeds else 0
        if is_eager and checkpointing.may_be_active():
            state, is_recomputed = checkpointing.recall(self, lambda: self._lent(weights, rank))
        else:
            state = self._lent(weights, rank)
        out, updates = self._bridge._enter(entry, weights | state, training, args, kwargs)
        for name, value in () if is_recomputed else updates.items():
            if hasattr(value, "to_local") and not hasattr(weights[name], "to_local"):
                value = value.to_local()  # Beside a DTensor, every result is a replicated one.
            is_shifted = rank and name in self._bridge.form.seeds
            weights[name].copy_((seeds.shifted(value, -rank) if is_shifted else value).detach())
        return out

    def _enter_transformed(
        self, entry: Entry, weights: Weights, training: bool, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        """`torch.func` forbids moving a seed on, so torch's generator makes each call's differ."""
        form, offset = self._bridge.form, seeds.drawn_offset()
        state = self._lent(weights, seeds.rank_offset() + (0 if offset is None else offset))
        out, updates = self._bridge._enter(entry, weights | state, training, args, kwargs)
        random = {*form.seeds, *(form.counters if isinstance(form, Composite) else ())}
        if offset is None and training and not random.isdisjoint(updates):
            raise RuntimeError(
                f'{self._bridge.name} draws random numbers. Give vmap randomness="different" or '
                '"same", or call eval().'
            )
        for name in updates.keys() - random:
            weights[name].copy_(updates[name].detach())
        return out

    def write_back(self) -> Any:
        """Copies the weights into the original model, and returns it.

        For an immutable model, such as Equinox's, the result is a new one.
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

    def _lent(self, weights: Weights, offset: int | torch.Tensor) -> Weights:
        """Copies, since the backward pass may read the old state after a buffer has the new one."""
        state = {name: weights[name].clone() for name in self._state}
        if isinstance(offset, torch.Tensor) or offset:
            own = (name for name in self._bridge.form.seeds if name in state)
            state |= {name: seeds.shifted(state[name], offset) for name in own}
        return state

    def _weights(self) -> Weights:
        weights = {}
        for name, path, leaf, is_state in self._places:
            owner = self._at(path)
            table = owner._buffers if is_state else owner._parameters
            # Pruning and parametrizations turn a parameter into a computed attribute.
            for hook in () if leaf in table else owner._forward_pre_hooks.values():
                if isinstance(hook, WEIGHT_HOOKS):
                    hook(owner, ())
            weights[name] = table[leaf] if leaf in table else getattr(owner, leaf)
        return weights


def _tensors(args: Any, kwargs: Any) -> Iterator[torch.Tensor]:
    yield from (x for x in Tree.flatten((args, kwargs))[1] if isinstance(x, torch.Tensor))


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
